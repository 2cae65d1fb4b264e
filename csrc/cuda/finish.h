// Adds up what the problems of a batch entry wrote apart, in a fixed order, so that the sums are repeatable.
#pragma once

#include "team.h"

namespace sparse_attn::cuda {

ALWAYS_INLINE float& entry(const Tensor& tensor, Index batch, Index head = 0, Index token = 0, Index column = 0) {
  const Index* const stride = tensor.stride;
  return static_cast<float*>(tensor.data)[batch * stride[0] + head * stride[1] + token * stride[2] + column * stride[3]];
}

// Thread n takes entry n of the paths, and the penalty of batch entry n.
template <bool Backward>
__global__ void __launch_bounds__(kThreads) finish(const __grid_constant__ Call call) {
  const Shape& shape = call.shape;
  const Index n = Index{blockIdx.x} * kThreads + threadIdx.x, tokens = Backward ? shape.keys : shape.queries;
  if (call.paths_shares && n < shape.batch * tokens * shape.path_columns) {
    const Index column = n % shape.path_columns, row = n / shape.path_columns;
    float sum = 0;
    for (Index head = 0; head < shape.heads; ++head) sum += entry(call.paths_shares, row / tokens, head, row % tokens, column);
    entry(Backward ? call.paths_grad : call.paths_out, row / tokens, 0, row % tokens, column) = sum;
  }
  if (!Backward && call.penalty && n < shape.batch) {
    double sum = 0;
    float pairs = 0;
    for (Index head = 0; head < shape.heads; ++head)
      for (Index query = 0; query < tokens; ++query)
        sum += entry(call.row_shares, n, head, query, 0), pairs += entry(call.row_shares, n, head, query, 1);
    entry(call.pair_count, n) = pairs = max(pairs, 1.0f);
    entry(call.penalty, n) = static_cast<float>(sum) / pairs;
  }
}

inline cudaError_t launch_finish(Call call, bool is_backward, cudaStream_t stream) {
  const Shape& shape = call.shape;
  const Index paths = (is_backward ? shape.keys : shape.queries) * shape.path_columns;
  const Index threads = shape.batch * (call.paths_shares ? paths : !is_backward && call.penalty);
  if (threads == 0) return cudaSuccess;
  void* arguments[] = {&call};
  const auto blocks = static_cast<unsigned>((threads + kThreads - 1) / kThreads);
  return cudaLaunchKernel(is_backward ? finish<true> : finish<false>, dim3(blocks), dim3(kThreads), arguments, 0, stream);
}

}  // namespace sparse_attn::cuda
