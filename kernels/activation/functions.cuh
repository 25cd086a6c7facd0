// The activation functions and their derivatives, a pack at a time.
//
// With FP8 output an element moves three bytes, which pays for about 30 instructions. So each smooth function
// takes one approximate exponential and one approximate reciprocal; both are good to 2 ulps, unlike
// tanh.approx.
#pragma once

#include <numbers>

#include "common/pack.cuh"
#include "karat/activation.h"

namespace karat::kernels {

/// The two halves of a gated matrix, split along `axis`.
inline std::array<TensorView, 2> halves_of(const TensorView& view, int axis = 1) {
  TensorView first = view;
  first.shape[axis] /= 2;
  TensorView second = first;
  if (view.size() > 0)
    second.data =
        static_cast<char*>(view.data) + first.shape[axis] * view.strides[axis] * size_of(view.dtype);
  return {first, second};
}

/// The activated and the linear columns of a gated matrix.
inline std::array<TensorView, 2> gate_parts(const TensorView& view, GateLayout layout) {
  auto [first, second] = halves_of(view);
  if (layout == GateLayout::act_last) return {second, first};
  if (layout == GateLayout::act_first || view.size() == 0) return {first, second};
  second.data = static_cast<char*>(view.data) + view.strides[1] * size_of(view.dtype);
  first.strides[1] = second.strides[1] = 2 * view.strides[1];
  return {first, second};
}

/// The activated and the linear inputs of a pack of results, or their gradients.
struct GatePair {
  Floats a, g;
};

/// From two neighbouring packs of an interleaved row.
__device__ __forceinline__ GatePair deinterleaved(const Floats& first, const Floats& second) {
  GatePair pair;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    const Floats& source = i < kPackSize / 2 ? first : second;
    pair.a[i] = source[2 * i % kPackSize];
    pair.g[i] = source[2 * i % kPackSize + 1];
  }
  return pair;
}

__device__ __forceinline__ Floats operator*(Floats a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) a[i] *= b[i];
  return a;
}

struct Activated {
  Floats value;
  Floats slope;
};

/// A kernel argument. The function is chosen at run time, once per pack; an unused `value` or `slope` costs
/// nothing.
class ActivationFunction {
 public:
  explicit ActivationFunction(const Activation& activation)
      : formula_(activation.function == Function::relu       ? Formula::relu
                 : activation.function == Function::srelu    ? Formula::squared_relu
                 : activation.function == Function::gelu_erf ? Formula::erf
                                                             : Formula::sigmoid),
        is_clamped_(activation.clamped),
        limit_(activation.limit),
        offset_(activation.offset),
        relu_at_nan_(activation.relu_propagates_nan ? NAN : 0) {
    const Function function = activation.function;
    constexpr double kGeluFactor = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const double linear = is_clamped_                   ? activation.slope
                          : function == Function::gelu  ? kGeluFactor
                          : function == Function::qgelu ? 1.702
                                                        : 1;
    const double cubic = function == Function::gelu ? kGeluFactor * 0.044715 : 0;
    exponent_ = {static_cast<float>(-std::numbers::log2e * linear),
                 static_cast<float>(-std::numbers::log2e * cubic)};
    growth_ = {static_cast<float>(linear), static_cast<float>(3 * cubic)};
  }

  /// Functions that differ only in their constants.
  enum class Formula : int { sigmoid, relu, squared_relu, erf };

  [[nodiscard]] __host__ __device__ Formula formula() const { return formula_; }

  /// For callers that know formula().
  template <Formula kFormula>
  [[nodiscard]] __device__ __forceinline__ Activated by(const Floats& x) const {
    return each(x, [&](float v) {
      if constexpr (kFormula == Formula::sigmoid) return times_sigmoid(v);
      if constexpr (kFormula == Formula::relu) return Point{relu(v), step(v)};
      if constexpr (kFormula == Formula::squared_relu) return squared(relu(v));
      if constexpr (kFormula == Formula::erf) return erf_gelu(v);
    });
  }

  /// Calls `use` with the function of a pack, so that several packs can share one choice.
  template <class Use>
  __device__ __forceinline__ auto choose(const Use& use) const {
    if (formula_ == Formula::sigmoid) return use([&](const Floats& x) { return by<Formula::sigmoid>(x); });
    if (formula_ == Formula::erf) return use([&](const Floats& x) { return by<Formula::erf>(x); });
    if (formula_ == Formula::squared_relu)
      return use([&](const Floats& x) { return by<Formula::squared_relu>(x); });
    return use([&](const Floats& x) { return by<Formula::relu>(x); });
  }

  __device__ __forceinline__ Activated operator()(const Floats& x) const {
    return choose([&](const auto& function) { return function(x); });
  }

  /// What gated() does to its inputs first.
  template <int kCount>
  __device__ __forceinline__ void limit(GatePair (&pairs)[kCount]) const {
    if (!is_clamped_) return;
#pragma unroll
    for (GatePair& pair : pairs) clamp(pair.a, pair.g);
  }

  [[nodiscard]] __device__ __forceinline__ Floats gated(Floats a, Floats g) const {
    if (is_clamped_) clamp(a, g);
    return (*this)(a).value * g;
  }

  template <bool kMayClamp>
  [[nodiscard]] __device__ __forceinline__ GatePair gated_gradient(const Floats& dy, GatePair x) const {
    Floats dy_a = dy, dy_g = dy;
    if (kMayClamp && is_clamped_) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (x.a[i] > limit_) dy_a[i] = 0;
        if (fabsf(x.g[i]) > limit_) dy_g[i] = 0;
      }
      clamp(x.a, x.g);
    }
    const Activated f = (*this)(x.a);
    return {f.slope * dy_a * x.g, f.value * dy_g};
  }

 private:
  using Function = Activation::Function;

  struct Point {
    float value;
    float slope;
  };

  struct Quadratic {
    float constant = 0;
    float square = 0;

    /// In this order a zero `square` never meets an overflowed x * x.
    __device__ float operator()(float x) const { return fmaf(square * x, x, constant); }
  };

  template <class At>
  __device__ __forceinline__ static Activated each(const Floats& x, const At& at) {
    Activated results;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const Point point = at(x[i]);
      results.value[i] = point.value;
      results.slope[i] = point.slope;
    }
    return results;
  }

  /// Also adds the offset. A NaN stays one.
  __device__ __forceinline__ void clamp(Floats& a, Floats& g) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      a[i] = a[i] > limit_ ? limit_ : a[i];
      g[i] = (fabsf(g[i]) > limit_ ? copysignf(limit_, g[i]) : g[i]) + offset_;
    }
  }

  [[nodiscard]] __device__ float relu(float x) const { return fmaxf(x <= 0 ? 0 : x, relu_at_nan_); }

  [[nodiscard]] __device__ float step(float x) const {
    const float otherwise = x <= 0 ? 0 : relu_at_nan_;
    return x > 0 ? 1 : otherwise;
  }

  __device__ static Point squared(float x) { return {x * x, 2 * x}; }

  /// x * sig(t), where t is linear in x for silu and qgelu, and cubic for gelu.
  [[nodiscard]] __device__ Point times_sigmoid(float x) const {
    const float sigmoid = reciprocal_flushing(1 + exp2_flushing(x * exponent_(x)));
    const float value = x * sigmoid;
    return {value, fmaf(value * (1 - sigmoid), growth_(x), sigmoid)};
  }

  /// x * Phi(x), from Phi(-|x|) = exp(-x^2 / 2) * t * P(t) with t = 1 / (1 + 0.3 |x|).
  /// P is a weighted minimax fit on |x| <= 13, off by at most 2^-26, and by 2e-6 of the tail.
  __device__ static Point erf_gelu(float x) {
    constexpr float kCoefficients[] = {0.0341961831F, -0.14979738F, 0.191129714F, -0.0370988175F,
                                       0.118278153F,  0.103516571F, 0.120098904F, 0.119676672F};
    constexpr float kDensityAtZero = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    const float t = reciprocal_flushing(fmaf(fabsf(x), 0.3F, 1));
    const float bell = exp2_flushing(-std::numbers::log2e_v<float> / 2 * x * x);
    float polynomial = kCoefficients[0];
#pragma unroll
    for (size_t i = 1; i < sizeof kCoefficients / sizeof(float); ++i)
      polynomial = fmaf(polynomial, t, kCoefficients[i]);
    const float tail = polynomial * t * bell;
    const float phi = x < 0 ? tail : 1 - tail;
    return {x * phi, fmaf(x * bell, kDensityAtZero, phi)};
  }

  Formula formula_;
  bool is_clamped_;
  float limit_, offset_;
  float relu_at_nan_;
  Quadratic exponent_;  ///< -log2(e) * t / x
  Quadratic growth_;    ///< dt / dx
};

}  // namespace karat::kernels
