// The last step of any op that may have an FP8 output: track amax, scale, and narrow.
#pragma once

#include "common/convert.cuh"
#include "common/team.cuh"
#include "karat/cast.h"

namespace karat::kernels {

/// Queues the writing of `scale_inv`, and of `amax` as `amax_in` or 0. Does nothing for other dtypes.
void begin_fp8_output(const Fp8Output& fp8, DType out_dtype, const Launch& launch);

/// A kernel argument. Each thread calls start() once, apply() on its results, and finish() once; kBytes is
/// the size of the output dtype, and for anything but FP8 apply() only rounds.
template <int kBytes>
class OutputCast {
 public:
  /// The shared memory that finish() needs.
  static constexpr size_t kScratchBytes = kTeamScratchBytes;

  struct State {
    float scale;
    float amax;
  };

  OutputCast(const Fp8Output& fp8, DType dtype)
      : scale_(static_cast<const float*>(fp8.scale.data)),
        amax_(static_cast<unsigned*>(fp8.amax.data)),
        dtype_(dtype),
        saturate_(fp8.saturate),
        propagate_nan_(fp8.propagate_nan) {}

  [[nodiscard]] __device__ State start() const { return {.scale = kBytes == 1 ? *scale_ : 1, .amax = 0}; }

  /// Results that lie outside the tensor have to be 0, or they would count toward amax.
  __device__ __forceinline__ Pack<kBytes> apply(Floats results, State& state) const {
    if constexpr (kBytes == 1) {
      state.amax = propagate_nan_ ? largest_magnitude(results, state.amax, MaxOfBits{})
                                  : largest_magnitude(results, state.amax, Max{});
#pragma unroll
      for (float& result : results.values) result = __fmul_rn(result, state.scale);
      const Pack<1> pack = narrow<1>(results, dtype_);
      return saturate_ ? pack : with_overflow(pack, results);
    } else {
      return narrow<kBytes>(results, dtype_);
    }
  }

  /// The whole block has to call it, and has to be whole warps that no longer use `scratch`.
  __device__ void finish(const State& state, float* scratch) const {
    if constexpr (kBytes == 1) {
      const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
      const float warp_amax = warp_reduce(state.amax, MaxOfBits{});
      if (thread % kWarpSize == 0) scratch[thread / kWarpSize] = warp_amax;
      __syncthreads();
      if (thread >= kWarpSize) return;
      const float block_amax =
          warp_reduce(thread < blockDim.x * blockDim.y / kWarpSize ? scratch[thread] : 0.0F, MaxOfBits{});
      if (thread == 0) atomicMax(amax_, __float_as_uint(block_amax));
    }
  }

 private:
  /// Magnitudes order as their bits do, with NaN above infinity.
  struct MaxOfBits {
    __device__ float operator()(float a, float b) const {
      return (__float_as_uint(a) & INT32_MAX) > (__float_as_uint(b) & INT32_MAX)
                 ? a
                 : __uint_as_float(__float_as_uint(b) & INT32_MAX);
    }
  };

  template <class Larger>
  __device__ static float largest_magnitude(const Floats& results, float largest, Larger larger) {
#pragma unroll
    for (const float result : results.values) largest = larger(largest, fabsf(result));
    return largest;
  }

  /// The conversion instruction always saturates. The code after the largest finite one is NaN in e4m3 and
  /// infinity in e5m2, which is what overflow has to give.
  [[nodiscard]] __device__ Pack<1> with_overflow(Pack<1> pack, const Floats& scaled) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const bool overflows = dtype_ == DType::e4m3 ? fabsf(scaled[i]) > 464 : fabsf(scaled[i]) >= 61440;
      if (overflows) pack.words[i / 4] += 1U << i % 4 * 8;
    }
    return pack;
  }

  const float* scale_;
  unsigned* amax_;
  DType dtype_;
  bool saturate_;
  bool propagate_nan_;
};

}  // namespace karat::kernels
