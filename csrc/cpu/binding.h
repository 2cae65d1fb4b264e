// Reads a call of the operator from Python.
#pragma once

#include "tensor.h"

namespace sparse_attn {

constexpr Index kMostCoordinates = Index{1} << 31;  // They are 32-bit words of the generator's counter.

inline Options read_options(py::handle source, std::int64_t seed) {
  Options options;
  const auto gates = source.attr(INTERNED("gates")).cast<std::string>();
  options.is_causal = source.attr(INTERNED("is_causal")).cast<bool>();
  options.query_offset = source.attr(INTERNED("query_offset")).cast<Index>();
  options.dropout_p = source.attr(INTERNED("dropout_p")).cast<double>();
  options.scale = source.attr(INTERNED("scale")).cast<double>();
  options.gate_scale = source.attr(INTERNED("gate_scale")).cast<double>();
  options.gates = gates == "sample" ? Gates::kSample : gates == "threshold" ? Gates::kThreshold : Gates::kOpen;
  options.straight_through = source.attr(INTERNED("straight_through")).cast<bool>();
  options.normalize_kept = source.attr(INTERNED("normalize")).cast<std::string>() == "kept";
  options.add_zero_attn = source.attr(INTERNED("add_zero_attn")).cast<bool>();
  options.seed = static_cast<std::uint64_t>(seed);
  return options;
}

inline Sizes per_query(const Shape& s, Index columns) { return {s.batch, s.heads, s.queries, columns}; }
inline Sizes per_key(const Shape& s, Index columns) { return {s.batch, s.heads, s.keys, columns}; }
inline Sizes per_batch(const Shape& s) { return {s.batch, kAbsent, kAbsent, kAbsent}; }
inline Sizes per_head(const Shape& s) { return {kAbsent, s.heads, kAbsent, kAbsent}; }
inline Sizes path_sizes(const Shape& s, Index tokens) { return {s.batch, kAbsent, tokens, s.path_columns}; }
inline Sizes edge_sizes(const Shape& s) { return per_query(s, (s.keys + kKeysPerWord - 1) / kKeysPerWord); }

template <class Real>
void read_masks(Inputs<Real>& call, const TensorReader& tensors) {
  const Shape& s = call.shape;
  tensors.read_if_present(call.query_mask, "query_mask", {s.batch, kAbsent, s.queries, kAbsent});
  if (tensors.holds<std::uint8_t>("attn_mask"))
    tensors.read(call.bool_mask, "attn_mask", per_query(s, s.keys));
  else
    tensors.read_if_present(call.additive_mask, "attn_mask", per_query(s, s.keys));
}

template <class Real>
void read_inputs(Inputs<Real>& call, const TensorReader& tensors, const Options& options) {
  const Shape s = {tensors.size("q", 0), tensors.size("q", 1), tensors.size("q", 2), tensors.size("k", 2),
                   tensors.size("q", 3), tensors.size("v", 3), tensors.has("paths") ? tensors.size("paths", 2) : 0};
  for (const Index size : {s.batch, s.heads, s.queries, s.keys})
    if (size < 1 || size > kMostCoordinates) throw py::value_error("batch, heads and tokens must each number 1 to 2^31");
  if (options.query_offset < 0 || options.query_offset > kMostCoordinates) throw py::value_error("query_offset is out of range");
  call.shape = s;
  call.options = options;
  tensors.read(call.q, "q", per_query(s, s.depth));
  tensors.read(call.k, "k", per_key(s, s.depth));
  tensors.read(call.v, "v", per_key(s, s.value_depth));
  tensors.read(call.gate_bias, "gate_bias", per_head(s));
  tensors.read_if_present(call.paths, "paths", path_sizes(s, s.keys));
  tensors.read_if_present(call.given_edges, "given_edges", edge_sizes(s));
  read_masks(call, tensors);
  for (Index head = 0; head < s.heads; ++head)
    if (const Real bias = *call.gate_bias.row(0, head, 0); bias != bias) throw py::value_error("gate_bias is NaN");
}

template <class Real>
void read_rest(Forward<Real>& call, const TensorReader& tensors) {
  const Shape& s = call.shape;
  tensors.read(call.out, "out", per_query(s, s.value_depth));
  tensors.read(call.softmax, "softmax", per_query(s, 2));
  tensors.read_if_present(call.edges, "edges", edge_sizes(s));
  if (call.paths) tensors.read(call.paths_out, "paths_out", path_sizes(s, s.queries));
  tensors.read_if_present(call.penalty, "penalty", per_batch(s));
  if (call.penalty) tensors.read(call.pair_count, "pair_count", per_batch(s));
}

template <class Real>
void read_rest(Backward<Real>& call, const TensorReader& tensors) {
  const Shape& s = call.shape;
  tensors.read(call.out, "out", per_query(s, s.value_depth));
  tensors.read(call.softmax, "softmax", per_query(s, 2));
  tensors.read(call.out_grad, "out_grad", per_query(s, s.value_depth));
  tensors.read(call.q_grad, "q_grad", per_query(s, s.depth));
  tensors.read(call.k_grad, "k_grad", per_key(s, s.depth));
  tensors.read(call.v_grad, "v_grad", per_key(s, s.value_depth));
  tensors.read(call.gate_bias_grad, "gate_bias_grad", per_head(s));
  if (call.paths) tensors.read_if_present(call.paths_out_grad, "paths_out_grad", path_sizes(s, s.queries));
  if (call.paths_out_grad) tensors.read(call.paths_grad, "paths_grad", path_sizes(s, s.keys));
  tensors.read_if_present(call.penalty_grad, "penalty_grad", per_batch(s));
  if (call.penalty_grad) tensors.read(call.pair_count, "pair_count", per_batch(s));
}

}  // namespace sparse_attn
