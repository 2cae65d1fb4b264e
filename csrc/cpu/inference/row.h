// One query's attention over a list of its edges. It reads no other value.
#pragma once

#include "../block.h"
#include "../exp.h"

namespace sparse_attn::TARGET {

// Weighted values are summed in runs of this many keys, and then the runs. A tile that multiplies whole matrices
// does the same, so a query's result has the same bits whichever way its tile takes.
constexpr Index kKeysPerRun = 8 * kKeysPerWord;

ALWAYS_INLINE Vec score_of(const Options& options, Vec product, Vec additive) {
  if (options.softcap <= 0) return fma(product, splat(static_cast<Real>(options.scale)), additive);
  return fma(tanh(product * static_cast<Real>(options.scale / options.softcap)), splat(static_cast<Real>(options.softcap)), additive);
}

// The shift of a softmax over scores of which `top` is the largest.
ALWAYS_INLINE Vec shift_of(const Options& options, Vec top) {
  return options.add_zero_attn ? max(Vec{}, top) : top == -kInfinity ? Vec{} : top;
}

ALWAYS_INLINE Vec reciprocal_of(const Options& options, Vec sum, Vec shift) {
  if (options.add_zero_attn) sum += exp(-shift);
  return sum == 0 ? splat(Real(1)) : 1 / sum;
}

template <int Distance = kLanes / 2>
ALWAYS_INLINE Vec max_in_every_lane(Vec x) {
  if constexpr (Distance == 0)
    return x;
  else
    return max_in_every_lane<Distance / 2>(max(x, shuffle<Swap<Distance>>(x, x)));
}

class EdgeList {
 public:
  // Values are read in whole vectors, of which the last may overlap its neighbour.
  static bool can_read(const Forward<Real>& call) { return call.v.stride[3] == 1 && call.shape.value_depth >= kLanes; }

  explicit EdgeList(const Forward<Real>& call)
      : call_(call), keys_(new std::uint32_t[static_cast<std::size_t>(call.shape.keys + 1)]), weights_(1, call.shape.keys / kLanes + 2) {}

  // In the order of the keys. It takes no branch, so that it may be offered pairs that are no edges.
  ALWAYS_INLINE void add(Index& count, Index key, Real product, bool is_edge = true) const {
    keys_[static_cast<std::size_t>(count)] = static_cast<std::uint32_t>(key);
    weights_.scalars().data[count] = product;
    count += is_edge;
  }

  Index key(Index n) const { return keys_[static_cast<std::size_t>(n)]; }

  // Writes the query's output, from the `count` edges that were added.
  FiniteCheck attend(Index batch, Index head, Index query, Index count) const {
    const Real* const values = call_.v.row(batch, head / call_.shape.group, 0);
    FiniteCheck check;
    const Vec shift = weigh(call_.additive_mask ? call_.additive_mask.row(batch, head, query) : nullptr, count, check);
    Real sum = 0;
    for (Index n = 0; n < count; ++n) sum += weights_.scalars().data[n];
    const Vec reciprocal = reciprocal_of(call_.options, splat(sum), shift);
    add_values(values, count, reciprocal, call_.out.row(batch, head, query), 0, check);
    Real* const saved = call_.softmax.row(batch, head, query);
    saved[0] = shift[0], saved[call_.softmax.stride[3]] = reciprocal[0];
    return check;
  }

 private:
  // Turns the products into weights, and returns the shift.
  Vec weigh(const Real* additive, Index count, FiniteCheck& check) const {
    const Index vectors = ceil_div(count, kLanes);
    std::fill_n(weights_.scalars().data + count, kLanes, Real{0});
    Vec top = splat(-kInfinity);
    for (Index n = 0; n < vectors; ++n) {
      Vec offsets = {};
      for (int lane = 0; additive && lane < kLanes && n * kLanes + lane < count; ++lane)
        offsets[lane] = additive[key(n * kLanes + lane) * call_.additive_mask.stride[3]];
      const Vec score = score_of(call_.options, weights_(0, n), offsets);
      check.see(score);
      top = max(weights_(0, n) = first_lanes(count - n * kLanes) ? score : splat(-kInfinity), top);
    }
    const Vec shift = shift_of(call_.options, max_in_every_lane(top));
    for (Index n = 0; n < vectors; ++n) weights_(0, n) = exp(weights_(0, n) - shift);
    return shift;
  }

  template <int Columns = 8>
  void add_values(const Real* values, Index count, Vec reciprocal, Real* out, Index first, FiniteCheck& check) const {
    const Index width = call_.shape.value_depth, stride = call_.v.stride[2];
    const Real* const weights = weights_.scalars().data;
    for (; first + Columns * kLanes <= width || (Columns == 1 && first < width); first += Columns * kLanes) {
      first = std::min(first, width - kLanes);
      Vec total[Columns] = {};
      for (Index n = 0; n < count;) {
        Vec sum[Columns] = {};
        const Index end = (key(n) / kKeysPerRun + 1) * kKeysPerRun;
        do {
          const Real* const row = values + key(n) * stride + first;
          const Vec weight = splat(weights[n]);
#pragma GCC unroll 8
          for (int c = 0; c < Columns; ++c) sum[c] = fma(load(row + c * kLanes), weight, sum[c]);
        } while (++n < count && key(n) < end);
#pragma GCC unroll 8
        for (int c = 0; c < Columns; ++c) total[c] += sum[c];
      }
      for (int c = 0; c < Columns; ++c) {
        check.see(total[c] *= reciprocal);
        store(out + first + c * kLanes, total[c]);
      }
    }
    if constexpr (Columns > 1)
      if (first < width) add_values<Columns / 2>(values, count, reciprocal, out, first, check);
  }

  const Forward<Real>& call_;
  const std::unique_ptr<std::uint32_t[]> keys_;
  const Panel weights_;  // They hold the products first.
};

}  // namespace sparse_attn::TARGET
