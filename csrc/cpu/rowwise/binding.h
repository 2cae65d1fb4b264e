// Reads a call of the row-wise network from Python. Nothing unchecked becomes a pointer.
#pragma once

#include "../tensor.h"
#include "arguments.h"

namespace sparse_attn::rowwise {

inline Kind read_kind(py::handle name) {
  const auto text = name.cast<std::string>();
  if (text == "linear") return Kind::kLinear;
  if (text == "transposed") return Kind::kTransposedLinear;
  if (text == "gate") return Kind::kGate;
  throw py::value_error("there is no step " + text);
}

// A plan has the tuple (kind, width of the result, skip, constant) for each step.
inline Call<float> read_plan(const py::sequence& plan, Index groups, Index rows, Index width) {
  Call<float> call = {groups, rows, {}, {}, {}, {}, {}, nullptr};
  if (groups < 1 || rows < 1 || width < 1 || plan.size() == 0) throw py::value_error("the call is empty");
  for (const py::handle item : plan) {
    const auto fields = item.cast<py::tuple>();
    const Step<float> step = {read_kind(fields[0]), width,   fields[1].cast<Index>(), fields[2].cast<Index>(),
                              fields[3].cast<float>(), nullptr, nullptr, nullptr, nullptr};
    call.steps.push_back(step);
    const bool fits = step.out > 0 && (step.is_linear() || (step.in == 2 * step.out && step.out % kPadding == 0));
    const Index first = static_cast<Index>(call.steps.size()) - step.skip;
    if (!fits || step.skip < 0 || first < 0 || (step.skip && call.steps[static_cast<std::size_t>(first)].in != step.out))
      throw py::value_error("the widths of the steps do not fit");
    width = step.out;
  }
  return call;
}

inline Index saved_size(const Call<float>& call) { return call.groups * call.tiles() * call.saved_per_tile(); }

// `parameters` and `grads` have a weight and a bias for each step, or None. Forward has no `grads`.
inline void read_parameters(Call<float>& call, const py::sequence& parameters, const py::sequence& grads) {
  const bool backward = grads.size() > 0;
  for (std::size_t s = 0; s < call.steps.size(); ++s) {
    Step<float>& step = call.steps[s];
    if (!step.weight_size()) continue;
    step.weight = Argument(parameters[2 * s], "a parameter").contiguous(call.groups * step.weight_size());
    if (backward) step.weight_grad = Argument(grads[2 * s], "a parameter").contiguous(call.groups * step.weight_size());
    if (parameters[2 * s + 1].is_none()) continue;
    step.bias = Argument(parameters[2 * s + 1], "a parameter").contiguous(call.groups * step.out);
    if (backward) step.bias_grad = Argument(grads[2 * s + 1], "a parameter").contiguous(call.groups * step.out);
  }
}

inline Call<float> read_call(const py::sequence& plan, Arguments tensors, const py::sequence& parameters,
                             const py::sequence& grads) {
  Call<float> call = read_plan(plan, ARGUMENT(tensors, x).size(0), ARGUMENT(tensors, x).size(1), ARGUMENT(tensors, x).size(2));
  const bool backward = grads.size() > 0;
  const Sizes in = {call.groups, kAbsent, call.rows, call.steps.front().in};
  const Sizes out = {call.groups, kAbsent, call.rows, call.steps.back().out};
  if (backward) {
    ARGUMENT(tensors, y_grad).read(call.y_grad, out);
    ARGUMENT(tensors, x_grad).read_if_present(call.x_grad, in);
  } else {
    ARGUMENT(tensors, x).read(call.x, in);
    ARGUMENT(tensors, y).read(call.y, out);
  }
  if (backward || ARGUMENT(tensors, saved)) call.saved = ARGUMENT(tensors, saved).contiguous(saved_size(call));
  if (reinterpret_cast<std::uintptr_t>(call.saved) % (kPadding * sizeof(float))) throw py::value_error("saved is unaligned");
  read_parameters(call, parameters, grads);
  return call;
}

}  // namespace sparse_attn::rowwise
