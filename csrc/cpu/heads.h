// Paths are summed over heads. Each head writes its own share, and the shares are added in order.
#pragma once

#include <cmath>

#include "parallel.h"

namespace sparse_attn::TARGET {

class HeadShares {
 public:
  // `total` is contiguous [batch, tokens, columns], or absent.
  HeadShares(const View<Real>& total, const Shape& shape, Index tokens)
      : total_(total), shares_(total), shape_(shape) {
    if (!total || shape.heads == 1) return;
    const Index each = tokens * shape.path_columns;
    memory_.reset(new Real[static_cast<std::size_t>(shape.problems() * each)]);
    shares_ = {memory_.get(), {shape.heads * each, each, shape.path_columns, 1}};
  }

  const View<Real>& view() const { return shares_; }

  // Returns whether the sums are finite.
  bool add_up(int threads) const {
    constexpr Index kWorthThreads = 1 << 17;
    if (!memory_) return true;
    if (shape_.batch * shares_.stride[0] < kWorthThreads) threads = 1;
    return run_workers<Adder>(threads, 1, shape_.batch, *this);
  }

 private:
  class alignas(64) Adder {
   public:
    explicit Adder(const HeadShares& owner) : owner_(owner) {}
    bool finite() const { return finite_; }

    void run(Index /*round*/, Index batch) {
      const Index size = owner_.shares_.stride[1];
      Real* total = owner_.total_.row(batch, 0, 0);
      std::copy_n(owner_.shares_.row(batch, 0, 0), size, total);
      for (Index head = 1; head < owner_.shape_.heads; ++head) {
        const Real* share = owner_.shares_.row(batch, head, 0);
        for (Index n = 0; n < size; ++n) total[n] += share[n];
      }
      finite_ &= std::all_of(total, total + size, [](Real x) { return std::isfinite(x); });
    }

   private:
    const HeadShares& owner_;
    bool finite_ = true;
  };

  View<Real> total_, shares_;
  Shape shape_;
  std::unique_ptr<Real[]> memory_;
};

}  // namespace sparse_attn::TARGET
