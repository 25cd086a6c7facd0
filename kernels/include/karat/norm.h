// LayerNorm and RMSNorm. docs/ops/norm.md gives their exact meaning.
#pragma once

#include "karat/cast.h"

namespace karat::kernels {

/// What multiplies a normalised row: gamma, 1 + gamma, or 1 + gamma rounded to gamma's dtype.
enum class NormGain : uint8_t { gamma, one_plus_gamma, rounded_one_plus_gamma };

struct NormOptions {
  bool centered = true;  ///< LayerNorm; false is RMSNorm, which ignores `beta`, `mu` and `dbeta`
  NormGain gain = NormGain::gamma;
  int64_t sm_margin = 0;  ///< multiprocessors to leave free
};

/// y = (x - mu) * rsigma * gain + beta.
struct NormFwdArgs {
  TensorView x, y;         ///< [rows, cols]
  TensorView gamma, beta;  ///< [cols]
  TensorView mu, rsigma;   ///< f32 [rows], written
  float epsilon = 1e-6F;
  NormOptions options;
  Fp8Output fp8;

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

  void check() const;
  static Kernels<NormBwdArgs> kernels();
  static NormBwdArgs from(const Call& call);
};

}  // namespace karat::kernels
