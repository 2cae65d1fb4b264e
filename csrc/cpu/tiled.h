// The block for long sequences: about 64 queries of one problem, which share their keys.
#pragma once

#include "block.h"

namespace sparse_attn::TARGET {

class TiledBlock {
 public:
  // The last tile takes up to kSpare more queries, which would not pay for a sweep of their own.
  static constexpr int kQueries = 64, kSpare = 32;
  static constexpr int kMaxVectors = (kQueries + kSpare) / kLanes;
  static constexpr bool kAlwaysWritesKeys = false;

  static Index groups(const Shape& shape) { return shape.problems(); }
  static Index tiles(const Shape& shape) { return std::max<Index>(1, ceil_div(shape.queries - kSpare, kQueries)); }

  explicit TiledBlock(const Inputs<Real>& inputs) : shape_(inputs.shape), options_(inputs.options) {}

  Index max_vectors() const { return ceil_div(max_queries(), kLanes); }
  int vectors() const { return (count_ + kLanes - 1) / kLanes; }
  Panel key_panel(Index width) const { return {kKeysPerWord, ceil_div(width, kLanes)}; }
  Panel by_row_panel(Index width) const { return {max_queries(), ceil_div(width, kLanes)}; }

  void select(Index group, Index tile) {
    problem_ = group, tile_ = tile;
    batch_ = group / shape_.heads, head_ = group % shape_.heads, key_head_ = head_ / shape_.group;
    first_ = tile * kQueries;
    count_ = static_cast<int>(tile + 1 < tiles(shape_) ? kQueries : last_count());
  }

  ALWAYS_INLINE Coordinates coordinates(int n) const {
    return {splat_bits(static_cast<Word>(batch_)), splat_bits(static_cast<Word>(head_)),
            Bits(places(n)) + static_cast<Word>(first_ + options_.query_offset)};
  }

  ALWAYS_INLINE Bits band_bits(int n, KeyRange keys) const { return bits_in_band(options_.band, first_, places(n), keys); }

  template <class T>
  ALWAYS_INLINE LaneRows<T> rows(const View<T>& view, int n) const {
    LaneRows<T> lanes;
    lanes.start = 0;
    lanes.stride = view.stride[3];
    lanes.ahead = ahead(view);
    T* row = view.row(batch_, head_, first_ + n * kLanes);
    const int count = count_ - n * kLanes;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) lanes.row[lane] = row += lane > 0 && lane < count ? view.stride[2] : 0;
    return lanes;
  }

  template <class T>
  ALWAYS_INLINE void advance(LaneRows<T>& lanes, const View<T>& view, int n) const {
    lanes = rows(view, n);
  }

  Index first_word() const { return std::max<Index>(0, first_ + options_.band.least) / kKeysPerWord; }
  Index key_limit() const { return std::min(shape_.keys, first_ + count_ + options_.band.most); }

  // Values are read column by column, an order in which the processor does not fetch ahead.
  void expect_keys(const View<const Real>& view, KeyRange range, Index width) const {
    if (shape_.keys <= 2 * kQueries || view.stride[3] != 1) return;
    for (int j = 0; j < range.count; ++j) prefetch_row(key_row(view, range.first + j), 0, width);
  }

  // Compact keys are read in place. Others are packed, since far-apart rows evict each other from the cache.
  Matrix<const Real> keys(const View<const Real>& view, KeyRange range, Index width, const Panel& scratch) const {
    const Matrix<const Real> source = {key_row(view, range.first), view.stride[2], view.stride[3]};
    if (const Index next = ahead(view))
      for (int j = 0; j < range.count; ++j) prefetch_row(&source(j, 0), next, width);
    if (source.row_stride <= width && source.column_stride <= 1) return source;
    copy_in(source, range.count, width, scratch);
    return {scratch.scalars().data, scratch.scalars().row_stride, 1};
  }

  // A single column, as that of a path vector, stays in the lanes. Spare lanes are cleared.
  Matrix<Vec> by_row(const View<const Real>& view, Index width, const Panel& loaded, const Panel& scratch) const {
    if (width == 1) {
      for (int n = 0; n < vectors(); ++n) scratch(n, 0) = first_lanes(count_ - n * kLanes) ? loaded(0, n) : Vec{};
      return scratch;
    }
    const Real* const first = view.row(batch_, head_, first_);
    if (view.stride[2] == width && in_vectors(view, first, width)) return as_vectors(view, const_cast<Real*>(first));
    copy_in({first, view.stride[2], view.stride[3]}, count_, width, scratch);
    return scratch;
  }

  // It may leave the check of the sums to `check_keys`.
  FiniteCheck add_to_keys(const View<Real>& view, KeyRange range, Index width, const Panel& pairs,
                          Matrix<Vec> by_row, const Panel& scratch, bool accumulate) const {
    Real* const first = key_row(view, range.first);
    if (const Index next = ahead(view))
      for (int j = 0; j < range.count; ++j) prefetch_row(first + j * view.stride[2], next, width);
    FiniteCheck check;
    if (in_vectors(view, first, width)) {
      multiply(as_vectors(view, first), pairs.scalars(), by_row, range.count, width / kLanes, count_, accumulate);
      return check;
    }
    if (width == 1) {
      multiply(scratch, Matrix<Vec>(pairs), by_row, range.count, 1, vectors());
      for (int j = 0; j < range.count; ++j) scratch(j, 0) = sum_in_every_lane(scratch(j, 0));
    } else {
      multiply(scratch, pairs.scalars(), by_row, range.count, ceil_div(width, kLanes), count_);
    }
    for (int j = 0; j < range.count; ++j) {
      Real* target = first + j * view.stride[2];
      const Real* source = &scratch.scalars()(j, 0);
      Index c = 0;
      const auto sum = [&](Index column) { return accumulate ? load(target + column) + load(source + column) : load(source + column); };
      if (width >= kLanes) {  // The last vector may overlap its neighbour, so it is summed first and stored last.
        const Vec last = sum(width - kLanes);
        for (; c + kLanes < width; c += kLanes) {
          const Vec part = sum(c);
          check.see(part);
          store(target + c, part);
        }
        check.see(last);
        store(target + width - kLanes, last);
      } else {
        for (; c < width; ++c) check.see(splat(target[c] = accumulate ? target[c] + source[c] : source[c]));
      }
    }
    return check;
  }

  FiniteCheck check_keys(const View<Real>& view, KeyRange range, Index width) const {
    FiniteCheck check;
    if (Real* const first = key_row(view, range.first); width > 0 && in_vectors(view, first, width))
      for (int j = 0; j < range.count; ++j)
        for (Index n = 0; n < width / kLanes; ++n) check.see(as_vectors(view, first)(j, n));
    return check;
  }

  // share[query, key] += pairs[key, query]. An axis of stride 0 sums, first within the tile to keep the error small.
  void add_to_pairs(const View<Real>& shares, Index share, KeyRange range, int n, const Vec* pairs) const {
    const Vec total = shares.stride[3] ? Vec{} : sum_of(range.count, [&](Index j) { return pairs[j]; });
    if (shares.stride[3] == 0) pairs = &total, range.count = 1;
    Real* const first = shares.row(share, head_, first_ + n * kLanes) + range.first * shares.stride[3];
    const int rows = std::min(kLanes, count_ - n * kLanes);
    if (shares.stride[2] == 0)
      for (int j = 0; j < range.count; ++j) first[j] += sum_in_every_lane(first_lanes(rows) ? pairs[j] : Vec{})[0];
    else
      for (int lane = 0; lane < rows; ++lane)
        for (int j = 0; j < range.count; ++j) first[lane * shares.stride[2] + j] += pairs[j][lane];
  }

  void zero_keys(const View<Real>& view, KeyRange range, Index width) const {
    for (int j = 0; j < range.count; ++j) std::fill_n(key_row(view, range.first + j), width, Real{0});
  }

  void add_row_sums(const Vec* values, PartialSums& sums) const {
    const Real* each = reinterpret_cast<const Real*>(values);
    double sum = 0;
    for (int i = 0; i < count_; ++i) sum += each[i];
    sums.at(problem_, tile_) += sum;
  }

 private:
  // Whether the rows from `first` on are whole, aligned vectors.
  template <class T>
  static bool in_vectors(const View<T>& view, const Real* first, Index width) {
    return width % kLanes == 0 && view.stride[2] % kLanes == 0 && view.stride[3] == 1 &&
           reinterpret_cast<std::uintptr_t>(first) % sizeof(Vec) == 0;
  }

  template <class T>
  static Matrix<Vec> as_vectors(const View<T>& view, Real* first) {
    return {reinterpret_cast<Vec*>(first), view.stride[2] / kLanes, 1};
  }

  // Of the rows of vector n within the tile.
  ALWAYS_INLINE Mask places(int n) const {
    Mask place = {};
    for (int lane = 0; lane < kLanes; ++lane) place[lane] = lane;
    place += n * kLanes;
    return place < count_ ? place : Mask{} + (count_ - 1);
  }

  template <class T>
  ALWAYS_INLINE T* key_row(const View<T>& view, Index key) const {
    return view.row(batch_, view.grouped ? key_head_ : head_, key);
  }

  Index max_queries() const { return std::max<Index>(std::min<Index>(kQueries, shape_.queries), last_count()); }
  Index last_count() const { return shape_.queries - (tiles(shape_) - 1) * kQueries; }

  // The distance to the next problem, if problems are small enough for it to come soon.
  template <class T>
  Index ahead(const View<T>& view) const {
    if (tiles(shape_) > 1 || shape_.keys > 2 * kQueries) return 0;
    return head_ + 1 < shape_.heads ? view.stride[1] : view.stride[0] - head_ * view.stride[1];
  }

  Shape shape_;
  Options options_;
  Index problem_ = 0, tile_ = 0, batch_ = 0, head_ = 0, key_head_ = 0, first_ = 0;
  int count_ = 0;
};

}  // namespace sparse_attn::TARGET
