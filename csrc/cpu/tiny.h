// The block for many small problems: each lane is a whole problem, and vector n is its query n.
// No lane is wasted on padding, whatever the number of tokens.
#pragma once

#include "block.h"

namespace sparse_attn::TARGET {

class TinyBlock {
 public:
  static constexpr int kMaxVectors = kKeysPerWord;
  static constexpr bool kAlwaysWritesKeys = true;

  static bool holds(const Shape& shape) { return shape.queries <= kMaxVectors && shape.keys <= kKeysPerWord; }
  static Index groups(const Shape& shape) { return ceil_div(shape.problems(), kLanes); }
  static Index tiles(const Shape&) { return 1; }

  explicit TinyBlock(const Inputs<Real>& inputs) : shape_(inputs.shape), band_(inputs.options.band), offset_(inputs.options.query_offset) {}

  Index max_vectors() const { return shape_.queries; }
  int vectors() const { return static_cast<int>(shape_.queries); }
  Panel key_panel(Index width) const { return {shape_.keys, width}; }
  Panel by_row_panel(Index) const { return {0, 0}; }

  void select(Index group, Index /*tile*/) {
    first_ = group * kLanes;
    count_ = static_cast<int>(std::min<Index>(kLanes, shape_.problems() - first_));
    Index batch = first_ / shape_.heads, head = first_ % shape_.heads;
    for (int lane = 0; lane < kLanes; ++lane) {
      batch_[lane] = static_cast<Word>(batch), head_[lane] = static_cast<Word>(head);
      if (lane + 1 < count_ && ++head == shape_.heads) head = 0, ++batch;
    }
    batch_step_ = (first_ + kLanes) / shape_.heads - static_cast<Index>(batch_[0]);
    head_step_ = (first_ + kLanes) % shape_.heads - static_cast<Index>(head_[0]);
  }

  ALWAYS_INLINE Coordinates coordinates(int n) const {
    return {batch_, head_, splat_bits(static_cast<Word>(n + offset_))};
  }

  template <class T>
  ALWAYS_INLINE LaneRows<T> rows(const View<T>& view, Index token) const {
    LaneRows<T> lanes;
    lanes.start = token * view.stride[2];
    lanes.stride = view.stride[3];
    lanes.ahead = batch_step_ * view.stride[0] + head_step_ * view.stride[1];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane)
      lanes.row[lane] = view.row(static_cast<Index>(batch_[lane]), static_cast<Index>(head_[lane]), 0);
    return lanes;
  }

  template <class T>
  ALWAYS_INLINE void advance(LaneRows<T>& lanes, const View<T>& view, Index token) const {
    lanes.start = token * view.stride[2];
  }

  Index first_word() const { return 0; }
  Index key_limit() const { return shape_.keys; }
  ALWAYS_INLINE Bits band_bits(int n, KeyRange keys) const { return bits_in_band(band_, n, Mask{}, keys); }

  void expect_keys(const View<const Real>&, KeyRange, Index) const {}

  Matrix<Vec> keys(const View<const Real>& view, KeyRange range, Index width, const Panel& scratch) const {
    LaneRows<const Real> lanes = rows(view, 0);
    for (int j = 0; j < range.count; advance(lanes, view, ++j)) gather(lanes, 0, width, scratch.row(j));
    return scratch;
  }

  Matrix<Vec> by_row(const View<const Real>&, Index, const Panel& loaded, const Panel& /*scratch*/) const {
    return loaded.transposed();
  }

  FiniteCheck add_to_keys(const View<Real>& view, KeyRange range, Index width, const Panel& pairs,
                          Matrix<Vec> by_row, const Panel& scratch, bool /*accumulate*/) const {
    multiply(scratch, Matrix<Vec>(pairs), by_row, range.count, width, shape_.queries);
    FiniteCheck check;
    LaneRows<Real> lanes = rows(view, 0);
    for (int j = 0; j < range.count; advance(lanes, view, ++j)) check.see(scatter(lanes, width, scratch.row(j)));
    return check;
  }

  void add_row_sums(const Vec* values, PartialSums& sums) const {
    Vec sum = {};
    for (int n = 0; n < vectors(); ++n) sum += values[n];
    for (int lane = 0; lane < count_; ++lane) sums.at(first_ + lane, 0) += sum[lane];
  }

 private:
  Bits batch_ = {}, head_ = {};
  Shape shape_;
  Band band_;
  Index offset_, first_ = 0, batch_step_ = 0, head_step_ = 0;
  int count_ = 0;
};

}  // namespace sparse_attn::TARGET
