// Cuts the backward pass into items that write no gradient in common.
//
// The cuts depend on the shapes alone, which keeps the order of every sum the same on any machine.
#pragma once

#include "block.h"

namespace sparse_attn::TARGET {

// A task is the problems that add to the same gradients, which one thread takes in turn: the heads that share
// their keys, and the heads and batch entries that add to one share of the mask's gradient.
//
// With few tasks, each one's query tiles and key words are dealt into `splits` interleaved sets. In round r,
// query set s meets key set (s + r) % splits.
template <class Block>
class Schedule {
 public:
  explicit Schedule(const Backward<Real>& call) : shape_(call.shape), tasks_(Block::groups(shape_)), heads_(shape_.group) {
    const View<Real>& mask = call.mask_grad;
    if (mask) entries_ = ceil_div(shape_.batch, call.mask_shares);
    if (mask && mask.stride[1] == 0) heads_ = shape_.heads;
    if (together()) tasks_ = ceil_div(shape_.batch, entries_) * (shape_.heads / heads_);
    // Every round loads the rows again, so short sweeps are accepted only to occupy the first few threads.
    if (!mask || mask.stride[2] || mask.stride[3]) splits_ = std::max({Index{1}, affordable(64, 16), affordable(8, 4)});
  }

  Index tasks() const { return tasks_; }
  Index splits() const { return splits_; }
  Index share(Index task) const { return task / (shape_.heads / heads_); }

  template <class Visit>
  ALWAYS_INLINE void for_each_group(Index task, Visit visit) const {
    const Index first_entry = together() ? share(task) * entries_ : 0;
    const Index first = together() ? first_entry * shape_.heads + task % (shape_.heads / heads_) * heads_ : task;
    for (Index entry = 0; entry < std::min(entries_, shape_.batch - first_entry); ++entry)
      for (Index head = 0; head < heads_; ++head) visit(first + entry * shape_.heads + head);
  }

 private:
  bool together() const { return entries_ * heads_ > 1; }

  Index affordable(Index items_wanted, Index least_words) const {
    return std::min({Block::tiles(shape_), shape_.keys / (kKeysPerWord * least_words), ceil_div(items_wanted, tasks_)});
  }

  Shape shape_;
  Index tasks_, heads_, entries_ = 1, splits_ = 1;
};

}  // namespace sparse_attn::TARGET
