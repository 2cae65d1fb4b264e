// The uniform draws of a vector of rows against a word of keys, and dropout.
#pragma once

#include <cmath>

#include "../philox.h"
#include "block.h"
#include "exp.h"

namespace sparse_attn::TARGET {

// Takes the low halves of the 64-bit lanes of two vectors in turn.
struct LowHalves {
  static constexpr int lane(int l) { return l / 2 * 2 + l % 2 * kLanes; }
};

// Not inlined, so that the round keys are read from memory, which leaves the vector units free.
NOINLINE inline void draw_uniforms(const philox::Keys& seed, std::uint32_t stream, const Coordinates rows,
                                   KeyRange keys, Vec (&uniforms)[kKeysPerWord]) {
  const auto multiply = [](Wide x, std::uint32_t factor) { return multiply_low(x, factor); };
  for (int j = 0; j < keys.count; j += 4) {
    const Wide index = Wide{} + (stream + static_cast<std::uint32_t>((keys.first + j) / 4));
    Wide even[4] = {index, Wide(rows.position), Wide(rows.head), Wide(rows.batch)};
    Wide odd[4] = {index, even[1] >> 32, even[2] >> 32, even[3] >> 32};
    philox::scramble(even, seed, multiply);
    if constexpr (kFloat) philox::scramble(odd, seed, multiply);
    for (int n = 0; n < 4; ++n) {
      const Bits word = kFloat ? shuffle<LowHalves>(Bits(even[n]), Bits(odd[n])) : Bits(even[n] & 0xFFFFFFFFu);
      uniforms[j + n] = uniform_from(word);
    }
  }
}

// Zeroes the keys whose bit is clear, and scales the others.
inline void mask_column(Column values, int count, Bits keep, Real factor) {
  BitReader bits(keep);
  for (int j = 0; j < count; ++j) values[j] = bits.next() ? values[j] * factor : Vec{};
}

class Dropout {
 public:
  explicit Dropout(const Options& options)
      : seed_(options.seed),
        // Rounded up to the grid of the draws, so that float and double keep the same pairs.
        threshold_(static_cast<Real>(std::ceil(options.dropout_p * 0x1p24) * 0x1p-24)),
        factor_(static_cast<Real>(options.dropout_p < 1 ? 1 / (1 - options.dropout_p) : 0)) {}

  bool active() const { return threshold_ > 0; }
  Real factor() const { return factor_; }

  Bits survivors(const Coordinates& rows, KeyRange keys) const {
    Vec uniforms[kKeysPerWord];
    draw_uniforms(seed_, philox::kDropoutStream, rows, keys, uniforms);
    Bits bits = {};
    for (int j = keys.count - 1; j >= 0; --j) bits = (bits << 1) - Bits(uniforms[j] >= threshold_);
    return bits;
  }

 private:
  philox::Keys seed_;
  Real threshold_, factor_;
};

}  // namespace sparse_attn::TARGET
