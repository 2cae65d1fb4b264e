// The token-wise layers. Activations are [feature, token], with one problem in each lane.
//
// A layer adds its parameters' gradients up from `clear` on, and `write` puts them where its parameters
// lie in the stack's vector.
#pragma once

#include <cmath>

#include "../exp.h"
#include "../gemm.h"
#include "../transpose.h"

namespace sparse_attn::TARGET {

using Tokens = Matrix<Vec>;

// The gradient of a vector of parameters, with each lane's share apart.
class LaneSums {
 public:
  explicit LaneSums(Index count) : count_(count), sums_(count, 1) {}

  Vec& operator[](Index n) const { return sums_(n, 0); }
  void clear() const { sums_.zero(count_, 1); }

  NOINLINE void write(Real* target) const {
    for (Index n = 0; n < count_; ++n) target[n] = sum_in_every_lane((*this)[n])[0];
  }

 private:
  Index count_;
  Panel sums_;
};

class Linear {
 public:
  Linear(const Real* parameters, Index weight, Index bias, Index in, Index out, Index tokens)
      : weight_{parameters + weight, in, 1}, bias_(parameters + bias), weight_place_(weight), bias_place_(bias),
        in_(in), out_(out), tokens_(tokens) {}
  Linear(const Real* parameters, Index place, Index in, Index out, Index tokens)
      : Linear(parameters, place, place + in * out, in, out, tokens) {}

  NOINLINE void forward(const Tokens& x, const Tokens& y, bool accumulate = false) const {
    for (Index c = 0; c < out_; ++c)
      for (Index t = 0; t < tokens_; ++t) y(c, t) = accumulate ? y(c, t) + bias_[c] : splat(bias_[c]);
    multiply(y, weight_, x, out_, tokens_, in_, true);
  }

  // `x_by_row` is what `by_row` made of the input.
  NOINLINE void backward(const Panel& x_by_row, const Panel& dy, Index first_row, const Tokens& dx,
                                          bool accumulate = false) const {
    const Matrix<Real> entries = dy.scalars().from(first_row, 0);
    multiply(weight_grad_, Matrix<const Real>{entries.data, entries.row_stride, 1}, x_by_row, out_,
             ceil_div(in_, kLanes), tokens_ * kLanes, true);
    for (Index c = 0; c < out_; ++c) bias_grad_[c] += sum_of(tokens_, [&](Index t) { return dy(first_row + c, t); });
    multiply(dx, weight_.transposed(), dy.from(first_row, 0), in_, tokens_, out_, accumulate);
  }

  // A weight's gradient sums over the lanes, so it needs the input as [token and lane, feature].
  NOINLINE const Panel& by_row(const Tokens& x, const Panel& target) const {
    LaneRows<Real> lanes = rows_of(target, 0);
    for (Index t = 0; t < tokens_; ++t, lanes.start += kLanes * target.scalars().row_stride)
      scatter(lanes, in_, x.column(t));
    return target;
  }

  void clear() const { weight_grad_.zero(out_, ceil_div(in_, kLanes)), bias_grad_.clear(); }

  void write(Real* gradients) const {
    copy_out(weight_grad_, out_, in_, gradients + weight_place_, in_);
    bias_grad_.write(gradients + bias_place_);
  }

 private:
  Matrix<const Real> weight_;
  const Real* bias_;
  Index weight_place_, bias_place_, in_, out_, tokens_;
  Panel weight_grad_{out_, ceil_div(in_, kLanes)};
  LaneSums bias_grad_{out_};
};

class LayerNorm {
 public:
  LayerNorm(const Real* parameters, Index place, Index width, Index tokens, double epsilon)
      : weight_(parameters + place), place_(place), width_(width), tokens_(tokens), epsilon_(static_cast<Real>(epsilon)) {}

  const Panel& result() const { return result_; }

  NOINLINE const Panel& forward(const Tokens& x, FiniteCheck& finite) {
    const Real share = 1 / static_cast<Real>(width_);
    const Tokens unit = unit_, result = result_;
    const Index width = width_, tokens = tokens_;
    Vec centers[kKeysPerWord];
    for (Index t = 0; t < tokens; ++t) centers[t] = share * sum_of(width, [&](Index c) { return x(c, t); });
    for (Index t = 0; t < tokens; ++t) {
      const Vec center = centers[t];
      const Vec variance = share * sum_of(width, [&](Index c) { return (x(c, t) - center) * (x(c, t) - center); });
      finite.see(variance);
      scales_[t] = 1 / sqrt(variance + epsilon_);
    }
    for (Index c = 0; c < width; ++c) {
      const Vec weight = splat(weight_[c]), bias = splat(weight_[width + c]);
      for (Index t = 0; t < tokens; ++t) result(c, t) = fma(unit(c, t) = (x(c, t) - centers[t]) * scales_[t], weight, bias);
    }
    return result_;
  }

  // Adds to `dx`, and overwrites `dy`.
  NOINLINE void backward(Tokens dy, Tokens dx) const {
    const Real share = 1 / static_cast<Real>(width_);
    const Tokens unit = unit_;
    const Index width = width_, tokens = tokens_;
    for (Index c = 0; c < width; ++c) {
      const Vec weight = splat(weight_[c]);
      Vec weight_grad = {}, bias_grad = {};
      for (Index t = 0; t < tokens; ++t) {
        const Vec grad = dy(c, t);
        weight_grad = fma(grad, unit(c, t), weight_grad), bias_grad += grad;
        dy(c, t) = grad * weight;
      }
      grads_[c] += weight_grad, grads_[width + c] += bias_grad;
    }
    for (Index t = 0; t < tokens; ++t) {
      const Vec shift = share * sum_of(width, [&](Index c) { return dy(c, t); });
      const Vec stretch = share * sum_of(width, [&](Index c) { return dy(c, t) * unit(c, t); });
      const Vec scale = scales_[t];
      for (Index c = 0; c < width; ++c) dx(c, t) = fma(dy(c, t) - fma(unit(c, t), stretch, shift), scale, dx(c, t));
    }
  }

  void clear() const { grads_.clear(); }
  void write(Real* gradients) const { grads_.write(gradients + place_); }

 private:
  Vec scales_[kKeysPerWord];  // 1 / the standard deviation
  const Real* weight_;
  Index place_, width_, tokens_;
  Real epsilon_;
  Panel unit_{width_, tokens_}, result_{width_, tokens_};
  LaneSums grads_{2 * width_};
};

// x · Φ(x) in place, and its slope. Φ is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
NOINLINE inline void gelu(Tokens values, Tokens slopes, Index width, Index tokens) {
  // In two loops, since one chain of dependent instructions would be too long for the processor to overlap.
  for (Index c = 0; c < width; ++c)
    for (Index t = 0; t < tokens; ++t) slopes(c, t) = exp(values(c, t) * values(c, t) * Real(-0.5)) * Real(0.3989422804014327);
  for (Index c = 0; c < width; ++c)
    for (Index t = 0; t < tokens; ++t) {
      const Vec x = values(c, t), density = slopes(c, t);
      const Vec u = divide(splat(Real(1)), fma(abs(x), splat(Real(0.2316419)), splat(Real(1))));
      Vec tail = splat(Real(1.330274429));
      for (const double term : {-1.821255978, 1.781477937, -0.356563782, 0.319381530}) tail = fma(tail, u, splat(Real(term)));
      tail *= u * density;
      const Vec below = x > 0 ? 1 - tail : tail;
      values(c, t) = x * below, slopes(c, t) = fma(x, density, below);
    }
}

}  // namespace sparse_attn::TARGET
