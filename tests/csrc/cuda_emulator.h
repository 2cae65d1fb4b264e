// Runs CUDA source on the CPU, with a thread for each CUDA thread and one block at a time.
//
// Only barriers order the threads, so ThreadSanitizer sees a missing one. Shared memory has its exact size,
// for AddressSanitizer, and starts as NaN. SKIP_BARRIER names a source line whose barrier does nothing.
#pragma once

#include <pthread.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __popcll __builtin_popcountll
#define __fdividef(a, b) ((a) / (b))
#define __syncthreads() emulator::barrier(__LINE__)
#define SHARED_MEMORY(name) float4* const name = emulator::shared

struct alignas(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  explicit dim3(unsigned size = 0) : x(size) {}
  unsigned x;
};
inline thread_local dim3 threadIdx, blockIdx;

using __half = _Float16;
inline __half __float2half(float x) { return static_cast<__half>(x); }
inline float __half2float(__half x) { return static_cast<float>(x); }

struct __nv_bfloat16 {
  std::uint16_t bits;
};
inline __nv_bfloat16 __float2bfloat16(float x) {
  std::uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return {static_cast<std::uint16_t>(x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}
inline float __bfloat162float(__nv_bfloat16 x) {
  const std::uint32_t bits = std::uint32_t{x.bits} << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

namespace emulator {
inline float4* shared;
inline pthread_barrier_t block;
inline std::size_t shared_limit = 48 * 1024;
inline const int skipped_line = std::getenv("SKIP_BARRIER") ? std::atoi(std::getenv("SKIP_BARRIER")) : -1;

inline void barrier(int line) {
  if (line != skipped_line) pthread_barrier_wait(&block);
}
}  // namespace emulator

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidValue; }

template <class Call>
cudaError_t cudaFuncSetAttribute(void (*)(Call), int, int bytes) {
  emulator::shared_limit = bytes;
  return bytes <= 64 * 1024 ? cudaSuccess : cudaErrorInvalidValue;  // Turing's, the least of any GPU since.
}

template <class Call>
cudaError_t cudaLaunchKernel(void (*kernel)(Call), dim3 blocks, dim3 size, void** arguments, std::size_t bytes, void*) {
  if (bytes > emulator::shared_limit) return cudaErrorInvalidValue;
  std::vector<float4> memory(bytes / sizeof(float4));
  emulator::shared = memory.data();
  pthread_barrier_init(&emulator::block, nullptr, size.x);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < size.x; ++thread)
    threads.emplace_back([&, thread] {
      for (threadIdx.x = thread; blockIdx.x < blocks.x; ++blockIdx.x) {
        if (thread == 0) memory.assign(memory.size(), {NAN, NAN, NAN, NAN});
        emulator::barrier(0);
        kernel(*static_cast<Call*>(arguments[0]));
        emulator::barrier(0);
      }
    });
  for (std::thread& thread : threads) thread.join();
  pthread_barrier_destroy(&emulator::block);
  return cudaSuccess;
}
