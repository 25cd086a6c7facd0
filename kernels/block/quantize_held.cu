// block_quantize on aligned rows, which teams hold in registers.
#include "block/quantize_held.cuh"

namespace karat::kernels {
namespace {

struct Rows {
  static constexpr int kMostThreads = 1024;

  Matrix x;

  __device__ __forceinline__ void operator()(const HeldPacks<>& packs, Floats (&values)[kHeldPacks]) const {
    const HeldPacks<>::Operand row(packs, x, packs.row());
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) values[k] = row[k];
  }
};

}  // namespace

const char* held_declines(const BlockQuantizeArgs& args) {
  if (HeldQuantizer::cuts_rows(args) && args.x.shape[1] < 2048)
    return "short rows of several blocks would leave lanes idle";
  return has_whole_packs(args.x) ? HeldQuantizer::declines(args, Rows::kMostThreads)
                                 : "the rows of x are not whole, aligned packs of 8";
}

void quantize_held(const BlockQuantizeArgs& args, const Launch& launch) {
  launch_quantize_held(Rows{Matrix::of(args.x)}, args, launch);
}

}  // namespace karat::kernels
