// What one call of the operator reads and writes. docs/operator.md defines the mathematics.
#pragma once

#include <cstdint>

#define PRAGMA(text) _Pragma(#text)
#ifdef __CUDACC__
#define ANY_DEVICE __host__ __device__
#else
#define ANY_DEVICE
#endif
#if defined(__CUDA_ARCH__)
#define UNROLL(count) PRAGMA(unroll)
#elif defined(__CUDACC__)
#define UNROLL(count)
#else
#define UNROLL(count) PRAGMA(GCC unroll count)
#endif

namespace sparse_attn {

using Index = std::int64_t;

// A tensor seen as [batch, head, token, column]. An axis that it lacks has stride 0.
template <class T>
struct View {
  T* data = nullptr;
  Index stride[4] = {};
  bool grouped = false;  // Whether its heads are those of the keys, each of which serves a group of query heads.

  ANY_DEVICE T* row(Index batch, Index head, Index token) const {
    return data + batch * stride[0] + head * stride[1] + token * stride[2];
  }
  ANY_DEVICE explicit operator bool() const { return data != nullptr; }
};

enum class Gates { kSample, kThreshold, kOpen };

// Edges are packed along the keys: key j is bit j % 32 of word j / 32.
constexpr int kKeysPerWord = 32;
// An additive mask value at or below this forbids its pair. It is -1e4 rounded to bfloat16.
constexpr double kForbiddingMask = -9984.0;
// Past this |logit| the penalty continues along its tangent.
constexpr double kPenaltyKnee = 20.0;

struct Shape {
  Index batch, heads, queries, keys;
  Index depth, value_depth, path_columns;
  Index group = 1;  // The query heads that share a head of keys and values.

  ANY_DEVICE Index problems() const { return batch * heads; }
};

// Causality and the window allow the pairs with least <= key - query <= most.
constexpr Index kUnlimited = Index{1} << 40;
struct Band {
  Index least = -kUnlimited, most = kUnlimited;

  bool limited() const { return least > -kUnlimited || most < kUnlimited; }
};

struct Options {
  Band band;
  Index query_offset;
  double dropout_p, scale, gate_scale, softcap;
  Gates gates;
  bool straight_through, normalize_kept, add_zero_attn;
  std::uint64_t seed;
  bool relative = false;  // Only the CPU's inference reads it.
};

template <class Real>
struct Inputs {
  Shape shape;
  Options options;
  View<const Real> q, k, v, paths, gate_bias, additive_mask;
  View<const std::uint8_t> bool_mask, query_mask;
  View<const std::uint32_t> given_edges;  // If present, used in place of the gates' own decisions.
};

template <class Real>
struct Forward : Inputs<Real> {
  View<Real> out, paths_out;
  View<Real> softmax;              // Two columns a row: the score's shift, and 1 / denominator.
  View<Real> penalty, pair_count;  // One value a batch entry. Optional, together.
  View<std::uint32_t> edges;       // Optional.
};

template <class Real>
struct Backward : Inputs<Real> {
  View<const Real> out, softmax, pair_count;
  View<const Real> out_grad, paths_out_grad, penalty_grad;  // The last two are optional.
  View<Real> q_grad, k_grad, v_grad;
  View<Real> paths_grad;      // Present when paths_out_grad is.
  View<Real> gate_bias_grad;  // Optional.
  View<Real> mask_grad;       // Optional, and zeroed by the caller. Its first axis counts shares, not batch entries.
  Index mask_shares = 0;
};

}  // namespace sparse_attn
