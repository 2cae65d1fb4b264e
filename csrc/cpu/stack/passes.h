// Takes a group of problems, one in each lane, through the whole stack while it is in the cache.
// Backward first repeats forward, which is faster than fetching saved activations from memory.
#pragma once

#include "../parallel.h"
#include "block.h"

namespace sparse_attn::TARGET {

class alignas(64) StackWorker {
 public:
  // Backward sums the parameters' gradients of each of `chunks` into its part of `shares`.
  StackWorker(const StackCall& call, Index chunks, Real* shares)
      : group_(call.attention), call_(call), shape_(call.attention.shape), chunks_(chunks), shares_(shares) {
    Index start = 0, widest = 3 * call.width();
    for (const stack::Settings& settings : call.blocks) {
      const stack::Places places(start, call.width(), settings.hidden, shape_.heads);
      blocks_.push_back(std::make_unique<StackBlock>(call, settings, places));
      start = places.end, widest = std::max(widest, settings.hidden);
    }
    if (shares) scratch_ = std::make_unique<Scratch>(call.width(), widest, shape_.keys);
  }

  bool finite() const { return finite_.passed(); }

  void run(Index /*round*/, Index chunk) {
    if (shares_) for_each_layer([](const auto& layer) { layer.clear(); });
    const Index groups = ceil_div(shape_.batch, kLanes);
    for (Index group = chunk * groups / chunks_; group < (chunk + 1) * groups / chunks_; ++group) {
      group_.select(group);
      load(call_.tokens, 0, shape_.queries, call_.width(), stream_.tokens);
      load(call_.context, shape_.queries, shape_.keys, call_.width(), stream_.tokens);
      load(call_.attention.paths, 0, shape_.keys, shape_.path_columns, stream_.paths);
      shares_ ? backward(shape_.batch - group * kLanes) : forward();
    }
    if (shares_) for_each_layer([&](const auto& layer) { layer.write(shares_ + chunk * call_.parameter_count()); });
  }

 private:
  void forward() {
    Vec penalty = {};
    for (const auto& block : blocks_) {
      penalty += block->begin(group_, stream_, true, finite_) * share_of_block_;
      block->end(stream_);
    }
    finite_.see(penalty);
    scatter_one(group_.block().rows(call_.penalty, 0), 0, penalty);
    store(call_.out, 0, shape_.queries, call_.width(), stream_.tokens);
    store(call_.paths_out, 0, shape_.queries, shape_.path_columns, stream_.paths);
  }

  // Spare lanes repeat the last problem. They get no gradient, so that they add none to the parameters'.
  void backward(Index problems) {
    for (const auto& block : blocks_) {
      block->begin(group_, stream_, false, finite_);
      if (block != blocks_.back()) block->end(stream_);
    }
    const Mask real = first_lanes(problems);
    load_gradient(call_.out_grad, call_.width(), stream_.tokens, real);
    load_gradient(call_.paths_out_grad, shape_.path_columns, stream_.paths, real);
    const Vec penalty_grad = real ? gather_one<Vec>(group_.block().rows(call_.penalty_grad, 0), 0) * share_of_block_ : Vec{};
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block)
      (*block)->backward(group_, stream_, penalty_grad, *scratch_);
    if (problems < kLanes)
      for (Index c = 0; c < call_.width(); ++c)
        for (Index t = 0; t < shape_.keys; ++t) {
          Vec& grad = stream_.tokens(c, t);
          grad = real ? grad : splat(grad[problems - 1]);
        }
    store(call_.tokens_grad, 0, shape_.queries, call_.width(), stream_.tokens);
    store(call_.context_grad, shape_.queries, shape_.keys, call_.width(), stream_.tokens);
  }

  void load_gradient(const View<const Real>& view, Index width, const Panel& target, Mask real) const {
    load(view, 0, shape_.queries, width, target);
    for (Index c = 0; c < width; ++c)
      for (Index t = 0; t < shape_.keys; ++t) target(c, t) = t < shape_.queries ? (real ? target(c, t) : Vec{}) : Vec{};
  }

  // The view's tokens are those from `first` to `end` of the stream.
  NOINLINE void load(const View<const Real>& view, Index first, Index end, Index width,
                                      const Panel& target) const {
    if (first == end) return;
    LaneRows<const Real> lanes = group_.block().rows(view, 0);
    for (Index t = first; t < end; ++t, lanes.start += view.stride[2]) gather(lanes, 0, width, target.column(t));
  }

  NOINLINE void store(const View<Real>& view, Index first, Index end, Index width, const Panel& source) {
    if (first == end) return;
    LaneRows<Real> lanes = group_.block().rows(view, 0);
    for (Index t = first; t < end; ++t, lanes.start += view.stride[2]) finite_.see(scatter(lanes, width, source.column(t)));
  }

  template <class Visit>
  void for_each_layer(Visit visit) const {
    for (const auto& block : blocks_) block->for_each_layer(visit);
  }

  Group group_;
  FiniteCheck finite_;
  const StackCall& call_;
  const Shape shape_;
  const Index chunks_;
  Real* const shares_;
  const Real share_of_block_ = 1 / static_cast<Real>(call_.blocks.size());
  const Stream stream_{call_};
  std::vector<std::unique_ptr<StackBlock>> blocks_;
  std::unique_ptr<Scratch> scratch_;
};

// Runs backward if the call has `out_grad`. Returns whether all that it computed was finite.
inline bool run_stack(const StackCall& call, int threads) {
  const Index groups = ceil_div(call.attention.shape.batch, kLanes), size = call.parameter_count();
  // The chunks depend on the shape alone, so that sums keep their order on any number of threads.
  const Index chunks = call.out_grad ? std::min({groups, std::max<Index>(4, groups / 4), Index{32}}) : groups;
  const std::unique_ptr<Real[]> memory(call.out_grad ? new Real[static_cast<std::size_t>(chunks * size)] : nullptr);
  Real* const shares = memory.get();
  const bool finite = run_workers<StackWorker>(static_cast<int>(std::min<Index>(threads, chunks)), 1, chunks, call, chunks, shares);
  if (!shares) return finite;
  Real* const total = std::copy_n(shares, size, call.parameters_grad) - size;
  for (Index chunk = 1; chunk < chunks; ++chunk)
    for (Index n = 0; n < size; ++n) total[n] += shares[chunk * size + n];
  int infinite = 0;
  for (Index n = 0; n < size; ++n) infinite |= total[n] - total[n] != 0;
  return finite && !infinite;
}

}  // namespace sparse_attn::TARGET
