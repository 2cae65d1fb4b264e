// Philox4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
//
// The draw for pair (i, j) is word j % 4 of the counter (stream + j / 4, i, head, batch),
// under the seed as key. sparse_attn/backends/philox.py is the same function in PyTorch.
#pragma once

#include <cstdint>

#include "arguments.h"

namespace sparse_attn::philox {

constexpr int kRounds = 7;
constexpr std::uint32_t kGateStream = 0;
constexpr std::uint32_t kDropoutStream = 0x80000000u;

// The two keys of every round. Only their low halves count.
struct Keys {
  std::uint64_t words[kRounds][2];

  Keys() = default;
  ANY_DEVICE explicit Keys(std::uint64_t seed) {
    UNROLL(7)
    for (std::uint32_t round = 0; round < kRounds; ++round)
      words[round][0] = seed + round * 0x9E3779B9u, words[round][1] = (seed >> 32) + round * 0xBB67AE85u;
  }
};

// Scrambles `counter` in place. A Wide holds 32-bit words in the low halves of 64-bit lanes, and
// `multiply` gives the full products of those halves. High halves are never read, so never cleared.
template <class Wide, class Multiply>
ANY_DEVICE inline void scramble(Wide (&counter)[4], const Keys& keys, Multiply multiply) {
  UNROLL(7)
  for (int round = 0; round < kRounds; ++round) {
    const Wide product0 = multiply(counter[0], 0xD2511F53u);
    const Wide product2 = multiply(counter[2], 0xCD9E8D57u);
    counter[0] = (product2 >> 32) ^ (counter[1] ^ keys.words[round][0]);
    counter[1] = product2;
    counter[2] = (product0 >> 32) ^ (counter[3] ^ keys.words[round][1]);
    counter[3] = product0;
  }
}

}  // namespace sparse_attn::philox
