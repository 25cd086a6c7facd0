// Zeroes the padding of swizzled scales, which a product that reads whole tiles would otherwise meet as NaN.
#include "block/quantize.cuh"

namespace karat::kernels {
namespace {

constexpr int kThreads = 256;

/// Numbers the cells right of the scales first, and then those of the rows below them.
struct Padding {
  int64_t rows, cols, padded_cols;
  int64_t cells;
};

__global__ void clear_padding_kernel(ScaleMatrix scales, Padding padding) {
  const int64_t spare_cols = padding.padded_cols - padding.cols;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < padding.cells;
       i += int64_t{gridDim.x} * kThreads) {
    if (const int64_t below = i - padding.rows * spare_cols; below >= 0) {
      const auto [row, col] = divide(below, padding.padded_cols);
      scales.store(padding.rows + row, col, 0);
    } else {
      const auto [row, col] = divide(i, spare_cols);
      scales.store(row, padding.cols + col, 0);
    }
  }
}

}  // namespace

void clear_scale_padding(const BlockQuantizeArgs& args, const Launch& launch) {
  if (!args.swizzled) return;
  const auto [rows, cols] = count_blocks(args.q, args.block);
  const Padding padding = {rows, cols, args.scale.shape[1], args.scale.size() - rows * cols};
  launch_kernel(clear_padding_kernel, {blocks_for(ceil_div(padding.cells, kThreads), launch), kThreads},
                launch, ScaleMatrix(args.scale, true), padding);
}

}  // namespace karat::kernels
