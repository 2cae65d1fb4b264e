// Reads a call of the stack from Python. Nothing unchecked becomes a pointer.
#pragma once

#include "../binding.h"
#include "arguments.h"

namespace sparse_attn::stack {

// `blocks` has the fields of sparse_attn.backends.stack.Settings for each block.
inline Call<float> read_call(const TensorReader& tensors, const py::sequence& blocks, Index heads) {
  Call<float> call = {};
  const Index batch = tensors.size("tokens", 0), count = tensors.size("tokens", 1), width = tensors.size("tokens", 2);
  const Index context = tensors.has("context") ? tensors.size("context", 1) : 0;
  if (batch < 1 || batch > kMostCoordinates || count < 1 || count + context > kKeysPerWord || heads < 1 || width < 1 ||
      width % heads || blocks.size() == 0)
    throw py::value_error("the stack's kernel does not serve these sizes");
  const Shape s = call.attention.shape = {batch, heads, count, count + context, width / heads, width / heads,
                                          tensors.size("paths", 2)};
  for (const py::handle block : blocks) {
    const auto fields = block.cast<py::tuple>();
    call.blocks.push_back({read_options(fields[0], fields[1].cast<std::int64_t>()), fields[2].cast<Index>(),
                           fields[3].cast<double>(), fields[4].cast<double>()});
    if (call.blocks.back().hidden < 1) throw py::value_error("a block has no hidden units");
  }
  const Sizes token_sizes = {batch, kAbsent, count, width}, context_sizes = {batch, kAbsent, context, width};
  call.parameters = tensors.contiguous(tensors.require("parameters"), call.parameter_count());
  tensors.read(call.tokens, "tokens", token_sizes);
  if (context) tensors.read(call.context, "context", context_sizes);
  tensors.read(call.attention.paths, "paths", path_sizes(s, s.keys));
  read_masks(call.attention, tensors);
  if (!tensors.has("out_grad")) {
    tensors.read(call.out, "out", token_sizes);
    tensors.read(call.paths_out, "paths_out", path_sizes(s, count));
    tensors.read(call.penalty, "penalty", per_batch(s));
    return call;
  }
  tensors.read(call.out_grad, "out_grad", token_sizes);
  tensors.read(call.paths_out_grad, "paths_out_grad", path_sizes(s, count));
  tensors.read(call.penalty_grad, "penalty_grad", per_batch(s));
  tensors.read(call.tokens_grad, "tokens_grad", token_sizes);
  if (context) tensors.read(call.context_grad, "context_grad", context_sizes);
  call.parameters_grad = tensors.contiguous(tensors.require("parameters_grad"), call.parameter_count());
  return call;
}

}  // namespace sparse_attn::stack
