// One pre-norm block. Forward leaves in it all that backward needs, for the one group of problems at hand.
#pragma once

#include "attention.h"

namespace sparse_attn::TARGET {

using StackCall = stack::Call<Real>;

// What passes from block to block: the tokens with their context, and the paths. Or the gradients of those.
struct Stream {
  Panel tokens, paths;

  explicit Stream(const StackCall& call)
      : tokens(call.width(), call.attention.shape.keys), paths(call.attention.shape.path_columns, call.attention.shape.keys) {}
};

// What backward needs only within one block.
struct Scratch {
  Panel narrow, wide, by_row;

  Scratch(Index width, Index widest, Index keys)
      : narrow(width, keys), wide(widest, keys), by_row(keys * kLanes, ceil_div(widest, kLanes)) {
    by_row.zero(keys * kLanes, ceil_div(widest, kLanes));  // Columns past a layer's width are multiplied too.
  }
};

class StackBlock {
 public:
  StackBlock(const StackCall& call, const stack::Settings& settings, const stack::Places& at)
      : width_(call.width()), hidden_(settings.hidden), tokens_(call.attention.shape.queries), keys_(call.attention.shape.keys),
        attention_norm_(call.parameters, at.attention_norm, width_, keys_, settings.attention_epsilon),
        feedforward_norm_(call.parameters, at.feedforward_norm, width_, tokens_, settings.feedforward_epsilon),
        attention_(call.attention.shape, settings.options, call.parameters, at.gate_bias),
        query_(call.parameters, at.in_projection, at.out_projection - 3 * width_, width_, width_, tokens_),
        key_value_(call.parameters, at.in_projection + width_ * width_, at.out_projection - 2 * width_, width_, 2 * width_, keys_),
        merge_(call.parameters, at.out_projection, width_, width_, tokens_),
        expand_(call.parameters, at.expand, width_, hidden_, tokens_),
        reduce_(call.parameters, at.reduce, hidden_, width_, tokens_) {}

  // Stops short of the last projection, which backward can do without in the last block. Returns the penalty.
  Vec begin(Group& group, const Stream& x, bool penalised, FiniteCheck& finite) {
    const Panel& normed = attention_norm_.forward(x.tokens, finite);
    query_.forward(normed, projected_);
    key_value_.forward(normed, projected_.from(width_, 0));
    const Vec penalty = attention_.forward(group, projected_, attended_, x.paths, penalised, finite);
    merge_.forward(attended_, x.tokens, true);
    expand_.forward(feedforward_norm_.forward(x.tokens, finite), activations_);
    gelu(activations_, slopes_, hidden_, tokens_);
    return penalty;
  }

  void end(const Stream& x) const { reduce_.forward(activations_, x.tokens, true); }

  void backward(Group& group, const Stream& grad, Vec penalty_grad, const Scratch& scratch) const {
    const auto& [narrow, wide, by_row] = scratch;
    reduce_.backward(reduce_.by_row(activations_, by_row), grad.tokens, 0, wide);
    for (Index c = 0; c < hidden_; ++c)
      for (Index t = 0; t < tokens_; ++t) wide(c, t) *= slopes_(c, t);
    expand_.backward(expand_.by_row(feedforward_norm_.result(), by_row), wide, 0, narrow);
    feedforward_norm_.backward(narrow, grad.tokens);
    merge_.backward(merge_.by_row(attended_, by_row), grad.tokens, 0, narrow);
    attention_.backward(group, projected_, wide, narrow, grad.paths, penalty_grad);
    key_value_.backward(key_value_.by_row(attention_norm_.result(), by_row), wide, width_, narrow);
    query_.backward(by_row, wide, 0, narrow, true);
    attention_norm_.backward(narrow, grad.tokens);
  }

  template <class Visit>
  void for_each_layer(Visit visit) const {
    for (const Linear* layer : {&query_, &key_value_, &merge_, &expand_, &reduce_}) visit(*layer);
    visit(attention_norm_), visit(feedforward_norm_), visit(attention_);
  }

 private:
  Index width_, hidden_, tokens_, keys_;
  LayerNorm attention_norm_, feedforward_norm_;
  Attention attention_;
  Linear query_, key_value_, merge_, expand_, reduce_;
  Panel projected_{3 * width_, keys_}, attended_{width_, tokens_}, activations_{hidden_, tokens_}, slopes_{hidden_, tokens_};
};

}  // namespace sparse_attn::TARGET
