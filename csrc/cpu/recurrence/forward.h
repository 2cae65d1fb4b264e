// Takes a tile of rows through every step of time, with weights that are packed once.
#pragma once

#include "../rowwise/forward.h"
#include "arguments.h"

namespace sparse_attn::TARGET {

using RecurrenceCall = recurrence::Call<Real>;

// `source` is contiguous [rows, width].
inline Panel packed(const Real* source, Index rows, Index width) {
  Panel panel = panel_for(rows, width);
  copy_in({source, width, 1}, rows, width, panel);
  return panel;
}

struct TokenWeights {
  PackedSteps embed, mix, head;
  Panel probe, probe_bias, context_query, absorb;

  TokenWeights(const RecurrenceCall& c, Index token)
      : embed(c.embed), mix(c.mix), head(c.head),
        probe(packed(c.probe + token * c.width() * 2 * c.depth, c.width(), 2 * c.depth)),
        probe_bias(packed(c.probe_bias + token * 2 * c.depth, 1, 2 * c.depth)),
        context_query(packed(c.context_query + token * c.width() * c.contexts, c.width(), c.contexts)),
        absorb(packed(c.absorb + token * c.contexts * c.width(), c.contexts, c.width())) {
    embed.pack(token), mix.pack(token), head.pack(token);
  }
};

struct CellWeights {
  std::vector<TokenWeights> tokens;
  Panel input_keys, values;

  explicit CellWeights(const RecurrenceCall& c)
      : input_keys(packed(c.input_keys, c.inputs, c.depth)), values(packed(c.values, c.sources() * c.source_width(), c.width())) {
    for (Index token = 0; token < c.tokens; ++token) tokens.emplace_back(c, token);
  }
};

// The memory between the steps of a stage. Its first input and its result are the caller's.
class StageMemory {
 public:
  StageMemory(const RowCall& stage, Index rows) : values_(stage.steps.size() + 1) {
    for (std::size_t s = 1; s < stage.steps.size(); ++s) {
      panels_.push_back(panel_for(rows, stage.steps[s].in));
      values_[s] = panels_.back();
    }
  }

  void run(const PackedSteps& steps, const Rows& x, const Rows& y, Index count) {
    values_.front() = x, values_.back() = y;
    steps.apply(values_, count);
  }

 private:
  std::vector<Panel> panels_;
  std::vector<Rows> values_;
};

class alignas(64) RecurrenceWorker {
 public:
  static constexpr Index kRows = 24;  // Few enough for a stage's rows to stay in the first cache.

  RecurrenceWorker(const RecurrenceCall& call, const CellWeights& weights) : c_(call), weights_(weights) {
    for (Index token = 0; token < c_.tokens; ++token) {
      hidden_.push_back(panel_for(kRows, c_.width()));
      probes_.push_back(panel_for(kRows, 2 * c_.depth));
    }
  }

  bool finite() const { return true; }

  void run(Index /*round*/, Index tile) {
    first_ = tile * kRows, count_ = std::min(kRows, c_.rows - first_);
    for (Index step = 0; step < c_.steps; ++step) {
      read_sources(step);
      for (Index token = 0; token < c_.tokens; ++token) embed(token);
      for (Index token = 0; token < c_.tokens; ++token) {
        attend(token);
        predict(token, step);
      }
    }
  }

 private:
  // The frame by inertia goes straight to the result, to which `predict` adds.
  void read_sources(Index step) {
    const Index variables = c_.variables(), width = c_.read_width();
    double* const read = read_.data();
    for (Index i = 0; i < count_; ++i) {
      std::copy_n(c_.offsets.data, width, read);
      Index known = 0;
      const auto add = [&](double value) {
        const double* weight = c_.reading.row(0, 0, known++);
        for (Index n = 0; n < width; ++n) read[n] += value * weight[n];
      };
      for (Index t = step; t < step + c_.lag; ++t) {
        for (Index n = 0; n < variables; ++n)
          add(t < c_.lag ? c_.history.row(0, first_ + i, t)[n * c_.history.stride[3]] : c_.frames.row(0, first_ + i, t - c_.lag)[n]);
        for (Index n = 0; n < c_.inputs; ++n) add(c_.drives.row(0, first_ + i, t)[n * c_.drives.stride[3]]);
      }
      std::copy_n(read, variables, c_.frames.row(0, first_ + i, step));
      for (Index n = variables; n < width; ++n) sources_.scalars()(i, n - variables) = static_cast<Real>(read[n]);
    }
  }

  void embed(Index token) {
    const TokenWeights& own = weights_.tokens[static_cast<std::size_t>(token)];
    const Rows hidden = hidden_[static_cast<std::size_t>(token)], probe = probes_[static_cast<std::size_t>(token)];
    copy_in(entries(sources_).from(0, token * c_.source_width()), count_, c_.source_width() - 1, state_);
    embed_.run(own.embed, state_, hidden, count_);
    for_each_vector(count_, 2 * c_.depth, [&](Index i, Index n) { probe(i, n) = own.probe_bias(0, n); });
    multiply(probe, entries(hidden), own.probe, count_, 2 * c_.depth / kLanes, c_.width(), true);
  }

  void attend(Index token) {
    const Rows queries = probes_[static_cast<std::size_t>(token)];
    const Index vectors = c_.depth / kLanes, width = c_.source_width();
    const Matrix<Real> sources = sources_.scalars(), gated = gated_.scalars();
    for (Index source = 0; source < c_.sources(); ++source) {
      const Rows keys = source < c_.tokens ? probes_[static_cast<std::size_t>(source)].from(0, vectors)
                                           : Rows{&weights_.input_keys(source - c_.tokens, 0), 0, 1};
      const Real threshold = c_.thresholds[token * c_.sources() + source];
      for (Index i = 0; i < count_; ++i) {
        Vec products = {};
        for (Index n = 0; n < vectors; ++n) products = fma(queries(i, n), keys(i, n), products);
        Real logit = 0;
        for (int lane = 0; lane < kLanes; ++lane) logit += products[lane];
        for (Index n = source * width; n < (source + 1) * width; ++n) gated(i, n) = logit > threshold ? sources(i, n) : 0;
      }
    }
    multiply(hidden_[static_cast<std::size_t>(token)], entries(gated_), weights_.values, count_, ceil_div(c_.width(), kLanes),
             c_.sources() * width, true);
  }

  void predict(Index token, Index step) {
    const TokenWeights& own = weights_.tokens[static_cast<std::size_t>(token)];
    mix_.run(own.mix, hidden_[static_cast<std::size_t>(token)], mixed_, count_);
    multiply(arrived_, entries(mixed_), own.context_query, count_, ceil_div(c_.contexts, kLanes), c_.width());
    const Matrix<Real> arrived = arrived_.scalars(), out = out_.scalars();
    for (Index i = 0; i < count_; ++i)
      for (Index n = 0; n < c_.contexts; ++n)
        arrived(i, n) = arrived(i, n) > c_.context_thresholds[token * c_.contexts + n] ? c_.context[(first_ + i) * c_.contexts + n] : 0;
    multiply(mixed_, entries(arrived_), own.absorb, count_, ceil_div(c_.width(), kLanes), c_.contexts, true);
    head_.run(own.head, mixed_, out_, count_);
    for (Index i = 0; i < count_; ++i)
      for (Index feature = 0; feature < c_.features; ++feature) {
        Real mean = out(i, feature);
        for (Index n = 0; n < c_.contexts; ++n) mean += out(i, (2 + n) * c_.features + feature) * arrived(i, n);
        c_.frames.row(0, first_ + i, step)[token * c_.features + feature] +=
            c_.unit.row(0, 0, token)[feature * c_.unit.stride[3]] * static_cast<double>(mean);
      }
  }

  const RecurrenceCall& c_;
  const CellWeights& weights_;
  std::vector<double> read_ = std::vector<double>(static_cast<std::size_t>(c_.read_width()));
  const Panel sources_ = panel_for(kRows, c_.sources() * c_.source_width()), gated_ = panel_for(kRows, c_.sources() * c_.source_width());
  const Panel state_ = panel_for(kRows, c_.source_width()), mixed_ = panel_for(kRows, c_.width());
  const Panel arrived_ = panel_for(kRows, c_.contexts), out_ = panel_for(kRows, c_.head.steps.back().out);
  StageMemory embed_{c_.embed, kRows}, mix_{c_.mix, kRows}, head_{c_.head, kRows};
  std::vector<Panel> hidden_, probes_;  // For each token. A probe is a query and a key.
  Index first_ = 0, count_ = 0;
};

inline void unroll(const RecurrenceCall& call, int threads) {
  const CellWeights weights(call);
  run_workers<RecurrenceWorker>(threads, 1, ceil_div(call.rows, RecurrenceWorker::kRows), call, weights);
}

}  // namespace sparse_attn::TARGET
