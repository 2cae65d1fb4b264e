// Spreads work over OpenMP threads. No result depends on which thread does which item.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "simd.h"

namespace sparse_attn::TARGET {

// Weights near the end of exp's range make subnormal products, which x86 computes a hundred times slower.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_ | kFlushToZero); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

// Calls work(thread, round, item) for every item of every round. A round ends before the next begins.
template <class Work>
void run_rounds([[maybe_unused]] int threads, Index rounds, Index items, Work work) {
#ifdef _OPENMP
  if (threads > 1) {  // Even a team of one takes microseconds to set up.
    const Index chunk = std::max<Index>(1, items / (16 * threads));
#pragma omp parallel num_threads(threads)
    {
      [[maybe_unused]] const FlushSubnormals flush;
      for (Index round = 0; round < rounds; ++round) {
#pragma omp for schedule(dynamic, chunk)
        for (Index item = 0; item < items; ++item) work(omp_get_thread_num(), round, item);
      }
    }
    return;
  }
#endif
  [[maybe_unused]] const FlushSubnormals flush;
  for (Index round = 0; round < rounds; ++round)
    for (Index item = 0; item < items; ++item) work(0, round, item);
}

// Gives each thread a Worker, built here so that no allocation can fail inside the parallel region.
// Returns whether everything that they computed was finite.
template <class Worker, class... Arguments>
bool run_workers(int threads, Index rounds, Index items, Arguments&... arguments) {
  if (items < 2) threads = 1;
  std::vector<std::unique_ptr<Worker>> workers;
  for (int n = 0; n < threads; ++n) workers.push_back(std::make_unique<Worker>(arguments...));
  run_rounds(threads, rounds, items, [&](int thread, Index round, Index item) NOINLINE {
    workers[static_cast<std::size_t>(thread)]->run(round, item);
  });
  return std::all_of(workers.begin(), workers.end(), [](const auto& worker) { return worker->finite(); });
}

}  // namespace sparse_attn::TARGET
