// The one matrix product. An entry of A is a Real, which is broadcast, or a Vec of independent problems.
//
// Every entry of C is summed in the order of k, whatever block it falls in.
#pragma once

#include "matrix.h"

namespace sparse_attn::TARGET {

// A block of accumulators, one row of B and one entry of A fill the registers.
constexpr int kBlockRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kBlockColumns = 4;
#else
constexpr int kBlockColumns = 2;
#endif

template <int Rows, int Columns, class Entry>
ALWAYS_INLINE void multiply_block(Matrix<Vec> c, Matrix<Entry> a, Matrix<Vec> b, Index depth, bool accumulate) {
  Vec sum[Rows][Columns];
#pragma GCC unroll 24
  for (int n = 0; n < Rows * Columns; ++n) sum[n / Columns][n % Columns] = Vec{};
  for (Index k = 0; k < depth; ++k) {
    Vec b_row[Columns];
#pragma GCC unroll 4
    for (int j = 0; j < Columns; ++j) b_row[j] = b(k, j);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const Vec a_entry = splat(a(i, k));
#pragma GCC unroll 4
      for (int j = 0; j < Columns; ++j) sum[i][j] = fma(a_entry, b_row[j], sum[i][j]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    Vec* c_row = &c(i, 0);
#pragma GCC unroll 4
    for (int j = 0; j < Columns; ++j) c_row[j] = accumulate ? c_row[j] + sum[i][j] : sum[i][j];
  }
}

// Not inlined: the inner loop needs nearly all integer registers for its strides.
template <int Rows, int Columns, class Entry>
NOINLINE void multiply_blocks(const Matrix<Vec>& c, const Matrix<Entry>& a, const Matrix<Vec>& b,
                                               Index first, Index end, Index depth, bool accumulate) {
  for (; first < end; first += Rows)
    multiply_block<Rows, Columns>(c.from(first, 0), a.from(first, 0), b, depth, accumulate);
}

// Cuts the rows into `blocks` of nearly equal height: a last block of one or two rows could not hide
// the latency of fma.
template <int Rows, int Columns, class Entry>
ALWAYS_INLINE void multiply_strip(const Matrix<Vec>& c, const Matrix<Entry>& a, const Matrix<Vec>& b, Index first,
                                  Index rows, Index blocks, Index depth, bool accumulate) {
  if (const Index tall = rows - first - (Rows - 1) * blocks; tall > 0) {
    multiply_blocks<Rows, Columns>(c, a, b, first, first + tall * Rows, depth, accumulate);
    first += tall * Rows, blocks -= tall;
  }
  if constexpr (Rows > 1)
    if (blocks > 0) multiply_strip<Rows - 1, Columns>(c, a, b, first, rows, blocks, depth, accumulate);
}

// C [rows, columns] is set to, or grows by, A [rows, depth] · B [depth, columns].
template <int Columns = kBlockColumns, class Entry>
void multiply(const Matrix<Vec>& c, Matrix<Entry> a, Matrix<Vec> b, Index rows, Index columns, Index depth,
              bool accumulate = false, Index first_column = 0) {
  Index j = first_column;
  if constexpr (Columns == 2 && kBlockColumns == 2) {
    // With 16 registers, three columns go in blocks of four rows.
    if (columns >= 3 && columns % 2 == 1) {
      multiply_strip<4, 3>(c, a, b, 0, rows, ceil_div(rows, 4), depth, accumulate);
      j = 3;
    }
  }
  // A strip of one column would wait on its loads, so five columns go as three and two.
  for (; j + Columns <= columns && (Columns < 3 || j + Columns + 1 != columns); j += Columns)
    multiply_strip<kBlockRows, Columns>(c.from(0, j), a, b.from(0, j), 0, rows, ceil_div(rows, kBlockRows),
                                        depth, accumulate);
  if constexpr (Columns > 1)
    if (j < columns) multiply<Columns - 1>(c, a, b, rows, columns, depth, accumulate, j);
}

}  // namespace sparse_attn::TARGET
