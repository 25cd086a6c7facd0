// A warp's share of a result in registers, as mma.sync and wgmma both leave it.
//
// A warp holds 16 rows of a result. Element 4j + 2h + e of a thread is row lane / 4 + 8h, column
// 8j + 2 * (lane % 4) + e.
#pragma once

#include "attention/tensors.cuh"

namespace karat::kernels::attention {

inline constexpr int kWarpRows = 16;
inline constexpr float kLog2E = 1.44269504088896341F;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int row_of(int element) { return lane_index() / 4 + element % 4 / 2 * 8; }
__device__ inline int column_of(int element) { return element / 4 * 8 + element % 2 + lane_index() % 4 * 2; }

/// Tells the compiler that a value is the same across the warp, so that it need not take a register.
template <class T>
__device__ T uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

/// Keeps what is computed from a value inside its loop or branch. Hoisted, that would take registers.
template <class T>
__device__ __forceinline__ T unhoisted(T value) {
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

/// Transposes a square matrix whose rows are held by lanes that lie kApart apart.
template <int kApart = 1, int kSide>
__device__ __forceinline__ void transpose_among_lanes(uint32_t (&words)[kSide]) {
#pragma unroll
  for (int distance = 1; distance < kSide; distance *= 2) {
    const bool is_upper = (lane_index() & distance * kApart) != 0;
#pragma unroll
    for (int low = 0; low < kSide; ++low) {
      if ((low & distance) != 0) continue;
      const int high = low + distance;
      const uint32_t got =
          __shfl_xor_sync(kWholeWarp, is_upper ? words[low] : words[high], distance * kApart);
      words[low] = is_upper ? got : words[low];
      words[high] = is_upper ? words[high] : got;
    }
  }
}

/// The largest value among the four lanes that share a row.
template <class T>
__device__ T highest_in_row(T value) {
  value = max(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return max(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

/// Where a row of a result goes. The tensor has aligned rows of the kernel's dtype, or of f32.
struct RowTarget {
  int64_t start;  ///< the index of its first element
  int channels;   ///< 0 if the row does not exist
};

/// Stores row h of each thread times factors[h]. `target_of(row)` places each of the warp's 16 rows.
template <DType kDType, int kCount, class TargetOf>
__device__ __forceinline__ void store_rows(const Strided& tensor, const TargetOf& target_of,
                                           const float (&sums)[kCount], const float (&factors)[2]) {
  const RowTarget targets[2] = {target_of(row_of(0)), target_of(row_of(2))};
  const auto pair = [&](int j, int h) {
    return float2{sums[4 * j + 2 * h] * factors[h], sums[4 * j + 2 * h + 1] * factors[h]};
  };
  if (tensor.dtype == DType::f32) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float* row = static_cast<float*>(tensor.data) + targets[h].start + column_of(0);
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        if (8 * j < targets[h].channels - column_of(0)) *reinterpret_cast<float2*>(row + 8 * j) = pair(j, h);
      }
    }
    return;
  }
  const int first = lane_index() % 4 * 8;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    uint16_t* row = static_cast<uint16_t*>(tensor.data) + targets[h].start + first;
#pragma unroll
    for (int j = 0; j < kCount / 4; j += 4) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = narrow_pair(pair(j + i, h).x, pair(j + i, h).y, kDType);
      transpose_among_lanes(words);
      if (8 * j < targets[h].channels - first)
        *reinterpret_cast<uint4*>(row + 8 * j) = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace karat::kernels::attention
