// Takes a tile's gradient back through every step, and sums the parameters' gradients over a chunk of tiles.
#pragma once

#include "forward.h"

namespace sparse_attn::TARGET {

// A group's first chunk writes the parameters' gradients themselves. The others' are added to them in order.
class ChunkShares {
 public:
  explicit ChunkShares(const RowCall& call) : call_(call), others_(Chunks(call).count - 1) {
    for (const RowStep& step : call.steps) {
      starts_.push_back(each_);
      each_ += step.weight_size() + step.out;
    }
    memory_.reset(new Real[static_cast<std::size_t>(call.groups * others_ * each_)]);
  }

  Real* weight(Index group, Index chunk, std::size_t s) const {
    if (chunk == 0) return call_.steps[s].weight_grad + group * call_.steps[s].weight_size();
    return memory_.get() + (group * others_ + chunk - 1) * each_ + starts_[s];
  }

  Real* bias(Index group, Index chunk, std::size_t s) const {
    if (chunk == 0) return call_.steps[s].bias_grad + group * call_.steps[s].out;
    return weight(group, chunk, s) + call_.steps[s].weight_size();
  }

  void add_up() const {
    const auto add = [](Real* total, const Real* share, Index size) {
      for (Index n = 0; n < size; ++n) total[n] += share[n];
    };
    for (Index group = 0; group < call_.groups; ++group)
      for (std::size_t s = 0; s < call_.steps.size(); ++s)
        for (Index chunk = 1; chunk <= others_; ++chunk) {
          const RowStep& step = call_.steps[s];
          if (step.weight) add(weight(group, 0, s), weight(group, chunk, s), step.weight_size());
          if (step.bias) add(bias(group, 0, s), bias(group, chunk, s), step.out);
        }
  }

 private:
  const RowCall& call_;
  Index others_, each_ = 0;
  std::vector<Index> starts_;
  std::unique_ptr<Real[]> memory_;
};

// One group's weights as [out, in], which take a gradient from a step's result to its input.
class ReversedSteps {
 public:
  explicit ReversedSteps(const RowCall& call) : call_(call) {
    for (const RowStep& step : call.steps) weights_.push_back(panel_for(step.is_linear() ? step.out : 1, step.in));
  }

  void pack(Index group) {
    for (std::size_t s = 0; s < call_.steps.size(); ++s) {
      const RowStep& step = call_.steps[s];
      if (!step.weight) continue;
      const Real* weight = step.weight + group * step.weight_size();
      if (step.kind == rowwise::Kind::kLinear)
        transpose_in(weight, step.out, step.in, weights_[s]);
      else
        copy_in({weight, step.in, 1}, step.out, step.in, weights_[s]);
    }
  }

  // Sets `grads[s]` from the later ones. `x` is the step's input.
  template <class Grads>
  void pass_back(std::size_t s, const Rows& x, const Grads& grads, Index count) const {
    const RowStep& step = call_.steps[s];
    const Rows dx = grads[s], dy = grads[s + 1];
    if (step.is_linear()) {
      multiply(dx, entries(dy), weights_[s], count, ceil_div(step.in, kLanes), step.out);
    } else {
      const Real gain = step.constant;
      const Index vectors = ceil_div(step.out, kLanes);
      for_each_vector(count, step.out, [&](Index i, Index n) {
        const Vec open = sigmoid(gain * x(i, vectors + n)), passed = dy(i, n) * open;
        dx(i, n) = passed;
        dx(i, vectors + n) = passed * x(i, n) * ((1 - open) * gain);
      });
    }
    for (std::size_t later = s; later < call_.steps.size(); ++later)
      if (call_.steps[later].skip == static_cast<Index>(later + 1 - s)) {
        const Rows skipped = grads[later + 1];
        for_each_vector(count, step.in, [&](Index i, Index n) { dx(i, n) += skipped(i, n); });
      }
  }

 private:
  const RowCall& call_;
  std::vector<Panel> weights_;
};

class alignas(64) RowBackwardWorker {
 public:
  RowBackwardWorker(const RowCall& call, const ChunkShares& shares)
      : call_(call), shares_(shares), chunks_(call), values_(call.steps.size()) {
    for (const RowStep& step : call.steps) {
      grads_.push_back(panel_for(rowwise::kTileRows, step.in));
      weight_grads_.push_back(panel_for(weight_rows(step), weight_width(step)));
      bias_grads_.push_back(panel_for(1, step.out));
    }
    grads_.push_back(panel_for(rowwise::kTileRows, call.steps.back().out));
  }

  bool finite() const { return true; }

  void run(Index /*round*/, Index item) {
    const Index group = item / chunks_.count, chunk = item % chunks_.count, first = chunks_.first_tile(chunk);
    if (group != packed_) steps_.pack(packed_ = group);
    for (Index tile = first; tile < chunks_.first_tile(chunk + 1); ++tile) {
      const Index count = rows_in_tile(call_, tile);
      place_inputs(call_, call_.saved + (group * chunks_.tiles + tile) * call_.saved_per_tile(), values_);
      copy_in(tile_of(call_.y_grad, group, tile), count, call_.steps.back().out, grads_.back());
      for (std::size_t s = call_.steps.size(); s-- > 0;) differentiate(s, count, tile > first);
      if (!call_.x_grad) continue;
      Real* target = call_.x_grad.row(group, 0, tile * rowwise::kTileRows);
      copy_out(grads_.front(), count, call_.steps.front().in, target, call_.x_grad.stride[2]);
    }
    for (std::size_t s = 0; s < call_.steps.size(); ++s) {
      const RowStep& step = call_.steps[s];
      const Index width = weight_width(step);
      if (step.weight) copy_out(weight_grads_[s], weight_rows(step), width, shares_.weight(group, chunk, s), width);
      if (step.bias) copy_out(bias_grads_[s], 1, step.out, shares_.bias(group, chunk, s), 0);
    }
  }

 private:
  static Index weight_width(const RowStep& step) { return step.kind == rowwise::Kind::kLinear ? step.out : step.in; }
  static Index weight_rows(const RowStep& step) { return step.weight_size() / weight_width(step); }

  void differentiate(std::size_t s, Index count, bool accumulate) {
    const RowStep& step = call_.steps[s];
    const Rows x = values_[s], dy = grads_[s + 1];
    const Index vectors = ceil_div(step.out, kLanes);
    for (Index n = 0; step.bias && n < vectors; ++n) {
      Vec& total = bias_grads_[s](0, n);
      total = (accumulate ? total : Vec{}) + sum_of(count, [&](Index i) { return dy(i, n); });
    }
    if (step.kind == rowwise::Kind::kLinear)
      multiply(weight_grads_[s], entries(x).transposed(), dy, step.in, vectors, count, accumulate);
    else if (step.is_linear())
      multiply(weight_grads_[s], entries(dy).transposed(), x, step.out, ceil_div(step.in, kLanes), count, accumulate);
    if (s > 0 || call_.x_grad) steps_.pass_back(s, x, grads_, count);
  }

  const RowCall& call_;
  const ChunkShares& shares_;
  const Chunks chunks_;
  std::vector<Rows> values_;
  std::vector<Panel> grads_, weight_grads_, bias_grads_;
  ReversedSteps steps_{call_};
  Index packed_ = -1;
};

inline void rowwise_backward(const RowCall& call, int threads) {
  const ChunkShares shares(call);
  run_workers<RowBackwardWorker>(threads, 1, call.groups * Chunks(call).count, call, shares);
  shares.add_up();
}

}  // namespace sparse_attn::TARGET
