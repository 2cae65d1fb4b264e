// Inference for a tile of queries. It keeps the tile's products, so it knows each row's best and all the edges
// before it touches a value.
#pragma once

#include "../mask.h"
#include "../tiled.h"
#include "row.h"

namespace sparse_attn::TARGET {

class alignas(64) PrefillWorker {
 public:
  explicit PrefillWorker(const Forward<Real>& call) : call_(call), shape_(call.shape), block_(call), mask_(call, block_), list_(call) {}

  static Index items(const Shape& shape) { return shape.problems() * TiledBlock::tiles(shape); }
  bool finite() const { return finite_.passed(); }

  void run(Index /*round*/, Index item) {
    // Last tiles first: under a causal mask they take longest.
    const Index tiles = TiledBlock::tiles(shape_), problem = item / tiles, tile = tiles - 1 - item % tiles;
    block_.select(problem, tile);
    first_word_ = block_.first_word();
    end_word_ = ceil_div(block_.key_limit(), kKeysPerWord);
    const Index words = multiply_keys(), edges = find_edges();
    if (EdgeList::can_read(call_) && edges * kPairsPerEdge <= words * kKeysPerWord * kLanes * block_.vectors()) {
      const Index first = tile * TiledBlock::kQueries;
      attend_by_edge(problem, first, tile + 1 < tiles ? TiledBlock::kQueries : shape_.queries - first);
    } else {
      attend_by_matrix();
    }
  }

 private:
  static constexpr Index kPairsPerEdge = 5;  // As many as a matrix product takes in the time of one listed edge.
  static constexpr Index kWordsPerRun = kKeysPerRun / kKeysPerWord;

  Matrix<Vec> products(Index word) const { return products_.from((word - first_word_) * kKeysPerWord, 0); }
  // First the allowed pairs, and then the edges.
  Bits& bits(Index word, int n) { return bits_[static_cast<std::size_t>(n * words_ + word)]; }

  // Returns the number of words in which any pair is allowed.
  Index multiply_keys() {
    const int vectors = block_.vectors();
    load_rows(block_, call_.q, shape_.depth, q_);
    std::fill_n(best_, vectors, splat(-kInfinity));
    Index words = 0;
    for (Index word = first_word_; word < end_word_; ++word) {
      const KeyRange keys(word, shape_.keys);
      const bool any_allowed = mask_.evaluate(block_, keys);
      for (int n = 0; n < vectors; ++n) bits(word, n) = mask_.allowed(n);
      if (!any_allowed) continue;
      multiply(products(word), block_.keys(call_.k, keys, shape_.depth, keys_), q_, keys.count, vectors, shape_.depth);
      for (int n = 0; call_.options.relative && n < vectors; ++n) raise_best(products(word).column(n), keys.count, bits(word, n), best_[n]);
      ++words;
    }
    return words;
  }

  static void raise_best(Column products, int count, Bits allowed, Vec& best) {
    Vec tops[4] = {best, best, best, best};
    if (count == kKeysPerWord && is_whole(allowed, count)) {
      for (int j = 0; j < kKeysPerWord; j += 4)
        for (int c = 0; c < 4; ++c) tops[c] = max(products[j + c], tops[c]);
    } else {
      BitReader is_allowed(allowed);
      for (int j = 0; j < count; ++j) tops[0] = max(is_allowed.next() ? products[j] : best, tops[0]);
    }
    best = max(max(tops[0], tops[1]), max(tops[2], tops[3]));
  }

  // Returns their number.
  Index find_edges() {
    const Real scale = static_cast<Real>(call_.options.gate_scale);
    const Vec bias = gather_one<Vec>(block_.rows(call_.gate_bias, 0), 0);
    Bits counts = {};
    for (Index word = first_word_; word < end_word_; ++word) {
      const int count = KeyRange(word, shape_.keys).count;
      for (int n = 0; n < block_.vectors(); ++n) {
        if (!any(bits(word, n))) continue;
        const Column column = products(word).column(n);
        const Vec origin = call_.options.relative ? best_[n] : Vec{};
        Bits dropped = {};
        FiniteCheck check;  // An overflow may drop an edge.
        for (int j = count - 1; j >= 0; --j) {
          check.see(column[j]);
          dropped = dropped + dropped - Bits((column[j] - origin) * scale <= -bias);
        }
        finite_.see(check);
        counts += popcount(bits(word, n) &= ~dropped);
      }
    }
    for (int n = 0; call_.edges && n < block_.vectors(); ++n) {
      const LaneRows<std::uint32_t> rows = block_.rows(call_.edges, n);
      for (Index word = 0; word < words_; ++word) scatter_one(rows, word, word >= first_word_ && word < end_word_ ? bits(word, n) : Bits{});
    }
    Index total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += static_cast<Index>(counts[lane]);
    return total;
  }

  void attend_by_edge(Index problem, Index first, Index rows) {
    const Matrix<Real> scalars = products_.scalars();
    for (int row = 0; row < rows; ++row) {
      Index count = 0;
      // Two words at a time, since the end of each loop over bits is a wrong guess for the processor.
      for (Index word = first_word_; word < end_word_; word += 2) {
        std::uint64_t edges = static_cast<std::uint32_t>(bits(word, row / kLanes)[row % kLanes]);
        if (word + 1 < end_word_) edges |= std::uint64_t{bits(word + 1, row / kLanes)[row % kLanes]} << kKeysPerWord;
        for (; edges; edges &= edges - 1) {
          const Index key = word * kKeysPerWord + __builtin_ctzll(edges);
          list_.add(count, key, scalars(key - first_word_ * kKeysPerWord, row));
        }
      }
      finite_.see(list_.attend(problem / shape_.heads, problem % shape_.heads, first + row, count));
    }
  }

  void attend_by_matrix() {
    const int vectors = block_.vectors();
    Vec shifts[TiledBlock::kMaxVectors], sums[TiledBlock::kMaxVectors] = {};
    find_scores(shifts);
    out_.zero(shape_.value_depth, vectors);
    for (Index word = first_word_, end; word < end_word_; word = end) {
      end = std::min(end_word_, (word / kWordsPerRun + 1) * kWordsPerRun);
      while (word < end && !has_edges(word)) ++word;
      Index last = end;
      while (last > word && !has_edges(last - 1)) --last;
      if (word == last) continue;
      KeyRange keys(word, shape_.keys);
      keys.count = static_cast<int>(std::min(shape_.keys, last * kKeysPerWord) - keys.first);
      const Matrix<Vec> weights = products(word);
      for (int j = 0; j < keys.count; ++j)
        for (int n = 0; n < vectors; ++n) sums[n] += weights(j, n) = exp(weights(j, n) - shifts[n]);
      multiply(out_, block_.keys(call_.v, keys, shape_.value_depth, keys_).transposed(), weights, shape_.value_depth, vectors, keys.count, true);
    }
    for (int n = 0; n < vectors; ++n) {
      const Vec reciprocal = reciprocal_of(call_.options, sums[n], shifts[n]);
      scale_column(out_.column(n), shape_.value_depth, reciprocal);
      scatter_one(block_.rows(call_.softmax, n), 0, shifts[n]);
      scatter_one(block_.rows(call_.softmax, n), 1, reciprocal);
    }
    finite_.see(store_rows(block_, call_.out, shape_.value_depth, out_));
  }

  // Turns the products into scores, which are -infinity without an edge.
  void find_scores(Vec* shifts) {
    const Options options = call_.options;
    std::fill_n(shifts, block_.vectors(), splat(-kInfinity));
    for (Index word = first_word_; word < end_word_; ++word) {
      const KeyRange keys(word, shape_.keys);
      if (call_.additive_mask && has_edges(word)) mask_.evaluate(block_, keys);
      for (int n = 0; n < block_.vectors(); ++n) {
        const Column scores = products(word).column(n), additive = mask_.additive(n);
        if (!any(bits(word, n))) {
          for (int j = 0; j < keys.count; ++j) scores[j] = splat(-kInfinity);
          continue;
        }
        BitReader is_edge(bits(word, n));
        FiniteCheck check;
        Vec top = shifts[n];
        for (int j = 0; j < keys.count; ++j) {
          const Vec score = score_of(options, scores[j], additive[j]);
          check.see(score);
          top = max(scores[j] = is_edge.next() ? score : splat(-kInfinity), top);
        }
        finite_.see(check);
        shifts[n] = top;
      }
    }
    for (int n = 0; n < block_.vectors(); ++n) shifts[n] = shift_of(options, shifts[n]);
  }

  bool has_edges(Index word) {
    Bits somewhere = {};
    for (int n = 0; n < block_.vectors(); ++n) somewhere |= bits(word, n);
    return any(somewhere);
  }

  const Forward<Real>& call_;
  const Shape shape_;
  TiledBlock block_;
  TileMask<TiledBlock> mask_;
  const EdgeList list_;

  const Index words_ = ceil_div(shape_.keys, kKeysPerWord);
  // [column, vector of rows]
  const Panel q_{shape_.depth, block_.max_vectors()}, out_{shape_.value_depth, block_.max_vectors()};
  // [key, vector of rows], from the tile's first word on.
  const Panel products_{shape_.keys, block_.max_vectors()};
  const Panel keys_{kKeysPerRun, ceil_div(std::max(shape_.depth, shape_.value_depth), kLanes)};
  const std::unique_ptr<Bits[]> bits_{new Bits[static_cast<std::size_t>(words_ * block_.max_vectors())]};

  Index first_word_ = 0, end_word_ = 0;
  Vec best_[TiledBlock::kMaxVectors];
  FiniteCheck finite_;
};

}  // namespace sparse_attn::TARGET
