// What the Hopper forward needs to multiply e4m3 as it is.
//
// An FP8 wgmma sums only along the rows of a tile, so V is first transposed into workspace. Its keys change
// places there, so that P needs no shuffle between the two products.
#pragma once

#include "attention/forward.cuh"
#include "attention/sm90_tiles.cuh"

namespace karat::kernels::attention {

/// The key, of 16, that the tensor cores meet in place `place`. A lane gives them four weights in a row, and
/// holds two neighbours out of every eight keys.
__host__ __device__ constexpr int key_in_place(int place) {
  return place % 4 / 2 * 8 + place / 4 * 2 + place % 2;
}

/// Queues the filling of `tiles` from `problem.v`.
void transpose_values(const Problem& problem, const ValueTiles& tiles, const Launch& launch);

__device__ inline uint32_t narrow_to_e4m3(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

/// Weights::set for e4m3, in the order of key_in_place().
template <int kWords, int kCount>
__device__ __forceinline__ void set_e4m3(Weights<DType::e4m3, kWords>& weights,
                                         const float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    const float* first = values + i / 2 * 8 + i % 2 * 2;
    uint32_t& word = weights.slices[i / 4][i % 4];
    word = narrow_to_e4m3(first[0], first[1], first[4], first[5]);
    asm volatile("" : "+r"(word)::"memory");
  }
}

/// store_o for an `o` in e4m3, with its scale and amax.
template <int kCount>
__device__ __forceinline__ void store_e4m3_o(const Problem& problem, const Division& division,
                                             const ForwardResults& results, const Job& job, int warp,
                                             const float (&sums)[kCount], const float (&factors)[2]) {
  const float scale = results.o.scale.get();
  float largest = 0;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const auto row = ResultRow::of(job, division, warp * kWarpRows + row_of(2 * h));
    const int first = lane_index() % 4 * 16;
    char* target = static_cast<char*>(results.o.data) + results.o.index(job.sequence, row.slot, row.head);
    float row_largest = 0;
#pragma unroll
    for (int j = 0; j < kCount / 4; j += 8) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float four[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          four[e] = sums[4 * (j + 2 * i + e / 2) + 2 * h + e % 2] * factors[h];
          row_largest = fmaxf(row_largest, fabsf(four[e]));
        }
        words[i] = narrow_to_e4m3(four[0] * scale, four[1] * scale, four[2] * scale, four[3] * scale);
      }
      transpose_among_lanes(words);
      if (!row.exists || 8 * j + first >= problem.dvo) continue;
      *reinterpret_cast<uint4*>(target + 8 * j + first) = {
          __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
          __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
    }
    if (row.exists) largest = fmaxf(largest, row_largest);
  }
  results.o.amax.include(largest);
}

}  // namespace karat::kernels::attention
