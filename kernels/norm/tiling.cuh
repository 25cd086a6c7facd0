// How the norms divide a matrix among threads.
//
// A thread owns a few packs of columns for the whole kernel, so their weights and gradients stay in its
// registers. A team of threads covers a segment of a row, and a block holds one or more teams. blockIdx.x is
// the segment; the blocks of one blockIdx.y, a group, take every gridDim.y-th batch of rows. There is one
// block per multiprocessor.
#pragma once

#include <numeric>

#include "common/convert.cuh"
#include "common/held_line.cuh"
#include "common/unhoisted.cuh"
#include "karat/norm.h"

namespace karat::kernels::norm {

inline constexpr int kBlockThreads = 512;
inline constexpr int kBlockWarps = kBlockThreads / kWarpSize;
/// Rows in shared memory per team: one in use and two in flight.
inline constexpr int kStages = 3;
/// Of a row, over all inputs. A full block then has 64 KiB in flight.
inline constexpr int kBytesPerThread = 64;
/// The unit of an asynchronous copy.
using Chunk = Pack<2>;
inline constexpr int kChunkBytes = sizeof(Chunk);

/// The packs that a thread owns, given the bytes of one element of all inputs together.
constexpr int packs_per_thread(int input_bytes) { return kBytesPerThread / (kPackSize * input_bytes); }

struct Tiling {
  int64_t rows;
  int64_t segments;
  dim3 block;
  int team_bytes;  ///< of one stage, with a spare chunk for each of two inputs
  int sms;
  bool rows_differ_in_alignment;

  Tiling(const TensorView& output, int input_bytes, const NormOptions& options, const Launch& launch)
      : Tiling(output, packs_per_line(output, 1, output.shape[1]), input_bytes, options, launch) {}

  /// For teams that cover `packs` of a row.
  Tiling(const TensorView& output, int64_t packs, int input_bytes, const NormOptions& options,
         const Launch& launch)
      : rows(output.shape[0]),
        segments(ceil_div(packs, int64_t{kBlockThreads} * packs_per_thread(input_bytes))) {
    const int thread_packs = packs_per_thread(input_bytes);
    const auto team = static_cast<int>(team_block(ceil_div(packs, segments * thread_packs)).x);
    team_bytes = team * thread_packs * kPackSize * input_bytes + 2 * kChunkBytes;
    sms = static_cast<int>(
        std::clamp<int64_t>(device_info().sm_count - options.sm_margin, 1, usable_sms(launch)));
    rows_differ_in_alignment = output.strides[0] % kPackSize != 0;

    const int warp_teams = std::max(kWarpSize / team, 1);
    const int fitting = std::min(kBlockThreads / team, kRingBytes / (kStages * team_bytes)) / warp_teams;
    const int64_t wanted = std::clamp<int64_t>(ceil_div(rows, int64_t{sms} * warp_teams), 1, fitting);
    block = {static_cast<unsigned>(team), static_cast<unsigned>(wanted * warp_teams)};
  }

  [[nodiscard]] int64_t most_groups() const {
    return std::min(ceil_div(rows, block.y), std::max<int64_t>(sms / segments, 1));
  }

  /// For at most `resident_groups` groups. Rows a multiple of kPackSize apart have the same alignment, so
  /// with such a stride a team's packs are aligned in all its rows, whatever the width.
  [[nodiscard]] Grid grid(size_t scratch_bytes, int64_t resident_groups) const {
    int64_t groups = std::min(most_groups(), resident_groups);
    const int64_t multiple = kPackSize / std::gcd<int64_t>(block.y, kPackSize);
    if (rows_differ_in_alignment && groups > multiple && groups * block.y < rows) groups -= groups % multiple;
    return {.blocks = {static_cast<unsigned>(segments), static_cast<unsigned>(groups)},
            .threads = block,
            .shared_bytes = scratch_bytes + size_t{block.y} * kStages * team_bytes};
  }

  /// Whether all the rows of a team are aligned alike.
  [[nodiscard]] bool keeps_alignment(const Grid& grid) const {
    const int64_t row_stride = int64_t{grid.blocks.y} * block.y;
    return !rows_differ_in_alignment || row_stride % kPackSize == 0 || row_stride >= rows;
  }

 private:
  /// With the scratch memory, this fits every supported architecture.
  static constexpr int kRingBytes = 98 * 1024;
};

__device__ inline int first_row() { return static_cast<int>(blockIdx.y * blockDim.y + threadIdx.y); }
__device__ inline int row_stride() { return static_cast<int>(gridDim.y * blockDim.y); }

/// A team without rows still has to cover every column, which only the alignment of a real row ensures.
__device__ inline Line first_row_of(const Matrix& matrix) {
  return matrix.row(std::min<int64_t>(first_row(), matrix.rows - 1));
}

/// Starts `fetch(row, stage)` for the team's first rows.
template <class Fetch>
__device__ __forceinline__ void fetch_first_rows(int64_t rows, const Fetch& fetch) {
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
    if (const int row = first_row() + stage * row_stride(); row < rows) fetch(row, stage);
    commit_fetches();
  }
}

/// Calls `body(row, stage)` for each of the team's rows once it has arrived, and fetches those ahead. Every
/// team of a group makes the same number of calls, so the last `row` may lie past the end.
template <class Fetch, class Body>
__device__ __forceinline__ void for_each_row(int64_t rows, const Fetch& fetch, const Body& body) {
  int stage = 0;
  for (int64_t batch = int64_t{blockIdx.y} * blockDim.y; batch < rows; batch += row_stride()) {
    const int64_t row = batch + threadIdx.y;
    wait_for_fetches<kStages - 2>();
    // The team sees each other's copies of this row, and has finished with the stage that is filled next.
    if (blockDim.x <= kWarpSize) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    const int64_t ahead = row + int64_t{kStages - 1} * row_stride();
    if (ahead < rows) fetch(ahead, stage == 0 ? kStages - 1 : stage - 1);
    commit_fetches();
    body(row, stage);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
}

/// Whether every pack of the matrix is whole and aligned.
inline bool is_plain(const TensorView& view) {
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  return view.strides[1] == 1 && (view.shape[1] | view.strides[0]) % kPackSize == 0 &&
         address % kChunkBytes == 0;
}

/// Calls `body` with `plain` as a constant. Only matrices of 16 bits or fewer get instances for plain ones,
/// which need half the instructions; wider elements leave the time for the rest.
template <int kWidestBytes, class Body>
void dispatch_plain(bool plain, const Body& body) {
  if constexpr (kWidestBytes <= 2) {
    if (plain) return body(std::true_type{});
  }
  body(std::false_type{});
}

/// The columns that a thread owns, in kPacks packs. kPlain says that these are whole, and aligned in every
/// matrix and row.
template <int kPacks, bool kPlain>
class Columns {
 public:
  /// kBytes is the size of the output's elements, with which the packs are aligned.
  template <int kBytes>
  __device__ static Columns aligned_with(const Matrix& output) {
    return {kPlain ? 0 : first_pack_start<kBytes>(first_row_of(output)), output.cols};
  }

  /// In packs that start at column `first`, and cover the row up to `end`.
  __device__ Columns(int first, int64_t end)
      : first_(int64_t{blockIdx.x} * width() + first),
        end_(static_cast<int>(std::min<int64_t>(end - first_, width()))) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) masks_ |= bits_within(start(k), 0, end) << 8 * k;
  }

  /// Of a segment.
  __device__ static int width() { return static_cast<int>(blockDim.x) * kPacks * kPackSize; }
  /// The segment's first column; just below 0 if that aligns its packs.
  [[nodiscard]] __device__ int64_t first() const { return first_; }
  /// The part of the segment that lies in the row.
  [[nodiscard]] __device__ int begin() const { return first_ < 0 ? static_cast<int>(-first_) : 0; }
  [[nodiscard]] __device__ int end() const { return end_; }

  /// The k-th item of this thread, when the team deals them out in turn.
  __device__ static int dealt(int k) {
    return static_cast<int>(k * blockDim.x + (kPlain ? threadIdx.x : unhoisted(threadIdx.x)));
  }
  /// Where pack k starts in the segment, and in the row.
  __device__ static int offset(int k) { return dealt(k) * kPackSize; }
  [[nodiscard]] __device__ int64_t start(int k) const { return first_ + offset(k); }

  /// Bit i says whether element i of pack k lies in the row.
  [[nodiscard]] __device__ unsigned inside(int k) const {
    if (kPlain) return offset(k) < end_ ? 0xFF : 0;
    return unhoisted(masks_) >> 8 * k & 0xFF;
  }

  /// Stores `result(k)` in pack k of the row.
  template <int kBytes, class Result>
  __device__ __forceinline__ void store(const Matrix& output, int64_t row, const Result& result) const {
    const int64_t step = kPlain ? 1 : output.step;
    char* target = output.row(row).start + start(0) * step * kBytes;
    const bool is_aligned =
        kPlain || (step == 1 && reinterpret_cast<uintptr_t>(target) % kPackAlignment<kBytes> == 0);
#pragma unroll
    for (int k = 0; k < kPacks; ++k, target += blockDim.x * step * kPackSize * kBytes) {
      const unsigned elements = inside(k);
      if (elements == 0) continue;
      const Pack<kBytes> pack = result(k);
      if (is_aligned && elements == 0xFF) {
        *reinterpret_cast<Pack<kBytes>*>(target) = pack;
      } else {
        store_elements(target, step, elements, pack);
      }
    }
  }

 private:
  int64_t first_;
  int end_;
  unsigned masks_ = 0;
};

__device__ __forceinline__ void zero_outside(Floats& values, unsigned inside) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] = (inside >> i & 1) != 0 ? values[i] : 0;
}

/// A pack of any float dtype, with zeros outside the row.
__device__ inline Floats load_floats(const Matrix& matrix, int64_t row, int64_t first) {
  if (matrix.dtype == DType::f32) return widen(load_pack<4>(matrix.row(row), first), DType::f32);
  return widen(load_pack<2>(matrix.row(row), first), matrix.dtype);
}

/// From a pack of gamma, which was stored in `dtype`.
__device__ inline Floats gains_of(Floats gamma, DType dtype, NormGain gain) {
  if (gain == NormGain::gamma) return gamma;
#pragma unroll
  for (float& value : gamma.values) value += 1;
  const bool rounds = gain == NormGain::rounded_one_plus_gamma && dtype != DType::f32;
  return rounds ? widen(narrow<2>(gamma, dtype), dtype) : gamma;
}

/// The gains of a pack, with zeros outside the row.
__device__ inline Floats load_gains(const Matrix& gamma, NormGain gain, int64_t first) {
  Floats gains = gains_of(load_floats(gamma, 0, first), gamma.dtype, gain);
  if (gain != NormGain::gamma) zero_outside(gains, bits_within(first, 0, gamma.cols));
  return gains;
}

/// The entry of `mu` or `rsigma` for a row.
__device__ inline float& statistic(const Matrix& values, int64_t row) {
  return reinterpret_cast<float*>(values.data)[row * values.step];
}

}  // namespace karat::kernels::norm
