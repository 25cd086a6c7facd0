// block_quantize for blocks of any shape. The workspace holds one f32 per block: first its largest magnitude,
// gathered with atomics, and then the factor for its scale, which a second pass over x applies.
#include "block/quantize.cuh"
#include "block/rescale.cuh"

namespace karat::kernels {
namespace {

constexpr int kBlockThreads = 256;

struct Table {
  uint32_t* cells;
  int64_t across;
  int64_t size;
};

__device__ int64_t first_cell() { return int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; }
__device__ int64_t cell_step() { return int64_t{gridDim.x} * kBlockThreads; }

__global__ void clear_kernel(Table table) {
  for (int64_t i = first_cell(); i < table.size; i += cell_step()) table.cells[i] = 0;
}

/// Magnitudes order as their bits do. Each aligned run of `lanes` packs lies in one block.
template <int kBytes, int kDepth>
__global__ void __launch_bounds__(kStripThreads)
    amax_kernel(Matrix x, Table table, Strips<kDepth> strips, Blocking blocking, unsigned lanes) {
  for (int64_t tile = blockIdx.x; tile < strips.tiles; tile += gridDim.x) {
    const Strip strip = strips.in_tile(tile);
    Pack<kBytes> packs[kDepth];
    load_strip(packs, x, strip.row, blockDim.y, strip.col);
    const BlockSpan span(strip.col, blocking);
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const bool is_inside = strip.row_at(u) < x.rows && strip.col < x.cols;
      const Floats values = widen(packs[u], x.dtype);
      uint32_t* cell =
          table.cells + blocking.height.into(strip.row_at(u)).quotient * table.across + span.first;
      float amax = 0;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (is_inside && (span.crossings >> i & 1) != 0) {
          atomicMax(cell++, __float_as_uint(amax));
          amax = 0;
        }
        amax = fmaxf(amax, fabsf(values[i]));
      }
      amax = warp_reduce(amax, Max{}, lanes);
      if (is_inside && (threadIdx.x & (lanes - 1)) == 0) atomicMax(cell, __float_as_uint(amax));
    }
  }
}

__global__ void scales_kernel(Table table, Scaler scaler, ScaleMatrix scales) {
  for (int64_t i = first_cell(); i < table.size; i += cell_step()) {
    const auto [scale, factor] = scaler(__uint_as_float(table.cells[i]));
    const Quotient place = divide(i, table.across);
    scales.store(place.quotient, place.remainder, scale);
    table.cells[i] = __float_as_uint(factor);
  }
}

}  // namespace

size_t two_pass_workspace_bytes(const BlockQuantizeArgs& args, const Launch& /*launch*/) {
  const auto [down, across] = count_blocks(args.q, args.block);
  return down * across * sizeof(float);
}

void quantize_in_two_passes(const BlockQuantizeArgs& args, const Launch& launch) {
  const Matrix x = Matrix::of(args.x);
  const auto [down, across] = count_blocks(args.q, args.block);
  const Table table = {
      .cells = static_cast<uint32_t*>(launch.workspace), .across = across, .size = down * across};
  const TensorView factors = TensorView::dense(table.cells, DType::f32, {down, across});
  clear_scale_padding(args, launch);
  const Grid per_cell = {.blocks = blocks_for(ceil_div(table.size, kBlockThreads), launch),
                         .threads = kBlockThreads};
  const int64_t packs = ceil_div(x.cols, kPackSize);
  const dim3 threads = strip_threads(x.rows, packs);
  unsigned lanes = std::min<unsigned>(threads.x, kWarpSize);
  while (lanes > 1 && table.across > 1 && args.block.n % (int64_t{lanes} * kPackSize) != 0) lanes /= 2;

  dispatch_size<2, 4>(x.dtype, [&](auto bytes) {
    constexpr int kDepth = kStripDepth<Pack<bytes>>;
    const Strips<kDepth> strips(x.rows, packs, threads);
    launch_kernel(clear_kernel, per_cell, launch, table);
    launch_kernel(amax_kernel<bytes, kDepth>, strips.grid(launch), launch, x, table, strips,
                  Blocking(args.x, args.block), lanes);
    launch_kernel(scales_kernel, per_cell, launch, table, Scaler(args),
                  ScaleMatrix(args.scale, args.swizzled));
    launch_rescale(FloatMatrix<bytes>{x}, Factors{ScaleMatrix(factors)}, CodeMatrix(args.q, args.tie), args.q,
                   args.block, launch);
  });
}

}  // namespace karat::kernels
