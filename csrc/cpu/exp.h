// Vectorised exponentials. In float the relative error is about 1e-7; double calls the C library.
#pragma once

#include <cmath>

#include "simd.h"

namespace sparse_attn::TARGET {

// e^x and e^-x.
struct ExpPair {
  Vec up, down;
};

// 2^f for |f| <= 1/2, lowest power first: a minimax fit that is exact at 0.
constexpr float kPowerOfTwo[] = {1.0f, 0.693146978f, 0.240222421f, 5.55073374e-2f, 9.67151265e-3f, 1.32647291e-3f};

// For |x| <= 88. Where a result would fall below the smallest normal float, it is exactly 0.
ALWAYS_INLINE ExpPair exp_pair(Vec x) {
  if constexpr (kFloat) {
    // x / ln 2 = n + f with |f| <= 1/2. Adding `rounder` leaves n + 127 in the low mantissa bits.
    const Vec log2e = splat(1.44269504f), rounder = splat(12582912.0f + 127.0f);
    const Vec rounded = fma(x, log2e, rounder);
    const Vec f = fma(x, log2e, rounder - rounded), square = f * f;
    // 2^±f = even(f) ± f·odd(f)
    const Vec even = fma(fma(splat(kPowerOfTwo[4]), square, splat(kPowerOfTwo[2])), square, splat(kPowerOfTwo[0]));
    const Vec odd = fma(fma(splat(kPowerOfTwo[5]), square, splat(kPowerOfTwo[3])), square, splat(kPowerOfTwo[1]));
    const Bits power = Bits(rounded) << 23;
    return {fma(f, odd, even) * Vec(power), fma(-f, odd, even) * Vec((254u << 23) - power)};
  } else {
    Vec up = {};
    for (int lane = 0; lane < kLanes; ++lane) up[lane] = std::exp(x[lane]);
    return {up, 1 / up};
  }
}

// For x <= 88, down to -infinity.
ALWAYS_INLINE Vec exp(Vec x) {
#if defined(X86) && VECTOR_BYTES == 64
  const Vec power = x * 1.44269504f, f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  Vec sum = splat(kPowerOfTwo[5]);
  for (int n = 4; n >= 0; --n) sum = fma(sum, f, splat(kPowerOfTwo[n]));
  return _mm512_scalef_ps(sum, power - f);
#else
  return exp_pair(kFloat ? max(splat(Real(-88)), x) : x).up;
#endif
}

// tanh(x) / x - 1 for |x| <= 5/8, in powers of x²: a minimax fit. There e^x - e^-x would cancel.
constexpr float kTanh[] = {-0.333332839f, 0.133314913f, -0.0537434964f, 0.0206505818f, -0.00571703905f};

ALWAYS_INLINE Vec tanh(Vec x) {
  if constexpr (kFloat) {
    const Vec square = x * x;
    Vec series = splat(kTanh[4]);
    for (int n = 3; n >= 0; --n) series = fma(series, square, splat(kTanh[n]));
    const Vec far = 1 - divide(splat(Real(2)), exp(2 * min(splat(Real(20)), abs(x))) + 1);
    return abs(x) <= Real(0.625) ? fma(series * square, x, x) : x < 0 ? -far : far;
  } else {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::tanh(x[lane]);
    return x;
  }
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return divide(splat(Real(1)), 1 + exp_pair(clamp(x, 87)).down); }

}  // namespace sparse_attn::TARGET

#include "../pair.h"  // It builds on the above.
