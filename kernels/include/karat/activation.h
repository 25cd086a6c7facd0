// Activation functions, plain and gated. docs/ops/activation.md gives their exact meaning.
#pragma once

#include <optional>

#include "karat/block_scale.h"
#include "karat/cast.h"

namespace karat::kernels {

/// Where a row of a gated kind has its activated inputs: in its first half, its last, or its even columns.
enum class GateLayout : uint8_t { act_first, act_last, interleaved };

/// The attribute `kind`, and those that go with it.
struct Activation {
  enum class Function : uint8_t { gelu, silu, qgelu, relu, srelu, gelu_erf };

  Function function = Function::gelu;
  /// A row of `x` has an activated and a linear input for each result.
  bool gated = false;
  /// Otherwise relu, srelu and their derivatives are 0 at NaN.
  bool relu_propagates_nan = false;
  GateLayout layout = GateLayout::act_first;
  /// Makes a gated silu `a' * sig(slope * a') * (g' + offset)`, with a' <= limit and |g'| <= limit.
  bool clamped = false;
  float limit = 7, slope = 1.702F, offset = 1;

  [[nodiscard]] int64_t halves() const { return gated ? 2 : 1; }
  void check(const char* op) const;
  static Activation from(const Call& call);
};

/// y [rows, cols] = f(x), or f(a) * g for x = [a, g].
struct ActivationFwdArgs {
  TensorView x, y;
  Activation activation;
  Fp8Output fp8;
  /// Takes the place of `y`: the result is its `x`, which is left absent.
  std::optional<BlockQuantizeArgs> quantize;

  void check() const;
  static Kernels<ActivationFwdArgs> kernels();
  static ActivationFwdArgs from(const Call& call);
};

/// dx, shaped like x, from dy [rows, cols].
struct ActivationBwdArgs {
  TensorView dy, x, dx;
  Activation activation;
  Fp8Output fp8;

  void check() const;
  static Kernels<ActivationBwdArgs> kernels();
  static ActivationBwdArgs from(const Call& call);
};

}  // namespace karat::kernels
