#include "common/fetch.cuh"

namespace karat::kernels {
namespace {

/// The output cast does all the work.
template <int kBytes>
struct Quantize {
  using Loaded = Fetched<kBytes>;

  Matrix x;

  [[nodiscard]] __device__ Loaded load(Spot spot) const { return {x, spot}; }
  [[nodiscard]] __device__ Floats compute(const Loaded& in, Spot /*spot*/) const {
    return widen(in.pack(), x.dtype);
  }
};

struct Dequantize {
  struct Loaded {
    Fetched<1> codes;
    float scale_inv;
  };

  Matrix x;
  const float* scale_inv;

  [[nodiscard]] __device__ Loaded load(Spot spot) const { return {{x, spot}, __ldg(scale_inv)}; }

  [[nodiscard]] __device__ Floats compute(const Loaded& in, Spot /*spot*/) const {
    Floats values = widen(in.codes.pack(), x.dtype);
#pragma unroll
    for (float& value : values.values) value = __fmul_rn(value, in.scale_inv);
    return values;
  }
};

void run_quantize(const QuantizeArgs& args, const Launch& launch) {
  const ElementwiseShape shape(args.y, {&args.x});
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_elementwise<1>(Quantize<bytes>{shape.matrix(args.x)}, shape, launch, args.fp8);
  });
}

void run_dequantize(const DequantizeArgs& args, const Launch& launch) {
  const ElementwiseShape shape(args.y, {&args.x});
  const Dequantize op = {shape.matrix(args.x), static_cast<const float*>(args.scale_inv.data)};
  dispatch_size<2, 4>(args.y.dtype, [&](auto bytes) { launch_elementwise<bytes>(op, shape, launch); });
}

}  // namespace

Kernels<QuantizeArgs> QuantizeArgs::kernels() {
  static constexpr Kernel<QuantizeArgs> kKernels[] = {{.name = "portable", .run = run_quantize}};
  return kKernels;
}

Kernels<DequantizeArgs> DequantizeArgs::kernels() {
  static constexpr Kernel<DequantizeArgs> kKernels[] = {{.name = "portable", .run = run_dequantize}};
  return kKernels;
}

}  // namespace karat::kernels
