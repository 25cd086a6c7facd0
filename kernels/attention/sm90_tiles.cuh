// Tiles of tokens in shared memory, and their products by wgmma.
#pragma once

#include "attention/warp_rows.cuh"
#include "sm90/transfers.cuh"
#include "sm90/wgmma.cuh"

namespace karat::kernels::attention {

using sm90::Major;

inline constexpr int kBoxChannels = sm90::kSwizzleBytes / 2;
inline constexpr int kGroupRows = 64;  ///< of a warpgroup

/// kRows tokens of 16-bit channels, as one swizzled box per 64 channels. Two FP8 channels count as one.
template <int kRows, int kChannels>
struct Tile {
  static constexpr int kBoxes = ceil_div(kChannels, kBoxChannels);
  static constexpr int kBoxBytes = kRows * sm90::kSwizzleBytes;
  static_assert(kRows % 16 == 0 && kRows <= 256 && kChannels % 16 == 0);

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
template <DType kDType, class Rows, int kColumns, int kChannels>
__device__ __forceinline__ void start_dots(float (&dots)[kColumns / 2], const Rows& rows, int first_row,
                                           const Tile<kColumns, kChannels>& columns) {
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

/// Starts one group of wgmmas: sums[r] += the sum over c of weights[r, c] * columns[c]. It is = without
/// `accumulate`.
template <DType kDType, int kColumns, int kChannels>
__device__ __forceinline__ void start_sums(float (&sums)[kChannels / 2],
                                           const Weights<kDType, kColumns>& weights,
                                           const Tile<kColumns, kChannels>& columns, int accumulate = 1) {
  sm90::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kColumns / 16; ++slice) {
    sm90::wgmma<kDType, Major::mn>(sums, weights.slices[slice], columns.over_rows(slice),
                                   slice == 0 ? accumulate : 1);
  }
  sm90::wgmma_commit();
}

/// Waits until at most kPending groups of wgmmas run, which has to complete `results`.
template <int kPending, int kCount>
__device__ __forceinline__ void finish(float (&results)[kCount]) {
  sm90::wgmma_wait<kPending>();
  sm90::pin(results);
}

}  // namespace karat::kernels::attention
