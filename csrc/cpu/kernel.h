// The kernel's entry points, once for each instruction set, and the choice between them.
#pragma once

#include <vector>

#include "../arguments.h"
#include "recurrence/arguments.h"
#include "rowwise/arguments.h"
#include "stack/arguments.h"

namespace sparse_attn {

// Whether the lanes of a vector are queries of one problem, or whole problems. The results are the same.
enum class Layout { kAuto, kTiled, kTiny };

// The passes need at least one pair, and return whether every score and result was finite.
template <class Real>
struct Kernel {
  const char* name;
  bool (*forward)(const Forward<Real>&, Layout, int threads);
  bool (*backward)(const Backward<Real>&, Layout, int threads);
  // Forward where no backward follows: for thresholded gates and "kept", without dropout, paths or penalty.
  bool (*infer)(const Forward<Real>&, int threads);
  // These run backward if they are given a result's gradient. They are null for double.
  void (*rowwise)(const rowwise::Call<Real>&, int threads);
  bool (*stack)(const stack::Call<Real>&, int threads);
  void (*unroll)(const recurrence::Call<Real>&, int threads);
};

namespace float64 { extern const Kernel<double> kernel; }
namespace baseline { extern const Kernel<float> kernel; }  // SSE2 or NEON
namespace avx2 { extern const Kernel<float> kernel; }
namespace avx512 { extern const Kernel<float> kernel; }

// The float kernels that this processor can run, fastest first.
inline std::vector<const Kernel<float>*> usable_kernels() {
  std::vector<const Kernel<float>*> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    kernels.push_back(&avx512::kernel);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(&avx2::kernel);
#endif
  kernels.push_back(&baseline::kernel);
  return kernels;
}

}  // namespace sparse_attn
