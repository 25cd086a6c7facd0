#include "activation/gradient.cuh"

namespace karat::kernels {
namespace {

template <int kBytes, int kOutBytes>
void run_sized(const ActivationBwdArgs& args, const Launch& launch) {
  const ActivationFunction function(args.activation);
  if (args.activation.gated) {
    const auto [a, g] = halves_of(args.x);
    const auto [da, dg] = halves_of(args.dx);
    const ElementwiseShape shape(da, {&args.dy, &a, &g, &dg});
    const GatedGradient<kBytes> op = {shape.matrix(args.dy), shape.matrix(a), shape.matrix(g), function,
                                      shape.matrix(dg)};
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
