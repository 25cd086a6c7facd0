#include "activation/gradient.cuh"
#include "common/column_sums.cuh"
#include "karat/transpose.h"
#include "transpose/transposing.cuh"

namespace karat::kernels {
namespace {

template <int kBytes>
struct Values {
  using Loaded = Fetched<kBytes>;

  Matrix source;

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const { return {source, spot}; }
  [[nodiscard]] __device__ __forceinline__ Floats compute(const Loaded& in, Spot /*spot*/) const {
    return widen(in.pack(), source.dtype);
  }
};

size_t partial_sums_bytes(const CastTransposeArgs& args, const Launch& /*launch*/) {
  int64_t most_row_tiles = 0;
  dispatch_size<1, 2, 4>(args.y.dtype, [&](auto bytes) {
    most_row_tiles = TileAxis{Tile<bytes>::kRows, Tile<bytes>::kOverlap}.count(args.y.shape[0]);
  });
  return most_row_tiles * args.dbias.size() * sizeof(float);
}

template <int kBytes, int kOutBytes>
void run_gated(const CastTransposeArgs& args, const Launch& launch) {
  const auto [da, dg] = halves_of(args.y);
  const auto [da_t, dg_t] = halves_of(args.y_t, 0);
  const GatedGradient<kBytes, false> op = {
      Matrix::of(args.dy), {args.x, GateLayout::act_first}, ActivationFunction(args.activation), {}};
  const TransposingOutputs out = {.y = {Matrix::of(da), Matrix::of(dg)},
                                  .y_t = {Matrix::of(da_t), Matrix::of(dg_t)}};
  launch_transposing<kOutBytes>(op, out, launch, args.fp8);
}

template <int kBytes, int kOutBytes>
void run_sized(const CastTransposeArgs& args, const Launch& launch) {
  if (args.has_activation() && args.activation.gated) return run_gated<kBytes, kOutBytes>(args, launch);
  const TransposingOutputs out = {
      .y = {Matrix::of(args.y)},
      .y_t = {Matrix::of(args.y_t)},
      .partial_sums = args.dbias.present() ? static_cast<float*>(launch.workspace) : nullptr,
      .inputs_are_aligned =
          lines_are_aligned(args.source(), 1) && (!args.has_activation() || lines_are_aligned(args.x, 1))};
  if (args.has_activation()) {
    const PlainGradient<kBytes> op = {Matrix::of(args.dy), Matrix::of(args.x),
                                      ActivationFunction(args.activation)};
    launch_transposing<kOutBytes>(op, out, launch, args.fp8);
  } else {
    launch_transposing<kOutBytes>(Values<kBytes>{Matrix::of(args.source())}, out, launch, args.fp8);
  }
  if (args.dbias.present())
    launch_column_sums(TransposingTiles<kOutBytes>(out, launch).row_tiles, launch,
                       {out.partial_sums, args.dbias});
}

void run_portable(const CastTransposeArgs& args, const Launch& launch) {
  begin_fp8_output(args.fp8, args.y.dtype, launch);
  dispatch_size<2, 4>(args.source().dtype, [&](auto in) {
    dispatch_size<1, 2, 4>(args.y.dtype,
                           [&](auto out) { run_sized<decltype(in)::value, out>(args, launch); });
  });
}

}  // namespace

Kernels<CastTransposeArgs> CastTransposeArgs::kernels() {
  static constexpr Kernel<CastTransposeArgs> kKernels[] = {
      {.name = "portable", .run = run_portable, .workspace_bytes = partial_sums_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
