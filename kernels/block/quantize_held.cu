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

  /// The kernel `rows` is faster on rows of several blocks under `shortest` columns.
  static const char* declines(const BlockQuantizeArgs& args, int64_t shortest) {
    if (HeldQuantizer::cuts_rows(args) && args.x.shape[1] < shortest)
      return "short rows of several blocks would leave lanes idle";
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

const char* held_declines(const BlockQuantizeArgs& args) { return Rows<HeldPacks<>>::declines(args, knob("SHORT", 0)); }

void quantize_held(const BlockQuantizeArgs& args, const Launch& launch) {
  launch_quantize_held(Rows<HeldPacks<>>{Matrix::of(args.x)}, args, launch);
}

const char* realigned_declines(const BlockQuantizeArgs& args) {
  if (HeldPacks<>::declines(args.x) == nullptr && HeldPacks<>::declines(args.q) == nullptr)
    return "the rows are aligned";
  return Rows<RealignedPacks<>>::declines(args, knob("SHORT", 384));
}

void quantize_realigned(const BlockQuantizeArgs& args, const Launch& launch) {
  launch_quantize_held(Rows<RealignedPacks<>>{Matrix::of(args.x)}, args, launch);
}

}  // namespace karat::kernels
