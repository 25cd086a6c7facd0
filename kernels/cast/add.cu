#include "common/fetch.cuh"

namespace karat::kernels {
namespace {

/// Adds two packs as arrays of T.
template <class T, int kBytes>
__device__ Pack<kBytes> add_as(Pack<kBytes> a, const Pack<kBytes>& b) {
  T left[kPackSize];
  T right[kPackSize];
  memcpy(left, &a, sizeof left);
  memcpy(right, &b, sizeof right);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) left[i] += right[i];
  memcpy(&a, left, sizeof left);
  return a;
}

template <int kBytes>
struct Add {
  struct Loaded {
    Fetched<kBytes> a, b;
  };

  Matrix a, b;

  [[nodiscard]] __device__ Loaded load(Spot spot) const { return {{a, spot}, {b, spot}}; }

  [[nodiscard]] __device__ Pack<kBytes> compute(const Loaded& in, Spot /*spot*/) const {
    if constexpr (kBytes == 8) {
      return a.dtype == DType::f64 ? add_as<double>(in.a.pack(), in.b.pack())
                                   : add_as<uint64_t>(in.a.pack(), in.b.pack());
    } else if constexpr (kBytes == 4) {
      return a.dtype == DType::f32 ? add_as<float>(in.a.pack(), in.b.pack())
                                   : add_as<uint32_t>(in.a.pack(), in.b.pack());
    } else {
      Floats sum = widen(in.a.pack(), a.dtype);
      const Floats other = widen(in.b.pack(), a.dtype);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sum[i] += other[i];
      return narrow<2>(sum, a.dtype);
    }
  }
};

void run_add(const AddArgs& args, const Launch& launch) {
  const ElementwiseShape shape(args.y, {&args.a, &args.b});
  dispatch_size<2, 4, 8>(args.y.dtype, [&](auto bytes) {
    launch_elementwise<bytes>(Add<bytes>{shape.matrix(args.a), shape.matrix(args.b)}, shape, launch);
  });
}

}  // namespace

Kernels<AddArgs> AddArgs::kernels() {
  static constexpr Kernel<AddArgs> kKernels[] = {{.name = "portable", .run = run_add}};
  return kKernels;
}

}  // namespace karat::kernels
