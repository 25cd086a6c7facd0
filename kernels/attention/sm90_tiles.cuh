// Tiles of tokens in shared memory, their products, and a warp's share of a result in registers.
//
// A warp holds 16 rows of a result. Element 4j + 2h + e of a thread is row lane / 4 + 8h, column
// 8j + 2 * (lane % 4) + e.
#pragma once

#include "attention/tensors.cuh"
#include "sm90/transfers.cuh"
#include "sm90/wgmma.cuh"

namespace karat::kernels::attention {

using sm90::Major;

inline constexpr int kBoxChannels = sm90::kSwizzleBytes / 2;
inline constexpr int kWarpRows = 16;
inline constexpr int kGroupRows = 64;  ///< of a warpgroup
inline constexpr float kLog2E = 1.44269504088896341F;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int row_of(int element) { return lane_index() / 4 + element % 4 / 2 * 8; }
__device__ inline int column_of(int element) { return element / 4 * 8 + element % 2 + lane_index() % 4 * 2; }

/// kRows tokens of 16-bit channels, as one swizzled box per 64 channels.
template <int kRows, int kChannels>
struct Tile {
  static constexpr int kBoxes = kChannels / kBoxChannels;
  static constexpr int kBoxBytes = kRows * sm90::kSwizzleBytes;
  static_assert(kRows % 16 == 0 && kRows <= 256 && kChannels % kBoxChannels == 0);

  alignas(1024) char boxes[kBoxes][kBoxBytes];

  /// As an operand that is summed over channels [16 * slice, 16 * slice + 16).
  [[nodiscard]] __device__ uint64_t over_channels(int slice, int first_row = 0) const {
    return descriptor(first_row * sm90::kSwizzleBytes) + (slice / 4 * kBoxBytes + slice % 4 * 32) / 16;
  }

  /// As an operand that is summed over rows [16 * slice, 16 * slice + 16).
  [[nodiscard]] __device__ uint64_t over_rows(int slice, int first_box = 0) const {
    return descriptor(first_box * kBoxBytes) + slice * (16 * sm90::kSwizzleBytes) / 16;
  }

 private:
  [[nodiscard]] __device__ uint64_t descriptor(int offset) const {
    return sm90::tile_descriptor(sm90::shared_address(boxes) + offset, kBoxBytes);
  }
};

/// A warp's rows of kColumns weights, narrowed to be the first operand of a product.
template <DType kDType, int kColumns>
struct Weights {
  uint32_t slices[kColumns / 16][4];

  __device__ __forceinline__ void set(const float (&values)[kColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      uint32_t& word = slices[i / 4][i % 4];
      word = narrow_pair(values[2 * i], values[2 * i + 1], kDType);
      asm volatile(""
                   : "+r"(word)::"memory");  // or the conversion could sink in among the wgmmas that read it
    }
  }

  /// Reads them from 16 rows of a tile whose channels are the columns.
  template <int kRows>
  __device__ __forceinline__ void load(const Tile<kRows, kColumns>& tile, int first_row) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int offset = sm90::swizzled_offset(first_row + row_of(2 * i), 2 * column_of(2 * i % 32));
      uint32_t& word = slices[i / 4][i % 4];
      word = *reinterpret_cast<const uint32_t*>(tile.boxes[i / 16] + offset);
      asm volatile("" : "+r"(word)::"memory");
    }
  }

  /// Writes them as 16 rows of a tile whose channels are the columns.
  template <int kRows>
  __device__ __forceinline__ void store(Tile<kRows, kColumns>& tile, int first_row) const {
    const int row = first_row + lane_index() % 16;
#pragma unroll
    for (int slice = 0; slice < kColumns / 16; ++slice) {
      const int offset = sm90::swizzled_offset(row, slice % 4 * 32 + lane_index() / 16 * 16);
      sm90::store_four_matrices(tile.boxes[slice / 4] + offset, slices[slice]);
    }
  }
};

/// Starts one group of wgmmas: dots[r, c] = rows[first_row + r] . columns[c].
template <DType kDType, int kRows, int kColumns, int kChannels>
__device__ __forceinline__ void start_dots(float (&dots)[kColumns / 2], const Tile<kRows, kChannels>& rows,
                                           int first_row, const Tile<kColumns, kChannels>& columns) {
  sm90::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kChannels / 16; ++slice) {
    sm90::wgmma<kDType, Major::k, Major::k>(dots, rows.over_channels(slice, first_row),
                                            columns.over_channels(slice), slice);
  }
  sm90::wgmma_commit();
}

/// The same with the rows in registers.
template <DType kDType, int kColumns, int kChannels>
__device__ __forceinline__ void start_dots(float (&dots)[kColumns / 2],
                                           const Weights<kDType, kChannels>& rows,
                                           const Tile<kColumns, kChannels>& columns) {
  sm90::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kChannels / 16; ++slice)
    sm90::wgmma<kDType, Major::k>(dots, rows.slices[slice], columns.over_channels(slice), slice);
  sm90::wgmma_commit();
}

/// Starts one group of wgmmas: sums[r] += the sum over c of weights[r, c] * columns[c].
template <DType kDType, int kColumns, int kChannels>
__device__ __forceinline__ void start_sums(float (&sums)[kChannels / 2],
                                           const Weights<kDType, kColumns>& weights,
                                           const Tile<kColumns, kChannels>& columns) {
  sm90::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kColumns / 16; ++slice)
    sm90::wgmma<kDType, Major::mn>(sums, weights.slices[slice], columns.over_rows(slice), 1);
  sm90::wgmma_commit();
}

/// Waits until at most kPending groups of wgmmas run, which has to complete `results`.
template <int kPending, int kCount>
__device__ __forceinline__ void finish(float (&results)[kCount]) {
  sm90::wgmma_wait<kPending>();
  sm90::pin(results);
}

/// Transposes a 4 x 4 matrix of which each of four neighbouring lanes holds a row.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      const int high = low + distance;
      const uint32_t got = __shfl_xor_sync(kWholeWarp, is_upper ? words[low] : words[high], distance);
      words[low] = is_upper ? got : words[low];
      words[high] = is_upper ? words[high] : got;
    }
  }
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
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const auto [start, channels] = target_of(row_of(2 * h));
    const auto pair = [&](int j) {
      return float2{sums[4 * j + 2 * h] * factors[h], sums[4 * j + 2 * h + 1] * factors[h]};
    };
    if (tensor.dtype == DType::f32) {
      float* row = static_cast<float*>(tensor.data) + start + column_of(0);
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        if (8 * j < channels - column_of(0)) *reinterpret_cast<float2*>(row + 8 * j) = pair(j);
      }
      continue;
    }
    const int first = lane_index() % 4 * 8;
    uint16_t* row = static_cast<uint16_t*>(tensor.data) + start + first;
#pragma unroll
    for (int j = 0; j < kCount / 4; j += 4) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = narrow_pair(pair(j + i).x, pair(j + i).y, kDType);
      transpose_in_quad(words);
      if (8 * j < channels - first)
        *reinterpret_cast<uint4*>(row + 8 * j) = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace karat::kernels::attention
