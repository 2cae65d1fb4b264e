// Inference for a few queries against a cache. They could not fill the lanes of a vector, so the keys do.
#pragma once

#include "row.h"

namespace sparse_attn::TARGET {

// Takes the lanes of the second vector where their number has the bit `Distance`.
template <int Distance>
struct Alternate {
  static constexpr int lane(int l) { return l & Distance ? l + kLanes : l; }
};

class alignas(64) DecodeWorker {
 public:
  static bool serves(const Forward<Real>& call) {
    return call.shape.queries <= kLanes / 2 && call.shape.depth >= kLanes && call.k.stride[3] == 1 && EdgeList::can_read(call);
  }

  explicit DecodeWorker(const Forward<Real>& call) : call_(call), shape_(call.shape), list_(call) {}

  static Index items(const Shape& shape) { return shape.problems() * shape.queries; }
  bool finite() const { return finite_.passed(); }

  void run(Index /*round*/, Index item) {
    query_ = item % shape_.queries, head_ = item / shape_.queries % shape_.heads, batch_ = item / shape_.queries / shape_.heads;
    const Band band = call_.options.band;
    const bool reads = !call_.query_mask || *call_.query_mask.row(batch_, head_, query_);
    first_ = std::max<Index>(0, query_ + band.least);
    end_ = reads ? std::min(shape_.keys, query_ + band.most + 1) : 0;
    const Vec best = multiply_keys();
    const Index count = list_edges(call_.options.relative ? best : Vec{});
    if (call_.edges) write_edges(count);
    finite_.see(list_.attend(batch_, head_, query_, count));
  }

 private:
  // Returns the best of the allowed products, in every lane.
  Vec multiply_keys() {
    load_query();
    const Real* const keys = call_.k.row(batch_, head_ / shape_.group, 0);
    const Index stride = call_.k.stride[2];
    Vec best = splat(-kInfinity);
    FiniteCheck check;
    for (Index key = first_, n = 0; key < end_; key += kLanes, ++n) {
      const Mask allowed = allowed_[static_cast<std::size_t>(n)] = allowed_from(key);
      if (!any(Bits(allowed))) continue;
      const Real* rows[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) rows[lane] = keys + std::min(key + lane, end_ - 1) * stride;
      const Vec product = products_(0, n) = multiply_rows(rows, stride * kKeysAhead);
      check.see(allowed ? product : Vec{});
      best = max(allowed ? product : best, best);
    }
    finite_.see(check);
    return max_in_every_lane(best);
  }

  // The last vector of a row overlaps its neighbour, so the query has zeros in those lanes.
  void load_query() const {
    const Real* const q = call_.q.row(batch_, head_, query_);
    const Index whole = shape_.depth / kLanes * kLanes, overlap = vectors_ * kLanes - shape_.depth;
    q_(0, vectors_ - 1) = Vec{};
    for (Index c = 0; c < shape_.depth; ++c) q_.scalars()(0, c < whole ? c : c + overlap) = q[c * call_.q.stride[3]];
  }

  ALWAYS_INLINE Vec multiply_rows(const Real* const* rows, Index ahead) const {
    Vec sums[kLanes] = {};
    for (Index n = 0; n < vectors_; ++n) {
      const Index column = std::min(n * kLanes, shape_.depth - kLanes);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        prefetch_row(rows[lane], column + ahead, 1);
        sums[lane] = fma(load(rows[lane] + column), q_(0, n), sums[lane]);
      }
    }
    return totals(sums);
  }

  // Lane l of the result is the sum of the lanes of sums[l].
  template <int Distance = 1>
  static ALWAYS_INLINE Vec totals(Vec (&sums)[kLanes]) {
    if constexpr (Distance == kLanes) {
      return sums[0];
    } else {
#pragma GCC unroll 8
      for (int n = 0; n < kLanes; n += 2 * Distance) {
        const Vec others = shuffle<Alternate<Distance>>(sums[n + Distance], sums[n]);
        sums[n] = shuffle<Alternate<Distance>>(sums[n], sums[n + Distance]) + shuffle<Swap<Distance>>(others, others);
      }
      return totals<2 * Distance>(sums);
    }
  }

  ALWAYS_INLINE Mask allowed_from(Index key) const {
    Mask allowed = first_lanes(end_ - key);
    const auto restrict_to = [&](const auto& mask, auto allows) {
      const auto* const row = mask.row(batch_, head_, query_);
      Mask entries = {};
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) entries[lane] = allows(row[std::min(key + lane, end_ - 1) * mask.stride[3]]);
      allowed &= entries != 0;
    };
    if (call_.bool_mask) restrict_to(call_.bool_mask, [](std::uint8_t entry) { return entry; });
    if (call_.additive_mask) restrict_to(call_.additive_mask, [](Real entry) { return !(entry <= Real(kForbiddingMask)); });
    return allowed;
  }

  // Returns their number.
  Index list_edges(Vec origin) const {
    const Real scale = static_cast<Real>(call_.options.gate_scale), bias = *call_.gate_bias.row(0, head_, 0);
    const Real* const values = call_.v.row(batch_, head_ / shape_.group, 0);
    Index count = 0;
    for (Index key = first_, n = 0; key < end_; key += kLanes, ++n) {
      const Mask allowed = allowed_[static_cast<std::size_t>(n)];
      if (!any(Bits(allowed))) continue;
      const Mask edges = allowed & ~((products_(0, n) - origin) * scale <= -bias);
      if (!any(Bits(edges))) continue;
      for (int lane = 0; lane < kLanes; ++lane) list_.add(count, key + lane, products_(0, n)[lane], edges[lane] != 0);
      prefetch_row(values, list_.key(count - 1) * call_.v.stride[2], shape_.value_depth);
    }
    return count;
  }

  void write_edges(Index count) const {
    std::uint32_t* const words = call_.edges.row(batch_, head_, query_);
    std::fill_n(words, ceil_div(shape_.keys, kKeysPerWord), 0);
    for (Index n = 0; n < count; ++n) words[list_.key(n) / kKeysPerWord] |= std::uint32_t{1} << list_.key(n) % kKeysPerWord;
  }

  static constexpr Index kKeysAhead = 2 * kLanes;

  const Forward<Real>& call_;
  const Shape shape_;
  const EdgeList list_;
  const Index vectors_ = ceil_div(shape_.depth, kLanes);
  const Panel q_{1, vectors_}, products_{1, ceil_div(shape_.keys, kLanes)};
  const std::unique_ptr<Mask[]> allowed_{new Mask[static_cast<std::size_t>(ceil_div(shape_.keys, kLanes))]};
  Index batch_ = 0, head_ = 0, query_ = 0, first_ = 0, end_ = 0;
  FiniteCheck finite_;
};

}  // namespace sparse_attn::TARGET
