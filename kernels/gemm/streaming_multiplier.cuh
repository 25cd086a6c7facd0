// The warps that decode and multiply the stages of the streaming 4-bit product.
#pragma once

#include "common/convert.cuh"
#include "gemm/streaming_problem.cuh"
#include "sm80/warp_mma.cuh"

namespace karat::kernels::streaming {

/// Turns one column's codes into 16-bit numbers. As the last bits of kOrigin, a code adds itself to that.
template <DType kDType>
class Codes {
  using Pair = std::conditional_t<kDType == DType::f16, __half2, __nv_bfloat162>;
  static constexpr uint32_t kOrigin = kDType == DType::f16 ? 0x64006400 : 0x43004300;
  /// An f16 also has room for a code four bits higher up, which saves a shift.
  static constexpr uint32_t kHighOrigin = 0x54005400;

 public:
  /// `zeros` has one to a byte.
  __device__ Codes(uint32_t zeros, int col) {
    zero_ = __byte_perm(zeros, kOrigin, 0x5050 + col * 0x0101);
    high_zero_ = zero_ * 16 + (kHighOrigin - kOrigin * 16);
  }

  /// Nibbles i and i + 4, less the zero.
  [[nodiscard]] __device__ __forceinline__ uint32_t pair(uint32_t word, int i) const {
    if (kDType == DType::f16 && i % 2 == 1)
      return less(word >> 4 * (i - 1), 0x00F000F0, kHighOrigin, high_zero_);
    return less(word >> 4 * i, 0x000F000F, kOrigin, zero_);
  }

 private:
  __device__ __forceinline__ static uint32_t less(uint32_t word, uint32_t mask, uint32_t origin,
                                                  uint32_t zero) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(word), "r"(mask), "r"(origin));
    const Pair difference = __hsub2(reinterpret_cast<const Pair&>(bits), reinterpret_cast<const Pair&>(zero));
    return reinterpret_cast<const uint32_t&>(difference);
  }

  uint32_t zero_, high_zero_;
};

/// One lane's sums.
template <DType kDType, int kRuns>
class Multiplier {
 public:
  __device__ Multiplier(const Problem& p, int strip) : p_(p) {
    const int g = spread(lane() / 4), t = lane() % 4;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      codes_at_[odd] = held(strip * kCodeBoxBytes + sm90::swizzled_offset(4 * odd + t, 16 * g));
      terms_at_[odd] = held(a_boxes(p.plan) + sm90::swizzled_offset(g, 16 * (4 * odd + t)));
    }
    const int runs = p.plan.runs_offset + strip * kRuns * int{sizeof(Run)};
    const bool has_packed_zeros = p.w.zero.dtype == DType::i32;
    scales_at_ = held(runs + g * int{sizeof(uint2)});
    zeros_at_ =
        held(runs + int{sizeof(Run::scales)} + (has_packed_zeros ? g / 2 : g) * int{sizeof(uint32_t)});
    zeros_order_ = held(!has_packed_zeros ? 0x3210 : g % 2 == 0 ? 0x5140 : 0x7362);
    zeros_mask_ = held(has_packed_zeros ? 0x0F0F0F0F : ~0U);
    zeros_offset_ = held((p.w.zero.data != nullptr ? p.w.zero_offset : 8) * 0x01010101);
  }

  template <int kHalves>
  __device__ __forceinline__ void add(int stage) {
#pragma unroll(kHalves > 1 ? 2 : kRuns)  // for lack of registers
    for (int run = 0; run < kRuns; ++run) {
      const int run_at = stage + run * int{sizeof(Run)};
      const uint32_t zeros = zeros_of(shared_at<uint32_t>(run_at + zeros_at_));
      const Codes<kDType> cols[4] = {{zeros, 0}, {zeros, 1}, {zeros, 2}, {zeros, 3}};
      float partial[kHalves][8] = {};
#pragma unroll
      for (int step = run * kRunSteps; step < (run + 1) * kRunSteps; ++step) {
        uint4 a[kHalves];
#pragma unroll
        for (int half = 0; half < kHalves; ++half)
          a[half] =
              *shared_at<uint4>(stage + terms_at_[step % 2] + (step / 2 * kHalves + half) * kBoxAlignment);
        add_step(partial, *shared_at<uint4>(stage + codes_at_[step % 2] + step / 2 * kBoxAlignment), a, cols);
      }
      // Only q4_0 has f16 scales beside bf16.
      const DType scale_dtype = kDType == DType::f16 || kRuns == 1 ? kDType : p_.w.scale.dtype;
      const uint2 four = *shared_at<uint2>(run_at + scales_at_);
      const float2 low = widen_pair(four.x, scale_dtype), high = widen_pair(four.y, scale_dtype);
      const float scales[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i)
        sums_[i / 8][i % 8] = fmaf(scales[i % 8 / 2], partial[i / 8][i % 8], sums_[i / 8][i % 8]);
    }
  }

  __device__ __forceinline__ void write(WarpSums& sums) const {
    const int own = lane();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& half = sums_[i / 2];
      sums.rows[i / 2 * 8 + spread(own % 4 * 2 + i % 2)][spread(own / 4)] = {
          half[i % 2], half[2 + i % 2], half[4 + i % 2], half[6 + i % 2]};
    }
  }

 private:
  static constexpr int kRunSteps = kChunkSteps / kRuns;

  /// Lanes that read together take rows and columns four apart, which the swizzle puts in other banks.
  __device__ static int spread(int g) { return g % 2 * 4 + g / 2; }

  /// One to a byte.
  [[nodiscard]] __device__ __forceinline__ uint32_t zeros_of(const uint32_t* word) const {
    return (__byte_perm(*word, *word >> 4, zeros_order_) & zeros_mask_) + zeros_offset_;
  }

  /// Multiply `part` has the terms 2 * part + (0, 4, 1, 5) of each lane's eight.
  template <int kHalves>
  __device__ __forceinline__ static void add_step(float (&partial)[kHalves][8], const uint4 codes,
                                                  const uint4 (&a)[kHalves], const Codes<kDType> (&cols)[4]) {
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
      for (int col = 0; col < 4; col += 2) {
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[i] = cols[col + i % 2].pair(words[col + i % 2], 2 * part + i / 2);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const uint32_t low = part == 0 ? a[half].x : a[half].y, high = part == 0 ? a[half].z : a[half].w;
          sm80::mma<kDType>(partial[half] + 2 * col, weights,
                            {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)});
        }
      }
    }
  }

  const Problem& p_;
  int codes_at_[2], terms_at_[2];  ///< in even and odd steps
  int scales_at_, zeros_at_;
  uint32_t zeros_order_, zeros_mask_, zeros_offset_;
  float sums_[2][8] = {};  ///< [8 rows][2 * column + row % 2]
};

template <int kHalves, class Multiplier>
__device__ __forceinline__ void multiply_tile(const Problem& p, const Tile& tile, int team, Lap& lap,
                                              Multiplier& multiplier) {
  const Plan& plan = p.plan;
  const int first_term = first_term_of(plan, tile, team);
  const bool is_first_lane = lane() == 0;
#pragma unroll 1
  for (int left = static_cast<int>(p.w.k); left > 0; left -= tile.round_terms, lap.advance(plan)) {
    const int stage = lap.stage * plan.teams + team;
    StageBarriers& barriers = barriers_of(plan, stage);
    wait(barriers.full, lap.parity);
    if (first_term < left) multiplier.template add<kHalves>(stage * plan.stage_bytes);
    __syncwarp();
    if (is_first_lane) barriers.empty.arrive();
  }
}

}  // namespace karat::kernels::streaming
