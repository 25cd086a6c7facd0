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
    if (reason == nullptr) reason = HeldQuantizer::declines<Packs>(args, kMostThreads);
    if (reason != nullptr || !HeldQuantizer::cuts_rows(args) || args.block.n < 128) return reason;
    // The kernel `rows` fits such rows more closely, but is slow where they are not aligned.
    const double fill = HeldTiling::in_segments(args.x, HeldQuantizer::fewest_threads<Packs>(args)).fill();
    return 100 * fill >= knob("FILL", Packs::kAreWhole ? 75 : 45) ? nullptr : "short rows of long blocks would leave lanes idle";
  }

  __device__ __forceinline__ void operator()(const Packs& packs, Floats (&values)[kHeldPacks]) const {
    const auto row = typename Packs::Operand(packs, x, packs.row()).arrived();
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) values[k] = row[k];
  }
};

}  // namespace

const char* held_declines(const BlockQuantizeArgs& args) { return Rows<HeldPacks<>>::declines(args); }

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
