// The activation kinds: six functions, each plain or gated, and a clamped SwiGLU. Other families use them
// too.
#pragma once

#include "reference/ops/common.h"

namespace karat {

/// In matching order.
inline const Names kPlainKinds = {"gelu", "silu", "qgelu", "relu", "srelu", "gelu_erf"};
inline const Names kGatedKinds = {"geglu", "swiglu", "qgeglu", "reglu", "sreglu", "geglu_erf"};
inline constexpr const char* kClampedKind = "swiglu_clamped";

inline bool is_clamped(const Case& c) { return c.is("kind", kClampedKind); }
inline bool is_gated(const Case& c) { return contains(kGatedKinds, c.text("kind")) || is_clamped(c); }
inline bool is_squared(const Case& c) { return c.is("kind", "srelu") || c.is("kind", "sreglu"); }

struct Lines;

/// Where x holds the activated and the linear input of each element of a [rows, cols] result.
class GateColumns {
 public:
  GateColumns(const Case& c, int64_t cols);

  [[nodiscard]] int64_t activated(int64_t i) const {
    return i * step_ + i / cols_ * skipped_ + (distance_ < 0 ? cols_ : 0);
  }
  [[nodiscard]] int64_t linear(int64_t i) const { return activated(i) + distance_; }
  /// For lines that lie within rows of the result.
  [[nodiscard]] Lines activated(Lines lines) const;
  [[nodiscard]] Lines linear(const Lines& lines) const;

 private:
  int64_t cols_;
  int64_t step_ = 1;
  int64_t skipped_ = 0;   ///< after each row's activated inputs
  int64_t distance_ = 0;  ///< from an activated input to its linear one
};

/// The plain kinds, the gated ones and the clamped one.
Names activation_kinds();
/// `gate_layout`, `limit`, `slope` and `offset`, which follow `kind`.
std::vector<Param> gate_params();
Param relu_nan_param();

/// The width of `x`: `cols`, or twice that for a gated kind.
DimExpr activation_width(const Case& c);

/// `x`, after `dy` for a gradient, with magnitudes at which their products stay in range.
TensorSpecs activation_inputs(const Case& c, bool is_gradient);

/// About the largest result from those inputs, for choosing an FP8 scale.
double largest_activation_result(const Case& c, const Tensors& inputs);

ReferenceFunction activation_fwd_reference, activation_bwd_reference;

}  // namespace karat
