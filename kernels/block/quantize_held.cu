// block_quantize with one scale for each row, which a team holds in registers.
#include "block/quantize_held.cuh"

namespace karat::kernels {
namespace {

struct Rows {
  static constexpr int kMostThreads = 1024;

  Matrix x;

  __device__ __forceinline__ void operator()(const HeldPacks& packs, Floats (&values)[kHeldPacks]) const {
    const HeldPacks::Operand row(packs, x, packs.row());
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) values[k] = row[k];
  }
};

}  // namespace

const char* whole_rows_declines(const BlockQuantizeArgs& args) {
  return has_whole_packs(args.x) ? HeldQuantizer::declines(args, Rows::kMostThreads)
                                 : "the rows of x are not whole, aligned packs of 8";
}

void quantize_whole_rows(const BlockQuantizeArgs& args, const Launch& launch) {
  launch_quantize_held(Rows{Matrix::of(args.x)}, args, launch);
}

}  // namespace karat::kernels
