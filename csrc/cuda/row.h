// One query's row of pairs, from its products to its weights, and back. Bit j of a Keys stands for key j.
#pragma once

#include "../philox.h"
#include "team.h"

namespace sparse_attn::cuda {

using Keys = std::uint64_t;

ALWAYS_INLINE bool has(Keys keys, int j) { return keys >> j & 1; }

template <int N>
class Row {
 public:
  ALWAYS_INLINE Row(const Call& call, const Team<N>& team)
      : call_(call),
        team_(team),
        keys_(static_cast<int>(call.shape.keys)),
        scale_(static_cast<float>(call.scale)),
        gate_scale_(static_cast<float>(call.gate_scale)),
        bias_(call.gate_bias ? team.template at<float>(call.gate_bias) : static_cast<float>(call.fixed_bias)),
        allowed_(find_allowed()) {}

  // `weights` enters as the products, and leaves as A·w·m/Z. `adjacency` gets A.
  ALWAYS_INLINE void forward(Line weights, Line adjacency) const {
    if (call_.row_shares) store_penalty(weights);
    const Keys edges = allowed_ & decide(weights), counted = call_.normalize_kept ? edges : allowed_;
    float top = call_.add_zero_attn ? 0 : -INFINITY;
    for (int j = 0; j < keys_; ++j) {
      weights[j] = has(counted, j) ? score(weights[j], j) : -INFINITY;
      top = max(weights[j], top);
    }
    const float shift = top == -INFINITY ? 0 : top;
    float sum = call_.add_zero_attn ? expf(-shift) : 0;
    for (int j = 0; j < keys_; ++j) sum += weights[j] = expf(weights[j] - shift);
    // An empty row has shift -infinity and reciprocal 1, which gives its dropped edges r = 1.
    const float reciprocal = sum == 0 ? 1 : 1 / sum;
    const Keys read = edges & survivors();
    for (int j = 0; j < keys_; ++j) {
      weights[j] = has(read, j) ? weights[j] * reciprocal * dropout_factor() : 0;
      adjacency[j] = has(edges, j);
    }
    if (!team_.stores) return;
    at<float>(call_.softmax, 0) = top, at<float>(call_.softmax, 1) = reciprocal;
    for (int j = 0; call_.edges && j < keys_; j += kKeysPerWord)
      at<Bits>(call_.edges, j / kKeysPerWord) = static_cast<Bits>(edges >> j);
  }

  // They enter as:  products q·k        weights ⟨dout, v⟩   adjacency ⟨dpaths, paths⟩
  // and leave as:   products dL/d(q·k)  weights A·w·m/Z     adjacency A
  ALWAYS_INLINE void backward(Line products, Line weights, Line adjacency) const {
    const Keys edges = stored_edges(), alive = survivors();
    const float shift = at<float>(call_.softmax, 0), reciprocal = at<float>(call_.softmax, 1);
    const float penalty_weight = call_.penalty_grad ? at<float>(call_.penalty_grad) / at<float>(call_.pair_count) : 0;
    const auto share = [&](int j) { return expf(log_weight(score(products[j], j), shift)) * reciprocal; };

    float out_dot = 0, bias_grad = 0;
    for (int j = 0; j < keys_; ++j) {
      weights[j] = has(alive, j) ? weights[j] * dropout_factor() : 0;
      if (has(edges, j)) out_dot = fma(share(j), weights[j], out_dot);
    }
    for (int j = 0; j < keys_; ++j) {
      const bool kept = has(edges, j), allowed = has(allowed_, j);
      const float part = share(j), logit = products[j] * gate_scale_;
      const PairGradient gradient = call_.normalize_kept ? kept_gradient(kept, part, weights[j], out_dot)
                                                         : all_gradient(allowed, kept, part, weights[j], out_dot);
      const float gate_grad =
          allowed && call_.straight_through ? through_gate(gradient.edge + adjacency[j], gate_exp(products[j])) : 0;
      const float slope = call_.penalty_grad ? penalty_slope(exp_pair(clamp(logit, kLogitLimit))) : 0;
      bias_grad += gate_grad;
      products[j] = allowed ? fma(fma(penalty_weight, slope, gate_grad), gate_scale_, gradient.score * scale_) : 0;
      weights[j] = kept && has(alive, j) ? part * dropout_factor() : 0;
      adjacency[j] = kept;
    }
    if (team_.stores && call_.row_shares) at<float>(call_.row_shares) = bias_grad;
  }

 private:
  template <class T>
  ALWAYS_INLINE T& at(const Tensor& tensor, Index column = 0) const {
    return team_.template at<T>(tensor, column);
  }

  ALWAYS_INLINE bool is_additive() const { return call_.attn_mask && call_.attn_mask.type != Type::kBool; }
  ALWAYS_INLINE float dropout_factor() const { return static_cast<float>(call_.dropout_factor); }
  ALWAYS_INLINE float gate(float product) const { return fma(product, gate_scale_, bias_); }
  ALWAYS_INLINE ExpPair gate_exp(float product) const { return exp_pair(clamp(gate(product), kLogitLimit)); }

  ALWAYS_INLINE float additive(int j) const {
    float value = 0;
    with_floats(call_.attn_mask, team_.offset(call_.attn_mask, team_.lane, j), [&](auto* p) { value = get(p); });
    return value;
  }

  ALWAYS_INLINE float score(float product, int j) const {
    return fma(product, scale_, is_additive() ? additive(j) : 0);
  }

  ALWAYS_INLINE Keys find_allowed() const {
    if (call_.query_mask && !at<std::uint8_t>(call_.query_mask)) return 0;
    const Index visible = team_.lane + call_.query_offset + 1;
    const int count = call_.is_causal && visible < keys_ ? static_cast<int>(visible) : keys_;
    Keys allowed = ~Keys{0} >> (64 - count);
    for (int j = 0; call_.attn_mask && j < count; ++j)
      if (is_additive() ? additive(j) <= float(kForbiddingMask) : !at<std::uint8_t>(call_.attn_mask, j))
        allowed &= ~(Keys{1} << j);
    return allowed;
  }

  // The keys j for which `keeps(u, j)`.
  template <class Keeps>
  ALWAYS_INLINE Keys draw(Bits stream, Keeps keeps) const {
    const philox::Keys seed(*static_cast<const std::uint64_t*>(call_.seed.data));
    Keys kept = 0;
    for (int first = 0; first < keys_; first += 4) {
      Keys counter[4] = {stream + first / 4, Keys(team_.lane + call_.query_offset), Keys(team_.head), Keys(team_.batch)};
      philox::scramble(counter, seed, [](Keys x, Bits factor) { return Keys{Bits(x)} * factor; });
      UNROLL(4)
      for (int n = 0; n < 4; ++n) kept |= Keys{keeps(uniform_from(Bits(counter[n])), first + n)} << (first + n);
    }
    return kept;
  }

  ALWAYS_INLINE Keys decide(Line products) const {
    if (call_.gates == Index(Gates::kSample))
      return draw(philox::kGateStream, [&](float u, int j) { return !is_dropped(u, gate_exp(products[j])); });
    Keys dropped = 0;
    for (int j = 0; call_.gates == Index(Gates::kThreshold) && j < keys_; ++j)
      dropped |= Keys{gate(products[j]) <= 0} << j;
    return ~dropped;
  }

  ALWAYS_INLINE Keys survivors() const {
    const float threshold = static_cast<float>(call_.dropout_threshold);
    return threshold > 0 ? draw(philox::kDropoutStream, [&](float u, int) { return u >= threshold; }) : ~Keys{0};
  }

  ALWAYS_INLINE Keys stored_edges() const {
    Keys edges = call_.edges ? 0 : allowed_;
    for (int j = 0; call_.edges && j < keys_; j += kKeysPerWord)
      edges |= Keys{at<Bits>(call_.edges, j / kKeysPerWord)} << j;
    return edges;
  }

  ALWAYS_INLINE void store_penalty(Line products) const {
    float sum = 0;
    for (int j = 0; j < keys_; ++j) {
      const float logit = products[j] * gate_scale_;
      if (has(allowed_, j)) sum += penalty_term(logit, exp_pair(clamp(logit, kLogitLimit)));
    }
    if (team_.stores) at<float>(call_.row_shares, 0) = sum, at<float>(call_.row_shares, 1) = __popcll(allowed_);
  }

  const Call& call_;
  const Team<N>& team_;
  const int keys_;
  const float scale_, gate_scale_, bias_;
  const Keys allowed_;
};

}  // namespace sparse_attn::cuda
