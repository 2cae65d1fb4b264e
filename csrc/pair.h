// The mathematics of one query-key pair, which the CPU and the CUDA kernel share.
//
// Include it after cpu/simd.h or cuda/scalar.h. They define Vec and Mask, as a vector of pairs or as one.
#pragma once

#include "arguments.h"

namespace sparse_attn::TARGET {

constexpr Real kLogitLimit = 60;  // Beyond it a gate is saturated, and its exponential still finite.
constexpr Real kKneeValue = Real(485165195.40979028), kKneeSlope = Real(485165195.40979027);  // e^20 ± e^-20

// Odd multiples of 2^-24: never 0 or 1, and exact in float.
ALWAYS_INLINE Vec uniform_from(Bits word) { return to_real(word >> 8 | 1) * Real(0x1p-24); }

// u < σ(g) is u · (1 + e^-g) < 1. A NaN keeps its edge, so that it reaches the output.
ALWAYS_INLINE Mask is_dropped(Vec uniform, const ExpPair& gate) { return fma(uniform, gate.down, uniform) >= 1; }

// dL/dg from dL/dA, with σ'(g) = 1 / (e^g + 2 + e^-g).
ALWAYS_INLINE Vec through_gate(Vec edge_grad, const ExpPair& gate) { return divide(edge_grad, gate.up + gate.down + 2); }

ALWAYS_INLINE Vec penalty_term(Vec logit, const ExpPair& e) {
  const Vec beyond = max(Vec{}, abs(logit) - Real(kPenaltyKnee));
  return fma(beyond, splat(kKneeSlope), min(splat(kKneeValue), e.up + e.down));
}

ALWAYS_INLINE Vec penalty_slope(const ExpPair& e) { return clamp(e.up - e.down, kKneeSlope); }

// A dropped key may score far above the shift. At e^60, its r is 1 all the same.
ALWAYS_INLINE Vec log_weight(Vec score, Vec shift) { return min(splat(Real(60)), score - shift); }

// What the output's gradient gives to a pair's score, and to its edge.
struct PairGradient {
  Vec score, edge;
};

// `share` is w / Z, `value_dot` is ⟨dout_i, m·v_j⟩, and `out_dot` is ⟨dout_i, out_i⟩.
ALWAYS_INLINE PairGradient kept_gradient(Mask kept, Vec share, Vec value_dot, Vec out_dot) {
  const Vec gain = value_dot - out_dot;
  return {(kept ? share : Vec{}) * gain, divide(share, 1 + (kept ? Vec{} : share)) * gain};
}

ALWAYS_INLINE PairGradient all_gradient(Mask allowed, Mask kept, Vec share, Vec value_dot, Vec out_dot) {
  const Vec counted = allowed ? share : Vec{};
  return {counted * ((kept ? value_dot : Vec{}) - out_dot), counted * value_dot};
}

}  // namespace sparse_attn::TARGET
