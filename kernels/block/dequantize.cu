// block_dequantize. Where every pack lies in one block, warps take runs of a row; the rest is
// block/rescale.cuh.
#include "block/rescale.cuh"
#include "common/overlap.cuh"
#include "common/realigned_packs.cuh"

namespace karat::kernels {
namespace {

struct Problem {
  CodeMatrix q;
  Factors factors;
  Matrix x;
  HeldTiling tiling;
  int log2_block_m, log2_block_n;
};

template <class Packs>
__global__ void __launch_bounds__(128, 8) dequantize_rows_kernel(const __grid_constant__ Problem p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const ScaleMatrix& scales = p.factors.scales;
  const float global_scale = p.factors.global_scale != nullptr ? *p.factors.global_scale : 1;
  p.tiling.for_each<Packs>([&](const Packs& packs) {
    uint32_t codes[kHeldPacks];
    scales.load(packs, p.log2_block_m, p.log2_block_n, codes);
    Floats values[kHeldPacks];
    p.q.read(packs, values);
    const float common = quotient(1, global_scale);
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k)
      values[k] = product(values[k], repeated(scales.decode(codes[k]) * common));
    store_floats(packs, p.x, values);
  });
}

/// Of a block's side that is a power of two, or covers the matrix; else -1.
int log2_of_side(int64_t block, int64_t whole) {
  if (block == 0 || block >= whole) return 31;
  return std::has_single_bit(static_cast<uint64_t>(block)) ? std::countr_zero(static_cast<uint64_t>(block))
                                                           : -1;
}

template <class Packs>
const char* rows_declines(const BlockDequantizeArgs& args) {
  if (log2_of_side(args.block.m, args.x.shape[0]) < 0 || log2_of_side(args.block.n, args.x.shape[1]) < 3)
    return "each side of a block must be the whole extent or a power of two, and block_n at least 8";
  const char* reason = Packs::declines(args.q);
  return reason != nullptr ? reason : Packs::declines(args.x);
}

Factors factors_of(const BlockDequantizeArgs& args) {
  return {ScaleMatrix(args.scale, args.swizzled), static_cast<const float*>(args.global_scale.data)};
}

template <class Packs>
void run_rows(const BlockDequantizeArgs& args, const Launch& launch) {
  const HeldTiling tiling = HeldTiling::in_segments(args.x, Packs::kFewestThreads);
  launch_overlapped(
      dequantize_rows_kernel<Packs>, tiling.grid<Packs>(launch), launch,
      Problem{CodeMatrix(args.q), factors_of(args), Matrix::of(args.x), tiling,
              log2_of_side(args.block.m, args.x.shape[0]), log2_of_side(args.block.n, args.x.shape[1])});
}

void run_portable(const BlockDequantizeArgs& args, const Launch& launch) {
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_rescale(CodeMatrix(args.q), factors_of(args), FloatMatrix<bytes>{Matrix::of(args.x)}, args.x,
                   args.block, launch);
  });
}

}  // namespace

Kernels<BlockDequantizeArgs> BlockDequantizeArgs::kernels() {
  static constexpr Kernel<BlockDequantizeArgs> kKernels[] = {
      {.name = "held",
       .run = run_rows<HeldPacks<>>,
       .declines = rows_declines<HeldPacks<>>,
       .where = "block_m=0,1,16,32,64,128 block_n=0,16,32,64,128,256 n%8=0 strides=padded align=16 "
                "scale.strides=any "
                "scale.align=1 empty=true alias=true"},
      {.name = "realigned",
       .run = run_rows<RealignedPacks<>>,
       .declines = rows_declines<RealignedPacks<>>,
       .where = "block_m=0,1,16,32,64,128 block_n=0,16,32,64,128,256 n>=32 strides=padded align=1 "
                "scale.strides=any empty=true "
                "alias=true"},
      {.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
