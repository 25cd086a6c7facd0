// activation_fwd with a quantised result, which stays in registers until its scale is known.
#include "activation/functions.cuh"
#include "activation/kernels.h"
#include "block/quantize_held.cuh"

namespace karat::kernels {
namespace {

struct Results {
  using Packs = HeldPacks<>;
  static constexpr int kMostThreads = 896;

  Matrix first, second;  ///< the activated and the linear columns, or twice all of an interleaved x
  ActivationFunction function;
  bool is_gated, is_interleaved;

  __device__ __forceinline__ void operator()(const HeldPacks<>& packs, Floats (&values)[kHeldPacks]) const {
    const int spread = is_interleaved ? 2 : 1;
    const HeldPacks<>::Operand a(packs, first, packs.row(), spread);
    const HeldPacks<>::Operand g(packs, second, packs.row(), spread, is_interleaved ? kPackSize : 0);
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      GatePair inputs = {a[k], is_gated ? g[k] : repeated(1)};
      if (is_interleaved) inputs = deinterleaved(inputs.a, inputs.g);
      values[k] = function.gated(inputs.a, inputs.g);
    }
  }
};

}  // namespace

const char* quantizing_declines(const ActivationFwdArgs& args) {
  if (!args.quantize) return "the result is not quantised";
  if (const char* reason = HeldPacks<>::declines(args.x)) return reason;
  return HeldQuantizer::declines<HeldPacks<>>(*args.quantize, Results::kMostThreads);
}

void run_quantizing(const ActivationFwdArgs& args, const Launch& launch) {
  const Activation& activation = args.activation;
  const bool is_interleaved = activation.gated && activation.layout == GateLayout::interleaved;
  const auto [a, g] = activation.gated && !is_interleaved ? gate_parts(args.x, activation.layout)
                                                          : std::array{args.x, args.x};
  const Results results = {Matrix::of(a), activation.gated ? Matrix::of(g) : Matrix{},
                           ActivationFunction(activation), activation.gated, is_interleaved};
  if (args.quantize) launch_quantize_held(results, *args.quantize, launch);
}

}  // namespace karat::kernels
