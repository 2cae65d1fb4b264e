// The gates of a vector of rows: their edges, the logit penalty, and the gradients of both.
#pragma once

#include "exp.h"
#include "random.h"

namespace sparse_attn::TARGET {

// One exponential of the logit l, clamped at kLogitLimit, serves both the penalty and the gate, since
// e^g = e^l · e^bias. The clamp only touches saturated gates while the bias is within kSharedBiasLimit.
constexpr Real kSharedBiasLimit = 20;
constexpr Real kMildLogit = 19;  // Safely short of the penalty's knee.

class Gate {
 public:
  Gate() = default;

  Gate(const Options& options, Vec bias)
      : bias_(bias),
        bias_exp_(exp_pair(clamp(bias, kSharedBiasLimit))),
        large_bias_(abs(bias) > kSharedBiasLimit),
        seed_(options.seed),
        scale_(static_cast<Real>(options.gate_scale)),
        gates_(options.gates),
        straight_through_(options.straight_through && options.gates != Gates::kOpen),
        any_large_bias_(any(Bits(large_bias_))) {}

  // Returns the edges among the `allowed` pairs. If `penalty` is given, adds those pairs' terms to it.
  Bits decide(Column products, const Coordinates& rows, KeyRange keys, Bits allowed, Vec* penalty) const {
    if (gates_ == Gates::kSample) {
      Vec uniforms[kKeysPerWord];
      draw_uniforms(seed_, philox::kGateStream, rows, keys, uniforms);
      if (Bits edges; is_whole(allowed, keys.count) && sample_mildly(products, keys.count, uniforms, penalty, edges)) return edges;
      return penalty ? sample<true>(products, keys.count, uniforms, allowed, penalty)
                     : sample<false>(products, keys.count, uniforms, allowed, penalty);
    }
    if (penalty) add_penalty(products, keys.count, allowed, *penalty);
    if (gates_ == Gates::kOpen) return allowed;
    Bits dropped = {};
    for (int j = keys.count - 1; j >= 0; --j) dropped = (dropped << 1) - Bits(products[j] * scale_ + bias_ <= 0);
    return allowed & ~dropped;
  }

  void add_penalty(Column products, int count, Bits allowed, Vec& penalty) const {
    BitReader is_allowed(allowed);
    Vec sum = {};
    for (int j = 0; j < count; ++j) {
      const Vec logit = products[j] * scale_;
      sum += is_allowed.next() ? penalty_term(logit, exp_pair(clamp(logit, kLogitLimit))) : Vec{};
    }
    penalty += sum;
  }

  // Replaces each product by its gradient: `score_part`, which came through the softmax, plus the part
  // through the logit. `edge_grad` is dL/dA. Returns each row's gradient of the bias.
  Vec backward(Column products, int count, Bits allowed, const Vec* score_part, const Vec* edge_grad,
               Vec penalty_weight) const {
    if (Vec bias_grad; straight_through_ && is_whole(allowed, count) &&
                       differentiate_mildly(products, count, score_part, edge_grad, penalty_weight, bias_grad))
      return bias_grad;
    return straight_through_ ? differentiate<true>(products, count, allowed, score_part, edge_grad, penalty_weight)
                             : differentiate<false>(products, count, allowed, score_part, edge_grad, penalty_weight);
  }

 private:
  // The usual case of `sample`, to the same bits: every pair is allowed, and no logit needs a clamp or reaches
  // the knee. It returns false, having changed nothing, if one does.
  NOINLINE bool sample_mildly(Column products, int count, const Vec* uniforms, Vec* penalty, Bits& edges) const {
    if (any_large_bias_) return false;
    const Real scale = scale_;
    const Vec bias_down = bias_exp_.down;
    Vec largest = {}, sum = {}, terms[kKeysPerWord], downs[kKeysPerWord];
    for (int j = 0; j < count; ++j) {
      const Vec logit = products[j] * scale;
      const ExpPair e = exp_pair(logit);
      largest = max(abs(logit), largest);
      terms[j] = e.up, downs[j] = e.down;
    }
    if (any(Bits(largest > kMildLogit))) return false;
    Bits dropped = {};
    for (int j = 0; j < count; ++j) sum += terms[j] + downs[j];
    for (int j = count - 1; j >= 0; --j) dropped = dropped + dropped - Bits(is_dropped(uniforms[j], {Vec{}, downs[j] * bias_down}));
    if (penalty) *penalty += sum;
    edges = dropped ^ first_bits(count);
    return true;
  }

  // The same for `differentiate`.
  NOINLINE bool differentiate_mildly(Column products, int count, const Vec* score_part, const Vec* edge_grad,
                                     Vec penalty_weight, Vec& bias_grad) const {
    if (any_large_bias_) return false;
    const Real scale = scale_;
    const ExpPair bias = bias_exp_;
    ExpPair exps[kKeysPerWord];
    Vec largest = {}, sum = {};
    for (int j = 0; j < count; ++j) {
      const Vec logit = products[j] * scale;
      largest = max(abs(logit), largest);
      exps[j] = exp_pair(logit);
    }
    if (any(Bits(largest > kMildLogit))) return false;
    for (int j = 0; j < count; ++j) {
      const ExpPair e = exps[j];
      const Vec gate_grad = through_gate(edge_grad[j], {e.up * bias.up, e.down * bias.down});
      sum += gate_grad;
      products[j] = fma(penalty_weight * (e.up - e.down) + gate_grad, splat(scale), score_part[j]);
    }
    bias_grad = sum;
    return true;
  }

  template <bool StraightThrough>
  NOINLINE Vec differentiate(Column products, int count, Bits allowed, const Vec* score_part, const Vec* edge_grad,
                    Vec penalty_weight) const {
    const Gate self = *this;
    BitReader is_allowed(allowed);
    Vec bias_grad = {};
    ExpPair exps[kKeysPerWord];
    exponentiate(products, count, exps);
    for (int j = 0; j < count; ++j) {
      const Mask counts = is_allowed.next();
      const Vec logit = products[j] * self.scale_;
      const ExpPair e = exps[j];
      Vec logit_grad = counts ? penalty_weight * penalty_slope(e) : Vec{};
      if constexpr (StraightThrough) {
        const Vec gate_grad = counts ? through_gate(edge_grad[j], self.gate_exp(logit, e)) : Vec{};
        bias_grad += gate_grad;
        logit_grad += gate_grad;
      }
      products[j] = fma(logit_grad, splat(self.scale_), score_part[j]);
    }
    return bias_grad;
  }

  // In loops of its own: fused with what follows, the chain of dependent instructions is too long for the
  // processor to overlap enough keys.
  ALWAYS_INLINE void exponentiate(Column products, int count, ExpPair* exps) const {
    const Real scale = scale_;
    for (int j = 0; j < count; ++j) exps[j].up = clamp(products[j] * scale, kLogitLimit);
    for (int j = 0; j < count; ++j) exps[j] = exp_pair(exps[j].up);
  }

  ALWAYS_INLINE ExpPair gate_exp(Vec logit, const ExpPair& logit_exp) const {
    const ExpPair shared = {logit_exp.up * bias_exp_.up, logit_exp.down * bias_exp_.down};
    if (__builtin_expect(!any_large_bias_, 1)) return shared;
    const ExpPair own = exp_pair(clamp(logit + bias_, kLogitLimit));
    return {large_bias_ ? own.up : shared.up, large_bias_ ? own.down : shared.down};
  }

  template <bool Penalty>
  NOINLINE Bits sample(Column products, int count, const Vec* uniforms, Bits allowed, Vec* penalty) const {
    BitReader is_allowed(allowed);
    Bits dropped = {}, bit = splat_bits(1);
    Vec sum = {};
    ExpPair exps[kKeysPerWord];
    exponentiate(products, count, exps);
    for (int j = 0; j < count; ++j, bit += bit) {
      const Vec logit = products[j] * scale_;
      const ExpPair e = exps[j];
      if constexpr (Penalty) sum += is_allowed.next() ? penalty_term(logit, e) : Vec{};
      dropped |= bit & Bits(is_dropped(uniforms[j], gate_exp(logit, e)));
    }
    if constexpr (Penalty) *penalty += sum;
    return allowed & ~dropped;
  }

  Vec bias_;
  ExpPair bias_exp_;
  Mask large_bias_;
  philox::Keys seed_;
  Real scale_;
  Gates gates_;
  bool straight_through_, any_large_bias_;
};

// Writes the edges as zeros and ones, for the path product.
inline void unpack_edges(Bits edges, int count, Column target) {
  BitReader is_edge(edges);
  for (int j = 0; j < count; ++j) target[j] = is_edge.next() ? splat(Real(1)) : Vec{};
}

}  // namespace sparse_attn::TARGET
