// Reads a call of the stack from Python. Nothing unchecked becomes a pointer.
#pragma once

#include "../binding.h"
#include "arguments.h"

namespace sparse_attn::stack {

// `blocks` has the fields of sparse_attn.ops.stack.Settings for each block.
inline Call<float> read_call(Arguments tensors, const py::sequence& blocks, Index heads) {
  Call<float> call = {};
  const Index batch = ARGUMENT(tensors, tokens).size(0), count = ARGUMENT(tensors, tokens).size(1), width = ARGUMENT(tensors, tokens).size(2);
  const Index context = ARGUMENT(tensors, context) ? ARGUMENT(tensors, context).size(1) : 0;
  if (batch < 1 || batch > kMostCoordinates || count < 1 || count + context > kKeysPerWord || heads < 1 || width < 1 ||
      width % heads || blocks.size() == 0)
    throw py::value_error("the stack's kernel does not serve these sizes");
  const Shape s = call.attention.shape = {batch, heads, count, count + context, width / heads, width / heads,
                                          ARGUMENT(tensors, paths).size(2)};
  for (const py::handle block : blocks) {
    const auto fields = block.cast<py::tuple>();
    call.blocks.push_back({read_options(fields[0], static_cast<std::uint64_t>(fields[1].cast<std::int64_t>())), fields[2].cast<Index>(),
                           fields[3].cast<double>(), fields[4].cast<double>()});
    if (call.blocks.back().hidden < 1) throw py::value_error("a block has no hidden units");
  }
  const Sizes token_sizes = {batch, kAbsent, count, width}, context_sizes = {batch, kAbsent, context, width};
  call.parameters = ARGUMENT(tensors, parameters).contiguous(call.parameter_count());
  ARGUMENT(tensors, tokens).read(call.tokens, token_sizes);
  if (context) ARGUMENT(tensors, context).read(call.context, context_sizes);
  ARGUMENT(tensors, paths).read(call.attention.paths, path_sizes(s, s.keys));
  read_masks(call.attention, tensors);
  if (!ARGUMENT(tensors, out_grad)) {
    ARGUMENT(tensors, out).read(call.out, token_sizes);
    ARGUMENT(tensors, paths_out).read(call.paths_out, path_sizes(s, count));
    ARGUMENT(tensors, penalty).read(call.penalty, per_batch(s));
    return call;
  }
  ARGUMENT(tensors, out_grad).read(call.out_grad, token_sizes);
  ARGUMENT(tensors, paths_out_grad).read(call.paths_out_grad, path_sizes(s, count));
  ARGUMENT(tensors, penalty_grad).read(call.penalty_grad, per_batch(s));
  ARGUMENT(tensors, tokens_grad).read(call.tokens_grad, token_sizes);
  if (context) ARGUMENT(tensors, context_grad).read(call.context_grad, context_sizes);
  call.parameters_grad = ARGUMENT(tensors, parameters_grad).contiguous(call.parameter_count());
  return call;
}

}  // namespace sparse_attn::stack
