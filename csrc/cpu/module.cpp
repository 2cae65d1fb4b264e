// The Python module sparse_attn._cpu. sparse_attn/backends/cpu/extension.py loads it.
#include <pthread.h>

#include "binding.h"
#include "kernel.h"
#include "recurrence/binding.h"
#include "rowwise/binding.h"
#include "stack/binding.h"

namespace sparse_attn {
namespace {

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
bool forked = false;

int usable(int threads) { return forked || threads < 1 ? 1 : threads; }

template <class Real>
struct Inference : Forward<Real> {};

template <template <class> class Pass, class Real, class... Rest>
bool launch(const Kernel<Real>& kernel, Layout layout, int threads, py::handle x, py::handle options, Rest... rest) {
  Pass<Real> call;
  Real fixed_bias;
  read_inputs<Real>(call, x, options, fixed_bias);
  read_rest(call, rest...);
  constexpr bool infers = std::is_same_v<Pass<Real>, Inference<Real>>;
  if constexpr (infers) {
    const Options& given = call.options;
    if (given.gates != Gates::kThreshold || !given.normalize_kept || given.dropout_p > 0 || call.paths || call.penalty || call.given_edges)
      throw py::value_error("inference takes only thresholded gates over the kept edges, without dropout, paths or penalty");
  } else if (call.options.relative) {
    throw py::value_error("only inference takes relative gates");
  }
  const py::gil_scoped_release release;
  if constexpr (infers)
    return kernel.infer(call, usable(threads));
  else if constexpr (std::is_same_v<Pass<Real>, Forward<Real>>)
    return kernel.forward(call, layout, usable(threads));
  else
    return kernel.backward(call, layout, usable(threads));
}

const Kernel<float>& find_kernel(const std::string& instruction_set) {
  for (const Kernel<float>* kernel : usable_kernels())
    if (instruction_set == kernel->name) return *kernel;
  throw py::value_error("this processor cannot run the instruction set " + instruction_set);
}

template <template <class> class Pass, class... Rest>
bool run(const std::string& instruction_set, const std::string& layout_name, int threads, py::handle x, Rest... rest) {
  const Layout layout = layout_name == "tiled" ? Layout::kTiled : layout_name == "tiny" ? Layout::kTiny : Layout::kAuto;
  if (ARGUMENT(Arguments(x), q).holds<double>()) return launch<Pass>(float64::kernel, layout, threads, x, rest...);
  return launch<Pass>(find_kernel(instruction_set), layout, threads, x, rest...);
}

void run_rowwise(const py::sequence& plan, py::dict tensors, const py::sequence& parameters, const py::sequence& grads,
                 const std::string& instruction_set, int threads) {
  const rowwise::Call<float> call = rowwise::read_call(plan, tensors, parameters, grads);
  const Kernel<float>& kernel = find_kernel(instruction_set);
  const py::gil_scoped_release release;
  kernel.rowwise(call, usable(threads));
}

void run_recurrence(py::handle cell, py::dict tensors, const std::string& instruction_set, int threads) {
  const recurrence::Call<float> call = recurrence::read_call(cell, tensors);
  const Kernel<float>& kernel = find_kernel(instruction_set);
  const py::gil_scoped_release release;
  kernel.unroll(call, usable(threads));
}

bool run_stack(py::dict tensors, const py::sequence& blocks, Index heads, const std::string& instruction_set, int threads) {
  const stack::Call<float> call = stack::read_call(tensors, blocks, heads);
  const Kernel<float>& kernel = find_kernel(instruction_set);
  const py::gil_scoped_release release;
  return kernel.stack(call, usable(threads));
}

py::list instruction_sets() {
  py::list names;
  for (const Kernel<float>* kernel : usable_kernels()) names.append(kernel->name);
  return names;
}

}  // namespace
}  // namespace sparse_attn

PYBIND11_MODULE(_cpu, module) {
  using namespace sparse_attn;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  exchange::connect();
  using Tuple = py::handle;
  module.def("forward", &run<Forward, Tuple, Tuple, Tuple>);           // Options, given edges, ForwardResult
  module.def("backward", &run<Backward, Tuple, Tuple, Tuple, Tuple>);  // Options, Saved, Upstream, Gradients
  module.def("infer", &run<Inference, Tuple, Tuple, Tuple>);           // As forward
  module.def("rowwise", &run_rowwise);
  module.def("rowwise_saved_size", [](const py::sequence& plan, Index groups, Index rows, Index width) {
    return rowwise::saved_size(rowwise::read_plan(plan, groups, rows, width));
  });
  module.def("unroll", &run_recurrence);
  module.def("stack", &run_stack);
  module.def("instruction_sets", &instruction_sets);
}
