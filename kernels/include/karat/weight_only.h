// Products with 4-bit weights. docs/ops/weight_only.md gives their exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

/// As GPTQ, AWQ and ggml store their codes.
enum class WeightPacking : uint8_t { k8, n8, q4_0 };

/// Some kernels repack the weights into their workspace. A caller that keeps the workspace can do that once.
enum class Steps : uint8_t { both, prepare, multiply };

/// d [m,n] = a [m,k] * ((code - zero) * scale).
struct WeightOnlyGemmArgs {
  TensorView a;            ///< f16 or bf16
  TensorView code;         ///< i32 [k/8, n] or [k, n/8], or u8 [n, k/32 * 18], rounded up
  TensorView scale;        ///< [groups, n] in the dtype of a; q4_0 has none
  TensorView zero;         ///< optional: u8 [groups, n], or i32 [groups, n/8]
  TensorView group_index;  ///< optional: i32 [k]
  TensorView d;
  WeightPacking packing = WeightPacking::k8;
  int64_t group = 128;  ///< 0 for all of k; q4_0 has 32
  int zero_offset = 0;  ///< added to each stored zero
  Steps steps = Steps::both;

  void check() const;
  static Kernels<WeightOnlyGemmArgs> kernels();
  static WeightOnlyGemmArgs from(const Call& call);
};

}  // namespace karat::kernels
