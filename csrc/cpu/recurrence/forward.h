// Takes a tile of rows through every step of time.
#pragma once

#include "cell.h"

namespace sparse_attn::TARGET {

class alignas(64) RecurrenceForwardWorker : CellPass {
 public:
  using CellPass::CellPass;

  bool finite() const { return true; }

  void run(Index /*round*/, Index tile) {
    choose_tile(tile);
    for (Index step = 0; step < c.steps; ++step) {
      begin(step);
      for (Index token = 0; token < c.tokens; ++token) {
        predict(token);
        write(token, step);
      }
    }
  }

 private:
  void write(Index token, Index step) {
    const Matrix<const Real> out = entries(head.values.back()), context = entries(arrived);
    for (Index i = 0; i < count; ++i)
      for (Index feature = 0; feature < c.features; ++feature) {
        const Index variable = token * c.features + feature;
        Real mean = out(i, feature);
        for (Index n = 0; n < c.contexts; ++n) mean += out(i, (2 + n) * c.features + feature) * context(i, n);
        c.result.row(0, first + i, step)[variable] = read(i)[variable] + unit(token, feature) * static_cast<double>(mean);
      }
  }
};

inline void recurrence_forward(const RecurrenceCall& call, int threads) {
  const CellWeights weights(call);
  run_workers<RecurrenceForwardWorker>(threads, 1, ceil_div(call.rows, kCellRows), call, weights);
}

}  // namespace sparse_attn::TARGET
