// block_quantize for the common blocks. Both kernels hold their tile in registers, so they read x once.
#include "block/quantize.cuh"

namespace karat::kernels {
namespace {

struct Problem : Quantizer {
  explicit Problem(const BlockQuantizeArgs& args) : Quantizer(args), x(Matrix::of(args.x)) {}

  Matrix x;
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

/// For has_lane_blocks.
template <int kBytes>
__global__ void __launch_bounds__(kStripThreads) quantize_rows_kernel(Problem p, Strips<kRowDepth> strips) {
  for (int64_t tile = blockIdx.x; tile < strips.tiles; tile += gridDim.x) {
    const Strip strip = strips.in_tile(tile);
    Pack<kBytes> packs[kRowDepth];
    load_strip(packs, p.x, strip.row, blockDim.y, strip.col);

    float maxima[kRowDepth], factors[kRowDepth];
#pragma unroll
    for (int u = 0; u < kRowDepth; ++u) maxima[u] = largest_magnitude(packs[u], p.x.dtype);
    p.settle_lane_blocks(maxima, factors,
                         [&](int u, float scale) { p.store_scale(strip.row_at(u), strip.col, scale); });
#pragma unroll
    for (int u = 0; u < kRowDepth; ++u) {
      if (strip.row_at(u) < p.x.rows)
        p.q.store(strip.row_at(u), strip.col, widen(packs[u], p.x.dtype), repeated(factors[u]));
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

/// Per row of threads and column: first the maximum, and then, in a block's top row, its factor.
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

/// Sectors that two blocks each write a part of are slow. So where the rows of q are not aligned, a block
/// gathers the codes of two tiles in shared memory, and writes longer runs.
constexpr int kStagedTiles = 2;

/// Blocks of 8 to 128 rows, and of one column or whole packs.
template <int kBytes>
__global__ void __launch_bounds__(kStripThreads, kBytes == 2 ? 3 : 2)
    quantize_tiles_kernel(Problem p, Strips<kTileDepth> strips, int tiles_across) {
  TileTable& table = *shared_memory<TileTable>();
  const auto staged_line = [&](unsigned row) {
    return shared_memory<char>() + (static_cast<unsigned>(sizeof table) + row * kStagedTiles * kTileSize);
  };
  for (int64_t group = blockIdx.x; group < strips.tiles; group += gridDim.x) {
    const Strip strip = strips.in_tile(group);
    const int64_t top = strip.row - threadIdx.y;
    const int64_t first_col = (strip.col - int64_t{threadIdx.x} * kPackSize) * tiles_across;
    const unsigned own_row = threadIdx.y * kTileDepth;
#pragma unroll 1
    for (int left = 0; left < tiles_across * kTileSize && first_col + left < p.x.cols; left += kTileSize) {
      const unsigned own_col = left + threadIdx.x * kPackSize;
      Pack<kBytes> packs[kTileDepth];
      load_strip(packs, p.x, top + own_row, 1, first_col + own_col);

      const Pack<kBytes> columns = column_maxima(packs);
      const Floats maxima =
          p.lanes() == 0 ? widen(columns, p.x.dtype)
                         : repeated(warp_reduce(largest_magnitude(columns, p.x.dtype), Max{}, p.lanes()));
      if (group != blockIdx.x || left > 0)
        __syncthreads();  // others may still be reading the last tile's factors
      table[threadIdx.y][threadIdx.x] = narrow<4>(maxima, DType::f32);
      __syncthreads();
      settle_tile_scales(p, table, top, first_col + left);
      __syncthreads();

      const unsigned top_of_block = (own_row >> p.log2_block_m << p.log2_block_m) / kTileDepth;
      const Floats factors = widen(table[top_of_block][threadIdx.x], DType::f32);
      Pack<1> codes[kTileDepth];
      p.q.encode_each([&](int u) { return widen(packs[u], p.x.dtype); }, factors, codes);
      if (tiles_across > 1) {
#pragma unroll
        for (int u = 0; u < kTileDepth; ++u) p.q.stage(staged_line(own_row + u), own_col, codes[u]);
      } else {
#pragma unroll
        for (int u = 0; u < kTileDepth; ++u) {
          if (top + own_row + u < p.x.rows) p.q.store(top + own_row + u, first_col + own_col, codes[u]);
        }
      }
    }
    if (tiles_across == 1) continue;
    __syncthreads();
    // A row of threads takes rows that are 16 apart, and so aligned alike.
    ByteRun run = p.q.run(top + threadIdx.y, first_col, kStagedTiles * kTileSize,
                          {kTileThreadsAcross, static_cast<int>(threadIdx.x)});
#pragma unroll 2
    for (unsigned row = threadIdx.y; row < kTileSize && top + row < p.x.rows; row += kTileThreadsAcross) {
      run.store<kStagedTiles * kPackSize>(staged_line(row));
      run.advance(kTileThreadsAcross * p.q.row_bytes());
    }
  }
}

const char* rows_declines(const BlockQuantizeArgs& args) {
  return has_lane_blocks(args) ? nullptr : "block_m must be 1, and block_n a power of two from 16 to 256";
}

void run_rows(const BlockQuantizeArgs& args, const Launch& launch) {
  clear_scale_padding(args, launch);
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
  clear_scale_padding(args, launch);
  const bool is_aligned = (reinterpret_cast<intptr_t>(args.q.data) | args.q.strides[0]) % 16 == 0;
  const int tiles_across = is_aligned || args.q.strides[1] != 1 ? 1 : kStagedTiles;
  const Strips<kTileDepth> strips(args.x.shape[0],
                                  ceil_div(args.x.shape[1], int64_t{kPackSize} * tiles_across),
                                  {kTileThreadsAcross, kTileThreadsAcross});
  const size_t staged_bytes =
      tiles_across > 1 ? size_t{kStagedTiles} * kTileSize * kTileSize + sizeof(Pack<2>) : 0;
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_kernel(quantize_tiles_kernel<bytes>, strips.grid(launch, sizeof(TileTable) + staged_bytes), launch,
                  Problem(args), strips, tiles_across);
  });
}

}  // namespace

Kernels<BlockQuantizeArgs> BlockQuantizeArgs::kernels() {
  static constexpr Kernel<BlockQuantizeArgs> kKernels[] = {
      {.name = "held",
       .run = quantize_held,
       .declines = held_declines,
       .where = "block_m=1 block_n=0,16,32,64,128,256 n%8=0 strides=padded align=16 scale.strides=any "
                "scale.align=1 "
                "empty=true alias=true"},
      {.name = "realigned",
       .run = quantize_realigned,
       .declines = realigned_declines,
       .where =
           "block_m=1 block_n=0,16,32,64,128,256 n>=32 strides=padded align=1 scale.strides=any empty=true "
           "alias=true"},
      {.name = "rows",
       .run = run_rows,
       .declines = rows_declines,
       .where = "block_m=1 block_n=16,32,64,128,256 strides=any align=1 empty=true alias=true"},
      {.name = "tiles",
       .run = run_tiles,
       .declines = tiles_declines,
       .where = "block_m=8,16,32,64,128 block_n=1,8,16,32,64,128 strides=any align=1 empty=true alias=true"},
      {.name = "portable", .run = quantize_in_two_passes, .workspace_bytes = two_pass_workspace_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
