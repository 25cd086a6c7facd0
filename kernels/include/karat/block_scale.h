// Block scaling. docs/ops/block_scale.md gives the ops' exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

enum class ScaleRule : uint8_t { amax, pow2_up, mx, nvfp4 };
enum class Tie : uint8_t { even, zero, away };
enum class ScaleFormat : uint8_t { mn_major, packed_ue8m0, packed_ue8m0_k_grouped };

/// The elements that share a scale; 0 stands for the whole extent.
struct BlockShape {
  int64_t m = 1;
  int64_t n = 128;

  /// The same blocks of a rank-2 tensor, with extents from 1 to the tensor's own.
  [[nodiscard]] BlockShape within(const TensorView& matrix) const;
};

/// x is about q * scale, with x and q [m,n] and one scale per block.
struct BlockQuantizeArgs {
  TensorView x, q, scale;
  BlockShape block;
  ScaleRule scale_rule = ScaleRule::amax;
  float amax_floor = 1e-4F;
  Tie tie = Tie::even;
  TensorView global_scale;  ///< f32 [1], for the nvfp4 rule: x is about q * scale / global_scale
  bool swizzled = false;    ///< `scale` is dense, and padded to whole tiles of 128 x 4

  void check() const;
  static Kernels<BlockQuantizeArgs> kernels();
  static BlockQuantizeArgs from(const Call& call);
};

/// x = q * scale, with x and q [m,n] and one scale per block.
struct BlockDequantizeArgs {
  TensorView q, scale, x;
  BlockShape block;
  TensorView global_scale;  ///< optional, f32 [1]: divides x
  bool swizzled = false;    ///< as in BlockQuantizeArgs

  void check() const;
  static Kernels<BlockDequantizeArgs> kernels();
  static BlockDequantizeArgs from(const Call& call);
};

/// `out` is `scale` with the mn axis last.
struct ScaleLayoutArgs {
  TensorView scale, out;
  TensorView group_sizes;  ///< i32 [g], for the k-grouped format only
  int64_t mn = 0;
  ScaleFormat format = ScaleFormat::mn_major;
  int64_t block_mn = 1;
  int64_t block_k = 128;

  [[nodiscard]] bool is_grouped() const { return format == ScaleFormat::packed_ue8m0_k_grouped; }

  void check() const;
  static Kernels<ScaleLayoutArgs> kernels();
  static ScaleLayoutArgs from(const Call& call);
};

}  // namespace karat::kernels
