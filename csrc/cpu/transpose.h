// Moves rows of a tensor into the lanes of vectors, and back.
#pragma once

#include "matrix.h"

namespace sparse_attn::TARGET {

// One row of a tensor for each lane. Lanes past the last real row repeat it. They compute the same
// values as it does, so every lane can be read and written, and only sums over lanes must leave them out.
template <class T>
struct LaneRows {
  T* row[kLanes];
  Index start;   // From each of those pointers to its row.
  Index stride;  // Between the columns of a row.
  Index ahead;   // From a row to the one that the lane will probably want next, or 0.
};

// Consecutive rows of a panel of Reals.
inline LaneRows<Real> rows_of(const Panel& panel, Index first) {
  LaneRows<Real> lanes = {{}, 0, 1, 0};
  for (int lane = 0; lane < kLanes; ++lane) lanes.row[lane] = &panel.scalars()(first + lane, 0);
  return lanes;
}

// Small problems do little arithmetic for each byte, and the processor cannot guess their order of access.
// So while a block moves a row, it asks for the matching row of the next block. That address may lie
// outside the tensor, which is harmless for a prefetch.
ALWAYS_INLINE void prefetch_row(const Real* row, Index ahead, Index width) {
  const auto start = reinterpret_cast<std::uintptr_t>(row) + static_cast<std::uintptr_t>(ahead) * sizeof(Real);
  for (std::uintptr_t byte = 0; byte < static_cast<std::uintptr_t>(width) * sizeof(Real); byte += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
}

template <class T>
ALWAYS_INLINE void prefetch_rows(const LaneRows<T>& rows, Index width) {
  if (rows.ahead != 0 && width >= 4)
    for (const Real* row : rows.row) prefetch_row(row, rows.start + rows.ahead, width);
}

// Within each quad, alternates runs of Run lanes of two vectors, from their low or high halves.
template <int Run, int Half>
struct Interleave {
  static constexpr int lane(int l) {
    return l / 4 * 4 + 2 * Half + (Run == 1 ? l % 4 / 2 : l % 2) + (l / Run % 2) * kLanes;
  }
};

// Transposes the 4 × 4 matrix that each quad position holds across the four vectors.
template <class V>
ALWAYS_INLINE void transpose_quads(V (&x)[4]) {
  const V low01 = shuffle<Interleave<1, 0>>(x[0], x[1]), high01 = shuffle<Interleave<1, 1>>(x[0], x[1]);
  const V low23 = shuffle<Interleave<1, 0>>(x[2], x[3]), high23 = shuffle<Interleave<1, 1>>(x[2], x[3]);
  x[0] = shuffle<Interleave<2, 0>>(low01, low23);
  x[1] = shuffle<Interleave<2, 1>>(low01, low23);
  x[2] = shuffle<Interleave<2, 0>>(high01, high23);
  x[3] = shuffle<Interleave<2, 1>>(high01, high23);
}

template <class V, class T>
ALWAYS_INLINE V gather_one(const LaneRows<T>& rows, Index column) {
  V x = {};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = rows.row[lane][rows.start + column * rows.stride];
  return x;
}

template <class V, class T>
ALWAYS_INLINE void scatter_one(const LaneRows<T>& rows, Index column, V x) {
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) rows.row[lane][rows.start + column * rows.stride] = static_cast<T>(x[lane]);
}

// Calls move(c) for quads of columns that cover `width`, of at least 4. The last one may overlap its neighbour.
template <class Move>
ALWAYS_INLINE void for_each_quad(Index width, Move move) {
  for (Index c = 0; c < width; c += 4) move(c + 4 <= width ? c : width - 4);
}

// target[c] holds column `first + c` of every lane's row.
template <class T>
ALWAYS_INLINE void gather(const LaneRows<T>& rows, Index first, Index width, Column target) {
  if (first == 0) prefetch_rows(rows, width);
  if constexpr (kFloat) {
    if (rows.stride == 1 && width >= 4)
      return for_each_quad(width, [&](Index c) {
        Vec x[4];
        for (int n = 0; n < 4; ++n) x[n] = load_quads(rows.row + n, rows.start + first + c);
        transpose_quads(x);
        for (int n = 0; n < 4; ++n) target[c + n] = x[n];
      });
  }
  for (Index c = 0; c < width; ++c)
    target[c] = rows.stride == 0 && c > 0 ? target[0] : gather_one<Vec>(rows, first + c);
}

// The inverse, into rows whose columns are contiguous.
ALWAYS_INLINE FiniteCheck scatter(const LaneRows<Real>& rows, Index width, Column source) {
  prefetch_rows(rows, width);
  FiniteCheck check;
  if constexpr (kFloat) {
    if (width >= 4) {
      for_each_quad(width, [&](Index c) {
        Vec x[4];
        for (int n = 0; n < 4; ++n) check.see(x[n] = source[c + n]);
        transpose_quads(x);
        for (int n = 0; n < 4; ++n) store_quads(rows.row + n, rows.start + c, x[n]);
      });
      return check;
    }
  }
  for (Index c = 0; c < width; ++c) {
    check.see(source[c]);
    scatter_one(rows, c, source[c]);
  }
  return check;
}

}  // namespace sparse_attn::TARGET
