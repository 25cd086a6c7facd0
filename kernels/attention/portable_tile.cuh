// What attention's portable kernels share: products of 32 x 32 tiles in f32 on the ordinary cores.
//
// A block of 16 x 8 threads owns 32 rows, which are queries or keys, and walks over the other side 32 columns
// at a time. A thread has 2 rows: 4 of their columns, and 16 of their channels. Vectors pass through shared
// memory (37 KiB) in chunks of 128 channels, so a wider result takes one block per chunk. Every sum has one
// owner and one order, so results repeat bit for bit.
#pragma once

#include "attention/problem.cuh"

namespace karat::kernels::attention::portable {

inline constexpr int kTile = 32;
inline constexpr int kChunk = 128;
inline constexpr int kThreads = 128;
inline constexpr int kAcross = 8;  ///< threads that share a row
inline constexpr int kRows = kTile * kAcross / kThreads;
inline constexpr int kCols = kTile / kAcross;
inline constexpr int kQuads = kChunk / 4 / kAcross;

struct alignas(16) Quad {
  float values[4];
};

struct Stage {
  Quad quads[kTile][kChunk / 4 + 1];  // the padding spreads a column over the banks
};

struct Shared {
  Stage own, other;
  float weights[kTile][kTile + 1];
};

/// One number for each of a thread's pairs.
using Pairs = float[kRows][kCols];

__device__ inline int row_of(int r) { return static_cast<int>(threadIdx.x) / kAcross * kRows + r; }
__device__ inline int col_of(int c) { return static_cast<int>(threadIdx.x) % kAcross + c * kAcross; }

/// Up to kTile neighbouring tokens of one sequence, in one head.
struct Rows {
  int sequence, head;
  int first, first_slot;
  int count;

  __device__ static Rows of(int sequence, int head, Tokens tokens, int first, int end) {
    return {sequence, head, first, tokens.first_slot + first, std::min(end - first, int{kTile})};
  }
  /// Whether this thread's warp has any of them. If not, it only helps to stage.
  [[nodiscard]] __device__ bool reach_warp() const {
    return static_cast<int>(threadIdx.x) / kWarpSize * (kWarpSize / kAcross * kRows) < count;
  }
};

/// Which rows and channels a block works on. Jobs are numbered with the chunk running fastest.
struct Job {
  int sequence, head, first_row, first_channel;

  __host__ __device__ static int64_t count(int sequences, int heads, int longest, int width) {
    return int64_t{sequences} * heads * ceil_div(longest, kTile) * ceil_div(width, kChunk);
  }
  __device__ static Job of(int64_t number, int heads, int longest, int width) {
    const auto [tiles, chunk] = divide(number, ceil_div(width, kChunk));
    const auto [all_heads, tile] = divide(tiles, ceil_div(longest, kTile));
    const auto [sequence, head] = divide(all_heads, heads);
    return {static_cast<int>(sequence), static_cast<int>(head), static_cast<int>(tile) * kTile,
            static_cast<int>(chunk) * kChunk};
  }
};

/// A grid that walks over `jobs`. Under a cap it is resident at once: registers allow three blocks to a
/// multiprocessor. Otherwise it has enough to even out the work, but not one for each of many empty
/// sequences.
inline Grid grid_for(int64_t jobs, const Launch& launch) {
  const int blocks = (launch.sm_cap > 0 ? 3 : 64) * usable_sms(launch);
  return {static_cast<unsigned>(std::min<int64_t>(jobs, blocks)), kThreads, sizeof(Shared)};
}

/// A warp takes every fourth row. It asks for one channel of them all before it waits for any.
template <class Bits>
__device__ __forceinline__ void stage_as(Stage& into, const Strided& tensor, const Rows& rows,
                                         int first_channel, int channels) {
  constexpr int kWarps = kThreads / kWarpSize;
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  if (warp >= rows.count) return;
#pragma unroll 1
  for (int p = static_cast<int>(threadIdx.x) % kWarpSize; p < 4 * ceil_div(channels, 4); p += kWarpSize) {
    const int64_t first = tensor.index(rows.sequence, rows.first_slot + warp, rows.head, first_channel + p);
    Bits bits[kTile / kWarps];
#pragma unroll
    for (int i = 0; i < kTile / kWarps; ++i) {
      const bool is_inside = p < channels && warp + i * kWarps < rows.count;
      bits[i] =
          is_inside ? static_cast<const Bits*>(tensor.data)[first + tensor.strides[kSlot] * i * kWarps] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTile / kWarps; ++i) {
      float& value = into.quads[warp + i * kWarps][p / 4].values[p % 4];
      if constexpr (sizeof(Bits) == 4) value = __uint_as_float(bits[i]);
      if constexpr (sizeof(Bits) == 2) value = widen_pair(bits[i], tensor.dtype).x;
      if constexpr (sizeof(Bits) == 1)
        value = __half2float(__half(__nv_cvt_fp8_to_halfraw(bits[i], tensor.fp8_kind())));
    }
  }
}

/// Copies one chunk of each row, with zeros up to a whole quad. Returns the number of quads.
__device__ inline int stage(Stage& into, const Strided& tensor, const Rows& rows, int first_channel,
                            int width) {
  const int channels = std::min(width - first_channel, int{kChunk});
  if (size_of(tensor.dtype) == 4) stage_as<uint32_t>(into, tensor, rows, first_channel, channels);
  if (size_of(tensor.dtype) == 2) stage_as<uint16_t>(into, tensor, rows, first_channel, channels);
  if (size_of(tensor.dtype) == 1) stage_as<uint8_t>(into, tensor, rows, first_channel, channels);
  return ceil_div(channels, 4);
}

/// The dot products of stored vectors. Those of rows or columns past the end hold anything.
__device__ __forceinline__ void multiply(Pairs& dots, Shared& shared, const Strided& own, const Rows& rows,
                                         const Strided& other, const Rows& cols, int width) {
#pragma unroll
  for (int pair = 0; pair < kRows * kCols; ++pair) dots[pair / kCols][pair % kCols] = 0;
  for (int first_channel = 0; first_channel < width; first_channel += kChunk) {
    __syncthreads();  // the stages may still be in use
    stage(shared.own, own, rows, first_channel, width);
    const int quads = stage(shared.other, other, cols, first_channel, width);
    __syncthreads();
    if (row_of(0) >= rows.count || col_of(0) >= cols.count) continue;
    for (int quad = 0; quad < quads; ++quad) {
#pragma unroll
      for (int pair = 0; pair < kRows * kCols; ++pair) {
        const Quad a = shared.own.quads[row_of(pair / kCols)][quad];
        const Quad b = shared.other.quads[col_of(pair % kCols)][quad];
        float& dot = dots[pair / kCols][pair % kCols];
#pragma unroll
        for (int e = 0; e < 4; ++e) dot = fmaf(a.values[e], b.values[e], dot);
      }
    }
  }
}

/// A thread's part of one chunk of the block's results.
struct Sums {
  Quad quads[kRows][kQuads] = {};

  __device__ __forceinline__ void rescale(int r, float factor) {
#pragma unroll
    for (int e = 0; e < 4 * kQuads; ++e) quads[r][e / 4].values[e % 4] *= factor;
  }

  /// Adds the stored vectors of `cols` under these weights.
  __device__ __forceinline__ void add(Shared& shared, const Pairs& weights, const Rows& rows,
                                      const Strided& other, const Rows& cols, int first_channel, int width) {
    __syncthreads();  // the stage may still be in use
#pragma unroll
    for (int pair = 0; pair < kRows * kCols; ++pair)
      shared.weights[row_of(pair / kCols)][col_of(pair % kCols)] = weights[pair / kCols][pair % kCols];
    const int staged = stage(shared.other, other, cols, first_channel, width);
    __syncthreads();
    if (row_of(0) >= rows.count) return;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (col_of(quad) >= staged) continue;
#pragma unroll 4
      for (int col = 0; col < cols.count; ++col) {
        const Quad x = shared.other.quads[col][col_of(quad)];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float weight = shared.weights[row_of(r)][col];
#pragma unroll
          for (int e = 0; e < 4; ++e)
            quads[r][quad].values[e] = fmaf(weight, x.values[e], quads[r][quad].values[e]);
        }
      }
    }
  }

  /// Writes the sums times `factor`. They go by way of shared memory, so that neighbours write neighbours.
  __device__ __forceinline__ void store(Shared& shared, const Output& output, float factor, const Rows& rows,
                                        int first_channel, int width) const {
    __syncthreads();  // the stage may still be in use
#pragma unroll
    for (int i = 0; i < kRows * kQuads; ++i)
      shared.own.quads[row_of(i / kQuads)][col_of(i % kQuads)] = quads[i / kQuads][i % kQuads];
    __syncthreads();
    const int channels = std::min(width - first_channel, int{kChunk});
    const float scale = output.scale.get();
    float amax = 0;
    for (int row = static_cast<int>(threadIdx.x) / kWarpSize; row < rows.count; row += kThreads / kWarpSize) {
      for (int p = static_cast<int>(threadIdx.x) % kWarpSize; p < channels; p += kWarpSize) {
        const float result = shared.own.quads[row][p / 4].values[p % 4] * factor;
        amax = fmaxf(amax, fabsf(result));
        output.store(output.index(rows.sequence, rows.first_slot + row, rows.head, first_channel + p),
                     result * scale);
      }
    }
    output.amax.include(amax);
  }
};

/// S of a pair, given the capped dot product of its stored vectors times dot_scale(); -infinity if it is
/// hidden.
__device__ inline float score_of(const Problem& problem, const Sequence& band, int sequence, int head,
                                 int query, int key, float capped_dot) {
  if (!band.keys_of(query).holds(key) || !problem.same_segment(sequence, query, key)) return -INFINITY;
  const float alibi =
      problem.modifiers.slope(sequence, head) * fabsf(static_cast<float>(band.distance(query, key)));
  return capped_dot - alibi + problem.bias_term(sequence, head, query, key);
}

}  // namespace karat::kernels::attention::portable
