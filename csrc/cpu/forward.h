// The forward pass: output, path product and logit penalty from one sweep over the keys.
#pragma once

#include "gate.h"
#include "heads.h"
#include "mask.h"
#include "softmax.h"

namespace sparse_attn::TARGET {

struct ForwardTotals {
  HeadShares paths;
  PartialSums penalty, pairs;
};

template <class Block>
class alignas(64) ForwardWorker {
 public:
  ForwardWorker(const Forward<Real>& call, ForwardTotals& totals)
      : call_(call), shape_(call.shape), totals_(totals), block_(call), mask_(call, block_), dropout_(call.options) {}

  bool finite() const { return finite_.passed(); }

  void run(Index /*round*/, Index item) {
    // Last tiles first: under a causal mask they take longest.
    const Index tiles = Block::tiles(shape_);
    block_.select(item / tiles, tiles - 1 - item % tiles);
    start_rows();
    Index written = 0;  // Words of edges.
    for (Index word = block_.first_word(); word * kKeysPerWord < block_.key_limit(); ++word) {
      const KeyRange keys(word, shape_.keys);
      if (!mask_.evaluate(block_, keys)) continue;
      clear_edges(written, word);
      attend(keys);
      written = word + 1;
    }
    clear_edges(written, ceil_div(shape_.keys, kKeysPerWord));
    finish_rows();
  }

 private:
  void start_rows() {
    load_rows(block_, call_.q, shape_.depth, q_);
    gate_ = Gate(call_.options, gather_one<Vec>(block_.rows(call_.gate_bias, 0), 0));
    for (int n = 0; n < block_.vectors(); ++n) {
      softmax_[n] = RunningSoftmax(call_.options.add_zero_attn);
      penalty_[n] = pairs_[n] = Vec{};
    }
    started_ = false;
  }

  void clear_edges(Index first_word, Index end) const {
    for (int n = 0; call_.edges && first_word < end && n < block_.vectors(); ++n) {
      const LaneRows<std::uint32_t> rows = block_.rows(call_.edges, n);
      for (std::uint32_t* row : rows.row) std::fill(row + rows.start + first_word, row + rows.start + end, 0);
    }
  }

  void attend(KeyRange keys) {
    const int vectors = block_.vectors();
    block_.expect_keys(call_.v, keys, shape_.value_depth);
    multiply(weights_, block_.keys(call_.k, keys, shape_.depth, keys_), q_, keys.count, vectors, shape_.depth);
    Bits edges[Block::kMaxVectors];
    for (int n = 0; n < vectors; ++n) edges[n] = find_edges(n, keys);
    const auto values = block_.keys(call_.v, keys, shape_.value_depth, keys_);
    if (!attend_sparsely(keys, edges, values)) {
      for (int n = 0; n < vectors; ++n) weigh(n, keys, edges[n]);
      multiply(out_, values.transposed(), weights_, shape_.value_depth, vectors, keys.count, started_);
    }
    if (call_.paths_out) {
      const auto paths = block_.keys(call_.paths, keys, shape_.path_columns, keys_);
      multiply(paths_, paths.transposed(), edges_, shape_.path_columns, vectors, keys.count, started_);
    }
    started_ = true;
  }

  // Returns false, having done nothing, unless the edges are few.
  bool attend_sparsely(KeyRange, const Bits*, Matrix<Vec>) { return false; }
  bool attend_sparsely(KeyRange keys, const Bits* edges, Matrix<const Real> values) {
    if (!may_be_sparse_) return false;
    Bits counts = {};
    for (int n = 0; n < block_.vectors(); ++n) counts += popcount(edges[n]);
    // Two limits, so that the output is not turned back and forth.
    sum_by_edge(sum_in_every_lane(to_real(counts))[0] * (by_edge_ ? 10 : 20) <= Real(kKeysPerWord * kLanes * block_.vectors()));
    if (!by_edge_) return false;
    values = edge_sums_.padded(values, keys.count);
    for (int n = 0; n < block_.vectors(); ++n) {
      const Column weights = weights_.column(n);
      FiniteCheck check;  // An overflow may have dropped an edge.
      for (int j = 0; j < keys.count; ++j) check.see(weights[j]);
      finite_.see(check);
      const ReachedKeys reached(in_any_lane(edges[n]));
      if (reached.count == 0) continue;
      const Scores scores(call_.options, weights, mask_.additive(n), keys.count);
      edge_sums_.add(n, edges[n], softmax_[n].add(weights, scores, reached, edges[n], finite_), weights, values);
    }
    return true;
  }

  void sum_by_edge(bool wanted) {
    if (wanted == by_edge_) return;
    (by_edge_ = wanted) ? edge_sums_.take(out_, block_.vectors(), started_) : edge_sums_.give_back(out_, block_.vectors());
  }

  Bits find_edges(int n, KeyRange keys) {
    const Bits allowed = mask_.allowed(n);
    Vec* penalty = call_.penalty ? &penalty_[n] : nullptr;
    Bits edges = gate_.decide(weights_.column(n), block_.coordinates(n), keys, allowed, penalty);
    if (call_.given_edges) edges = gather_one<Bits>(block_.rows(call_.given_edges, n), keys.word());
    if (penalty) pairs_[n] += to_real(popcount(allowed));
    if (call_.edges) scatter_one(block_.rows(call_.edges, n), keys.word(), edges);
    if (call_.paths_out) unpack_edges(edges, keys.count, edges_.column(n));
    return edges;
  }

  // Turns the products into A·w·m.
  void weigh(int n, KeyRange keys, Bits edges) {
    const Options& options = call_.options;
    const Column weights = weights_.column(n);
    const Vec shrink = softmax_[n].add(weights, Scores(options, weights, mask_.additive(n), keys.count), EveryKey{keys.count},
                                       options.normalize_kept ? edges : mask_.allowed(n), finite_);
    if (started_ && any(Bits(shrink != 1))) scale_column(out_.column(n), shape_.value_depth, shrink);
    if (dropout_.active())
      mask_column(weights, keys.count, edges & dropout_.survivors(block_.coordinates(n), keys), dropout_.factor());
    else if (!options.normalize_kept)
      mask_column(weights, keys.count, edges, 1);
  }

  void finish_rows() {
    sum_by_edge(false);
    if (!started_) out_.zero(shape_.value_depth, block_.vectors()), paths_.zero(shape_.path_columns, block_.vectors());
    for (int n = 0; n < block_.vectors(); ++n) {
      const Normalizer normalizer = softmax_[n].finish();
      scale_column(out_.column(n), shape_.value_depth, normalizer.reciprocal);
      const LaneRows<Real> saved = block_.rows(call_.softmax, n);
      scatter_one(saved, 0, normalizer.shift);
      scatter_one(saved, 1, normalizer.reciprocal);
    }
    finite_.see(store_rows(block_, call_.out, shape_.value_depth, out_));
    finite_.see(store_rows(block_, totals_.paths.view(), shape_.path_columns, paths_));
    if (call_.penalty) block_.add_row_sums(penalty_, totals_.penalty), block_.add_row_sums(pairs_, totals_.pairs);
  }

  const Forward<Real>& call_;
  const Shape shape_;
  ForwardTotals& totals_;
  Block block_;
  TileMask<Block> mask_;
  const Dropout dropout_;

  // [column, vector of rows]
  const Panel q_{shape_.depth, block_.max_vectors()};
  const Panel out_{shape_.value_depth, block_.max_vectors()};
  const Panel paths_{shape_.path_columns, block_.max_vectors()};
  // [key, vector of rows]. `weights_` holds the products q·k first.
  const Panel weights_{kKeysPerWord, block_.max_vectors()};
  const Panel edges_{kKeysPerWord, block_.max_vectors()};
  const Panel keys_ = block_.key_panel(std::max({shape_.depth, shape_.value_depth, shape_.path_columns}));

  const bool may_be_sparse_ = call_.options.normalize_kept && !dropout_.active() && shape_.keys > kKeysPerWord;
  const EdgeSums edge_sums_{block_.max_vectors(), may_be_sparse_ ? shape_.value_depth : 0};
  bool by_edge_ = false;  // Whether edge_sums_ holds the output, in the place of out_.

  Gate gate_;
  RunningSoftmax softmax_[Block::kMaxVectors];
  Vec penalty_[Block::kMaxVectors], pairs_[Block::kMaxVectors];
  FiniteCheck finite_;
  bool started_ = false;  // Whether out_ and paths_ hold anything yet.
};

template <class Block>
bool forward(const Forward<Real>& call, int threads) {
  const Shape& shape = call.shape;
  const Index tiles = Block::tiles(shape), summed = call.penalty ? shape.problems() : 0;
  ForwardTotals totals{{call.paths_out, shape, shape.queries}, {summed, tiles}, {summed, tiles}};
  bool finite = run_workers<ForwardWorker<Block>>(threads, 1, Block::groups(shape) * tiles, call, totals);
  finite &= totals.paths.add_up(threads);
  for (Index batch = 0; call.penalty && batch < shape.batch; ++batch) {
    const double pairs = std::max(1.0, totals.pairs.total(batch * shape.heads, shape.heads, 1));
    const Real mean = static_cast<Real>(totals.penalty.total(batch * shape.heads, shape.heads, 1) / pairs);
    *call.pair_count.row(batch, 0, 0) = static_cast<Real>(pairs);
    *call.penalty.row(batch, 0, 0) = mean;
    finite &= std::isfinite(mean);
  }
  return finite;
}

}  // namespace sparse_attn::TARGET
