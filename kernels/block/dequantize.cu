#include "block/rescale.cuh"

namespace karat::kernels {
namespace {

void run_portable(const BlockDequantizeArgs& args, const Launch& launch) {
  const Factors factors = {ScaleMatrix(args.scale, args.swizzled),
                           static_cast<const float*>(args.global_scale.data)};
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_rescale(CodeMatrix(args.q), factors, FloatMatrix<bytes>{Matrix::of(args.x)}, args.x, args.block,
                   launch);
  });
}

}  // namespace

Kernels<BlockDequantizeArgs> BlockDequantizeArgs::kernels() {
  static constexpr Kernel<BlockDequantizeArgs> kKernels[] = {{.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
