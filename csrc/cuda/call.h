// One launch. sparse_attn/backends/cuda/launch.py packs it field by field, so every field has 8 bytes.
#pragma once

#include "../arguments.h"

namespace sparse_attn::cuda {

constexpr int kMostTokens = 64;

enum class Type : Index { kFloat32, kFloat16, kBfloat16, kBool, kInt32, kInt64 };

// [batch, head, token, column], with strides in elements. An absent one has no data.
struct Tensor {
  void* data;
  Index stride[4];
  Type type;

  ANY_DEVICE explicit operator bool() const { return data != nullptr; }
};

struct Call {
  Shape shape;
  Index is_causal, query_offset, gates, straight_through, normalize_kept, add_zero_attn;
  double scale, gate_scale, dropout_threshold, dropout_factor;
  double fixed_bias;  // It counts where `gate_bias` is absent.

  Tensor q, k, v, paths, gate_bias, attn_mask, query_mask, seed;
  // Forward writes these. Backward reads the softmax, the count, and the edges unless the gates are open.
  Tensor out, softmax, edges, paths_out, penalty, pair_count;
  Tensor out_grad, paths_out_grad, penalty_grad, q_grad, k_grad, v_grad, paths_grad;
  // Each head's part of `paths_out` or `paths_grad`. It is absent for a single head, which writes those itself.
  Tensor paths_shares;
  // Each row's part of the penalty and of its count, or in backward of the bias's gradient. Optional.
  Tensor row_shares;
};

}  // namespace sparse_attn::cuda

extern "C" {
// Returns null, or what went wrong. The caller has made the tensors' device the current one.
__attribute__((visibility("default"))) const char* sparse_attn_launch(const void* call, std::int64_t bytes,
                                                                      int backward, int device, void* stream);
}
