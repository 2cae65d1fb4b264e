// One step of time for a tile of rows, with weights that are packed once.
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

// Each step's input, and the result.
class StageMemory {
 public:
  StageMemory(const RowCall& stage, Index rows) {
    for (const RowStep& step : stage.steps) panels.push_back(panel_for(rows, step.in));
    panels.push_back(panel_for(rows, stage.steps.back().out));
    values.assign(panels.begin(), panels.end());
  }

  std::vector<Panel> panels;
  std::vector<Rows> values;
};

constexpr Index kCellRows = 48;  // Few enough for a stage's rows to stay in the first cache.

// After `begin`, the tokens take turns at `predict`. What it leaves behind serves the way back.
class CellPass {
 public:
  CellPass(const RecurrenceCall& call, const CellWeights& weights) : c(call), weights_(weights) {
    for (Index token = 0; token < c.tokens; ++token) {
      embeds.emplace_back(c.embed, rows);
      probes_.push_back(panel_for(rows, 2 * c.depth));
    }
    head.values.front() = mix.values.back();
  }

  void choose_tile(Index tile) { first = tile * kCellRows, count = std::min(kCellRows, c.rows - first); }

  void begin(Index step) {
    read_sources(step);
    for (Index token = 0; token < c.tokens; ++token) embed(token);
  }

  void predict(Index token) {
    const TokenWeights& own = weights_.tokens[static_cast<std::size_t>(token)];
    const Rows hidden = embeds[static_cast<std::size_t>(token)].values.back(), mixed = mix.values.back();
    attend(token, hidden);
    mix.values.front() = hidden;
    own.mix.apply(mix.values, count);
    multiply(logits_, entries(mixed), own.context_query, count, ceil_div(c.contexts, kLanes), c.width());
    for (Index i = 0; i < count; ++i)
      for (Index n = 0; n < c.contexts; ++n)
        arrived.scalars()(i, n) = takes_context(token, i, n) ? c.context[(first + i) * c.contexts + n] : 0;
    multiply(mixed, entries(arrived), own.absorb, count, ceil_div(c.width(), kLanes), c.contexts, true);
    own.head.apply(head.values, count);
  }

  bool takes_context(Index token, Index i, Index n) const { return logits_.scalars()(i, n) > c.context_thresholds[token * c.contexts + n]; }
  bool reads(Index i, Index source) const { return edges_.scalars()(source, i) != 0; }
  double unit(Index token, Index feature) const { return c.unit.row(0, 0, token)[feature * c.unit.stride[3]]; }
  // The frame by inertia, and then the sources' rows.
  double* read(Index i) { return read_.data() + i * c.read_width(); }

  const RecurrenceCall& c;
  const Index rows = std::min(kCellRows, c.rows);
  Index first = 0, count = 0;
  std::vector<StageMemory> embeds;  // For each token.
  StageMemory mix{c.mix, rows}, head{c.head, rows};
  const Panel arrived = panel_for(rows, c.contexts);

 private:
  void read_sources(Index step) {
    const Index variables = c.variables(), width = c.read_width();
    for (Index i = 0; i < count; ++i) {
      double* const sums = read(i);
      std::copy_n(c.offsets.data, width, sums);
      Index known = 0;
      const auto add = [&](const View<const double>& view, Index t, Index columns) {
        for (Index column = 0; column < columns; ++column) {
          const double value = view.row(0, first + i, t)[column * view.stride[3]], *weight = c.reading.row(0, 0, known++);
          for (Index n = 0; n < width; ++n) sums[n] += value * weight[n];
        }
      };
      for (Index t = step; t < step + c.lag; ++t) {
        t < c.lag ? add(c.history, t, variables) : add(c.frames, t - c.lag, variables);
        add(c.drives, t, c.inputs);
      }
      for (Index n = variables; n < width; ++n) sources_.scalars()(i, n - variables) = static_cast<Real>(sums[n]);
    }
  }

  void embed(Index token) {
    const TokenWeights& own = weights_.tokens[static_cast<std::size_t>(token)];
    const std::vector<Rows>& values = embeds[static_cast<std::size_t>(token)].values;
    const Rows probe = probes_[static_cast<std::size_t>(token)];
    copy_in(entries(sources_).from(0, token * c.source_width()), count, c.source_width() - 1, values.front());
    own.embed.apply(values, count);
    for_each_vector(count, 2 * c.depth, [&](Index i, Index n) { probe(i, n) = own.probe_bias(0, n); });
    multiply(probe, entries(values.back()), own.probe, count, 2 * c.depth / kLanes, c.width(), true);
  }

  void attend(Index token, const Rows& hidden) {
    const Rows queries = probes_[static_cast<std::size_t>(token)];
    const Index vectors = c.depth / kLanes, width = c.source_width();
    const Matrix<Real> sources = sources_.scalars(), gated = gated_.scalars(), edges = edges_.scalars();
    for (Index source = 0; source < c.sources(); ++source) {
      const Rows keys = source < c.tokens ? probes_[static_cast<std::size_t>(source)].from(0, vectors)
                                          : Rows{&weights_.input_keys(source - c.tokens, 0), 0, 1};
      const Real threshold = c.thresholds[token * c.sources() + source];
      for (Index i = 0; i < count; ++i) {
        Vec products = {};
        for (Index n = 0; n < vectors; ++n) products = fma(queries(i, n), keys(i, n), products);
        edges(source, i) = sum_in_every_lane(products)[0] > threshold;
      }
      for (Index n = source * width; n < (source + 1) * width; ++n)
        for (Index i = 0; i < count; ++i) gated(i, n) = edges(source, i) * sources(i, n);
    }
    multiply(hidden, entries(gated_), weights_.values, count, ceil_div(c.width(), kLanes), c.sources() * width, true);
  }

  const CellWeights& weights_;
  std::vector<double> read_ = std::vector<double>(static_cast<std::size_t>(rows * c.read_width()));
  const Panel sources_ = panel_for(rows, c.sources() * c.source_width()), gated_ = panel_for(rows, c.sources() * c.source_width());
  const Panel edges_ = panel_for(c.sources(), rows), logits_ = panel_for(rows, c.contexts);
  std::vector<Panel> probes_;  // For each token, a query and a key.
};

}  // namespace sparse_attn::TARGET
