#include "activation/gated_input.cuh"
#include "activation/kernels.h"
#include "block/quantized_result.h"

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
  using Loaded = typename GatedInput<kBytes>::Loaded;

  GatedInput<kBytes> x;
  ActivationFunction function;

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const { return x.load(spot); }
  [[nodiscard]] __device__ __forceinline__ Floats compute(const Loaded& in, Spot /*spot*/) const {
    const GatePair inputs = x.values(in);
    return function.gated(inputs.a, inputs.g);
  }
};

template <int kBytes, int kOutBytes>
void run_sized(const ActivationFwdArgs& args, const Launch& launch) {
  const ActivationFunction function(args.activation);
  const ElementwiseShape shape(args.y, {&args.x});
  if (args.activation.gated) {
    launch_elementwise<kOutBytes>(Gated<kBytes>{{args.x, args.activation.layout}, function}, shape, launch,
                                  args.fp8);
  } else {
    launch_elementwise<kOutBytes>(Plain<kBytes>{shape.matrix(args.x), function}, shape, launch, args.fp8);
  }
}

void run_portable(const ActivationFwdArgs& args, const Launch& launch) {
  if (args.quantize) return quantize_unfused(args, *args.quantize, launch);
  dispatch_size<2, 4>(args.x.dtype, [&](auto in) {
    dispatch_size<1, 2, 4>(args.y.dtype,
                           [&](auto out) { run_sized<decltype(in)::value, out>(args, launch); });
  });
}

}  // namespace

Kernels<ActivationFwdArgs> ActivationFwdArgs::kernels() {
  static constexpr Kernel<ActivationFwdArgs> kKernels[] = {
      {.name = "quantizing",
       .run = run_quantizing,
       .declines = quantizing_declines,
       .where = "quantize=true block_m=1 block_n=0,16,32,64,128,256 cols%8=0 strides=padded align=16 "
                "scale.strides=any scale.align=1 empty=true alias=true"},
      {.name = "portable",
       .run = run_portable,
       .workspace_bytes = unfused_workspace_bytes<ActivationFwdArgs>}};
  return kKernels;
}

}  // namespace karat::kernels
