// Where few edges are kept, a vector of rows skips the keys to which none of its rows has one.
// Only terms of zero are left out, so the results keep their bits.
#pragma once

#include "block.h"

namespace sparse_attn::TARGET {

struct EveryKey {
  int count;

  ALWAYS_INLINE int operator[](int n) const { return n; }
};

// The keys of a word that have an edge in some lane.
struct ReachedKeys {
  int count = 0;
  std::uint8_t keys[kKeysPerWord];

  ReachedKeys() = default;
  explicit ReachedKeys(std::uint32_t reached) {
    for (; reached; reached &= reached - 1) keys[count++] = static_cast<std::uint8_t>(__builtin_ctz(reached));
  }
  ALWAYS_INLINE int operator[](int n) const { return keys[n]; }
};

ALWAYS_INLINE std::uint32_t in_any_lane(Bits edges) {
  Word all = 0;
  for (int lane = 0; lane < kLanes; ++lane) all |= edges[lane];
  return static_cast<std::uint32_t>(all);
}

// out[c] grows by Σ values(key, c) · weights[key], for the columns from `first` on, which are contiguous.
template <int Columns = kBlockColumns == 4 ? 16 : 8>
void add_reached(Column out, Matrix<const Real> values, Column weights, const ReachedKeys& reached, Index width,
                 Index first = 0) {
  for (; first + Columns <= width; first += Columns) {
    Vec sum[Columns];
#pragma GCC unroll 16
    for (int c = 0; c < Columns; ++c) sum[c] = Vec{};
    for (int n = 0; n < reached.count; ++n) {
      const Real* row = values.data + reached[n] * values.row_stride + first;
      asm("" : "+r"(row));  // Keeps the address in one register: an indexed operand costs each fma a second slot.
      const Vec weight = weights[reached[n]];
#pragma GCC unroll 16
      for (int c = 0; c < Columns; ++c) sum[c] = fma(splat(row[c]), weight, sum[c]);
    }
#pragma GCC unroll 16
    for (int c = 0; c < Columns; ++c) out[first + c] += sum[c];
  }
  if constexpr (Columns > 1)
    if (first < width) add_reached<Columns / 2>(out, values, weights, reached, width, first);
}

}  // namespace sparse_attn::TARGET
