// Reads a call of the operator from the named tuples of sparse_attn/_call.py and backends/results.py.
#pragma once

#include <algorithm>

#include "tensor.h"

namespace sparse_attn {

constexpr Index kMostCoordinates = Index{1} << 31;  // They are 32-bit words of the generator's counter.

inline Options read_options(py::handle source, std::uint64_t seed) {
  const auto says = [](const py::object& text, const char* word) { return PyUnicode_CompareWithASCIIString(py::str(text).ptr(), word) == 0; };
  Options options;
  const py::object gates = source.attr(INTERNED("gates"));
  const py::tuple window = source.attr(INTERNED("window_size"));
  const Index left = window[0].cast<Index>(), right = source.attr(INTERNED("is_causal")).cast<bool>() ? 0 : window[1].cast<Index>();
  options.query_offset = source.attr(INTERNED("query_offset")).cast<Index>();
  if (options.query_offset < 0 || std::max({options.query_offset, left, right}) > kMostCoordinates)
    throw py::value_error("query_offset or window_size is out of range");
  options.band = {left < 0 ? -kUnlimited : options.query_offset - left, right < 0 ? kUnlimited : options.query_offset + right};
  options.dropout_p = source.attr(INTERNED("dropout_p")).cast<double>();
  options.scale = source.attr(INTERNED("scale")).cast<double>();
  options.gate_scale = source.attr(INTERNED("gate_scale")).cast<double>();
  options.softcap = source.attr(INTERNED("softcap")).cast<double>();
  options.gates = says(gates, "sample") ? Gates::kSample : says(gates, "threshold") ? Gates::kThreshold : Gates::kOpen;
  options.straight_through = source.attr(INTERNED("straight_through")).cast<bool>();
  options.normalize_kept = says(source.attr(INTERNED("normalize")), "kept");
  options.add_zero_attn = source.attr(INTERNED("add_zero_attn")).cast<bool>();
  options.relative = source.attr(INTERNED("relative")).cast<bool>();
  options.seed = seed;
  return options;
}

inline Sizes per_query(const Shape& s, Index columns) { return {s.batch, s.heads, s.queries, columns}; }
inline Sizes per_key(const Shape& s, Index columns) { return {s.batch, s.heads / s.group, s.keys, columns}; }
inline Sizes per_batch(const Shape& s) { return {s.batch, kAbsent, kAbsent, kAbsent}; }
inline Sizes per_head(const Shape& s) { return {kAbsent, s.heads, kAbsent, kAbsent}; }
inline Sizes path_sizes(const Shape& s, Index tokens) { return {s.batch, kAbsent, tokens, s.path_columns}; }
inline Sizes edge_sizes(const Shape& s) { return per_query(s, (s.keys + kKeysPerWord - 1) / kKeysPerWord); }
constexpr Sizes kScalar = {kAbsent, kAbsent, kAbsent, kAbsent};

template <class T>
void read_by_key(const Argument& tensor, View<T>& view, const Shape& shape, Index columns) {
  tensor.read(view, per_key(shape, columns));
  view.grouped = true;
}

template <class Real>
void read_masks(Inputs<Real>& call, Arguments x) {
  const Shape& s = call.shape;
  ARGUMENT(x, query_mask).read_if_present(call.query_mask, {s.batch, kAbsent, s.queries, kAbsent});
  if (const Argument mask = ARGUMENT(x, attn_mask); mask.holds<std::uint8_t>())
    mask.read(call.bool_mask, per_query(s, s.keys));
  else
    mask.read_if_present(call.additive_mask, per_query(s, s.keys));
}

// A bias that is a number goes into `fixed_bias`, which must outlive the call.
template <class Real>
void read_inputs(Inputs<Real>& call, Arguments x, py::handle options, Real& fixed_bias) {
  const Argument q = ARGUMENT(x, q), k = ARGUMENT(x, k), v = ARGUMENT(x, v), paths = ARGUMENT(x, paths);
  Shape& s = call.shape = {q.size(0), q.size(1), q.size(2), k.size(2), q.size(3), v.size(3), paths ? paths.size(2) : 0};
  for (const Index size : {s.batch, s.heads, s.queries, s.keys, k.size(1)})
    if (size < 1 || size > kMostCoordinates) throw py::value_error("batch, heads and tokens must each number 1 to 2^31");
  if (s.heads % k.size(1)) throw py::value_error("k has the wrong shape");
  s.group = s.heads / k.size(1);
  View<const std::uint64_t> seed;
  ARGUMENT(x, seed).read_if_present(seed, kScalar);
  call.options = read_options(options, seed ? *seed.data : 0);
  q.read(call.q, per_query(s, s.depth));
  read_by_key(k, call.k, s, s.depth);
  read_by_key(v, call.v, s, s.value_depth);
  paths.read_if_present(call.paths, path_sizes(s, s.keys));
  read_masks(call, x);
  const Argument biases = ARGUMENT(x, gate_bias);
  if (const py::handle number = x.find(INTERNED("gate_bias")); PyFloat_Check(number.ptr()))
    call.gate_bias.data = &(fixed_bias = static_cast<Real>(number.cast<double>()));
  else
    biases.read(call.gate_bias, biases.dimensions() ? per_head(s) : kScalar);
  for (Index head = 0; head < s.heads; ++head)
    if (const Real bias = *call.gate_bias.row(0, head, 0); bias != bias) throw py::value_error("gate_bias is NaN");
}

template <class Real>
void read_rest(Forward<Real>& call, py::handle given_edges, Arguments result) {
  const Shape& s = call.shape;
  Argument(given_edges, "given_edges").read_if_present(call.given_edges, edge_sizes(s));
  ARGUMENT(result, out).read(call.out, per_query(s, s.value_depth));
  ARGUMENT(result, softmax).read(call.softmax, per_query(s, 2));
  ARGUMENT(result, edges).read_if_present(call.edges, edge_sizes(s));
  if (call.paths) ARGUMENT(result, paths_out).read(call.paths_out, path_sizes(s, s.queries));
  ARGUMENT(result, penalty).read_if_present(call.penalty, per_batch(s));
  if (call.penalty) ARGUMENT(result, pair_count).read(call.pair_count, per_batch(s));
}

// Its first axis counts shares, among which the batch is dealt out. The others are the mask's.
template <class Real>
void read_mask_gradient(Backward<Real>& call, const Argument& shares) {
  const Shape& s = call.shape;
  const auto full_or_one = [&](int axis, Index full) { return shares.size(axis) == 1 ? 1 : full; };
  call.mask_shares = std::clamp<Index>(shares.size(0), 1, s.batch);
  shares.read(call.mask_grad, {call.mask_shares, full_or_one(1, s.heads), full_or_one(2, s.queries), full_or_one(3, s.keys)});
}

template <class Real>
void read_rest(Backward<Real>& call, Arguments saved, Arguments upstream, Arguments gradients) {
  const Shape& s = call.shape;
  ARGUMENT(saved, edges).read_if_present(call.given_edges, edge_sizes(s));
  ARGUMENT(saved, out).read(call.out, per_query(s, s.value_depth));
  ARGUMENT(saved, softmax).read(call.softmax, per_query(s, 2));
  ARGUMENT(upstream, out_grad).read(call.out_grad, per_query(s, s.value_depth));
  ARGUMENT(gradients, q_grad).read(call.q_grad, per_query(s, s.depth));
  read_by_key(ARGUMENT(gradients, k_grad), call.k_grad, s, s.depth);
  read_by_key(ARGUMENT(gradients, v_grad), call.v_grad, s, s.value_depth);
  ARGUMENT(gradients, gate_bias_grad).read_if_present(call.gate_bias_grad, per_head(s));
  if (const Argument shares = ARGUMENT(gradients, mask_grad)) read_mask_gradient(call, shares);
  if (call.paths) ARGUMENT(upstream, paths_out_grad).read_if_present(call.paths_out_grad, path_sizes(s, s.queries));
  if (call.paths_out_grad) ARGUMENT(gradients, paths_grad).read(call.paths_grad, path_sizes(s, s.keys));
  ARGUMENT(upstream, penalty_grad).read_if_present(call.penalty_grad, per_batch(s));
  if (call.penalty_grad) ARGUMENT(saved, pair_count).read(call.pair_count, per_batch(s));
}

}  // namespace sparse_attn
