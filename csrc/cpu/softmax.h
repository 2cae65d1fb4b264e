// The online softmax of a vector of rows, and its gradient.
#pragma once

#include "exp.h"
#include "sparse.h"

namespace sparse_attn::TARGET {

// weight / denominator = exp(score - shift) · reciprocal. The shift is the largest score in the
// denominator, so a dropped key with a huge score cannot underflow the kept ones.
struct Normalizer {
  Vec shift, reciprocal;
};

// The scores of a vector of rows against a word of keys are product · scale + offset. A soft cap is folded into
// the offsets, with a scale of 0, so that the loops that follow need not know of it.
class Scores {
 public:
  ALWAYS_INLINE Scores(const Options& options, Column products, Column additive, int count)
      : scale(static_cast<Real>(options.scale)), offsets(additive) {
    if (options.softcap > 0) cap(options, products, count);
  }

  // The score's derivative by the product, under a cap.
  Vec slope(int j) const { return slopes_[j]; }

  Real scale;
  Column offsets;

 private:
  NOINLINE void cap(const Options& options, Column products, int count) {
    const Real limit = static_cast<Real>(options.softcap), inward = static_cast<Real>(options.scale / options.softcap);
    for (int j = 0; j < count; ++j) {
      const Vec t = tanh(products[j] * inward);
      capped_[j] = fma(t, splat(limit), offsets[j]);
      slopes_[j] = fma(-t, t, splat(Real(1))) * scale;
    }
    scale = 0, offsets = {capped_, 1};
  }

  Vec capped_[kKeysPerWord], slopes_[kKeysPerWord];
};

class RunningSoftmax {
 public:
  RunningSoftmax() = default;
  explicit RunningSoftmax(bool add_zero_attn)
      : shift_(splat(add_zero_attn ? 0 : -kInfinity)), sum_(splat(Real(add_zero_attn))) {}

  // Replaces the products by the weights of the `counted` pairs, and the others by 0.
  // Returns the factor by which weights handed out earlier must shrink.
  template <class Keys>
  NOINLINE Vec add(Column products, const Scores& scores, const Keys& keys, Bits counted, FiniteCheck& finite) {
    const Column additive = scores.offsets;
    const Real scale = scores.scale;
    const int count = keys.count;
    BitReader is_counted(counted);
    FiniteCheck check;
    Vec top = shift_;
    for (int n = 0; n < count; ++n) {
      const int j = keys[n];
      const Mask counts = std::is_same_v<Keys, EveryKey> ? is_counted.next() : (counted & (Word{1} << j)) != 0;
      const Vec score = fma(products[j], splat(scale), additive[j]);
      check.see(score);
      top = max(products[j] = counts ? score : splat(-kInfinity), top);
    }
    finite.see(check);
    const Vec shift = top == -kInfinity ? Vec{} : top;
    Vec sum = {};
    for (int n = 0; n < count; ++n) sum += products[keys[n]] = exp(products[keys[n]] - shift);
    const Vec shrink = exp(shift_ - shift);
    sum_ = fma(sum_, shrink, sum);
    shift_ = top;
    return shrink;
  }

  // An empty row has shift -infinity and reciprocal 1, which gives its dropped edges r = 1.
  Normalizer finish() const { return {shift_, sum_ == 0 ? splat(Real(1)) : 1 / sum_}; }

 private:
  Vec shift_, sum_;
};

struct SoftmaxBackward {
  Normalizer normalizer;
  Vec out_dot;  // ⟨dout_i, out_i⟩, unless `whole_row`
  Real slope;   // The factor of `score_part`.
  bool whole_row;  // Whether one word holds every key. Its pairs then give that product, and `out` stays unread.

  // `weights` enters as ⟨dout_i, m·v_j⟩ and leaves as A·w/Z. `score_part` gets the score's gradient
  // times `slope`, and `edge_grad` the output's share of dL/dA.
  NOINLINE void run(bool normalize_kept, Column products, const Scores& scores, int count, Bits allowed, Bits edges, Column weights,
           Vec* score_part, Vec* edge_grad) const {
    SoftmaxBackward self = *this;
    const Column additive = scores.offsets;
    const Real scale = scores.scale;
    Vec shares[kKeysPerWord];
    for (int j = 0; j < count; ++j)
      shares[j] = log_weight(fma(products[j], splat(scale), additive[j]), self.normalizer.shift);
    for (int j = 0; j < count; ++j) shares[j] = exp(shares[j]) * self.normalizer.reciprocal;
    if (whole_row) {
      BitReader is_edge(edges);
      for (int j = 0; j < count; ++j) self.out_dot += is_edge.next() ? shares[j] * weights[j] : Vec{};
    }
    BitReader is_edge(edges), is_allowed(allowed);
    for (int j = 0; j < count; ++j) {
      const Mask kept = is_edge.next();
      const PairGradient gradient = normalize_kept
                                        ? kept_gradient(kept, shares[j], weights[j], self.out_dot)
                                        : all_gradient(is_allowed.next(), kept, shares[j], weights[j], self.out_dot);
      weights[j] = kept ? shares[j] : Vec{};
      score_part[j] = gradient.score * self.slope;
      edge_grad[j] = gradient.edge;
    }
  }
};

}  // namespace sparse_attn::TARGET
