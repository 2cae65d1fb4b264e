// Compiled once for each target; see simd.h.
#include "kernel.h"

#include "backward.h"
#include "forward.h"
#include "inference/decode.h"
#include "inference/prefill.h"
#include "recurrence/backward.h"
#include "rowwise/backward.h"
#include "stack/passes.h"
#include "tiled.h"
#include "tiny.h"

#define QUOTE_EXPANDED(name) #name
#define QUOTE(name) QUOTE_EXPANDED(name)

namespace sparse_attn::TARGET {
namespace {

// The share of lanes that do real work when `count` items fill vectors.
double occupancy(Index count) {
  return static_cast<double>(count) / static_cast<double>(ceil_div(count, kLanes) * kLanes);
}

bool use_tiny(const Shape& shape, Layout layout) {
  if (!TinyBlock::holds(shape) || shape.group > 1 || layout == Layout::kTiled) return false;
  const double tiled = occupancy(shape.queries) * (1 + occupancy(std::max<Index>(1, shape.depth))) / 2;
  return layout == Layout::kTiny || occupancy(shape.problems()) >= 0.9 * tiled;
}

// Waking the other threads costs more than a small call takes.
int useful_threads(const Shape& shape, int threads) {
  const double pairs = static_cast<double>(shape.problems() * shape.queries) * static_cast<double>(shape.keys);
  return pairs * static_cast<double>(shape.depth + shape.value_depth + shape.path_columns + 64) < 2e5 ? 1 : threads;
}

bool run_forward(const Forward<Real>& call, Layout layout, int threads) {
  threads = useful_threads(call.shape, threads);
  return use_tiny(call.shape, layout) ? forward<TinyBlock>(call, threads) : forward<TiledBlock>(call, threads);
}

bool run_backward(const Backward<Real>& call, Layout layout, int threads) {
  threads = useful_threads(call.shape, threads);
  if (call.mask_grad) layout = Layout::kTiled;
  return use_tiny(call.shape, layout) ? backward<TinyBlock>(call, threads) : backward<TiledBlock>(call, threads);
}

bool run_inference(const Forward<Real>& call, int threads) {
  threads = useful_threads(call.shape, threads);
  return DecodeWorker::serves(call) ? run_workers<DecodeWorker>(threads, 1, DecodeWorker::items(call.shape), call)
                                    : run_workers<PrefillWorker>(threads, 1, PrefillWorker::items(call.shape), call);
}

[[maybe_unused]] void run_rowwise(const RowCall& call, int threads) {
  Index weights = 0;
  for (const RowStep& step : call.steps) weights += step.weight_size() + 8 * step.out;
  if (call.groups * call.rows * weights < 1000000) threads = 1;
  call.y_grad ? rowwise_backward(call, threads) : rowwise_forward(call, threads);
}

[[maybe_unused]] void run_recurrence(const RecurrenceCall& call, int threads) {
  call.path_grad ? recurrence_backward(call, threads) : recurrence_forward(call, threads);
}

}  // namespace

const Kernel<Real> kernel = {QUOTE(TARGET), run_forward, run_backward, run_inference,
                             kFloat ? run_rowwise : nullptr, kFloat ? run_stack : nullptr, kFloat ? run_recurrence : nullptr};

}  // namespace sparse_attn::TARGET
