// A small network that acts on each row alone. sparse_attn/ops/rowwise.py defines its steps.
#pragma once

#include <vector>

#include "../../arguments.h"

namespace sparse_attn::rowwise {

enum class Kind { kLinear, kTransposedLinear, kGate };

constexpr Index kTileRows = 96;
constexpr Index kPadding = 16;  // Floats: a cache line, and the widest vector.

// Rows a multiple of four cache lines apart would crowd a column into few of the cache's sets.
constexpr Index row_stride(Index width) {
  const Index lines = (width + kPadding - 1) / kPadding;
  return (lines % 4 == 0 ? lines + 1 : lines) * kPadding;
}

// Parameters are contiguous, one group after the other. A kTransposedLinear's weight is [out, in].
template <class Real>
struct Step {
  Kind kind;
  Index in, out;
  Index skip;     // If not 0, the input of the last `skip` steps is added to the result.
  Real constant;  // A gate's gain.
  const Real *weight, *bias;
  Real *weight_grad, *bias_grad;

  bool is_linear() const { return kind != Kind::kGate; }
  Index weight_size() const { return is_linear() ? in * out : 0; }
};

// Tensors are seen as [group, absent, row, column].
template <class Real>
struct Call {
  Index groups, rows;
  std::vector<Step<Real>> steps;
  View<const Real> x, y_grad;  // Forward reads the first, and backward the second.
  View<Real> y, x_grad;        // The second is optional.
  Real* saved;                 // Every step's input, tile by tile. Forward can do without.

  Index tiles() const { return (rows + kTileRows - 1) / kTileRows; }
  Index saved_per_tile() const {
    Index size = 0;
    for (const Step<Real>& step : steps) size += kTileRows * row_stride(step.in);
    return size;
  }
};

}  // namespace sparse_attn::rowwise
