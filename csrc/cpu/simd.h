// The SIMD vocabulary, on GCC vector extensions.
//
// kernel.cpp is compiled once for each TARGET (a namespace), with that target's REAL and VECTOR_BYTES.
// Intrinsics appear only here and in exp.h, where compilers do not find the instruction by themselves.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if VECTOR_BYTES == 64 && defined(__AVX512F__)
#define X86(operation) _mm512_##operation
#define X86_INTEGERS __m512i
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
#define X86(operation) _mm256_##operation
#define X86_INTEGERS __m256i
#elif VECTOR_BYTES == 16 && defined(__SSE2__)
#define X86(operation) _mm_##operation
#define X86_INTEGERS __m128i
#elif VECTOR_BYTES == 16 && defined(__aarch64__)
#define NEON
#include <arm_neon.h>
#endif

#ifdef X86
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns about the undefined values in its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "../arguments.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

namespace sparse_attn::TARGET {

using Real = REAL;
constexpr bool kFloat = std::is_same_v<Real, float>;
constexpr int kLanes = VECTOR_BYTES / sizeof(Real);
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

using Word = std::conditional_t<kFloat, std::uint32_t, std::uint64_t>;
using Vec = Real __attribute__((vector_size(VECTOR_BYTES)));
using Bits = Word __attribute__((vector_size(VECTOR_BYTES)));
using Mask = std::make_signed_t<Word> __attribute__((vector_size(VECTOR_BYTES)));  // Result of a comparison.
using Wide = std::uint64_t __attribute__((vector_size(VECTOR_BYTES)));

ALWAYS_INLINE Vec splat(Real x) { return x - Vec{}; }  // x - 0 folds away; x + 0 does not, because of -0.
ALWAYS_INLINE Vec splat(Vec x) { return x; }
ALWAYS_INLINE Bits splat_bits(Word x) { return x + Bits{}; }

ALWAYS_INLINE Vec load(const Real* source) {
  Vec x;
  std::memcpy(&x, source, sizeof x);
  return x;
}
ALWAYS_INLINE void store(Real* target, Vec x) { std::memcpy(target, &x, sizeof x); }

// a * b + c. Contraction is off in the build, so that backward recomputes forward's logits bit for bit.
ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(X86) && VECTOR_BYTES > 16
  return X86(fmadd_ps)(a, b, c);
#else
#ifdef NEON
  if constexpr (kFloat) return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#endif
  return a * b + c;
#endif
}

// Both return b if either is NaN.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
#if defined(X86) && VECTOR_BYTES > 16
  return X86(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}
ALWAYS_INLINE Vec min(Vec a, Vec b) {
#if defined(X86) && VECTOR_BYTES > 16
  return X86(min_ps)(a, b);
#else
  return a < b ? a : b;
#endif
}

// a / x within an ulp or two, for 1 <= x < infinity. An AVX-512 division blocks its port for 11 cycles.
ALWAYS_INLINE Vec divide(Vec a, Vec x) {
#if defined(X86) && VECTOR_BYTES == 64
  const Vec estimate = _mm512_rcp14_ps(x);
  return a * fma(fma(-x, estimate, splat(1.0f)), estimate, estimate);
#else
  return a / x;
#endif
}

ALWAYS_INLINE Vec clamp(Vec x, Real limit) { return min(splat(limit), max(splat(-limit), x)); }
ALWAYS_INLINE Vec abs(Vec x) { return Vec(Bits(x) & (~Word{0} >> 1)); }
ALWAYS_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}
ALWAYS_INLINE Vec to_real(Bits x) { return __builtin_convertvector(Mask(x), Vec); }

ALWAYS_INLINE Mask first_lanes(Index count) {
  Mask lanes = {};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < static_cast<int>(count < kLanes ? count : kLanes);
}

// The 64-bit product of each lane's low 32 bits with `factor`.
ALWAYS_INLINE Wide multiply_low(Wide x, std::uint32_t factor) {
#if defined(X86)
  return Wide(X86(mul_epu32)(X86_INTEGERS(x), X86_INTEGERS(Wide{} + factor)));
#elif defined(NEON)
  return Wide(vmull_n_u32(vmovn_u64(uint64x2_t(x)), factor));
#else
  return (x & 0xFFFFFFFFu) * factor;
#endif
}

ALWAYS_INLINE bool any(Bits x) {
#if defined(X86) && VECTOR_BYTES == 64
  return _mm512_test_epi32_mask(__m512i(x), __m512i(x)) != 0;
#elif defined(X86) && VECTOR_BYTES == 32
  return !_mm256_testz_si256(__m256i(x), __m256i(x));
#else
  const Wide pairs = Wide(x);
  std::uint64_t all = 0;
  for (int lane = 0; lane < VECTOR_BYTES / 8; ++lane) all |= pairs[lane];
  return all != 0;
#endif
}

// The set bits among each lane's low 32.
ALWAYS_INLINE Bits popcount(Bits x) {
  x -= (x >> 1) & 0x55555555u;
  x = (x & 0x33333333u) + ((x >> 2) & 0x33333333u);
  x = (x + (x >> 4)) & 0x0F0F0F0Fu;
  x += x >> 8;
  return (x + (x >> 16)) & 0x3Fu;
}

// Lane l of the result is lane Pick::lane(l) of the concatenation of a and b.
template <class Pick, class V, std::size_t... Lane>
ALWAYS_INLINE V shuffle(V a, V b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(Lane) % (2 * kLanes)...);  // Indices wrap, as in GCC.
#else
  return __builtin_shuffle(a, b, Mask{Pick::lane(Lane)...});
#endif
}
template <class Pick, class V>
ALWAYS_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>{});
}

template <int Distance>
struct Swap {
  static constexpr int lane(int l) { return l ^ Distance; }
};

template <int Distance = kLanes / 2>
ALWAYS_INLINE Vec sum_in_every_lane(Vec x) {
  if constexpr (Distance == 0)
    return x;
  else
    return sum_in_every_lane<Distance / 2>(x + shuffle<Swap<Distance>>(x, x));
}

// A quad is 16 bytes of a vector. Quad n comes from, or goes to, rows[4 * n] + column.
ALWAYS_INLINE Vec load_quads(const Real* const* rows, Index column) {
#if defined(X86) && VECTOR_BYTES == 64
  __m512 x = _mm512_castps128_ps512(_mm_loadu_ps(rows[0] + column));
  x = _mm512_insertf32x4(x, _mm_loadu_ps(rows[4] + column), 1);
  x = _mm512_insertf32x4(x, _mm_loadu_ps(rows[8] + column), 2);
  return _mm512_insertf32x4(x, _mm_loadu_ps(rows[12] + column), 3);
#elif defined(X86) && VECTOR_BYTES == 32
  return _mm256_loadu2_m128(rows[4] + column, rows[0] + column);
#else
  Vec x;
  for (int n = 0; n < VECTOR_BYTES / 16; ++n)
    std::memcpy(reinterpret_cast<char*>(&x) + 16 * n, rows[4 * n] + column, 16);
  return x;
#endif
}
ALWAYS_INLINE void store_quads(Real* const* rows, Index column, Vec x) {
#if defined(X86) && VECTOR_BYTES == 64
  _mm_storeu_ps(rows[0] + column, _mm512_castps512_ps128(x));
  _mm_storeu_ps(rows[4] + column, _mm512_extractf32x4_ps(x, 1));
  _mm_storeu_ps(rows[8] + column, _mm512_extractf32x4_ps(x, 2));
  _mm_storeu_ps(rows[12] + column, _mm512_extractf32x4_ps(x, 3));
#elif defined(X86) && VECTOR_BYTES == 32
  _mm256_storeu2_m128(rows[4] + column, rows[0] + column, x);
#else
  for (int n = 0; n < VECTOR_BYTES / 16; ++n)
    std::memcpy(rows[4 * n] + column, reinterpret_cast<char*>(&x) + 16 * n, 16);
#endif
}

// Walks the keys of one packed word: `next()` says in which lanes the next key's bit is set.
class BitReader {
 public:
  explicit BitReader(Bits word) : word_(word) {}
  ALWAYS_INLINE Mask next() {
    const Mask set = VECTOR_BYTES == 64 ? (word_ & bit_) != 0 : (word_ & bit_) == bit_;  // Whichever is shorter.
    bit_ += bit_;
    return set;
  }

 private:
  Bits word_, bit_ = splat_bits(1);
};

// Remembers whether it has seen an infinity or a NaN.
class FiniteCheck {
 public:
  ALWAYS_INLINE void see(Vec x) { seen_ |= Bits(x - x); }
  ALWAYS_INLINE void see(const FiniteCheck& other) { seen_ |= other.seen_; }
  bool passed() const { return !any(seen_); }

 private:
  Bits seen_ = {};
};

}  // namespace sparse_attn::TARGET
