// LayerNorm and RMSNorm. docs/ops/norm.md gives their exact meaning.
#pragma once

#include <optional>

#include "karat/block_scale.h"
#include "karat/cast.h"

namespace karat::kernels {

/// What multiplies a normalised row: gamma, 1 + gamma, or 1 + gamma rounded to gamma's dtype.
enum class NormGain : uint8_t { gamma, one_plus_gamma, rounded_one_plus_gamma };

struct NormOptions {
  bool centered = true;  ///< LayerNorm; false is RMSNorm, which ignores `beta`, `mu` and `dbeta`
  NormGain gain = NormGain::gamma;
  int64_t sm_margin = 0;  ///< multiprocessors to leave free
};

enum class GateAt : uint8_t { after, before };
enum class GateKind : uint8_t { silu, sigmoid };

/// The steps around a forward norm. Each tensor is optional, and but for the residual has the dtype of x.
struct NormFusion {
  TensorView residual, residual_out;  ///< [rows, cols], in x's dtype or f32; they may be the same memory
  TensorView gate;                    ///< [rows, cols]
  TensorView mod_scale, mod_shift;    ///< [ceil(rows / rows_per_mod), cols]
  int64_t rows_per_mod = 1;
  bool rounds_input = false;        ///< normalise `residual_out`, and not the unrounded sum
  bool rounds_before_gain = false;  ///< to gamma's dtype
  GateAt gate_at = GateAt::after;
  GateKind gate_kind = GateKind::silu;
};

/// y = (x - mu) * rsigma * gain + beta.
struct NormFwdArgs {
  TensorView x, y;         ///< [rows, cols]; they may be the same memory
  TensorView gamma, beta;  ///< [cols]
  TensorView mu, rsigma;   ///< f32 [rows], written
  float epsilon = 1e-6F;
  NormOptions options;
  Fp8Output fp8;
  NormFusion fusion;
  /// Takes the place of `y`: the result is its `x`, which is left absent.
  std::optional<BlockQuantizeArgs> quantize;

  void check() const;
  static Kernels<NormFwdArgs> kernels();
  static NormFwdArgs from(const Call& call);
};

/// The gradients, from the statistics that the forward pass saved.
struct NormBwdArgs {
  TensorView dy, x, dx;             ///< [rows, cols]
  TensorView mu, rsigma;            ///< f32 [rows]
  TensorView gamma, dgamma, dbeta;  ///< [cols]
  NormOptions options;
  TensorView dresidual_out;  ///< optional, like x: is added to dx

  void check() const;
  static Kernels<NormBwdArgs> kernels();
  static NormBwdArgs from(const Call& call);
};

}  // namespace karat::kernels
