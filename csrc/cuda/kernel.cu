// The operator for up to 64 tokens. Half a warp serves a problem of 16, a warp one of 32, and two warps the rest.
#include <cstring>

#include "finish.h"
#include "row.h"

namespace sparse_attn::cuda {
namespace {

enum Matrix { kWeights, kAdjacency, kProducts };
constexpr int kForwardMatrices = 2, kBackwardMatrices = 3;
// Shared memory admits about this many blocks at once, so the compiler need not spill registers to fit more.
template <int N>
constexpr int kLeastBlocks = 128 / N;

template <int N>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<N>) forward(const __grid_constant__ Call call) {
  SHARED_MEMORY(shared);
  const Shape& shape = call.shape;
  const Team<N> team(shape, reinterpret_cast<float*>(shared), kForwardMatrices);
  const int queries = static_cast<int>(shape.queries), keys = static_cast<int>(shape.keys);
  team.dots(team.row(kWeights), call.q, queries, call.k, keys, shape.depth);
  if (team.lane < queries) Row<N>(call, team).forward(team.row(kWeights), team.row(kAdjacency));
  team.combine(call.out, queries, team.row(kWeights), call.v, keys, shape.value_depth);
  team.combine(call.paths_shares ? call.paths_shares : call.paths_out, queries, team.row(kAdjacency), call.paths, keys, shape.path_columns);
}

template <int N>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<N>) backward(const __grid_constant__ Call call) {
  SHARED_MEMORY(shared);
  const Shape& shape = call.shape;
  const Team<N> team(shape, reinterpret_cast<float*>(shared), kBackwardMatrices);
  const int queries = static_cast<int>(shape.queries), keys = static_cast<int>(shape.keys);
  const Index columns = call.paths_out_grad ? shape.path_columns : 0;
  team.dots(team.row(kProducts), call.q, queries, call.k, keys, shape.depth);
  team.dots(team.row(kWeights), call.out_grad, queries, call.v, keys, shape.value_depth);
  team.dots(team.row(kAdjacency), call.paths_out_grad, queries, call.paths, keys, call.straight_through ? columns : 0);
  if (team.lane < queries) Row<N>(call, team).backward(team.row(kProducts), team.row(kWeights), team.row(kAdjacency));
  team.combine(call.q_grad, queries, team.row(kProducts), call.k, keys, shape.depth);
  team.combine(call.k_grad, keys, team.column(kProducts), call.q, queries, shape.depth);
  team.combine(call.v_grad, keys, team.column(kWeights), call.out_grad, queries, shape.value_depth);
  team.combine(call.paths_shares ? call.paths_shares : call.paths_grad, keys, team.column(kAdjacency),
               call.paths_out_grad, queries, columns);
}

template <int N>
cudaError_t launch(Call call, bool is_backward, cudaStream_t stream) {
  constexpr int kDefaultSharedBytes = 48 * 1024, kTeams = Team<N>::kPerBlock;
  const auto kernel = is_backward ? backward<N> : forward<N>;
  const int bytes = kTeams * Team<N>::shared_floats(is_backward ? kBackwardMatrices : kForwardMatrices) * sizeof(float);
  if (bytes > kDefaultSharedBytes)
    if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes))
      return error;
  void* arguments[] = {&call};
  const auto blocks = static_cast<unsigned>((call.shape.problems() + kTeams - 1) / kTeams);
  return cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), arguments, bytes, stream);
}

}  // namespace
}  // namespace sparse_attn::cuda

const char* sparse_attn_launch(const void* packed, std::int64_t bytes, int backward, int device, void* handle) {
  using namespace sparse_attn::cuda;
  Call call;
  if (bytes != sizeof call) return "the library does not match the Python package. Reinstall with `pip install .`";
  std::memcpy(&call, packed, sizeof call);
  const sparse_attn::Shape& shape = call.shape;
  const auto tokens = shape.queries > shape.keys ? shape.queries : shape.keys;
  if (shape.queries < 1 || shape.keys < 1 || tokens > kMostTokens || shape.problems() < 1 || shape.problems() >> 31)
    return "it takes 1 to 64 tokens, and fewer than 2^31 problems";
  // This library has a runtime of its own, and a thread of autograd may have no context yet.
  cudaError_t error = cudaSetDevice(device);
  const auto run = tokens <= 16 ? launch<16> : tokens <= 32 ? launch<32> : launch<64>;
  if (!error) error = run(call, backward, static_cast<cudaStream_t>(handle));
  if (!error) error = launch_finish(call, backward, static_cast<cudaStream_t>(handle));
  return error ? cudaGetErrorString(error) : nullptr;
}
