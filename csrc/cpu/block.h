// A block is the query rows that one thread works on at a time, as a few vectors with a row in each lane.
//
// forward.h and backward.h are written against two kinds of block, tiled.h and tiny.h, which provide:
//
//   kAlwaysWritesKeys         whether a block is alone in writing the gradients of its keys
//   max_vectors(), vectors()  how many vectors of rows a block can hold, and does hold
//   select(group, tile)       moves to a tile of the queries of a group of problems
//   coordinates(n)            where the rows of vector n lie
//   rows(view, n)             those rows of a tensor
//   advance(lanes, view, n)   turns the rows of an earlier vector into those, which may be cheaper
//   first_word(), key_limit() the word of keys at which the band begins for some row, and the key at which it ends
//   band_bits(n, keys)        the keys that lie in the band of each row of vector n
//   keys(...)                 a range of keys of a tensor, as [key, column]: Reals that the lanes share, or Vecs
//   expect_keys(...)          a hint that they will be wanted soon
//   by_row(...)               the block's rows of a tensor, as the right-hand side for add_to_keys
//   add_to_keys(...)          view[key] += Σ_row pairs[key, row] · rows[row]
//   add_row_sums(...)         adds each problem's rows up
#pragma once

#include <algorithm>
#include <vector>

#include "gemm.h"
#include "transpose.h"

namespace sparse_attn::TARGET {

struct Coordinates {
  Bits batch, head, position;  // The position is the query's index plus query_offset.
};

ALWAYS_INLINE Word first_bits(int count) { return static_cast<Word>((std::uint64_t{1} << count) - 1); }
ALWAYS_INLINE bool is_whole(Bits keys, int count) { return !any(keys ^ first_bits(count)); }

// The keys of one packed word.
struct KeyRange {
  Index first;
  int count;

  KeyRange(Index word, Index keys)
      : first(word * kKeysPerWord), count(static_cast<int>(std::min<Index>(kKeysPerWord, keys - first))) {}
  Index word() const { return first / kKeysPerWord; }
  Word all() const { return first_bits(count); }
};

// The bits below each lane's `count`, which may lie outside 0 to 32.
ALWAYS_INLINE Bits low_bits(Mask count) {
  const Bits whole = splat_bits(0xFFFFFFFFu);
  return count <= 0 ? Bits{} : count >= kKeysPerWord ? whole : (splat_bits(1) << Bits(count & (kKeysPerWord - 1))) - 1;
}

// The keys in the band of the queries `first + rows`, where `rows` lies in 0 to 127.
ALWAYS_INLINE Bits bits_in_band(Band band, Index first, Mask rows, KeyRange keys) {
  const auto near = [&](Index limit) { return rows + static_cast<int>(std::clamp<Index>(first + limit - keys.first, -256, 256)); };
  return low_bits(near(band.most + 1)) & ~low_bits(near(band.least));
}

// A sum for each problem and query tile. Totals add them in a fixed order, whichever threads wrote them.
class PartialSums {
 public:
  PartialSums(Index problems, Index tiles) : tiles_(tiles), sums_(static_cast<std::size_t>(problems * tiles)) {}

  double& at(Index problem, Index tile) { return sums_[static_cast<std::size_t>(problem * tiles_ + tile)]; }

  double total(Index first_problem, Index problems, Index step) {
    double sum = 0;
    for (Index n = 0; n < problems; ++n)
      for (Index tile = 0; tile < tiles_; ++tile) sum += at(first_problem + n * step, tile);
    return sum;
  }

 private:
  Index tiles_;
  std::vector<double> sums_;
};

// target[column, n] is that column of the rows of vector n.
template <class Block, class T>
void load_rows(const Block& block, const View<T>& view, Index width, const Panel& target) {
  if (width == 0) return;
  LaneRows<T> lanes = block.rows(view, 0);
  for (int n = 0; n < block.vectors(); ++n) {
    if (n > 0) block.advance(lanes, view, n);
    gather(lanes, 0, width, target.column(n));
  }
}

template <class Block>
FiniteCheck store_rows(const Block& block, const View<Real>& view, Index width, const Panel& source) {
  FiniteCheck check;
  if (width == 0) return check;
  LaneRows<Real> lanes = block.rows(view, 0);
  for (int n = 0; n < block.vectors(); ++n) {
    if (n > 0) block.advance(lanes, view, n);
    check.see(scatter(lanes, width, source.column(n)));
  }
  return check;
}

}  // namespace sparse_attn::TARGET
