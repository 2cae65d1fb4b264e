// The steps that are not linear, and their gradients.
#pragma once

#include <cmath>

#include "../exp.h"
#include "tile.h"

namespace sparse_attn::TARGET {

ALWAYS_INLINE Vec sigmoid(Vec x) { return divide(splat(Real(1)), 1 + exp_pair(clamp(x, 87)).down); }

struct Normal {
  Vec below, density;  // Φ(x) and φ(x)
};

// Formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
ALWAYS_INLINE Normal normal(Vec x) {
  const Vec near = clamp(x, 20), density = exp(near * near * Real(-0.5)) * Real(0.3989422804014327);
  const Vec t = divide(splat(Real(1)), fma(abs(near), splat(Real(0.2316419)), splat(Real(1))));
  Vec tail = splat(Real(1.330274429));
  for (const double term : {-1.821255978, 1.781477937, -0.356563782, 0.319381530}) tail = fma(tail, t, splat(Real(term)));
  tail *= t * density;
  return {x > 0 ? 1 - tail : tail, density};
}

// Means over the real columns of a row.
class RowMean {
 public:
  explicit RowMean(Index width) : last_((width - 1) / kLanes), share_(Real(1) / static_cast<Real>(width)) {
    for (int lane = 0; lane < kLanes; ++lane) real_[lane] = last_ * kLanes + lane < width ? -1 : 0;
  }

  template <class Term>
  ALWAYS_INLINE Vec operator()(Term term) const {
    Vec sum = real_ ? term(last_) : Vec{};
    for (Index n = 0; n < last_; ++n) sum += term(n);
    return sum_in_every_lane(sum) * share_;
  }

 private:
  Mask real_ = {};
  Index last_;
  Real share_;
};

// Each loop runs over all rows, since one row's chain of sums is too long for the processor to overlap.
inline void standardise(const Rows& x, Index count, Index width, Real epsilon, const Rows& unit,
                        Real (&scales)[rowwise::kTileRows]) {
  const RowMean mean(width);
  for (Index i = 0; i < count; ++i) {
    const Vec center = mean([&](Index n) { return x(i, n); });
    for (Index n = 0; n * kLanes < width; ++n) unit(i, n) = x(i, n) - center;
  }
  for (Index i = 0; i < count; ++i) scales[i] = mean([&](Index n) { return unit(i, n) * unit(i, n); })[0];
  for (Index i = 0; i < count; ++i) scales[i] = 1 / std::sqrt(scales[i] + epsilon);
  for_each_vector(count, width, [&](Index i, Index n) { unit(i, n) *= scales[i]; });
}

// `grad` is that of `unit`, and becomes that of x.
inline void through_standardising(const Rows& grad, Index count, Index width, const Rows& unit, const Real* scales) {
  const RowMean mean(width);
  for (Index i = 0; i < count; ++i) {
    const Vec shift = mean([&](Index n) { return grad(i, n); });
    const Vec stretch = mean([&](Index n) { return grad(i, n) * unit(i, n); });
    for (Index n = 0; n * kLanes < width; ++n) grad(i, n) = (grad(i, n) - fma(unit(i, n), stretch, shift)) * scales[i];
  }
}

}  // namespace sparse_attn::TARGET
