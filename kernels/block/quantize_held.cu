// block_quantize on contiguous rows, which teams hold in registers.
#include "block/quantize_held.cuh"

#include "common/realigned_packs.cuh"

namespace karat::kernels {
namespace {

template <class ThreadPacks>
struct Rows {
  using Packs = ThreadPacks;
  static constexpr int kMostThreads = 1024;

  Matrix x;

  static const char* declines(const BlockQuantizeArgs& args) {
    const char* reason = Packs::declines(args.x);
    return reason != nullptr ? reason : HeldQuantizer::declines<Packs>(args, kMostThreads);
  }

  __device__ __forceinline__ void operator()(const Packs& packs, Floats (&values)[kHeldPacks]) const {
    const auto row = typename Packs::Operand(packs, x, packs.row()).arrived();
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) values[k] = row[k];
  }
};

}  // namespace

const char* held_declines(const BlockQuantizeArgs& args) {
  if (const char* reason = Rows<HeldPacks<>>::declines(args)) return reason;
  // A team is at least a block wide, so the kernel `rows` fits such rows more closely.
  const bool wastes_lanes = HeldQuantizer::cuts_rows(args) && args.block.n >= 128 &&
                            HeldTiling::in_segments(args.x, args.block.n / kPackSize).fill() < 0.6;
  return wastes_lanes ? "short rows of long blocks would leave lanes idle" : nullptr;
}

void quantize_held(const BlockQuantizeArgs& args, const Launch& launch) {
  launch_quantize_held(Rows<HeldPacks<>>{Matrix::of(args.x)}, args, launch);
}

const char* realigned_declines(const BlockQuantizeArgs& args) {
  if (HeldPacks<>::declines(args.x) == nullptr && HeldPacks<>::declines(args.q) == nullptr)
    return "the rows are aligned";
  return Rows<RealignedPacks<>>::declines(args);
}

void quantize_realigned(const BlockQuantizeArgs& args, const Launch& launch) {
  launch_quantize_held(Rows<RealignedPacks<>>{Matrix::of(args.x)}, args, launch);
}

}  // namespace karat::kernels
