// Runs each float kernel on random calls, in buffers of exactly the needed size, and compares it with the
// float64 kernel. It needs no Python, so it runs under sanitizers and emulators.
//
//   driver CALLS [wide]     `wide` also runs the avx512 target, for a build that made it from AVX2
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <random>
#include <string>

#include "../../csrc/cpu/kernel.h"

using namespace sparse_attn;

using Results = std::map<std::string, std::vector<double>>;

// Equal seeds make equal calls, whatever Real is.
template <class Real>
class RandomCall {
 public:
  explicit RandomCall(unsigned seed) : random_(seed) {
    const Index tokens = std::array<Index, 4>{8, 32, 100, 300}[seed % 4], problems = tokens > 32 ? 2 : 7;
    const Index group = pick(4) == 1 ? 2 : 1, offset = pick(9) - 1;
    const Shape s = inputs_.shape = {pick(problems), group * pick(3 / group + group - 1), pick(tokens), pick(tokens),
                                     pick(37), pick(20), pick(6), group};
    const Band band = {pick(3) == 1 ? offset - pick(tokens) : -kUnlimited, coin() ? offset : kUnlimited};
    inputs_.options = {band, offset, coin() ? 0.25 : 0, 0.5, 0.75, pick(3) == 1 ? 1.5 : 0, Gates(pick(3) - 1),
                       coin(), coin(), coin(), seed};
    inputs_.q = input<Real>({s.batch, s.heads, s.queries, s.depth});
    inputs_.k = input<Real>({s.batch, s.heads / group, s.keys, s.depth});
    inputs_.v = input<Real>({s.batch, s.heads / group, s.keys, s.value_depth});
    inputs_.k.grouped = inputs_.v.grouped = true;
    inputs_.paths = input<Real>({s.batch, 1, s.keys, s.path_columns});
    inputs_.gate_bias = input<Real>({1, s.heads, 1, 1});
    if (coin()) inputs_.query_mask = input<std::uint8_t>({s.batch, 1, s.queries, 1});
    if (coin()) inputs_.bool_mask = input<std::uint8_t>({s.batch, 1, coin() ? s.queries : 1, s.keys});
    else if (coin()) inputs_.additive_mask = input<Real>({1, s.heads, s.queries, coin() ? s.keys : 1});
  }

  // Empty `edges` are filled with the kernel's own. Others are imposed on it.
  Results run(const Kernel<Real>& kernel, Layout layout, std::vector<std::uint32_t>& edges) {
    const Shape s = inputs_.shape;
    const Sizes words = {s.batch, s.heads, s.queries, (s.keys + kKeysPerWord - 1) / kKeysPerWord};
    const bool given = !edges.empty(), redraw = coin();
    edges.resize(count(words));
    Forward<Real> f;
    Backward<Real> b;
    static_cast<Inputs<Real>&>(f) = static_cast<Inputs<Real>&>(b) = inputs_;
    if (given) f.given_edges = view<const std::uint32_t>(edges.data(), words);
    else f.edges = view(edges.data(), words);
    if (given || !redraw) b.given_edges = view<const std::uint32_t>(edges.data(), words);

    b.out = output(f.out, "out", {s.batch, s.heads, s.queries, s.value_depth});
    b.softmax = output(f.softmax, "softmax", {s.batch, s.heads, s.queries, 2});
    b.pair_count = output(f.pair_count, "pair_count", {s.batch, 1, 1, 1});
    output(f.paths_out, "paths", {s.batch, 1, s.queries, s.path_columns});
    output(f.penalty, "penalty", {s.batch, 1, 1, 1});
    b.out_grad = input<Real>({s.batch, s.heads, s.queries, s.value_depth});
    b.paths_out_grad = input<Real>({s.batch, 1, s.queries, s.path_columns});
    b.penalty_grad = input<Real>({s.batch, 1, 1, 1});
    output(b.q_grad, "q_grad", {s.batch, s.heads, s.queries, s.depth});
    output(b.k_grad, "k_grad", {s.batch, s.heads / s.group, s.keys, s.depth});
    output(b.v_grad, "v_grad", {s.batch, s.heads / s.group, s.keys, s.value_depth});
    b.k_grad.grouped = b.v_grad.grouped = true;
    if (inputs_.additive_mask && coin()) {
      b.mask_shares = pick(s.batch);
      output(b.mask_grad, "mask_grad", {b.mask_shares, coin() ? s.heads : 1, coin() ? s.queries : 1, s.keys}, 0);
    }
    output(b.paths_grad, "paths_grad", {s.batch, 1, s.keys, s.path_columns});
    output(b.gate_bias_grad, "gate_bias_grad", {1, s.heads, 1, 1});
    if (!kernel.forward(f, layout, 2) || !kernel.backward(b, layout, 2)) std::abort();

    return results();
  }

  // With q and k in eighths every product is exact, so all kernels find the same edges.
  Results infer(const Kernel<Real>& kernel, bool decoding, bool sparse) {
    Forward<Real> f;
    static_cast<Inputs<Real>&>(f) = inputs_;
    Shape& s = f.shape;
    if (decoding) s.queries = std::min<Index>(s.queries, 2);
    f.q = input<Real>({s.batch, s.heads, s.queries, s.depth}, 8);
    f.k = input<Real>({s.batch, s.heads / s.group, s.keys, s.depth}, 8);
    f.k.grouped = true;
    f.options.relative = sparse;
    std::vector<std::uint32_t> edges(count({s.batch, s.heads, s.queries, (s.keys + kKeysPerWord - 1) / kKeysPerWord}));
    f.edges = view(edges.data(), {s.batch, s.heads, s.queries, (s.keys + kKeysPerWord - 1) / kKeysPerWord});
    output(f.out, "out", {s.batch, s.heads, s.queries, s.value_depth});
    output(f.softmax, "softmax", {s.batch, s.heads, s.queries, 2});
    if (!kernel.infer(f, 2)) std::abort();
    return results();
  }

 private:
  using Sizes = std::array<Index, 4>;

  Results results() const {
    Results all;
    for (const auto& [name, values] : outputs_) all[name].assign(values.begin(), values.end());
    return all;
  }

  Index pick(Index most) { return 1 + static_cast<Index>(random_()) % most; }
  bool coin() { return pick(2) == 1; }
  static std::size_t count(Sizes n) { return static_cast<std::size_t>(n[0] * n[1] * n[2] * n[3]); }

  template <class T>
  static View<T> view(T* data, Sizes sizes, bool transposed = false) {
    View<T> result{data};
    Index stride = 1;
    for (const int axis : transposed ? std::array{2, 3, 0, 1} : std::array{3, 2, 1, 0})
      result.stride[axis] = sizes[axis] == 1 ? 0 : stride, stride *= sizes[axis];
    return result;
  }

  template <class T>
  View<const T> input(Sizes sizes, Index steps = 1024) {
    const auto values = std::make_shared<std::vector<T>>(count(sizes));
    for (T& x : *values) x = static_cast<T>(sizeof(T) == 1 ? pick(4) > 1 : static_cast<double>(pick(2 * steps - 1) - steps) / static_cast<double>(steps));
    memory_.push_back(values);
    return view<const T>(values->data(), sizes, pick(4) == 1);
  }

  View<const Real> output(View<Real>& target, const char* name, Sizes sizes, Real fill = NAN) {
    Real* data = (outputs_[name] = std::vector<Real>(count(sizes), fill)).data();
    target = view(data, sizes);
    return view<const Real>(data, sizes);
  }

  std::mt19937 random_;
  Inputs<Real> inputs_;
  std::vector<std::shared_ptr<void>> memory_;
  std::map<std::string, std::vector<Real>> outputs_;
};

bool are_close(const Results& found, const Results& expected, const char* kernel, unsigned seed) {
  for (const auto& [name, exact] : expected) {
    double largest = 1;
    for (const double x : exact) largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
    for (std::size_t n = 0; n < exact.size(); ++n)
      if (const double x = found.at(name)[n]; x != exact[n] && !(std::abs(x - exact[n]) <= 2e-5 * largest))
        return std::printf("%s, call %u: %s is %g, not %g\n", kernel, seed, name.c_str(), x, exact[n]), false;
  }
  return true;
}

bool agrees(const Kernel<float>& kernel, unsigned seed) {
  const Layout layout = seed % 8 < 4 ? Layout::kTiny : Layout::kTiled;
  std::vector<std::uint32_t> edges, exact_edges;
  const Results found = RandomCall<float>(seed).run(kernel, layout, edges);
  RandomCall<double>(seed).run(float64::kernel, layout, exact_edges);
  int flipped = 0;
  for (std::size_t n = 0; n < edges.size(); ++n) flipped += __builtin_popcount(edges[n] ^ exact_edges[n]);
  if (flipped > 1) return std::printf("%s, call %u: %d edges differ\n", kernel.name, seed, flipped), false;

  const bool decoding = seed % 3 == 0, sparse = seed % 5 < 3;
  return are_close(found, RandomCall<double>(seed).run(float64::kernel, layout, edges), kernel.name, seed) &&
         are_close(RandomCall<float>(seed).infer(kernel, decoding, sparse),
                   RandomCall<double>(seed).infer(float64::kernel, decoding, sparse), kernel.name, seed);
}

// Random inputs and unwritten outputs, for the kernels that exist in float alone.
class Buffers {
 public:
  explicit Buffers(unsigned seed) : random_(seed) {}

  Index pick(Index most) { return 1 + static_cast<Index>(random_()) % most; }
  float* output(Index size) { return outputs_.emplace_back(size, NAN).data(); }
  const float* input(Index size) {
    for (float& x : inputs_.emplace_back(size)) x = static_cast<float>(pick(2047) - 1024) / 2048;
    return inputs_.back().data();
  }

  View<const float> input(Index a, Index b, Index c) { return {input(a * b * c), {b * c, 0, c, 1}}; }
  View<float> output(Index a, Index b, Index c) { return {output(a * b * c), {b * c, 0, c, 1}}; }

  std::vector<float> results() const {
    std::vector<float> all;
    for (const std::vector<float>& part : outputs_) all.insert(all.end(), part.begin(), part.end());
    return all;
  }

 private:
  std::mt19937 random_;
  std::vector<std::vector<float>> inputs_, outputs_;
};

std::vector<float> run_rowwise(const Kernel<float>& kernel, unsigned seed) {
  using rowwise::Kind;
  Buffers b(seed);
  const Index groups = b.pick(2), rows = b.pick(seed % 8 ? 100 : 500), in = b.pick(20), width = 3 + b.pick(20);
  rowwise::Call<float> call = {groups, rows, {}, {}, {}, {}, {}, nullptr};
  const auto add = [&](Kind kind, Index out, Index skip) {
    rowwise::Step<float> step = {kind, call.steps.empty() ? in : call.steps.back().out, out, skip, 1, {}, {}, {}, {}};
    if (const Index size = groups * step.weight_size())
      step.weight = b.input(size), step.weight_grad = b.output(size), step.bias = b.input(groups * out),
      step.bias_grad = b.output(groups * out);
    call.steps.push_back(step);
  };
  add(Kind::kLinear, width, 0), add(Kind::kTransposedLinear, 32, 0), add(Kind::kGate, 16, 0), add(Kind::kLinear, width, 3);
  const auto bytes = static_cast<std::size_t>(groups * call.tiles() * call.saved_per_tile()) * sizeof(float);
  const std::unique_ptr<void, void (*)(void*)> saved(std::aligned_alloc(64, bytes), std::free);
  call.saved = static_cast<float*>(saved.get());
  call.x = b.input(groups, rows, in), call.y = b.output(groups, rows, width);
  kernel.rowwise(call, 2);
  call.y_grad = b.input(groups, rows, width), call.x_grad = b.output(groups, rows, in);
  kernel.rowwise(call, 2);
  return b.results();
}

std::vector<float> run_stack(const Kernel<float>& kernel, unsigned seed) {
  Buffers b(seed);
  const Index batch = b.pick(20), heads = b.pick(2), depth = 4 + b.pick(13), width = heads * depth;
  const Index count = b.pick(seed % 32 == 12 ? 30 : 6), context = b.pick(3) - 1, keys = count + context, columns = b.pick(5);
  stack::Call<float> call = {};
  call.attention.shape = {batch, heads, count, keys, depth, depth, columns};
  for (Index n = b.pick(2); n > 0; --n)
    call.blocks.push_back({{{}, 0, 0, 0.5, 0.25, 0, Gates(b.pick(3) - 1), true, n == 1, false, seed}, b.pick(40), 0.1, 0.1});
  call.attention.additive_mask = {b.input(heads * keys), {0, keys, 0, 1}};
  call.attention.paths = b.input(batch, keys, columns);
  call.parameters = b.input(call.parameter_count());
  call.tokens = b.input(batch, count, width), call.context = b.input(batch, context, width);
  call.out = b.output(batch, count, width), call.paths_out = b.output(batch, count, columns);
  call.penalty = b.output(batch, 1, 1);
  if (!kernel.stack(call, 2)) std::abort();
  call.out_grad = b.input(batch, count, width), call.paths_out_grad = b.input(batch, count, columns);
  call.penalty_grad = b.input(batch, 1, 1), call.parameters_grad = b.output(call.parameter_count());
  call.tokens_grad = b.output(batch, count, width), call.context_grad = b.output(batch, context, width);
  if (!kernel.stack(call, 2)) std::abort();
  return b.results();
}

std::vector<float> run_recurrence(const Kernel<float>& kernel, unsigned seed) {
  using rowwise::Kind;
  Buffers b(seed);
  recurrence::Call<float> c = {};
  c.rows = b.pick(60), c.steps = b.pick(3), c.lag = b.pick(2), c.tokens = b.pick(3), c.features = b.pick(2);
  c.inputs = b.pick(3) - 1, c.contexts = b.pick(5), c.depth = 16;
  const Index width = 3 + b.pick(20), variables = c.variables(), known = c.lag * (variables + c.inputs);
  const auto linear = [&](Index in, Index out, Index skip) {
    return rowwise::Step<float>{Kind::kLinear, in, out, skip, 0, b.input(c.tokens * in * out), b.input(c.tokens * out), {}, {}};
  };
  c.embed.steps = {linear(c.source_width() - 1, width, 0)};
  c.mix.steps = {linear(width, 32, 0), {Kind::kGate, 32, 16, 0, 1, {}, {}, {}, {}}, linear(16, width, 3)};
  c.head.steps = {linear(width, (2 + c.contexts) * c.features, 0)};
  c.probe = b.input(c.tokens * width * 2 * c.depth), c.probe_bias = b.input(c.tokens * 2 * c.depth);
  c.input_keys = b.input(c.inputs * c.depth), c.thresholds = b.input(c.tokens * c.sources());
  c.values = b.input(c.sources() * c.source_width() * width), c.absorb = b.input(c.tokens * c.contexts * width);
  c.context_query = b.input(c.tokens * width * c.contexts), c.context_thresholds = b.input(c.tokens * c.contexts);
  c.context = b.input(c.rows * c.contexts);
  std::vector<std::vector<double>> memory;
  const auto doubles = [&](Index rows, Index time, Index columns) {
    const float* values = b.input(rows * time * columns);
    return View<const double>{memory.emplace_back(values, values + rows * time * columns).data(), {0, time * columns, columns, 1}};
  };
  c.reading = doubles(1, known, c.read_width()), c.offsets = doubles(1, 1, c.read_width());
  c.unit = doubles(1, c.tokens, c.features), c.history = doubles(c.rows, c.lag, variables);
  c.drives = doubles(c.rows, c.lag + c.steps - 1, c.inputs);
  std::vector<double> frames(static_cast<std::size_t>(c.rows * c.steps * variables), NAN);
  c.frames = {frames.data(), {0, c.steps * variables, variables, 1}}, c.result = {frames.data(), {0, c.steps * variables, variables, 1}};
  kernel.unroll(c, 2);
  const Index length = c.lag + c.steps;
  std::vector<double> path_grad(static_cast<std::size_t>(c.rows * length * variables), 1);
  std::vector<double> drives_grad(static_cast<std::size_t>(c.rows * (length - 1) * c.inputs));
  std::vector<float> results(static_cast<std::size_t>(c.rows * c.contexts));
  c.path_grad = {path_grad.data(), {0, length * variables, variables, 1}};
  c.drives_grad = {drives_grad.data(), {0, (length - 1) * c.inputs, c.inputs, 1}}, c.context_grad = results.data();
  kernel.unroll(c, 2);
  for (const std::vector<double>* part : {&frames, &path_grad, &drives_grad}) results.insert(results.end(), part->begin(), part->end());
  return results;
}

// The Python tests hold the baseline against PyTorch.
bool networks_agree(const Kernel<float>& kernel, unsigned seed) {
  for (const auto run : {run_rowwise, run_stack, run_recurrence}) {
    const std::vector<float> found = run(kernel, seed), expected = run(baseline::kernel, seed);
    for (std::size_t n = 0; n < found.size(); ++n)
      if (!(std::abs(found[n] - expected[n]) <= 1e-4f * (1 + std::abs(expected[n]))))
        return std::printf("%s, network %u: %g, not %g\n", kernel.name, seed, found[n], expected[n]), false;
  }
  return true;
}

int main(int count, char** arguments) {
  std::vector<const Kernel<float>*> kernels = usable_kernels();
#ifdef __x86_64__
  if (count > 2) kernels.insert(kernels.begin(), &avx512::kernel);
#endif
  const unsigned calls = count > 1 ? static_cast<unsigned>(std::atoi(arguments[1])) : 1;
  for (const Kernel<float>* kernel : kernels) {
    for (unsigned seed = 0; seed < calls; ++seed)
      if (!agrees(*kernel, seed) || (seed % 4 == 0 && !networks_agree(*kernel, seed))) return 1;
    std::printf("%s\n", kernel->name);
  }
}
