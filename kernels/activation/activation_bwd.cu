#include "activation/gradient.cuh"

namespace karat::kernels {
namespace {

template <int kBytes, int kOutBytes>
void run_sized(const ActivationBwdArgs& args, const Launch& launch) {
  const ActivationFunction function(args.activation);
  if (args.activation.gated) {
    const GateLayout layout = args.activation.layout;
    const auto [da, dg] = gate_parts(args.dx, layout);
    const ElementwiseShape shape(da, {&args.dy, &args.x});
    const GatedGradient<kBytes, true> op = {Matrix::of(args.dy),
                                            {args.x, layout},
                                            function,
                                            Matrix::of(layout == GateLayout::interleaved ? args.dx : dg)};
    launch_elementwise<kOutBytes>(op, shape, launch, args.fp8);
  } else {
    const ElementwiseShape shape(args.dx, {&args.dy, &args.x});
    const PlainGradient<kBytes> op = {shape.matrix(args.dy), shape.matrix(args.x), function};
    launch_elementwise<kOutBytes>(op, shape, launch, args.fp8);
  }
}

void run_portable(const ActivationBwdArgs& args, const Launch& launch) {
  dispatch_size<2, 4>(args.x.dtype, [&](auto in) {
    dispatch_size<1, 2, 4>(args.dx.dtype,
                           [&](auto out) { run_sized<decltype(in)::value, out>(args, launch); });
  });
}

}  // namespace

Kernels<ActivationBwdArgs> ActivationBwdArgs::kernels() {
  static constexpr Kernel<ActivationBwdArgs> kKernels[] = {{.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
