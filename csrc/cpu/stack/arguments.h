// One call of a whole stack of few-token blocks. sparse_attn/ops/stack.py defines what it computes.
#pragma once

#include <vector>

#include "../../arguments.h"

namespace sparse_attn::stack {

struct Settings {
  Options options;
  Index hidden;
  double attention_epsilon, feedforward_epsilon;
};

// Where a block's parameters lie in the stack's one vector. Each weight is followed by its bias.
struct Places {
  Index attention_norm, in_projection, out_projection, feedforward_norm, expand, reduce, gate_bias, end;

  Places(Index start, Index width, Index hidden, Index heads)
      : attention_norm(start),
        in_projection(attention_norm + 2 * width),
        out_projection(in_projection + 3 * width * (width + 1)),
        feedforward_norm(out_projection + width * (width + 1)),
        expand(feedforward_norm + 2 * width),
        reduce(expand + hidden * (width + 1)),
        gate_bias(reduce + width * (hidden + 1)),
        end(gate_bias + heads) {}
};

// Tensors are seen as [batch, absent, token, column]. The queries are the tokens, and the keys are the tokens
// followed by the context. Of `attention`, only the shape, the masks and the paths count.
template <class Real>
struct Call {
  Inputs<Real> attention;
  std::vector<Settings> blocks;
  const Real* parameters;
  View<const Real> tokens, context;

  View<Real> out, paths_out, penalty;  // Forward's. The penalty is the mean over the blocks.

  View<const Real> out_grad, paths_out_grad, penalty_grad;  // Backward's.
  View<Real> tokens_grad, context_grad;
  Real* parameters_grad;

  Index width() const { return attention.shape.heads * attention.shape.depth; }
  Index parameter_count() const {
    Index end = 0;
    for (const Settings& block : blocks) end = Places(end, width(), block.hidden, attention.shape.heads).end;
    return end;
  }
};

}  // namespace sparse_attn::stack
