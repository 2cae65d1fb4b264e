// Reads a call of the recurrence from Python. Nothing unchecked becomes a pointer.
#pragma once

#include "../rowwise/binding.h"
#include "arguments.h"

namespace sparse_attn::recurrence {

// A stage is a plan, and a weight and a bias for each of its steps.
inline rowwise::Call<float> read_stage(py::handle stage, Index groups, Index width) {
  const auto parts = stage.cast<py::tuple>();
  rowwise::Call<float> call = rowwise::read_plan(parts[0].cast<py::sequence>(), groups, 1, width);
  rowwise::read_parameters(call, parts[1].cast<py::sequence>(), py::tuple());
  return call;
}

inline Call<float> read_call(Arguments cell, Arguments tensors, const py::sequence& stages) {
  Call<float> c = {};
  const Argument history = ARGUMENT(tensors, history), drives = ARGUMENT(tensors, drives), unit = ARGUMENT(cell, unit);
  c.rows = history.size(0), c.lag = history.size(1), c.steps = drives.size(1) - c.lag + 1, c.inputs = drives.size(2);
  c.tokens = unit.size(0), c.features = unit.size(1);
  c.contexts = ARGUMENT(tensors, context).size(1), c.depth = ARGUMENT(cell, input_keys).size(1);
  for (const Index size : {c.rows, c.lag, c.steps, c.tokens, c.features, c.contexts, c.depth})
    if (size < 1) throw py::value_error("the call is empty");
  c.embed = read_stage(stages[0], c.tokens, c.source_width() - 1);
  const Index width = c.width();
  c.mix = read_stage(stages[1], c.tokens, width), c.head = read_stage(stages[2], c.tokens, width);
  if (c.mix.steps.back().out != width || c.head.steps.back().out != (2 + c.contexts) * c.features || c.depth % rowwise::kPadding)
    throw py::value_error("the widths of the stages do not fit");

  c.probe = ARGUMENT(cell, probe).contiguous(c.tokens * width * 2 * c.depth);
  c.probe_bias = ARGUMENT(cell, probe_bias).contiguous(c.tokens * 2 * c.depth);
  c.input_keys = ARGUMENT(cell, input_keys).contiguous(c.inputs * c.depth);
  c.thresholds = ARGUMENT(cell, thresholds).contiguous(c.tokens * c.sources());
  c.values = ARGUMENT(cell, values).contiguous(c.sources() * c.source_width() * width);
  c.context_query = ARGUMENT(cell, context_query).contiguous(c.tokens * width * c.contexts);
  c.context_thresholds = ARGUMENT(cell, context_thresholds).contiguous(c.tokens * c.contexts);
  c.absorb = ARGUMENT(cell, absorb).contiguous(c.tokens * c.contexts * width);
  c.context = ARGUMENT(tensors, context).contiguous(c.rows * c.contexts);
  ARGUMENT(cell, reading).read(c.reading, {kAbsent, kAbsent, c.lag * (c.variables() + c.inputs), c.read_width()});
  ARGUMENT(cell, offsets).read(c.offsets, {kAbsent, kAbsent, kAbsent, c.read_width()});
  unit.read(c.unit, {kAbsent, kAbsent, c.tokens, c.features});
  history.read(c.history, {kAbsent, c.rows, c.lag, c.variables()});
  drives.read(c.drives, {kAbsent, c.rows, c.lag + c.steps - 1, c.inputs});
  ARGUMENT(tensors, frames).read(c.frames, {kAbsent, c.rows, c.steps, c.variables()});
  if (const Argument path_grad = ARGUMENT(tensors, path_grad)) {
    path_grad.read(c.path_grad, {kAbsent, c.rows, c.lag + c.steps, c.variables()});
    ARGUMENT(tensors, drives_grad).read(c.drives_grad, {kAbsent, c.rows, c.lag + c.steps - 1, c.inputs});
    c.context_grad = ARGUMENT(tensors, context_grad).contiguous(c.rows * c.contexts);
  } else {
    ARGUMENT(tensors, frames).read(c.result, {kAbsent, c.rows, c.steps, c.variables()});
  }
  if (c.reading.stride[3] != 1 || c.offsets.stride[3] != 1) throw py::value_error("reading and offsets must be contiguous");
  return c;
}

}  // namespace sparse_attn::recurrence
