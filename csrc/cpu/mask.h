// Which pairs of a block and a word of keys are allowed, and what the additive mask adds to their scores.
#pragma once

#include "block.h"

namespace sparse_attn::TARGET {

template <class Block>
class TileMask {
 public:
  TileMask(const Inputs<Real>& inputs, const Block& block)
      : inputs_(inputs), additive_(inputs.additive_mask ? kKeysPerWord : 1, block.max_vectors()) {
    if (!inputs.additive_mask) additive_.zero(1, block.max_vectors()), additive_.row_stride = 0;
  }

  // Returns whether any pair is allowed.
  bool evaluate(const Block& block, KeyRange keys) {
    Bits somewhere = {};
    for (int n = 0; n < block.vectors(); ++n) {
      Bits bits = splat_bits(keys.all());
      if (inputs_.options.band.limited()) bits &= block.band_bits(n, keys);
      if (inputs_.query_mask) bits &= Bits(gather_one<Bits>(block.rows(inputs_.query_mask, n), 0) != 0);
      if (inputs_.bool_mask) bits &= bool_bits(block.rows(inputs_.bool_mask, n), keys);
      if (inputs_.additive_mask) bits &= load_additive(block.rows(inputs_.additive_mask, n), keys, additive(n));
      somewhere |= allowed_[n] = bits;
    }
    return any(somewhere);
  }

  Bits allowed(int n) const { return allowed_[n]; }
  Column additive(int n) const { return additive_.column(n); }

 private:
  static Word pack_bools(const std::uint8_t* row, Index stride, int count) {
    Word bits = 0;
    int j = 0;
    for (; stride == 1 && j + 8 <= count; j += 8) {
      std::uint64_t bytes;
      std::memcpy(&bytes, row + j, 8);
      // The top bit of each byte that is not zero; the product then collects those in its top byte.
      bytes = (((bytes & 0x7F7F7F7F7F7F7F7Fu) + 0x7F7F7F7F7F7F7F7Fu) | bytes) & 0x8080808080808080u;
      bits |= static_cast<Word>(bytes * 0x0002040810204081u >> 56) << j;
    }
    for (; j < count; ++j) bits |= Word{row[j * stride] != 0} << j;
    return bits;
  }

  static Bits bool_bits(const LaneRows<const std::uint8_t>& rows, KeyRange keys) {
    Bits bits = {};
    Word word = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane == 0 || rows.row[lane] != rows.row[lane - 1])
        word = pack_bools(rows.row[lane] + rows.start + keys.first * rows.stride, rows.stride, keys.count);
      bits[lane] = word;
    }
    return bits;
  }

  // Forbidding values are replaced by 0, so that scores stay finite.
  static Bits load_additive(const LaneRows<const Real>& rows, KeyRange keys, Column values) {
    gather(rows, keys.first, keys.count, values);
    Bits bits = {};
    for (int j = keys.count - 1; j >= 0; --j) {
      const Mask forbidden = values[j] <= Real(kForbiddingMask);
      values[j] = forbidden ? Vec{} : values[j];
      bits = (bits << 1) + 1 + Bits(forbidden);
    }
    return bits;
  }

  Bits allowed_[Block::kMaxVectors];
  const Inputs<Real>& inputs_;
  Panel additive_;
};

}  // namespace sparse_attn::TARGET
