// A whole layer of experts. docs/ops/fused_moe.md gives its exact meaning.
#pragma once

#include "karat/activation.h"

namespace karat::kernels {

/// out[i] = sum over c of weights[i,c] * w2[E] @ gated(w1[E] @ x[i]), where E = ids[i,c] - expert_offset.
struct FusedMoeArgs {
  TensorView x, w1, w2;           ///< [t,n], [e,2f,n] and [e,n,f]
  TensorView ids, weights;        ///< i32 and f32 [t,k]
  TensorView w1_scale, w2_scale;  ///< with FP8 or FP4 weights: one for each block
  TensorView x_scale;             ///< with an e4m3 x: one for each w_block_k columns of a row
  TensorView out;
  Activation activation = {.function = Activation::Function::silu, .gated = true};
  int expert_offset = 0;
  int64_t w_block_n = 128, w_block_k = 128;  ///< 0 stands for the whole extent
  bool requantize = false;

  void check() const;
  static Kernels<FusedMoeArgs> kernels();
  static FusedMoeArgs from(const Call& call);
};

}  // namespace karat::kernels
