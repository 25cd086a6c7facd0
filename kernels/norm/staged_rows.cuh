// An input's rows on their way through shared memory.
//
// A team copies the aligned 16-byte chunks that cover its segment, however the row itself is aligned, and
// shifts and masks what it reads back. So an odd width or pointer costs instructions, but never a wait.
#pragma once

#include "norm/tiling.cuh"

namespace karat::kernels::norm {

struct StagedInput {
  Matrix matrix;
  /// The rows whose chunks lie within the tensor. The others are copied element by element.
  int64_t chunked_begin = 0;
  int64_t chunked_end = 0;

  static StagedInput of(const TensorView& view) {
    const Matrix matrix = Matrix::of(view);
    if (matrix.step != 1) return {matrix};
    const auto address_bits = reinterpret_cast<intptr_t>(matrix.data) | matrix.cols * size_of(matrix.dtype) |
                              (matrix.rows > 1 ? matrix.row_bytes : 0);
    if (address_bits % kChunkBytes == 0) return {matrix, 0, matrix.rows};
    if (matrix.row_bytes <= 0) return {matrix};
    const int64_t margin = ceil_div<int64_t>(kChunkBytes, matrix.row_bytes);
    return {matrix, margin, matrix.rows - margin};
  }
};

/// The pack at any even address in shared memory, with zeros where `inside` has none.
template <int kBytes>
__device__ __forceinline__ Pack<kBytes> read_unaligned(const char* source, unsigned inside) {
  const auto skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(source) % 4);
  const auto* words = reinterpret_cast<const uint32_t*>(source - skew);
  Pack<kBytes> pack;
#pragma unroll
  for (int w = 0; w < 2 * kBytes; ++w) {
    if constexpr (kBytes == 2) {
      const uint32_t mask = (inside >> 2 * w & 1) * 0xFFFF + (inside >> 2 * w & 2) * 0x7FFF8000;
      pack.words[w] = static_cast<uint32_t>((words[w] | uint64_t{words[w + 1]} << 32) >> 8 * skew) & mask;
    } else {
      pack.words[w] = (inside >> w & 1) != 0 ? words[w] : 0;
    }
  }
  return pack;
}

/// One team's view of an input. A slot is its share of one stage.
template <int kBytes, int kPacks, bool kPlain>
class StagedRows {
 public:
  __device__ StagedRows(const StagedInput& input, const Columns<kPacks, kPlain>& columns)
      : input_(input), columns_(columns) {}

  [[nodiscard]] __device__ int slot_bytes() const { return columns_.width() * kBytes + kChunkBytes; }

  __device__ __forceinline__ void fetch(int64_t row, char* slot) const {
    if (!is_chunked(row)) {
#pragma unroll 1
      for (int k = 0; k < kPacks; ++k) {
        *reinterpret_cast<Pack<kBytes>*>(slot + columns_.offset(k) * kBytes) =
            load_pack<kBytes>(input_.matrix.row(row), columns_.start(k));
      }
      return;
    }
    const int shift = misalignment(row);
    const char* source = segment(row) - shift;
    const int begin = kPlain ? 0 : columns_.begin() * kBytes + shift;
    const int end = columns_.end() * kBytes + shift;
#pragma unroll
    for (int j = 0; j < kPacks * kPackSize * kBytes / kChunkBytes + (kPlain ? 0 : 1); ++j) {
      const int at = columns_.dealt(j) * kChunkBytes;
      if ((kPlain || at + kChunkBytes > begin) && at < end)
        fetch_aligned(*reinterpret_cast<Chunk*>(slot + at), source + at);
    }
  }

  /// The thread's packs, with zeros outside the matrix.
  __device__ __forceinline__ void read(int64_t row, const char* slot, Floats (&values)[kPacks]) const {
    Pack<kBytes> packs[kPacks];
    const int shift = is_chunked(row) ? misalignment(row) : 0;
    const bool exists = row < input_.matrix.rows;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const char* source = slot + columns_.offset(k) * kBytes;
      const unsigned inside = exists ? columns_.inside(k) : 0;
      if (shift == 0 && inside == 0xFF) {
        packs[k] = *reinterpret_cast<const Pack<kBytes>*>(source);
      } else {
        packs[k] = inside == 0 ? Pack<kBytes>{} : read_unaligned<kBytes>(source + shift, inside);
      }
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) values[k] = widen(packs[k], input_.matrix.dtype);
  }

 private:
  [[nodiscard]] __device__ bool is_chunked(int64_t row) const {
    return kPlain || (row >= input_.chunked_begin && row < input_.chunked_end);
  }
  [[nodiscard]] __device__ const char* segment(int64_t row) const {
    return input_.matrix.row(row).start + columns_.first() * kBytes;
  }
  [[nodiscard]] __device__ int misalignment(int64_t row) const {
    return kPlain ? 0 : static_cast<int>(reinterpret_cast<uintptr_t>(segment(row)) % kChunkBytes);
  }

  const StagedInput& input_;
  const Columns<kPacks, kPlain>& columns_;
};

/// The team's share of a stage, which follows `scratch_bytes` of shared memory.
__device__ inline char* team_slot(size_t scratch_bytes, int team_bytes, int stage) {
  return shared_memory<char>() + scratch_bytes +
         static_cast<unsigned>((stage * blockDim.y + threadIdx.y) * team_bytes);
}

/// Adds the first kCount of the two numbers over each group of `width` lanes.
template <int kCount>
__device__ __forceinline__ float2 warp_sums(float2 values, unsigned width = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance >= static_cast<int>(width)) continue;
    values.x += __shfl_xor_sync(kWholeWarp, values.x, distance);
    if (kCount == 2) values.y += __shfl_xor_sync(kWholeWarp, values.y, distance);
  }
  return values;
}

/// Adds one or two numbers over a team that has the whole row, in a fixed order. The whole block has to call
/// it.
class TeamSums {
 public:
  static constexpr size_t kScratchBytes = 2 * sizeof(float2) * kBlockWarps;

  template <int kCount>
  __device__ __forceinline__ float2 add(float2 values) {
    if (blockDim.x <= kWarpSize) return warp_sums<kCount>(values, blockDim.x);
    // The halves alternate: a warp that writes this one again has passed a barrier that all its readers
    // reached.
    half_ ^= kBlockWarps;
    const unsigned warps = blockDim.x / kWarpSize;
    float2* partials = shared_memory<float2>() + (half_ + threadIdx.y * warps);
    values = warp_sums<kCount>(values);
    if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = values;
    __syncthreads();
    const unsigned warp = threadIdx.x % kBlockWarps;
    return warp_sums<kCount>(warp < warps ? partials[warp] : float2{0, 0}, kBlockWarps);
  }

  /// Whether `wanted`, which is the same across a team, holds for any team that has to call add() with this
  /// one.
  __device__ static bool any_team(bool wanted) {
    if (blockDim.x <= kWarpSize) return __ballot_sync(kWholeWarp, wanted) != 0;
    return blockDim.y == 1 ? wanted : __syncthreads_or(wanted) != 0;
  }

  template <class Problem>
  static Grid grid(void (* /*kernel*/)(Problem), const Tiling& tiling) {
    return tiling.grid(kScratchBytes, tiling.most_groups());
  }

  template <class Problem>
  static void launch(void (*kernel)(Problem), const Grid& grid, const Launch& launch,
                     const Problem& problem) {
    launch_kernel(kernel, grid, launch, problem);
  }

 private:
  unsigned half_ = 0;
};

}  // namespace karat::kernels::norm
