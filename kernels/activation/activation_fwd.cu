#include "activation/functions.cuh"
#include "common/elementwise.cuh"
#include "common/fetch.cuh"

namespace karat::kernels {
namespace {

template <int kBytes>
struct Plain {
  using Loaded = Fetched<kBytes>;

  Matrix x;
  ActivationFunction function;

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const { return {x, spot}; }
  [[nodiscard]] __device__ __forceinline__ Floats compute(const Loaded& in, Spot /*spot*/) const {
    return function(widen(in.pack(), x.dtype)).value;
  }
};

template <int kBytes>
struct Gated {
  struct Loaded {
    Fetched<kBytes> a, g;
  };

  Matrix a, g;
  ActivationFunction function;

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const { return {{a, spot}, {g, spot}}; }
  [[nodiscard]] __device__ __forceinline__ Floats compute(const Loaded& in, Spot /*spot*/) const {
    return function(widen(in.a.pack(), a.dtype)).value * widen(in.g.pack(), a.dtype);
  }
};

template <int kBytes, int kOutBytes>
void run_sized(const ActivationFwdArgs& args, const Launch& launch) {
  const ActivationFunction function(args.activation);
  if (args.activation.gated) {
    const auto [a, g] = halves_of(args.x);
    const ElementwiseShape shape(args.y, {&a, &g});
    launch_elementwise<kOutBytes>(Gated<kBytes>{shape.matrix(a), shape.matrix(g), function}, shape, launch,
                                  args.fp8);
  } else {
    const ElementwiseShape shape(args.y, {&args.x});
    launch_elementwise<kOutBytes>(Plain<kBytes>{shape.matrix(args.x), function}, shape, launch, args.fp8);
  }
}

void run_portable(const ActivationFwdArgs& args, const Launch& launch) {
  dispatch_size<2, 4>(args.x.dtype, [&](auto in) {
    dispatch_size<1, 2, 4>(args.y.dtype,
                           [&](auto out) { run_sized<decltype(in)::value, out>(args, launch); });
  });
}

}  // namespace

Kernels<ActivationFwdArgs> ActivationFwdArgs::kernels() {
  static constexpr Kernel<ActivationFwdArgs> kKernels[] = {{.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
