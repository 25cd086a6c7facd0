#include "karat/transpose.h"
#include "transpose/transposing.cuh"

namespace karat::kernels {
namespace {

template <int kBytes>
struct Bits {
  using Loaded = Fetched<kBytes>;

  Matrix source;

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const { return {source, spot}; }
  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> compute(const Loaded& in, Spot /*spot*/) const {
    return in.pack();
  }
};

void run_portable(const TransposeArgs& args, const Launch& launch) {
  dispatch_size<1, 2, 4, 8>(args.x.dtype, [&](auto bytes) {
    launch_transposing<bytes>(
        Bits<bytes>{Matrix::of(args.x)},
        {.y_t = {Matrix::of(args.y)}, .inputs_are_aligned = lines_are_aligned(args.x, 1)}, launch);
  });
}

}  // namespace

Kernels<TransposeArgs> TransposeArgs::kernels() {
  static constexpr Kernel<TransposeArgs> kKernels[] = {{.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
