// What the mma.sync attention kernels share: their jobs, tiles of tokens in shared memory, and a warp's
// products with those.
//
// A block works on one job at a time. Its rows stay in shared memory while two streams of column tiles pass.
// Each stream has one buffer, which cp.async fills while the warps multiply with the other's, so an instance
// fits in 99 KiB and is the same on every GPU.
#pragma once

#include "attention/schedule.cuh"
#include "attention/warp_rows.cuh"
#include "sm80/tile.cuh"
#include "sm80/warp_mma.cuh"

namespace karat::kernels::attention::mma {

/// What a kernel instance is built from.
struct Shape {
  int channels;  ///< the largest head size
  int columns;   ///< in a step
  int warps;
  int slabs;             ///< of 16 rows, in a warp. Two halve the reads of shared memory for each multiply.
  bool general = false;  ///< takes the extras of staging.cuh

  [[nodiscard]] constexpr int rows() const { return warps * slabs * kWarpRows; }
  [[nodiscard]] constexpr int threads() const { return warps * kWarpSize; }
};

/// nvcc cannot write the host stub of a kernel whose template argument is a struct's value, so it gets a
/// type.
template <Shape kValue>
struct ShapeType {
  static constexpr Shape kShape = kValue;
  static constexpr int kThreads = kValue.threads();
};

template <int kRows, int kChannels>
using Tile = sm80::Tile<kRows, 2 * kChannels>;

__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

/// A job in shared memory. The main loops read it there, as they have no registers to spare.
struct SharedJob : Job {
  int kv_head;  ///< of a tile of queries
  int end_column;
  Range seen_by_all;  ///< the columns that every row sees

  [[nodiscard]] __device__ bool hides_any(int column, int columns) const {
    return column < seen_by_all.begin || column + columns > seen_by_all.end;
  }
};

/// Calls `work()` for each of the block's jobs, with that job in `job`.
template <class Work>
__device__ __forceinline__ void for_each_job(const Problem& problem, const Schedule& schedule, SharedJob& job,
                                             const Work& work) {
  for (int index = static_cast<int>(blockIdx.x); index < schedule.jobs;
       index += static_cast<int>(gridDim.x)) {
    if (threadIdx.x == 0) {
      const Job next = schedule.job(problem, index);
      const Range first = next.band.keys_of(next.first_row);
      const Range last = next.band.keys_of(next.first_row + schedule.tiling.rows - 1);
      const bool is_packed =
          schedule.division.packing.heads > 1;  // then the tile may end in rows of no query
      job = {next,
             next.head / problem.group,
             next.first_column + next.steps * schedule.columns.value,
             {last.begin, is_packed ? 0 : std::min(first.end, last.end)}};
    }
    __syncthreads();
    if (job.steps > 0) work();
    __syncthreads();  // the next job overwrites this one and its tiles
  }
}

/// This thread's part of one head of a sequence, from token `first` on. Past the sequence's end and the head
/// size lie zeros.
__device__ __forceinline__ sm80::Source tokens_from(const Strided& tensor, int channels, int sequence,
                                                    int head, const Tokens& tokens, int first) {
  const int token = first + sm80::Source::own_row();
  // Unsigned indices take fewer instructions.
  const int64_t index =
      tensor.index(static_cast<unsigned>(sequence), static_cast<unsigned>(tokens.first_slot + token),
                   static_cast<unsigned>(head));
  return {static_cast<const char*>(tensor.data) + 2 * index + sm80::Source::own_byte(),
          2 * tensor.strides[kSlot], 0, tokens.length - token, 2 * channels - sm80::Source::own_byte()};
}

/// Returns when all copies that the block has started have landed, and every warp has come this far.
__device__ inline void wait_for_block() {
  sm80::commit_copies();
  sm80::wait_for_copies<0>();
  __syncthreads();
}

/// dots[r, c] = rows[r] . columns[c], for the warp's rows.
template <DType kDType, int kSlabs, int kRows, int kColumns, int kBytes>
__device__ __forceinline__ void take_dots(float (&dots)[kSlabs][kColumns / 2],
                                          const sm80::Tile<kRows, kBytes>& rows,
                                          const sm80::Tile<kColumns, kBytes>& columns) {
#pragma unroll
  for (int i = 0; i < kSlabs * kColumns / 2; ++i) dots[i % kSlabs][i / kSlabs] = 0;
#pragma unroll
  for (int byte = 0; byte < kBytes; byte += 32) {
    uint32_t a[kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      rows.window(warp_index() * kSlabs * kWarpRows).read_a(a[slab], slab * kWarpRows, byte);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t b[2][2];
      columns.window().read_b(b, column, byte);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i)
        sm80::mma<kDType>(dots[i / 2] + column / 2 + i % 2 * 4, a[i / 2], b[i % 2]);
    }
  }
}

/// A warp's rows of kColumns weights, narrowed to be the first operand of a product.
template <DType kDType, int kSlabs, int kColumns>
struct Weights {
  uint32_t slices[kSlabs][kColumns / 16][4];

  __device__ __forceinline__ void set(int slab, const float (&values)[kColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      slices[slab][i / 4][i % 4] = narrow_pair(values[2 * i], values[2 * i + 1], kDType);
  }

  /// sums[r] += the sum over c of weights[r, c] * columns[c].
  template <int kBytes>
  __device__ __forceinline__ void add_sums(float (&sums)[kSlabs][kBytes / 4],
                                           const sm80::Tile<kColumns, kBytes>& columns) const {
#pragma unroll
    for (int slice = 0; slice < kColumns / 16; ++slice) {
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += 32) {
        uint32_t b[2][2];
        columns.template window<true>().read_b(b, 16 * slice, byte);
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i)
          sm80::mma<kDType>(sums[i / 2] + byte / 4 + i % 2 * 4, slices[i / 2][slice], b[i % 2]);
      }
    }
  }

  /// Writes them as the warp's rows of a tile whose channels are the columns.
  template <int kRows>
  __device__ __forceinline__ void store(Tile<kRows, kColumns>& tile) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) {
        const int row = (warp_index() * kSlabs + slab) * kWarpRows + row_of(2 * i);
        *reinterpret_cast<uint32_t*>(tile.at(row, 2 * column_of(2 * i))) = slices[slab][i / 4][i % 4];
      }
    }
  }
};

}  // namespace karat::kernels::attention::mma
