// Takes a tile's gradient back through time. Each step is computed anew from the frames, so nothing else is saved.
#pragma once

#include <numeric>

#include "../rowwise/backward.h"
#include "forward.h"

namespace sparse_attn::TARGET {

// `source` is contiguous [rows, width], and the result is [width, rows].
inline Panel transposed(const Real* source, Index rows, Index width) {
  Panel panel = panel_for(width, rows);
  transpose_in(source, width, rows, panel);
  return panel;
}

struct ReversedToken {
  ReversedSteps embed, mix, head;
  Panel absorb;

  ReversedToken(const RecurrenceCall& c, Index token)
      : embed(c.embed), mix(c.mix), head(c.head), absorb(transposed(c.absorb + token * c.contexts * c.width(), c.contexts, c.width())) {
    embed.pack(token), mix.pack(token), head.pack(token);
  }
};

struct ReversedCell {
  std::vector<ReversedToken> tokens;
  Panel values;

  explicit ReversedCell(const RecurrenceCall& c) : values(transposed(c.values, c.sources() * c.source_width(), c.width())) {
    for (Index token = 0; token < c.tokens; ++token) tokens.emplace_back(c, token);
  }
};

class alignas(64) RecurrenceBackwardWorker : CellPass {
 public:
  RecurrenceBackwardWorker(const RecurrenceCall& call, const CellWeights& weights, const ReversedCell& reversed)
      : CellPass(call, weights), reversed_(reversed) {
    mix_grads_.values.back() = head_grads_.values.front();
    embed_grads_.values.back() = mix_grads_.values.front();
  }

  bool finite() const { return true; }

  void run(Index /*round*/, Index tile) {
    choose_tile(tile);
    for (Index step = c.steps; step-- > 0;) {
      begin(step);
      sources_grad_.zero(count, ceil_div(c.sources() * c.source_width(), kLanes));
      for (Index token = 0; token < c.tokens; ++token) {
        predict(token);
        through_head(token, step);
        through_edges(token);
      }
      through_reading(step);
    }
  }

 private:
  void through_stage(const ReversedSteps& steps, const StageMemory& memory, const StageMemory& grads) const {
    for (std::size_t s = memory.values.size() - 1; s-- > 0;) steps.pass_back(s, memory.values[s], grads.values, count);
  }

  void through_head(Index token, Index step) {
    const ReversedToken& own = reversed_.tokens[static_cast<std::size_t>(token)];
    const Matrix<const Real> out = entries(head.values.back()), context = entries(arrived);
    const Matrix<Real> out_grad = head_grads_.panels.back().scalars(), arrived_grad = arrived_grad_.scalars();
    arrived_grad_.zero(count, ceil_div(c.contexts, kLanes));
    for (Index i = 0; i < count; ++i)
      for (Index feature = 0; feature < c.features; ++feature) {
        const auto grad = static_cast<Real>(unit(token, feature) * c.path_grad.row(0, first + i, c.lag + step)[token * c.features + feature]);
        out_grad(i, feature) = grad, out_grad(i, c.features + feature) = 0;
        for (Index n = 0; n < c.contexts; ++n) {
          out_grad(i, (2 + n) * c.features + feature) = grad * context(i, n);
          arrived_grad(i, n) += grad * out(i, (2 + n) * c.features + feature);
        }
      }
    through_stage(own.head, head, head_grads_);
    multiply(arrived_grad_, entries(head_grads_.values.front()), own.absorb, count, ceil_div(c.contexts, kLanes), c.width(), true);
    for (Index i = 0; i < count; ++i)
      for (Index n = 0; n < c.contexts; ++n)
        if (takes_context(token, i, n)) c.context_grad[(first + i) * c.contexts + n] += arrived_grad(i, n);
  }

  void through_edges(Index token) {
    const ReversedToken& own = reversed_.tokens[static_cast<std::size_t>(token)];
    const Index width = c.source_width();
    through_stage(own.mix, mix, mix_grads_);
    multiply(gated_grad_, entries(mix_grads_.values.front()), reversed_.values, count, ceil_div(c.sources() * width, kLanes), c.width());
    through_stage(own.embed, embeds[static_cast<std::size_t>(token)], embed_grads_);
    const Matrix<const Real> gated = entries(gated_grad_), state = entries(embed_grads_.values.front());
    const Matrix<Real> total = sources_grad_.scalars();
    for (Index i = 0; i < count; ++i) {
      for (Index source = 0; source < c.sources(); ++source)
        if (reads(i, source))
          for (Index n = source * width; n < (source + 1) * width; ++n) total(i, n) += gated(i, n);
      for (Index n = 0; n + 1 < width; ++n) total(i, token * width + n) += state(i, n);
    }
  }

  void through_reading(Index step) {
    const Index variables = c.variables(), width = c.read_width();
    for (Index i = 0; i < count; ++i) {
      double* const grad = read(i);
      std::copy_n(c.path_grad.row(0, first + i, c.lag + step), variables, grad);
      std::copy_n(&sources_grad_.scalars()(i, 0), width - variables, grad + variables);
      Index known = 0;
      const auto add = [&](const View<double>& view, Index t, Index columns) {
        for (Index column = 0; column < columns; ++column)
          view.row(0, first + i, t)[column] += std::inner_product(grad, grad + width, c.reading.row(0, 0, known++), 0.0);
      };
      for (Index t = step; t < step + c.lag; ++t) add(c.path_grad, t, variables), add(c.drives_grad, t, c.inputs);
    }
  }

  const ReversedCell& reversed_;
  StageMemory embed_grads_{c.embed, rows}, mix_grads_{c.mix, rows}, head_grads_{c.head, rows};
  const Panel arrived_grad_ = panel_for(rows, c.contexts);
  const Panel gated_grad_ = panel_for(rows, c.sources() * c.source_width()), sources_grad_ = panel_for(rows, c.sources() * c.source_width());
};

inline void recurrence_backward(const RecurrenceCall& call, int threads) {
  const CellWeights weights(call);
  const ReversedCell reversed(call);
  run_workers<RecurrenceBackwardWorker>(threads, 1, ceil_div(call.rows, kCellRows), call, weights, reversed);
}

}  // namespace sparse_attn::TARGET
