// Launches the emulated CUDA kernel on buffers of the exact size, with every option on, for the sanitizers.
#include <algorithm>
#include <cstdio>
#include <deque>
#include <vector>

#include "../../csrc/cuda/call.h"

using namespace sparse_attn;
using namespace sparse_attn::cuda;

namespace {

std::deque<std::vector<char>> buffers;

// Bytes of 0x3C are a small number in every floating-point type, and true.
Tensor make(Type type, Index batch, Index heads, Index tokens, Index columns) {
  const Index sizes[] = {4, 2, 2, 1, 4, 8};
  auto& bytes = buffers.emplace_back(batch * heads * tokens * columns * sizes[Index(type)], 0x3C);
  return {bytes.data(), {heads * tokens * columns, heads > 1 ? tokens * columns : 0, tokens > 1 ? columns : 0, 1}, type};
}

bool passes(Index heads, Index queries, Index keys, Type type) {
  const Index depth = 19, value_depth = 33, columns = 17;
  const auto rows = [&](Index tokens, Index width, Type kind = Type::kFloat32) { return make(kind, 1, heads, tokens, width); };
  Call call = {};
  call.shape = {1, heads, queries, keys, depth, value_depth, columns};
  call.is_causal = call.straight_through = call.normalize_kept = 1, call.query_offset = keys / 2;
  call.scale = call.gate_scale = call.dropout_factor = 1, call.dropout_threshold = 0.25;
  for (Tensor* tensor : {&call.q, &call.q_grad}) *tensor = rows(queries, depth, type);
  for (Tensor* tensor : {&call.k, &call.k_grad}) *tensor = rows(keys, depth, type);
  for (Tensor* tensor : {&call.v, &call.v_grad}) *tensor = rows(keys, value_depth, type);
  for (Tensor* tensor : {&call.out, &call.out_grad}) *tensor = rows(queries, value_depth, type);
  for (Tensor* tensor : {&call.paths, &call.paths_grad}) *tensor = make(Type::kFloat32, 1, 1, keys, columns);
  for (Tensor* tensor : {&call.paths_out, &call.paths_out_grad}) *tensor = make(Type::kFloat32, 1, 1, queries, columns);
  for (Tensor* tensor : {&call.softmax, &call.row_shares}) *tensor = rows(queries, 2);
  for (Tensor* tensor : {&call.penalty, &call.pair_count, &call.penalty_grad}) *tensor = make(Type::kFloat32, 1, 1, 1, 1);
  call.gate_bias = rows(1, 1);
  call.attn_mask = rows(queries, keys, type == Type::kFloat32 ? Type::kBool : type);
  call.query_mask = rows(queries, 1, Type::kBool);
  call.edges = rows(queries, (keys + kKeysPerWord - 1) / kKeysPerWord, Type::kInt32);
  call.seed = make(Type::kInt64, 1, 1, 1, 1);
  for (const int backward : {0, 1}) {
    if (heads > 1) call.paths_shares = rows(backward ? keys : queries, columns);
    if (const char* error = sparse_attn_launch(&call, sizeof call, backward, 0, nullptr)) return std::puts(error), false;
  }
  return true;
}

}  // namespace

// Each size of team, full and partly filled, and blocks with teams to spare.
int main() {
  const bool passed = passes(5, 11, 16, Type::kFloat32) && passes(1, 1, 1, Type::kFloat16) &&
                      passes(3, 32, 17, Type::kBfloat16) && passes(2, 33, 64, Type::kFloat16) &&
                      passes(1, 64, 3, Type::kFloat32);
  return !passed;
}
