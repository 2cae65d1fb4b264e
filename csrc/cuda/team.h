// The N threads that share one problem, a thread for each row, and their matrix products.
//
// Rows pass through shared memory 16 columns at a time: neighbouring threads move neighbouring columns to
// and from global memory, and each then works on its own row.
#pragma once

#include "call.h"
#include "scalar.h"

namespace sparse_attn::cuda {

constexpr int kThreads = 64, kChunk = 16;
constexpr int kTileStride = kChunk + 4;  // Keeps float4 aligned, and eight rows' in different banks.

// Calls `action` with a pointer of the tensor's element type, so that its loops hold no branch on it.
template <class Action>
ALWAYS_INLINE void with_floats(const Tensor& tensor, Index offset, Action action) {
  if (tensor.type == Type::kFloat32) return action(static_cast<float*>(tensor.data) + offset);
  if (tensor.type == Type::kFloat16) return action(static_cast<__half*>(tensor.data) + offset);
  action(static_cast<__nv_bfloat16*>(tensor.data) + offset);
}

ALWAYS_INLINE void put(float* target, float x) { *target = x; }
ALWAYS_INLINE void put(__half* target, float x) { *target = __float2half(x); }
ALWAYS_INLINE void put(__nv_bfloat16* target, float x) { *target = __float2bfloat16(x); }
ALWAYS_INLINE float get(const float* source) { return *source; }
ALWAYS_INLINE float get(const __half* source) { return __half2float(*source); }
ALWAYS_INLINE float get(const __nv_bfloat16* source) { return __bfloat162float(*source); }

// One thread's row or column of a [query, key] matrix in shared memory.
struct Line {
  float* data;
  int stride;

  ALWAYS_INLINE float& operator[](int n) const { return data[n * stride]; }
};

template <int N>
class Team {
 public:
  static constexpr int kPerBlock = kThreads / N;

  // Two tiles, and `matrices` of pairs, whose odd stride spreads rows and columns alike over the banks.
  static constexpr ANY_DEVICE int shared_floats(int matrices) { return N * (2 * kTileStride + matrices * (N + 1)); }

  // A team past the last problem repeats it and stores nothing, so that all threads meet at every barrier.
  ALWAYS_INLINE Team(const Shape& shape, float* shared, int matrices)
      : lane(threadIdx.x % N), tiles_(shared + threadIdx.x / N * shared_floats(matrices)) {
    const Index wanted = Index{blockIdx.x} * kPerBlock + threadIdx.x / N;
    stores = wanted < shape.problems();
    const Index problem = stores ? wanted : shape.problems() - 1;
    batch = problem / shape.heads, head = problem % shape.heads;
  }

  ALWAYS_INLINE Index offset(const Tensor& tensor, Index token, Index column = 0) const {
    return batch * tensor.stride[0] + head * tensor.stride[1] + token * tensor.stride[2] + column * tensor.stride[3];
  }

  // In this thread's row.
  template <class T>
  ALWAYS_INLINE T& at(const Tensor& tensor, Index column = 0) const {
    return static_cast<T*>(tensor.data)[offset(tensor, lane, column)];
  }

  ALWAYS_INLINE Line row(int matrix) const { return {pairs(matrix) + lane * (N + 1), 1}; }
  ALWAYS_INLINE Line column(int matrix) const { return {pairs(matrix) + lane, N + 1}; }

  // target[j] = ⟨left[lane], right[j]⟩
  ALWAYS_INLINE void dots(Line target, const Tensor& left, int queries, const Tensor& right, int keys,
                          Index width) const {
    float sums[N] = {};
    for (Index first = 0; first < width; first += kChunk) {
      const int columns = chunk_columns(first, width);
      load(0, left, queries, first, columns);
      load(1, right, keys, first, columns);
      __syncthreads();
      for (int c = 0; c < columns; c += 4) {
        const float4 a = quad(0, lane, c);
        UNROLL(4)
        for (int j = 0; j < N; ++j) {
          if (j % 4 == 0 && j >= keys) break;
          const float4 b = quad(1, j, c);
          sums[j] = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sums[j]))));
        }
      }
      __syncthreads();
    }
    UNROLL(4)
    for (int j = 0; j < N; ++j) target[j] = sums[j];
  }

  // target[lane] = Σ_n weights[n] · source[n], for the first `rows` lanes. Others may have written `weights`.
  ALWAYS_INLINE void combine(const Tensor& target, int rows, Line weights, const Tensor& source, int terms,
                             Index width) const {
    for (Index first = 0; first < width; first += kChunk) {
      const int columns = chunk_columns(first, width);
      load(1, source, terms, first, columns);
      __syncthreads();
      float4 sums[kChunk / 4] = {};
      for (int n = 0; n < terms && lane < rows; ++n) {
        const float w = weights[n];
        if (w == 0) continue;  // Padding may hold anything, and a weight of zero would not stop a NaN.
        UNROLL(4)
        for (int c = 0; c < kChunk / 4; ++c) {
          if (4 * c >= columns) break;
          const float4 b = quad(1, n, 4 * c), s = sums[c];
          sums[c] = {fma(w, b.x, s.x), fma(w, b.y, s.y), fma(w, b.z, s.z), fma(w, b.w, s.w)};
        }
      }
      UNROLL(4)
      for (int c = 0; c < kChunk / 4; ++c) quad(0, lane, 4 * c) = sums[c];
      __syncthreads();
      store(target, rows, first, columns);
    }
  }

  const int lane;
  Index batch, head;
  bool stores;

 private:
  static constexpr int kRowsAtOnce = N / kChunk;

  static ALWAYS_INLINE int chunk_columns(Index first, Index width) {
    return static_cast<int>(width - first < kChunk ? width - first : kChunk);
  }

  ALWAYS_INLINE float* pairs(int matrix) const { return tiles_ + shared_floats(matrix); }
  ALWAYS_INLINE float* cell(int tile, int r, int c) const { return tiles_ + (tile * N + r) * kTileStride + c; }
  ALWAYS_INLINE float4& quad(int tile, int r, int c) const { return *reinterpret_cast<float4*>(cell(tile, r, c)); }

  // Pads with zeros. All reads are issued before the first write, so that their latencies overlap.
  ALWAYS_INLINE void load(int tile, const Tensor& source, int rows, Index first, int columns) const {
    const int top = lane / kChunk, c = lane % kChunk;
    const Index step = kRowsAtOnce * source.stride[2];
    float values[kChunk];
    with_floats(source, offset(source, top, first + c), [&](auto* start) {
      UNROLL(4)
      for (int n = 0; n < kChunk; ++n) values[n] = top + n * kRowsAtOnce < rows && c < columns ? get(start + n * step) : 0;
    });
    UNROLL(4)
    for (int n = 0; n < kChunk; ++n) *cell(tile, top + n * kRowsAtOnce, c) = values[n];
  }

  ALWAYS_INLINE void store(const Tensor& target, int rows, Index first, int columns) const {
    const int top = lane / kChunk, c = lane % kChunk;
    if (!stores || c >= columns) return;
    with_floats(target, offset(target, 0, first + c), [&](auto* start) {
      for (int r = top; r < rows; r += kRowsAtOnce) put(start + r * target.stride[2], *cell(0, r, c));
    });
  }

  float* const tiles_;
};

}  // namespace sparse_attn::cuda
