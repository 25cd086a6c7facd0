// What the kernels of block_quantize share.
#pragma once

#include "block/operands.cuh"
#include "common/team.cuh"

namespace karat::kernels {

/// Turns a block's largest magnitude into its scale. Whatever the input, the scale is positive and no NaN.
class Scaler {
 public:
  explicit Scaler(const BlockQuantizeArgs& args)
      : rule_(args.scale_rule), floor_(args.amax_floor), largest_code_(largest_of(args.q.dtype)) {}

  [[nodiscard]] __device__ float scale_for(float amax) const {
    if (rule_ == ScaleRule::mx) {
      const int exponent = exponent_field(amax) - exponent_field(largest_code_) + 127;
      return e8m0_value(exponent > 0 ? exponent : 0);
    }
    const float scale = __fdiv_rn(fmaxf(amax, floor_), largest_code_);
    return rule_ == ScaleRule::amax ? scale
                                    : __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
  }

 private:
  static float largest_of(DType dtype) {
    if (dtype == DType::e2m1) return 6;
    return dtype == DType::e4m3 ? 448 : 57344;
  }
  __device__ static int exponent_field(float x) { return static_cast<int>(__float_as_uint(x) >> 23 & 0xFF); }

  ScaleRule rule_;
  float floor_;
  float largest_code_;
};

/// The kernel for blocks of any shape.
void quantize_in_two_passes(const BlockQuantizeArgs& args, const Launch& launch);
size_t two_pass_workspace_bytes(const BlockQuantizeArgs& args, const Launch& launch);

}  // namespace karat::kernels
