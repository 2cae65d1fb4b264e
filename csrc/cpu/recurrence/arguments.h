// Many steps of a network whose tokens read each other through thresholded gates. sparse_attn/ops/recurrence.py
// defines it.
#pragma once

#include "../rowwise/arguments.h"

namespace sparse_attn::recurrence {

// The weights are contiguous, and have the shapes that `Weights` and `Cell` give. Views are seen as [absent, row, time, column].
template <class Real>
struct Call {
  Index rows, steps, lag, tokens, features, inputs, contexts, depth;
  rowwise::Call<Real> embed, mix, head;  // Only their steps are read.
  const Real *probe, *probe_bias, *input_keys, *thresholds, *values, *context_query, *context_thresholds, *absorb;
  const Real* context;
  View<const double> reading, offsets, unit, history, drives;
  View<const double> frames;  // Backward reads the forward pass's result here. In forward it is `result` itself.
  View<double> result;
  // Backward adds to these. `path_grad` spans the history and the frames, and starts as the frames' gradient.
  View<double> path_grad, drives_grad;
  Real* context_grad;

  Index variables() const { return tokens * features; }
  Index sources() const { return tokens + inputs; }
  Index source_width() const { return features * lag + 1; }
  Index read_width() const { return variables() + sources() * source_width(); }
  Index width() const { return embed.steps.back().out; }
};

}  // namespace sparse_attn::recurrence
