// Vectorised exponentials. In float the relative error is about 1e-7; double calls the C library.
#pragma once

#include <cmath>

#include "simd.h"

namespace sparse_attn::TARGET {

// e^x and e^-x.
struct ExpPair {
  Vec up, down;
};

// For |x| <= 88. Where a result would fall below the smallest normal float, it is exactly 0.
ALWAYS_INLINE ExpPair exp_pair(Vec x) {
  if constexpr (kFloat) {
    // x / ln 2 = n + f with |f| <= 1/2. Adding `rounder` leaves n + 127 in the low mantissa bits.
    const Vec log2e = splat(1.44269504f), rounder = splat(12582912.0f + 127.0f);
    const Vec rounded = fma(x, log2e, rounder);
    const Vec f = fma(x, log2e, rounder - rounded), square = f * f;
    // 2^±f = even(f) ± f·odd(f): a minimax fit that is exact at 0.
    const Vec even = fma(fma(splat(9.67151265e-3f), square, splat(0.240222421f)), square, splat(1.0f));
    const Vec odd = fma(fma(splat(1.32647291e-3f), square, splat(5.55073374e-2f)), square, splat(0.693146978f));
    const Bits power = Bits(rounded) << 23;
    return {fma(f, odd, even) * Vec(power), fma(-f, odd, even) * Vec((254u << 23) - power)};
  } else {
    Vec up = {};
    for (int lane = 0; lane < kLanes; ++lane) up[lane] = std::exp(x[lane]);
    return {up, 1 / up};
  }
}

// For x <= 88, down to -infinity.
ALWAYS_INLINE Vec exp(Vec x) { return exp_pair(kFloat ? max(splat(Real(-88)), x) : x).up; }

ALWAYS_INLINE Vec sigmoid(Vec x) { return divide(splat(Real(1)), 1 + exp_pair(clamp(x, 87)).down); }

}  // namespace sparse_attn::TARGET

#include "../pair.h"  // It builds on the above.
