// The vocabulary of pair.h, for one pair a thread.
#pragma once

#ifdef __CUDACC__  // Otherwise tests/csrc/cuda_emulator.h stands in for these.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define SHARED_MEMORY(name) extern __shared__ float4 name[]
#endif

#include <cmath>
#include <cstdint>

#define TARGET cuda
#define ALWAYS_INLINE __device__ __forceinline__

namespace sparse_attn::cuda {

using Real = float;
using Vec = float;
using Mask = bool;
using Bits = std::uint32_t;

ALWAYS_INLINE float splat(float x) { return x; }
ALWAYS_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
ALWAYS_INLINE float max(float a, float b) { return a > b ? a : b; }  // Both pass on a NaN in b.
ALWAYS_INLINE float min(float a, float b) { return a < b ? a : b; }
ALWAYS_INLINE float clamp(float x, float limit) { return min(limit, max(-limit, x)); }
ALWAYS_INLINE float abs(float x) { return fabsf(x); }
ALWAYS_INLINE float divide(float a, float x) { return __fdividef(a, x); }  // Its divisors stay below 2^126.
ALWAYS_INLINE float to_real(Bits x) { return static_cast<float>(x); }

// e^x and e^-x.
struct ExpPair {
  float up, down;
};

ALWAYS_INLINE ExpPair exp_pair(float x) {
  const float up = expf(x);
  return {up, divide(1, up)};
}

}  // namespace sparse_attn::cuda

#include "../pair.h"  // It builds on the above.
