// A block's attention, on activations that are already in the lanes. Its gates and softmax are the operator's.
#pragma once

#include "../gate.h"
#include "../mask.h"
#include "../softmax.h"
#include "../tiny.h"
#include "arguments.h"
#include "layers.h"

namespace sparse_attn::TARGET {

// The batch entries in the lanes, and the masks of one of their heads.
class Group {
 public:
  explicit Group(const Inputs<Real>& inputs) : inputs_(inputs), head_(one_head(inputs)) {}

  const TinyBlock& block() const { return block_; }
  void select(Index group) { block_.select(group, 0), masked_head_ = -1; }

  NOINLINE const TileMask<TinyBlock>& mask(Index head) {
    if (head == masked_head_) return mask_;
    if (inputs_.bool_mask) head_.bool_mask.data = inputs_.bool_mask.row(0, head, 0);
    if (inputs_.additive_mask) head_.additive_mask.data = inputs_.additive_mask.row(0, head, 0);
    mask_.evaluate(block_, KeyRange(0, inputs_.shape.keys));
    masked_head_ = head;
    return mask_;
  }

 private:
  static Inputs<Real> one_head(Inputs<Real> inputs) {
    inputs.shape.heads = 1;
    return inputs;
  }

  const Inputs<Real>& inputs_;
  Inputs<Real> head_;
  TinyBlock block_{head_};
  TileMask<TinyBlock> mask_{head_, block_};
  Index masked_head_ = -1;
};

// `projected` has the rows of q, k and v. Paths are [column, key], and grow by what arrives along the edges.
class Attention {
 public:
  Attention(const Shape& shape, const Options& options, const Real* parameters, Index bias_place)
      : shape_(shape), options_(options), gate_bias_(parameters + bias_place), bias_place_(bias_place) {}

  // Returns the logit penalty, if it is `penalised`.
  NOINLINE Vec forward(Group& group, const Tokens& projected, const Tokens& out, const Tokens& paths,
                                        bool penalised, FiniteCheck& finite) {
    const Index depth = shape_.depth, queries = shape_.queries;
    copy(paths, paths_, shape_.keys);
    Vec penalty = {}, pairs = {};
    for (Index head = 0; head < shape_.heads; ++head) {
      const TileMask<TinyBlock>& mask = group.mask(head);
      const Gate gate(options_, splat(gate_bias_[head]));
      finite.see(clamp(splat(gate_bias_[head]), 1));  // It may be infinite, but not NaN.
      multiply(weights_, part(projected, 1, head).transposed(), part(projected, 0, head), keys_.count, queries, depth);
      for (int n = 0; n < queries; ++n) {
        const Column weights = weights_.column(n);
        Coordinates place = group.block().coordinates(n);
        place.head = splat_bits(static_cast<Word>(head));
        const Bits allowed = mask.allowed(n), edges = gate.decide(weights, place, keys_, allowed, penalised ? &penalty : nullptr);
        pairs += to_real(popcount(allowed));
        RunningSoftmax softmax(options_.add_zero_attn);
        softmax.add(weights, Scores(options_, weights, mask.additive(n), keys_.count), EveryKey{keys_.count},
                    options_.normalize_kept ? edges : allowed, finite);
        const Row& row = this->row(head, n) = {softmax.finish(), edges};
        if (!options_.normalize_kept) mask_column(weights, keys_.count, edges, 1);
        scale_column(weights, keys_.count, row.normalizer.reciprocal);
        unpack_edges(edges, keys_.count, edges_.column(n));
      }
      multiply(out.from(head * depth, 0), part(projected, 2, head), weights_, depth, queries, keys_.count);
      multiply(paths, Tokens(paths_), edges_, shape_.path_columns, queries, keys_.count, true);
    }
    pairs_ = max(pairs, splat(Real(1)));
    return penalty / pairs_;
  }

  // `paths_grad` enters as that of the paths after this block, and leaves as that of those before it.
  NOINLINE void backward(Group& group, const Tokens& projected, const Tokens& projected_grad,
                                          const Tokens& out_grad, const Tokens& paths_grad, Vec penalty_grad) const {
    const Index depth = shape_.depth, queries = shape_.queries, columns = shape_.path_columns;
    const int count = keys_.count;
    const Vec penalty_weight = penalty_grad / pairs_;
    copy(paths_grad, arriving_grad_, queries);
    for (Index head = 0; head < shape_.heads; ++head) {
      const TileMask<TinyBlock>& mask = group.mask(head);
      const Gate gate(options_, splat(gate_bias_[head]));
      const Tokens q = part(projected, 0, head), k = part(projected, 1, head), dout = out_grad.from(head * depth, 0);
      multiply(products_, k.transposed(), q, count, queries, depth);
      multiply(weights_, part(projected, 2, head).transposed(), dout, count, queries, depth);
      multiply(edges_, paths_.transposed(), arriving_grad_, count, queries, columns);
      for (int n = 0; n < queries; ++n) {
        const Row& row = this->row(head, n);
        const Column products = products_.column(n);
        const Bits allowed = mask.allowed(n);
        Vec score_part[kKeysPerWord], edge_grad[kKeysPerWord];
        const SoftmaxBackward softmax = {row.normalizer, Vec{}, static_cast<Real>(options_.scale), true};
        softmax.run(options_.normalize_kept, products, Scores(options_, products, mask.additive(n), count), count, allowed,
                    row.edges, weights_.column(n), score_part, edge_grad);
        for (int j = 0; j < count; ++j) edge_grad[j] += edges_(j, n);
        unpack_edges(row.edges, count, edges_.column(n));
        bias_grad_[head] += gate.backward(products, count, allowed, score_part, edge_grad, penalty_weight);
      }
      multiply(part(projected_grad, 0, head), k, products_, depth, queries, count);
      multiply(part(projected_grad, 1, head), q, products_.transposed(), depth, count, queries);
      multiply(part(projected_grad, 2, head), dout, weights_.transposed(), depth, count, queries);
      multiply(paths_grad, Tokens(arriving_grad_), edges_.transposed(), columns, count, queries, true);
    }
  }

  void clear() const { bias_grad_.clear(); }
  void write(Real* gradients) const { bias_grad_.write(gradients + bias_place_); }

 private:
  struct Row {
    Normalizer normalizer;
    Bits edges;
  };

  Row& row(Index head, int query) const { return rows_[static_cast<std::size_t>(head * shape_.queries + query)]; }
  Tokens part(const Tokens& projected, int which, Index head) const {
    return projected.from((which * shape_.heads + head) * shape_.depth, 0);
  }
  void copy(const Tokens& source, const Tokens& target, Index tokens) const {
    for (Index c = 0; c < shape_.path_columns; ++c) std::copy_n(&source(c, 0), tokens, &target(c, 0));
  }

  Vec pairs_ = {};
  Shape shape_;
  Options options_;
  const Real* gate_bias_;
  Index bias_place_;
  KeyRange keys_{0, shape_.keys};
  std::unique_ptr<Row[]> rows_{new Row[static_cast<std::size_t>(shape_.heads * shape_.queries)]};
  Panel products_{shape_.keys, shape_.queries}, weights_{shape_.keys, shape_.queries}, edges_{shape_.keys, shape_.queries};
  Panel paths_{shape_.path_columns, shape_.keys}, arriving_grad_{shape_.path_columns, shape_.queries};
  LaneSums bias_grad_{shape_.heads};
};

}  // namespace sparse_attn::TARGET
