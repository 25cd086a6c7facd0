// The instances of the Hopper product that ship: two dtypes, four layouts and three tile widths.
#include "gemm/sm90_gemm.cuh"

#include "gemm/kernels.h"

namespace karat::kernels {
namespace {

using sm90::Major;

template <DType kDType, Major kMajorA, Major kMajorB>
void launch_by_width(const GemmArgs& args, const Launch& launch) {
  const GemmTiling tiling = choose_gemm_tiling(args.m(), args.n(), usable_sms(launch));
  if (tiling.tile_n == 256)
    return sm90::launch_gemm<sm90::GemmConfig<kDType, 256, kMajorA, kMajorB>>(args, tiling, launch);
  if (tiling.tile_n == 192)
    return sm90::launch_gemm<sm90::GemmConfig<kDType, 192, kMajorA, kMajorB>>(args, tiling, launch);
  sm90::launch_gemm<sm90::GemmConfig<kDType, 128, kMajorA, kMajorB>>(args, tiling, launch);
}

template <DType kDType>
void launch_by_layout(const GemmArgs& args, const Launch& launch) {
  switch (args.layout) {
    case GemmLayout::nt:
      return launch_by_width<kDType, Major::k, Major::k>(args, launch);
    case GemmLayout::nn:
      return launch_by_width<kDType, Major::k, Major::mn>(args, launch);
    case GemmLayout::tn:
      return launch_by_width<kDType, Major::mn, Major::mn>(args, launch);
    case GemmLayout::tt:
      return launch_by_width<kDType, Major::mn, Major::k>(args, launch);
  }
}

}  // namespace

const char* hopper_gemm_declines(const GemmArgs& args) {
  if (device_info().compute_capability != 90) return "the GPU is not a Hopper";
  if (args.a.dtype != DType::f16 && args.a.dtype != DType::bf16) return "the dtype is neither f16 nor bf16";
  if (args.d.size() == 0 || args.k() == 0) return "the product is empty";
  if (!sm90::tma_can_address(args.a) || !sm90::tma_can_address(args.b)) {
    return "TMA needs a and b with a unit last stride, a base and pitch in multiples of 16 bytes, and dims "
           "below 2^31";
  }
  return nullptr;
}

void run_hopper_gemm(const GemmArgs& args, const Launch& launch) {
  if (args.a.dtype == DType::f16) return launch_by_layout<DType::f16>(args, launch);
  launch_by_layout<DType::bf16>(args, launch);
}

}  // namespace karat::kernels
