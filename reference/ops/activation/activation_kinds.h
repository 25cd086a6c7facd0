// The activation functions and their slopes, in the error arithmetic.
#pragma once

#include "reference/model/estimates.h"
#include "reference/ops/activation/activation.h"

namespace karat {

class Activation {
 public:
  Activation(const Case& c, const Precision& precision);

  /// f(x)
  [[nodiscard]] Estimates value(const Estimates& x) const;
  /// What a gated kind multiplies f(a) by: g, or with the clamped kind g' + offset.
  [[nodiscard]] Estimates linear(const Estimates& g) const;
  /// dy * f'(x), times linear(gate) if there is one.
  [[nodiscard]] Estimates gradient(const Estimates& dy, const Estimates& x,
                                   const Estimates* gate = nullptr) const;
  /// Of a gated kind, with respect to g.
  [[nodiscard]] Estimates linear_gradient(const Estimates& dy, const Estimates& a, const Estimates& g) const;

 private:
  enum class Function : uint8_t { gelu, silu, qgelu, relu, srelu, gelu_erf };

  /// p(x), and x * p'(x) if it is wanted.
  struct Step {
    Estimates p, x_dp;
  };

  struct Clamp {
    double limit, offset;
  };

  [[nodiscard]] Estimates unclamped_value(const Estimates& x) const;
  [[nodiscard]] Estimates unclamped_gradient(const Estimates& dy, const Estimates& x,
                                             const Estimates* gate) const;
  [[nodiscard]] bool is_rectified() const {
    return function_ == Function::relu || function_ == Function::srelu;
  }
  [[nodiscard]] Estimates in_range(const Estimates& x, Estimates result) const;
  [[nodiscard]] Estimates rectified(const Doubles& x, const Doubles& where_positive) const;
  [[nodiscard]] Step step(const Doubles& x, bool wants_slope) const;
  [[nodiscard]] Step sigmoid_step(const Estimates& x, bool wants_slope) const;
  [[nodiscard]] Step normal_step(const Estimates& x, bool wants_slope) const;

  const Precision& precision_;
  Function function_;
  std::optional<Clamp> clamp_;
  double slope_;  ///< of the sigmoid's argument at 0
  bool is_defined_everywhere_;
  double relu_at_nan_;
  double tanh_error_;
  double lost_step_;  ///< a step this small may come out as 0, because exp(-t) overflows
};

class CastOutput;

/// Gives `output` the activation, or its gradient if `inputs` has `dy`.
void expect_activation(const Case& c, const Tensors& inputs, const Model& model, CastOutput& output);

}  // namespace karat
