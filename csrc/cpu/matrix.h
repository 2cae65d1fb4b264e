// Strided matrices, and the scratch memory behind them.
#pragma once

#include <memory>
#include <new>

#include "simd.h"

namespace sparse_attn::TARGET {

constexpr int kCacheLine = 64;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class T>
struct Strided {
  T* data;
  Index stride;

  ALWAYS_INLINE T& operator[](Index i) const { return data[i * stride]; }
};

// One vector of query rows against consecutive keys, or against consecutive features.
using Column = Strided<Vec>;

template <class T>
struct Matrix {
  T* data;
  Index row_stride, column_stride;

  ALWAYS_INLINE T& operator()(Index i, Index j) const { return data[i * row_stride + j * column_stride]; }
  ALWAYS_INLINE Matrix from(Index i, Index j) const {
    return {data + i * row_stride + j * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  Strided<T> row(Index i) const { return {data + i * row_stride, column_stride}; }
  Strided<T> column(Index j) const { return {data + j * column_stride, row_stride}; }
};

// A row-major matrix of vectors that owns its memory, uninitialised.
class Panel : public Matrix<Vec> {
 public:
  Panel(Index rows, Index columns) : Matrix<Vec>{nullptr, padded(columns), 1} {
    // An empty panel still gets a row, so that pointers into it stay valid.
    const Index size = (rows > 0 ? rows : 1) * row_stride;
    memory_.reset(::operator new(static_cast<std::size_t>(size) * sizeof(Vec), kAlignment));
    data = static_cast<Vec*>(memory_.get());
  }

  // The same memory with one Real an entry.
  Matrix<Real> scalars() const { return {reinterpret_cast<Real*>(data), row_stride * kLanes, 1}; }

  void zero(Index rows, Index columns) const {
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < columns; ++j) (*this)(i, j) = Vec{};
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};

  // Rows a multiple of four cache lines apart would crowd a column into few of the cache's sets.
  static Index padded(Index columns) {
    return columns * VECTOR_BYTES % (4 * kCacheLine) == 0 ? columns + kCacheLine / VECTOR_BYTES : columns;
  }

  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<void, Free> memory_;
};

// Copies rows, and fills each one's last vector up with zeros.
inline void copy_in(Matrix<const Real> source, Index count, Index width, const Matrix<Vec>& target) {
  const Index whole = source.column_stride == 1 ? width / kLanes : 0;
  for (Index i = 0; i < count; ++i) {
    for (Index n = 0; n < whole; ++n) target(i, n) = load(&source(i, n * kLanes));
    if (whole * kLanes == width) continue;
    if (whole > 0 && i + 1 < count && source.row_stride >= width) {  // The next row's bytes are there to be read.
      target(i, whole) = first_lanes(width - whole * kLanes) ? load(&source(i, whole * kLanes)) : Vec{};
      continue;
    }
    target(i, (width - 1) / kLanes) = Vec{};
    Real* row = reinterpret_cast<Real*>(&target(i, 0));
    for (Index c = whole * kLanes; c < width; ++c) row[c] = source(i, c);
  }
}

inline void copy_out(const Matrix<Vec>& source, Index count, Index width, Real* target, Index stride) {
  for (Index i = 0; i < count; ++i, target += stride) {
    Index c = 0;
    for (; c + kLanes <= width; c += kLanes) store(target + c, source(i, c / kLanes));
    for (; c < width; ++c) target[c] = reinterpret_cast<const Real*>(&source(i, 0))[c];
  }
}

// Σ term(n) for n < count, in four chains that the processor can overlap.
template <class Term>
ALWAYS_INLINE Vec sum_of(Index count, Term term) {
  Vec sums[4] = {};
  Index n = 0;
  for (; n + 4 <= count; n += 4)
    for (int j = 0; j < 4; ++j) sums[j] += term(n + j);
  for (; n < count; ++n) sums[0] += term(n);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

ALWAYS_INLINE void scale_column(Column column, Index length, Vec factor) {
  for (Index i = 0; i < length; ++i) column[i] *= factor;
}

}  // namespace sparse_attn::TARGET
