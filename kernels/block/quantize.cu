// block_quantize for the common blocks. Both kernels hold their tile in registers, so they read x once.
#include "block/quantize.cuh"

namespace karat::kernels {
namespace {

struct Problem {
  explicit Problem(const BlockQuantizeArgs& args)
      : x(Matrix::of(args.x)),
        q(args.q, args.tie),
        scales(args.scale),
        scaler(args),
        log2_block_m(std::countr_zero(static_cast<uint64_t>(args.block.m))),
        log2_block_n(std::countr_zero(static_cast<uint64_t>(args.block.n))) {}

  /// The lanes whose packs lie in one block; 0 for blocks of one column.
  [[nodiscard]] __device__ unsigned lanes() const { return (1U << log2_block_n) / kPackSize; }

  /// Returns 1 / scale for the block of element (row, col), and stores the scale if `leads` the block.
  [[nodiscard]] __device__ __forceinline__ float settle_scale(int64_t row, int64_t col, float amax,
                                                              bool leads) const {
    const float scale = scaler.scale_for(amax);
    if (leads && row < x.rows && col < x.cols) scales.store(row >> log2_block_m, col >> log2_block_n, scale);
    return __fdiv_rn(1, scale);
  }

  Matrix x;
  CodeMatrix q;
  ScaleMatrix scales;
  Scaler scaler;
  int log2_block_m;
  int log2_block_n;
};

// Magnitudes order as their bits do, so maxima are taken on the stored codes and only the result is widened.

template <int kBytes>
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t magnitudes, uint32_t word) {
  return kBytes == 2 ? __vmaxu2(magnitudes, word & 0x7FFF7FFF) : std::max(magnitudes, word & 0x7FFFFFFF);
}

template <int kBytes>
__device__ __forceinline__ float largest_magnitude(const Pack<kBytes>& pack, DType dtype) {
  uint32_t largest = 0;
#pragma unroll
  for (const uint32_t word : pack.words) largest = larger_magnitudes<kBytes>(largest, word);
  if (kBytes == 4) return __uint_as_float(largest);
  return widen_pair(__vmaxu2(largest, largest >> 16), dtype).x;
}

constexpr int kRowDepth = 4;

/// Lanes `distance` apart each end up with one of two maxima: the lower lane with that of `low`.
__device__ __forceinline__ float split_maxima(float low, float high, int distance) {
  const bool is_upper = (threadIdx.x & distance) != 0;
  return fmaxf(is_upper ? high : low, __shfl_xor_sync(kWholeWarp, is_upper ? low : high, distance));
}

/// Blocks of one row, each held by at least four neighbouring lanes. Lane i works out the scale of row i % 4
/// of the strip for all of them, which saves three quarters of the divisions.
template <int kBytes>
__global__ void __launch_bounds__(kStripThreads) quantize_rows_kernel(Problem p, Strips<kRowDepth> strips) {
  for (int64_t tile = blockIdx.x; tile < strips.tiles; tile += gridDim.x) {
    const Strip strip = strips.in_tile(tile);
    Pack<kBytes> packs[kRowDepth];
    load_strip(packs, p.x, strip.row, blockDim.y, strip.col);

    const auto maximum = [&](int u) { return largest_magnitude(packs[u], p.x.dtype); };
    const float upper_rows = split_maxima(maximum(0), maximum(1), 1);
    float amax = split_maxima(upper_rows, split_maxima(maximum(2), maximum(3), 1), 2);
#pragma unroll
    for (unsigned distance = kRowDepth; distance < kWarpSize; distance *= 2) {
      if (distance < p.lanes())
        amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, static_cast<int>(distance)));
    }
    const float own_inverse = p.settle_scale(strip.row_at(static_cast<int>(threadIdx.x % kRowDepth)),
                                             strip.col >> p.log2_block_n << p.log2_block_n, amax,
                                             (threadIdx.x & (p.lanes() - 1)) < kRowDepth);
#pragma unroll
    for (int u = 0; u < kRowDepth; ++u) {
      const Floats inverse = repeated(__shfl_sync(kWholeWarp, own_inverse, u, kRowDepth));
      if (strip.row_at(u) < p.x.rows)
        p.q.store(strip.row_at(u), strip.col, product(widen(packs[u], p.x.dtype), inverse));
    }
  }
}

// A square tile, of which each thread holds 8 x 8 neighbouring elements.
constexpr int kTileDepth = 8;
constexpr int kTileThreadsAcross = 16;
constexpr int kTileSize = kTileThreadsAcross * kPackSize;

/// The largest magnitude of each column.
template <int kBytes>
__device__ __forceinline__ Pack<kBytes> column_maxima(const Pack<kBytes> (&packs)[kTileDepth]) {
  Pack<kBytes> maxima = {};
#pragma unroll
  for (const Pack<kBytes>& pack : packs) {
#pragma unroll
    for (int w = 0; w < 2 * kBytes; ++w)
      maxima.words[w] = larger_magnitudes<kBytes>(maxima.words[w], pack.words[w]);
  }
  return maxima;
}

/// Per row of threads and column: first the maximum, and then, in a block's top row, the inverse scale.
using TileTable = Pack<4>[kTileThreadsAcross][kTileThreadsAcross];

/// One thread per column of each row of blocks combines the maxima below it.
__device__ __forceinline__ void settle_tile_scales(const Problem& p, TileTable& table, int64_t top,
                                                   int64_t left) {
  const int depth = (1 << p.log2_block_m) / kTileDepth;
  const auto thread = static_cast<int>(threadIdx.y * kTileThreadsAcross + threadIdx.x);
  const int col = thread % kTileSize;
  const bool leads = (col & ((1 << p.log2_block_n) - 1)) == 0;
  const auto cell = [&](int y) -> uint32_t& { return table[y][col / kPackSize].words[col % kPackSize]; };
  for (int y = thread / kTileSize * depth; y < kTileThreadsAcross; y += kStripThreads / kTileSize * depth) {
    float amax = 0;
    for (int below = 0; below < depth; ++below) amax = fmaxf(amax, __uint_as_float(cell(y + below)));
    cell(y) = __float_as_uint(p.settle_scale(top + int64_t{y} * kTileDepth, left + col, amax, leads));
  }
}

/// Blocks of 8 to 128 rows, and of one column or whole packs.
template <int kBytes>
__global__ void __launch_bounds__(kStripThreads, kBytes == 2 ? 3 : 2)
    quantize_tiles_kernel(Problem p, Strips<kTileDepth> strips) {
  TileTable& table = *shared_memory<TileTable>();
  for (int64_t tile = blockIdx.x; tile < strips.tiles; tile += gridDim.x) {
    const Strip strip = strips.in_tile(tile);
    const int64_t top = strip.row - threadIdx.y;
    const int64_t row = top + int64_t{threadIdx.y} * kTileDepth;
    Pack<kBytes> packs[kTileDepth];
    load_strip(packs, p.x, row, 1, strip.col);

    const Pack<kBytes> columns = column_maxima(packs);
    const Floats maxima =
        p.lanes() == 0 ? widen(columns, p.x.dtype)
                       : repeated(warp_reduce(largest_magnitude(columns, p.x.dtype), Max{}, p.lanes()));
    if (tile != blockIdx.x) __syncthreads();  // others may still be reading the last tile's inverses
    table[threadIdx.y][threadIdx.x] = narrow<4>(maxima, DType::f32);
    __syncthreads();
    settle_tile_scales(p, table, top, strip.col - int64_t{threadIdx.x} * kPackSize);
    __syncthreads();

    const unsigned top_of_block = (threadIdx.y * kTileDepth >> p.log2_block_m << p.log2_block_m) / kTileDepth;
    const Floats inverses = widen(table[top_of_block][threadIdx.x], DType::f32);
#pragma unroll
    for (int u = 0; u < kTileDepth; ++u) {
      if (row + u < p.x.rows) p.q.store(row + u, strip.col, product(widen(packs[u], p.x.dtype), inverses));
    }
  }
}

bool is_power_of_two_in(int64_t size, int64_t lowest, int64_t highest) {
  return size >= lowest && size <= highest && std::has_single_bit(static_cast<uint64_t>(size));
}

const char* rows_declines(const BlockQuantizeArgs& args) {
  const bool fits = args.block.m == 1 && is_power_of_two_in(args.block.n, int64_t{kRowDepth} * kPackSize,
                                                            int64_t{kWarpSize} * kPackSize);
  return fits ? nullptr : "block_m must be 1, and block_n a power of two from 32 to 256";
}

void run_rows(const BlockQuantizeArgs& args, const Launch& launch) {
  const int64_t rows = args.x.shape[0];
  const int64_t packs = ceil_div(args.x.shape[1], kPackSize);
  const Strips<kRowDepth> strips(rows, packs, strip_threads(rows, packs, args.block.n / kPackSize));
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_kernel(quantize_rows_kernel<bytes>, strips.grid(launch), launch, Problem(args), strips);
  });
}

const char* tiles_declines(const BlockQuantizeArgs& args) {
  const bool fits = is_power_of_two_in(args.block.m, kTileDepth, kTileSize) &&
                    (args.block.n == 1 || is_power_of_two_in(args.block.n, kPackSize, kTileSize));
  return fits ? nullptr : "block_m must be a power of two from 8 to 128, and block_n one too, or 1";
}

void run_tiles(const BlockQuantizeArgs& args, const Launch& launch) {
  const Strips<kTileDepth> strips(args.x.shape[0], ceil_div(args.x.shape[1], kPackSize),
                                  {kTileThreadsAcross, kTileThreadsAcross});
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_kernel(quantize_tiles_kernel<bytes>, strips.grid(launch, sizeof(TileTable)), launch, Problem(args),
                  strips);
  });
}

}  // namespace

Kernels<BlockQuantizeArgs> BlockQuantizeArgs::kernels() {
  static constexpr Kernel<BlockQuantizeArgs> kKernels[] = {
      {.name = "rows",
       .run = run_rows,
       .declines = rows_declines,
       .where = "block_m=1 block_n=32,64,128,256 strides=any align=1 empty=true alias=true"},
      {.name = "tiles",
       .run = run_tiles,
       .declines = tiles_declines,
       .where = "block_m=8,16,32,64,128 block_n=1,8,16,32,64,128 strides=any align=1 empty=true alias=true"},
      {.name = "portable", .run = quantize_in_two_passes, .workspace_bytes = two_pass_workspace_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
