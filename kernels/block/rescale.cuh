// out = in * (the scale of each element's block), for blocks of any shape.
//
// Packs are aligned to the output, so one may span several blocks. Where none of a warp's packs does, a
// thread loads their scales together with its strip. Otherwise it loads one per element.
#pragma once

#include "block/operands.cuh"

namespace karat::kernels {

/// 64 bytes in flight per thread.
template <class Loaded>
inline constexpr int kStripDepth = 64 / sizeof(Loaded);

/// The size of a matrix and of its blocks.
struct Blocking {
  Blocking(const TensorView& matrix, const BlockShape& block)
      : rows(matrix.shape[0]),
        cols(matrix.shape[1]),
        height(block.within(matrix).m),
        width(block.within(matrix).n) {}

  int64_t rows, cols;
  Divisor height, width;
};

/// The blocks that one pack of columns lies in.
struct BlockSpan {
  __device__ BlockSpan(int64_t col, const Blocking& blocking)
      : first(blocking.width.into(col > 0 ? col : 0).quotient) {
    const int64_t width = blocking.width.value();
    for (int64_t edge = (first + 1) * width; edge < col + kPackSize && edge < blocking.cols; edge += width)
      crossings |= 1U << (edge - col);
  }

  int64_t first;
  unsigned crossings =
      0;  ///< bit i says that element i lies in the row, one block further than element i - 1
};

struct Factors {
  ScaleMatrix scales;
  const float* global_scale = nullptr;  ///< divides every scale
};

/// The scale of each element of a pack, times `common`.
__device__ __forceinline__ Floats gather_scales(const ScaleMatrix& scales, float common, int64_t block_row,
                                                const BlockSpan& span) {
  Floats factors;
  int64_t block = span.first;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    block += span.crossings >> i & 1;
    factors[i] = __uint_as_float(scales.load(block_row, block));
  }
#pragma unroll
  for (float& factor : factors.values) factor = scales.decode(__float_as_uint(factor)) * common;
  return factors;
}

template <class In, class Out, int kDepth>
__global__ void __launch_bounds__(kStripThreads, kDepth > 2 && !std::is_same_v<Out, FloatMatrix<4>> ? 3 : 2)
    rescale_kernel(In in, const __grid_constant__ Factors given, Out out, Strips<kDepth> strips,
                   Blocking blocking) {
  const ScaleMatrix& scales = given.scales;
  const float common = given.global_scale != nullptr ? quotient(1, *given.global_scale) : 1;
  for (int64_t tile = blockIdx.x; tile < strips.tiles; tile += gridDim.x) {
    Strip strip = strips.in_tile(tile);
    strip.col += out.first_col(strip.row);
    const bool is_inside = strip.row < blocking.rows && strip.col < blocking.cols;
    const BlockSpan span(strip.col, blocking);
    const bool crosses = __ballot_sync(kWholeWarp, span.crossings != 0 ? 1 : 0) != 0;
    if (!is_inside) continue;
    typename In::Loaded packs[kDepth];
    in.load(packs, strip);

    const auto block_row = [&](int u) { return blocking.height.into(strip.row_at(u)).quotient; };
    const auto store_packs = [&](const auto& factors_for) {
#pragma unroll
      for (int u = 0; u < kDepth; ++u) {
        if (strip.row_at(u) >= blocking.rows) break;
        out.store(strip.row_at(u), strip.col, in.decode(packs[u]), factors_for(u));
      }
    };
    if (crosses) {
      Floats factors = {};
      store_packs([&](int u) {
        if (u == 0 || block_row(u) != block_row(u - 1))
          factors = gather_scales(scales, common, block_row(u), span);
        return factors;
      });
      continue;
    }
    uint32_t codes[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u)
      codes[u] = strip.row_at(u) < blocking.rows ? scales.load(block_row(u), span.first) : 0;
    store_packs([&](int u) { return repeated(scales.decode(codes[u]) * common); });
  }
}

/// `view` is the output.
template <class In, class Out>
void launch_rescale(const In& in, const Factors& factors, const Out& out, const TensorView& view,
                    const BlockShape& block, const Launch& launch) {
  constexpr int kDepth = kStripDepth<typename In::Loaded>;
  const int64_t packs = packs_per_line(view, 1, view.shape[1]);
  const Strips<kDepth> strips(view.shape[0], packs, strip_threads(view.shape[0], packs));
  launch_kernel(rescale_kernel<In, Out, kDepth>, strips.grid(launch), launch, in, factors, out, strips,
                Blocking(view, block));
}

}  // namespace karat::kernels
