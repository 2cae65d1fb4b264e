// Reads a call of the recurrence from Python. Nothing unchecked becomes a pointer.
#pragma once

#include <utility>

#include "../rowwise/binding.h"
#include "arguments.h"

namespace sparse_attn::recurrence {

// Calls visit(pointer, count) in the order of `Weights.flatten`.
template <class Visit>
void for_each_weight(Call<float>& c, Visit visit) {
  const Index width = c.width();
  visit(c.probe, c.tokens * width * 2 * c.depth), visit(c.probe_bias, c.tokens * 2 * c.depth);
  visit(c.input_keys, c.inputs * c.depth), visit(c.values, c.sources() * c.source_width() * width);
  visit(c.context_query, c.tokens * width * c.contexts), visit(c.absorb, c.tokens * c.contexts * width);
  for (rowwise::Call<float>* stage : {&c.embed, &c.mix, &c.head})
    for (rowwise::Step<float>& step : stage->steps)
      if (step.is_linear()) visit(step.weight, c.tokens * step.weight_size()), visit(step.bias, c.tokens * step.out);
}

inline Call<float> read_call(Arguments cell, Arguments tensors) {
  Call<float> c = {};
  const py::handle layout = cell.find(INTERNED("layout"));
  const auto plans = layout.attr(INTERNED("plans")).cast<py::tuple>();
  const Argument history = ARGUMENT(tensors, history), drives = ARGUMENT(tensors, drives), unit = ARGUMENT(cell, unit);
  c.rows = history.size(0), c.lag = history.size(1), c.steps = drives.size(1) - c.lag + 1, c.inputs = drives.size(2);
  c.tokens = unit.size(0), c.features = unit.size(1);
  c.contexts = ARGUMENT(tensors, context).size(1), c.depth = layout.attr(INTERNED("depth")).cast<Index>();
  for (const Index size : {c.rows, c.lag, c.steps, c.tokens, c.features, c.contexts, c.depth})
    if (size < 1) throw py::value_error("the call is empty");
  const auto read_stage = [&](std::size_t n, Index in) { return rowwise::read_plan(plans[n].cast<py::sequence>(), c.tokens, 1, in); };
  c.embed = read_stage(0, c.source_width() - 1);
  const Index width = c.width();
  c.mix = read_stage(1, width), c.head = read_stage(2, width);
  if (c.mix.steps.back().out != width || c.head.steps.back().out != (2 + c.contexts) * c.features || c.depth % rowwise::kPadding)
    throw py::value_error("the widths of the stages do not fit");

  Index size = 0;
  for_each_weight(c, [&](const float*, Index count) { size += count; });
  const float* next = ARGUMENT(cell, weights).contiguous(size);
  for_each_weight(c, [&](const float*& weight, Index count) { weight = std::exchange(next, next + count); });
  c.thresholds = ARGUMENT(cell, thresholds).contiguous(c.tokens * c.sources());
  c.context_thresholds = ARGUMENT(cell, context_thresholds).contiguous(c.tokens * c.contexts);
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
