// The backward pass: the gradients of output, path product and logit penalty from one sweep.
#pragma once

#include "gate.h"
#include "heads.h"
#include "mask.h"
#include "schedule.h"
#include "softmax.h"

namespace sparse_attn::TARGET {

struct BackwardTotals {
  HeadShares paths_grad;
  PartialSums bias_grad;
};

template <class Block>
class alignas(64) BackwardWorker {
 public:
  BackwardWorker(const Backward<Real>& call, BackwardTotals& totals, bool whole_tasks)
      : call_(call), shape_(call.shape), totals_(totals), block_(call), mask_(call, block_), dropout_(call.options),
        whole_tasks_(whole_tasks) {}

  bool finite() const { return finite_.passed(); }

  void run(Index round, Index item) {
    if (!whole_tasks_) return sweep(round, item);
    for (round = 0; round < schedule_.splits(); ++round)
      for (Index set = 0; set < schedule_.splits(); ++set) sweep(round, item * schedule_.splits() + set);
  }

 private:
  NOINLINE void sweep(Index round, Index item) {
    const Index splits = schedule_.splits(), query_set = item % splits, key_set = (query_set + round) % splits;
    share_ = schedule_.share(item / splits);
    schedule_.for_each_group(item / splits, [&](Index group) {
      for (Index tile = query_set; tile < Block::tiles(shape_); tile += splits) {
        block_.select(group, tile);
        first_visit_ = round == 0 && tile == query_set;
        first_reader_ = first_visit_ && group % shape_.group == 0;
        start_rows(round > 0);
        const Index first = first_visit_ ? 0 : block_.first_word(), limit = first_visit_ ? shape_.keys : block_.key_limit();
        for (Index word = first + (key_set + splits - first % splits) % splits; word * kKeysPerWord < limit; word += splits)
          visit(KeyRange(word, shape_.keys));
        finish_rows();
      }
      if constexpr (!Block::kAlwaysWritesKeys)
        for (Index word = key_set; word * kKeysPerWord < shape_.keys; word += splits) check_keys(KeyRange(word, shape_.keys));
    });
  }

  void start_rows(bool resume) {
    load_rows(block_, call_.q, shape_.depth, q_);
    load_rows(block_, call_.out_grad, shape_.value_depth, out_grad_);
    q_by_row_ = block_.by_row(call_.q, shape_.depth, q_, q_copy_);
    out_grad_by_row_ = block_.by_row(call_.out_grad, shape_.value_depth, out_grad_, out_grad_copy_);
    if (path_columns_ > 0) {
      load_rows(block_, call_.paths_out_grad, path_columns_, paths_grad_);
      paths_grad_by_row_ = block_.by_row(call_.paths_out_grad, path_columns_, paths_grad_, paths_grad_copy_);
    }
    gate_ = Gate(call_.options, gather_one<Vec>(block_.rows(call_.gate_bias, 0), 0));
    penalty_weight_ = call_.penalty_grad ? gather_one<Vec>(block_.rows(call_.penalty_grad, 0), 0) /
                                               gather_one<Vec>(block_.rows(call_.pair_count, 0), 0)
                                         : Vec{};
    load_softmax();
    if ((started_ = resume)) load_rows(block_, call_.q_grad, shape_.depth, q_grad_);
  }

  void load_softmax() {
    const Panel& out = q_grad_;  // Free until the first word of keys.
    const bool whole_row = shape_.keys <= kKeysPerWord;
    const Index width = whole_row ? 0 : shape_.value_depth;
    load_rows(block_, call_.out, width, out);
    for (int n = 0; n < block_.vectors(); ++n) {
      // Summed as `multiply` sums ⟨dout, v⟩, so that the two cancel exactly in a row with one edge.
      Vec out_dot = {};
      for (Index c = 0; c < width; ++c) out_dot = fma(out(c, n), out_grad_(c, n), out_dot);
      const LaneRows<const Real> saved = block_.rows(call_.softmax, n);
      const Normalizer normalizer = {gather_one<Vec>(saved, 0), gather_one<Vec>(saved, 1)};
      softmax_[n] = {normalizer, out_dot, reads_score_grad_ ? 1 : static_cast<Real>(call_.options.scale), whole_row};
      bias_grad_[n] = Vec{};
    }
  }

  void visit(KeyRange keys) {
    [[maybe_unused]] const bool allowed = mask_.evaluate(block_, keys);
    if constexpr (!Block::kAlwaysWritesKeys) {
      if (!allowed && first_reader_) {
        block_.zero_keys(call_.k_grad, keys, shape_.depth);
        block_.zero_keys(call_.v_grad, keys, shape_.value_depth);
      }
      if (!allowed && first_visit_ && path_columns_ > 0) block_.zero_keys(totals_.paths_grad.view(), keys, path_columns_);
      if (!allowed) return;
    }
    const int vectors = block_.vectors();
    const auto values = block_.keys(call_.v, keys, shape_.value_depth, keys_);
    multiply(weights_, values, out_grad_, keys.count, vectors, shape_.value_depth);
    if (path_columns_ > 0 && straight_through_) {
      const auto paths = block_.keys(call_.paths, keys, path_columns_, keys_);
      multiply(edges_, paths, paths_grad_, keys.count, vectors, path_columns_);
    }
    const auto k = block_.keys(call_.k, keys, shape_.depth, keys_);
    multiply(products_, k, q_, keys.count, vectors, shape_.depth);

    for (int n = 0; n < vectors; ++n) differentiate(n, keys);

    multiply(q_grad_, k.transposed(), products_, shape_.depth, vectors, keys.count, started_);
    started_ = true;
    add_to_keys(call_.k_grad, keys, shape_.depth, products_, q_by_row_);
    add_to_keys(call_.v_grad, keys, shape_.value_depth, weights_, out_grad_by_row_);
    add_to_keys(totals_.paths_grad.view(), keys, path_columns_, edges_, paths_grad_by_row_);
  }

  // Column n enters as:  products_ q·k        weights_ ⟨dout, v⟩   edges_ ⟨dpaths, paths⟩
  // and leaves as:       products_ dL/d(q·k)  weights_ A·w·m/Z     edges_ A
  void differentiate(int n, KeyRange keys) {
    const Column products = products_.column(n), weights = weights_.column(n);
    const int count = keys.count;
    const Bits allowed = mask_.allowed(n);
    const Bits edges = call_.given_edges ? gather_one<Bits>(block_.rows(call_.given_edges, n), keys.word())
                                         : gate_.decide(products, block_.coordinates(n), keys, allowed, nullptr);
    const Bits survivors = dropout_.active() ? dropout_.survivors(block_.coordinates(n), keys) : Bits{};

    Vec score_part[kKeysPerWord], edge_grad[kKeysPerWord];
    if (dropout_.active()) mask_column(weights, count, survivors, dropout_.factor());
    const Scores scores(call_.options, products, mask_.additive(n), count);
    softmax_[n].run(call_.options.normalize_kept, products, scores, count, allowed, edges, weights, score_part, edge_grad);
    if (reads_score_grad_) pass_on_score_grad(n, keys, scores, score_part);
    if (dropout_.active()) mask_column(weights, count, survivors, dropout_.factor());

    if (path_columns_ > 0) {
      for (int j = 0; straight_through_ && j < count; ++j) edge_grad[j] += edges_(j, n);
      unpack_edges(edges, count, edges_.column(n));
    }
    if (straight_through_ || call_.penalty_grad)
      bias_grad_[n] += gate_.backward(products, count, allowed, score_part, edge_grad, penalty_weight_);
    else
      for (int j = 0; j < count; ++j) products[j] = score_part[j];
  }

  // Hands the scores' gradients to the mask, and turns them into those of the products.
  void pass_on_score_grad(int n, KeyRange keys, const Scores& scores, Vec* grads) {
    if constexpr (!Block::kAlwaysWritesKeys)
      if (call_.mask_grad) block_.add_to_pairs(call_.mask_grad, share_, keys, n, grads);
    for (int j = 0; j < keys.count; ++j) {
      finite_.see(grads[j]);
      grads[j] *= call_.options.softcap > 0 ? scores.slope(j) : splat(scores.scale);
    }
  }

  void add_to_keys(const View<Real>& view, KeyRange keys, Index width, const Panel& pairs, Matrix<Vec> by_row) {
    const bool written = !(view.grouped ? first_reader_ : first_visit_);
    if (width > 0) finite_.see(block_.add_to_keys(view, keys, width, pairs, by_row, keys_, written));
  }

  // A sum that is not finite stays so, and so needs checking only after its last term.
  void check_keys(KeyRange keys) {
    finite_.see(block_.check_keys(call_.k_grad, keys, shape_.depth));
    finite_.see(block_.check_keys(call_.v_grad, keys, shape_.value_depth));
    finite_.see(block_.check_keys(totals_.paths_grad.view(), keys, path_columns_));
  }

  void finish_rows() {
    if (!started_) q_grad_.zero(shape_.depth, block_.vectors());
    finite_.see(store_rows(block_, call_.q_grad, shape_.depth, q_grad_));
    if (call_.gate_bias_grad) block_.add_row_sums(bias_grad_, totals_.bias_grad);
  }

  const Backward<Real>& call_;
  const Shape shape_;
  BackwardTotals& totals_;
  Block block_;
  TileMask<Block> mask_;
  const Dropout dropout_;
  const bool whole_tasks_;  // Whether an item is a task, with all its rounds.
  const Schedule<Block> schedule_{call_};
  const bool reads_score_grad_ = call_.mask_grad || call_.options.softcap > 0;
  const Index path_columns_ = call_.paths_out_grad ? shape_.path_columns : 0;
  const bool straight_through_ = call_.options.straight_through && call_.options.gates != Gates::kOpen;

  // [column, vector of rows]
  const Panel q_{shape_.depth, block_.max_vectors()};
  const Panel q_grad_{std::max(shape_.depth, shape_.value_depth), block_.max_vectors()};
  const Panel out_grad_{shape_.value_depth, block_.max_vectors()};
  const Panel paths_grad_{path_columns_, block_.max_vectors()};
  // [row, column]
  const Panel q_copy_ = block_.by_row_panel(shape_.depth);
  const Panel out_grad_copy_ = block_.by_row_panel(shape_.value_depth);
  const Panel paths_grad_copy_ = block_.by_row_panel(path_columns_);
  Matrix<Vec> q_by_row_ = {}, out_grad_by_row_ = {}, paths_grad_by_row_ = {};
  // [key, vector of rows]
  const Panel products_{kKeysPerWord, block_.max_vectors()};
  const Panel weights_{kKeysPerWord, block_.max_vectors()};
  const Panel edges_{kKeysPerWord, block_.max_vectors()};
  const Panel keys_ = block_.key_panel(std::max({shape_.depth, shape_.value_depth, path_columns_}));

  Gate gate_;
  SoftmaxBackward softmax_[Block::kMaxVectors];
  Vec bias_grad_[Block::kMaxVectors], penalty_weight_;
  FiniteCheck finite_;
  Index share_ = 0;            // Of the mask's gradient.
  bool started_ = false;       // Whether q_grad_ holds anything yet.
  bool first_visit_ = false;   // Whether this head has yet to write its gradients of these keys.
  bool first_reader_ = false;  // Whether every head of its group has.
};

template <class Block>
bool backward(const Backward<Real>& call, int threads) {
  const Shape& shape = call.shape;
  const Schedule<Block> schedule(call);
  // Where the tasks deal out evenly, a thread keeps its own in its cache, and waits for no other thread.
  // Every sum has the same order either way.
  const bool whole_tasks = schedule.tasks() % threads == 0;
  const Index splits = whole_tasks ? 1 : schedule.splits(), summed = call.gate_bias_grad ? shape.problems() : 0;
  BackwardTotals totals{{call.paths_grad, shape, shape.keys}, {summed, Block::tiles(shape)}};
  bool finite = run_workers<BackwardWorker<Block>>(threads, splits, schedule.tasks() * splits, call, totals, whole_tasks);
  finite &= totals.paths_grad.add_up(threads);
  for (Index head = 0; call.gate_bias_grad && head < shape.heads; ++head) {
    const Real sum = static_cast<Real>(totals.bias_grad.total(head, shape.batch, shape.heads));
    *call.gate_bias_grad.row(0, head, 0) = sum;
    finite &= std::isfinite(sum);
  }
  return finite;
}

}  // namespace sparse_attn::TARGET
