// Where few edges are kept, the softmax skips the keys that no row of a vector reaches, and the values are added
// edge by edge. Only terms of zero are left out, so the results keep their bits.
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

// The output as [row, column], to which an edge adds one row of values.
class EdgeSums {
 public:
  EdgeSums(Index vectors, Index width) : width_(width), sums_(vectors * kLanes, ceil_div(width, kLanes)) {}

  // `out` is [column, vector of rows].
  void take(const Panel& out, int vectors, bool started) const {
    sums_.zero(vectors * kLanes, ceil_div(width_, kLanes));
    for (int n = 0; started && n < vectors; ++n) scatter(rows(n), width_, out.column(n));
  }

  void give_back(const Panel& out, int vectors) const {
    for (int n = 0; n < vectors; ++n) gather(rows(n), 0, width_, out.column(n));
  }

  // Values that can be read in whole vectors.
  Matrix<const Real> padded(Matrix<const Real> values, int count) const {
    if (width_ % kLanes == 0 && values.column_stride == 1) return values;
    copy_in(values, count, width_, values_);
    return {values_.scalars().data, values_.scalars().row_stride, 1};
  }

  // A row without an edge is left alone: its shift has not moved, so it has no need to `shrink`.
  template <int Columns = 4>
  void add(int n, Bits edges, Vec shrink, Column weights, Matrix<const Real> values, Index first = 0) const {
    const Index vectors = ceil_div(width_, kLanes);
    Bits lane_bits = {};
    for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = Word{1} << lane;
    const std::uint32_t with_edges = in_any_lane(edges != 0 ? lane_bits : Bits{});
    for (; first + Columns <= vectors; first += Columns)
      for (std::uint32_t lanes = with_edges; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        Vec sum[Columns] = {};
        auto keys = static_cast<std::uint32_t>(edges[lane]);
        do {
          const int j = __builtin_ctz(keys);
          const Vec weight = splat(reinterpret_cast<const Real*>(&weights[j])[lane]);
          const Real* row = values.data + j * values.row_stride + first * kLanes;
          for (int c = 0; c < Columns; ++c) sum[c] = fma(load(row + c * kLanes), weight, sum[c]);
        } while (keys &= keys - 1);
        Vec* total = &sums_(n * kLanes + lane, first);
        const Real factor = shrink[lane];
        for (int c = 0; c < Columns; ++c) total[c] = total[c] * factor + sum[c];
      }
    if constexpr (Columns > 1)
      if (first < vectors) add<Columns / 2>(n, edges, shrink, weights, values, first);
  }

 private:
  LaneRows<Real> rows(int n) const { return rows_of(sums_, n * kLanes); }

  Index width_;
  Panel sums_, values_{kKeysPerWord, ceil_div(width_, kLanes)};
};

}  // namespace sparse_attn::TARGET
