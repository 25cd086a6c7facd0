// What the kernels of block_quantize share.
#pragma once

#include "block/operands.cuh"
#include "common/team.cuh"

namespace karat::kernels {

/// The rows and columns of blocks.
inline std::array<int64_t, 2> count_blocks(const TensorView& matrix, const BlockShape& block) {
  const BlockShape extents = block.within(matrix);
  return {ceil_div(matrix.shape[0], extents.m), ceil_div(matrix.shape[1], extents.n)};
}

/// Turns a block's largest magnitude into its scale.
class Scaler {
 public:
  explicit Scaler(const BlockQuantizeArgs& args)
      : global_scale_(static_cast<const float*>(args.global_scale.data)),
        rule_(args.scale_rule),
        is_i8_(args.q.dtype == DType::i8),
        floor_(args.amax_floor),
        largest_code_(largest_of(args.q.dtype)),
        inverse_of_largest_(1 / largest_code_) {}

  struct Scaling {
    float scale;
    float factor;  ///< what CodeMatrix::store takes
  };

  __device__ __forceinline__ Scaling operator()(float amax) const {
    if (rule_ == ScaleRule::nvfp4) {
      const float global = __ldg(global_scale_);
      const float scale = e4m3_value(e4m3_code(amax * global * (1.0F / 6)));
      return {scale, scale == 0 ? 0 : quotient(global, scale)};
    }
    const float scale = scale_for(amax);
    return {scale, is_i8_ ? scale : quotient(1, scale)};
  }

 private:
  static float largest_of(DType dtype) {
    if (dtype == DType::e2m1) return 6;
    if (dtype == DType::i8) return 127;
    return dtype == DType::e4m3 ? 448 : 57344;
  }
  __device__ static int exponent_field(float x) { return static_cast<int>(__float_as_uint(x) >> 23 & 0xFF); }

  [[nodiscard]] __device__ float scale_for(float amax) const {
    if (rule_ == ScaleRule::mx) {
      const int exponent = exponent_field(amax) - exponent_field(largest_code_) + 127;
      return e8m0_value(exponent > 0 ? exponent : 0);
    }
    const float scale = quotient(fmaxf(amax, floor_), largest_code_, inverse_of_largest_);
    return rule_ == ScaleRule::amax ? scale
                                    : __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
  }

  const float* global_scale_;
  ScaleRule rule_;
  bool is_i8_;
  float floor_;
  float largest_code_, inverse_of_largest_;
};

inline bool is_power_of_two_in(int64_t size, int64_t lowest, int64_t highest) {
  return size >= lowest && size <= highest && std::has_single_bit(static_cast<uint64_t>(size));
}

/// Whether a block is the packs of 2 to 32 neighbouring lanes.
inline bool has_lane_blocks(const BlockQuantizeArgs& args) {
  return args.block.m == 1 &&
         is_power_of_two_in(args.block.n, int64_t{2} * kPackSize, int64_t{kWarpSize} * kPackSize);
}

/// A kernel argument, for blocks whose sides are powers of two. A whole row counts as the block of column 0.
struct Quantizer {
  explicit Quantizer(const BlockQuantizeArgs& args)
      : q(args.q, args.tie),
        scales(args.scale, args.swizzled),
        scaler(args),
        rows(args.q.shape[0]),
        cols(args.q.shape[1]),
        log2_block_m(std::countr_zero(static_cast<uint32_t>(args.block.m))),
        log2_block_n(std::countr_zero(static_cast<uint32_t>(args.block.n))) {}

  /// The lanes whose packs lie in one block; 0 for blocks of one column.
  [[nodiscard]] __device__ unsigned lanes() const { return (1U << log2_block_n) / kPackSize; }

  /// Returns the factor for the block of element (row, col), and stores the scale if `leads` the block.
  [[nodiscard]] __device__ __forceinline__ float settle_scale(int64_t row, int64_t col, float amax,
                                                              bool leads) const {
    const auto [scale, factor] = scaler(amax);
    if (leads) store_scale(row, col, scale);
    return factor;
  }

  __device__ __forceinline__ void store_scale(int64_t row, int64_t col, float scale) const {
    const int64_t block = col >> log2_block_n;
    if (row < rows && block << log2_block_n < cols) scales.store(row >> log2_block_m, block, scale);
  }

  /// The factors for four packs of each lane, if has_lane_blocks. Pack u has its largest magnitude in
  /// maxima[u], and one lane of its block calls `store(u, scale)`. The lanes of a block share out its packs,
  /// which saves most of the divisions.
  template <class Store>
  __device__ __forceinline__ void settle_lane_blocks(const float (&maxima)[4], float (&factors)[4],
                                                     const Store& store) const {
    const unsigned sharing = std::min(lanes(), 4U);
    const auto settle = [&](unsigned u, float amax) {
      const auto [scale, factor] = scaler(amax);
      if ((threadIdx.x & (lanes() - 1)) < sharing) store(static_cast<int>(u), scale);
      return factor;
    };
    float amax = split_maxima(maxima[0], maxima[1], 1);
    const float other_amax = split_maxima(maxima[2], maxima[3], 1);
    if (sharing == 4) amax = split_maxima(amax, other_amax, 2);
#pragma unroll
    for (unsigned distance = 4; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes()) break;
      amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, static_cast<int>(distance)));
    }
    const unsigned own = threadIdx.x & (sharing - 1);
    const float factor = settle(own, amax);
    const float other_factor = sharing == 2 ? settle(own + 2, other_amax) : factor;
#pragma unroll
    for (int u = 0; u < 4; ++u)
      factors[u] = __shfl_sync(kWholeWarp, u < 2 ? factor : other_factor, u, static_cast<int>(sharing));
  }

  CodeMatrix q;
  ScaleMatrix scales;
  Scaler scaler;
  int64_t rows, cols;
  int log2_block_m;
  int log2_block_n;

 private:
  /// Lanes `distance` apart each end up with one of two maxima: the lower lane with that of `low`.
  __device__ __forceinline__ static float split_maxima(float low, float high, int distance) {
    const bool is_upper = (threadIdx.x & distance) != 0;
    return fmaxf(is_upper ? high : low, __shfl_xor_sync(kWholeWarp, is_upper ? low : high, distance));
  }
};

/// Does nothing unless the scales are swizzled.
void clear_scale_padding(const BlockQuantizeArgs& args, const Launch& launch);

const char* held_declines(const BlockQuantizeArgs& args);
void quantize_held(const BlockQuantizeArgs& args, const Launch& launch);
const char* realigned_declines(const BlockQuantizeArgs& args);
void quantize_realigned(const BlockQuantizeArgs& args, const Launch& launch);

/// The kernel for blocks of any shape.
void quantize_in_two_passes(const BlockQuantizeArgs& args, const Launch& launch);
size_t two_pass_workspace_bytes(const BlockQuantizeArgs& args, const Launch& launch);

}  // namespace karat::kernels
