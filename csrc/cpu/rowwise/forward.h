// Takes a tile of rows through every step while it is in the cache.
#pragma once

#include "../exp.h"
#include "../parallel.h"
#include "tile.h"

namespace sparse_attn::TARGET {

using RowStep = rowwise::Step<Real>;
using RowCall = rowwise::Call<Real>;

// A group's tiles are cut into chunks by the shape alone, so that sums keep their order on any machine.
struct Chunks {
  Index tiles, count;

  explicit Chunks(const RowCall& call)
      : tiles(call.tiles()), count(std::min(ceil_div(tiles, 4), ceil_div(16, call.groups))) {}
  Index first_tile(Index chunk) const { return chunk * tiles / count; }
};

inline Index rows_in_tile(const RowCall& call, Index tile) {
  return std::min(rowwise::kTileRows, call.rows - tile * rowwise::kTileRows);
}

inline Matrix<const Real> tile_of(const View<const Real>& view, Index group, Index tile) {
  return {view.row(group, 0, tile * rowwise::kTileRows), view.stride[2], view.stride[3]};
}

inline Panel panel_for(Index count, Index width) { return {count, ceil_div(width, kLanes)}; }

// Where each step's input lies, within a tile's saved memory.
inline void place_inputs(const RowCall& call, Real* memory, std::vector<Rows>& inputs) {
  for (std::size_t s = 0; s < call.steps.size(); ++s) {
    inputs[s] = rows_at(memory, call.steps[s].in);
    memory += rowwise::kTileRows * rowwise::row_stride(call.steps[s].in);
  }
}

// One group's weights, as the matrix product takes them.
class PackedSteps {
 public:
  explicit PackedSteps(const RowCall& call) : call_(call) {
    for (const RowStep& step : call.steps) {
      weights_.push_back(panel_for(step.is_linear() ? step.in : 1, step.out));
      biases_.push_back(panel_for(1, step.out));
    }
  }

  void pack(Index group) {
    for (std::size_t s = 0; s < call_.steps.size(); ++s) {
      const RowStep& step = call_.steps[s];
      if (!step.weight) continue;
      const Real* weight = step.weight + group * step.weight_size();
      if (step.kind == rowwise::Kind::kTransposedLinear)
        transpose_in(weight, step.in, step.out, weights_[s]);
      else
        copy_in({weight, step.out, 1}, step.in, step.out, weights_[s]);
      if (step.bias)
        copy_in({step.bias + group * step.out, 0, 1}, 1, step.out, biases_[s]);
      else
        biases_[s].zero(1, ceil_div(step.out, kLanes));
    }
  }

  // `values` has each step's input, and then the result.
  void apply(const std::vector<Rows>& values, Index count) const {
    for (std::size_t s = 0; s < call_.steps.size(); ++s) apply_step(s, values, count);
  }

 private:
  void apply_step(std::size_t s, const std::vector<Rows>& values, Index count) const {
    const RowStep& step = call_.steps[s];
    const Rows x = values[s], y = values[s + 1], weight = weights_[s], bias = biases_[s];
    const Index width = step.out, vectors = ceil_div(width, kLanes);
    if (step.is_linear()) {
      for_each_vector(count, width, [&](Index i, Index n) { y(i, n) = bias(0, n); });
      multiply(y, entries(x), weight, count, vectors, step.in, true);
    } else {
      const Real gain = step.constant;
      for_each_vector(count, width, [&](Index i, Index n) { y(i, n) = x(i, n) * sigmoid(gain * x(i, vectors + n)); });
    }
    if (step.skip) {
      const Rows earlier = values[s + 1 - static_cast<std::size_t>(step.skip)];
      for_each_vector(count, width, [&](Index i, Index n) { y(i, n) += earlier(i, n); });
    }
  }

  const RowCall& call_;
  std::vector<Panel> weights_, biases_;
};

class alignas(64) RowForwardWorker {
 public:
  explicit RowForwardWorker(const RowCall& call) : call_(call), chunks_(call), values_(call.steps.size() + 1) {
    values_.back() = result_;
  }

  bool finite() const { return true; }

  void run(Index /*round*/, Index item) {
    const Index group = item / chunks_.count, chunk = item % chunks_.count;
    if (group != packed_) steps_.pack(packed_ = group);
    for (Index tile = chunks_.first_tile(chunk); tile < chunks_.first_tile(chunk + 1); ++tile) {
      const Index count = rows_in_tile(call_, tile), place = (group * chunks_.tiles + tile) * call_.saved_per_tile();
      place_inputs(call_, call_.saved ? call_.saved + place : scratch_.scalars().data, values_);
      copy_in(tile_of(call_.x, group, tile), count, call_.steps.front().in, values_.front());
      steps_.apply(values_, count);
      Real* target = call_.y.row(group, 0, tile * rowwise::kTileRows);
      copy_out(result_, count, call_.steps.back().out, target, call_.y.stride[2]);
    }
  }

 private:
  const RowCall& call_;
  const Chunks chunks_;
  const Panel scratch_ = panel_for(1, call_.saved ? 0 : call_.saved_per_tile());
  const Panel result_ = panel_for(rowwise::kTileRows, call_.steps.back().out);
  PackedSteps steps_{call_};
  std::vector<Rows> values_;  // Each step's input, and the result.
  Index packed_ = -1;
};

inline void rowwise_forward(const RowCall& call, int threads) {
  run_workers<RowForwardWorker>(threads, 1, call.groups * Chunks(call).count, call);
}

}  // namespace sparse_attn::TARGET
