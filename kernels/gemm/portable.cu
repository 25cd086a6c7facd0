// The portable product, in f32 on the ordinary cores: any dtype, layout and strides.
//
// A block of 16 x 16 threads computes a 64 x 64 tile of d, 4 x 4 results per thread. Each step stages 16
// terms of both operands in shared memory (8.5 KiB), widened to f32, with zeros beyond the edges.
#include "common/convert.cuh"
#include "gemm/product.h"

namespace karat::kernels {
namespace {

constexpr int kTile = 64;
constexpr int kStep = 16;
constexpr int kPerThread = 4;
constexpr int kThreadsAcross = kTile / kPerThread;
constexpr int kThreads = kThreadsAcross * kThreadsAcross;

/// Element (i, j) of a matrix is element i * i_stride + j * j_stride of its data.
struct Strided {
  void* data;
  int64_t i_stride;
  int64_t j_stride;
  DType dtype;

  static Strided of(const Stack& stack) {
    return {stack.data, stack.row_stride, stack.col_stride, stack.dtype};
  }
  [[nodiscard]] __device__ int64_t index(int64_t i, int64_t j) const { return i * i_stride + j * j_stride; }
};

struct Problem {
  Strided a, b;  ///< as [m,k] and [n,k]
  Strided c, d;
  int64_t m, n, k;
};

struct Stage {
  alignas(16) float values[kStep][kTile + 4];  // the padding spreads a column over the banks
};

__device__ void stage_operand(Stage& stage, const Strided& operand, int64_t rows, int64_t terms,
                              int64_t first_row, int64_t first_term) {
  const bool terms_are_adjacent = operand.j_stride < operand.i_stride;
#pragma unroll
  for (int pass = 0; pass < kTile * kStep / kThreads; ++pass) {
    const int slot = pass * kThreads + static_cast<int>(threadIdx.x);
    const int i = terms_are_adjacent ? slot / kStep : slot % kTile;
    const int p = terms_are_adjacent ? slot % kStep : slot / kTile;
    const bool inside = first_row + i < rows && first_term + p < terms;
    stage.values[p][i] =
        inside ? load_float(operand.data, operand.index(first_row + i, first_term + p), operand.dtype) : 0;
  }
}

__device__ __forceinline__ void multiply_stage(float (&sums)[kPerThread][kPerThread], const Stage& a,
                                               const Stage& b, int row, int col) {
#pragma unroll
  for (int p = 0; p < kStep; ++p) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
      for (int j = 0; j < kPerThread; ++j)
        sums[i][j] = fmaf(a.values[p][row + i], b.values[p][col + j], sums[i][j]);
    }
  }
}

__device__ void store_result(const Problem& problem, int64_t i, int64_t j, float sum) {
  if (i >= problem.m || j >= problem.n) return;
  if (problem.c.data != nullptr) sum += load_float(problem.c.data, problem.c.index(i, j), problem.c.dtype);
  store_float(problem.d.data, problem.d.index(i, j), problem.d.dtype, sum);
}

__global__ void __launch_bounds__(kThreads) portable_gemm_kernel(const __grid_constant__ Problem problem) {
  auto* stages = shared_memory<Stage>();
  const int row = static_cast<int>(threadIdx.x) / kThreadsAcross * kPerThread;
  const int col = static_cast<int>(threadIdx.x) % kThreadsAcross * kPerThread;
  const int64_t tiles_across = ceil_div(problem.n, kTile);
  for (int64_t tile = blockIdx.x; tile < ceil_div(problem.m, kTile) * tiles_across; tile += gridDim.x) {
    const int64_t first_row = tile / tiles_across * kTile;
    const int64_t first_col = tile % tiles_across * kTile;
    float sums[kPerThread][kPerThread] = {};
    for (int64_t first_term = 0; first_term < problem.k; first_term += kStep) {
      stage_operand(stages[0], problem.a, problem.m, problem.k, first_row, first_term);
      stage_operand(stages[1], problem.b, problem.n, problem.k, first_col, first_term);
      __syncthreads();
      if (first_row + row < problem.m && first_col + col < problem.n)
        multiply_stage(sums, stages[0], stages[1], row, col);
      __syncthreads();  // the next step overwrites the stages
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
      for (int j = 0; j < kPerThread; ++j)
        store_result(problem, first_row + row + i, first_col + col + j, sums[i][j]);
    }
  }
}

}  // namespace

void run_portable(const Product& product, const Launch& launch) {
  if (product.batching != Batching::whole || product.g != 1 || product.is_scaled)
    throw Error("the portable product takes one unscaled pair of matrices");
  const Problem problem = {Strided::of(product.a.values),
                           Strided::of(product.b.values),
                           Strided::of(product.c),
                           Strided::of(product.d),
                           product.m,
                           product.n,
                           product.k};
  const int64_t tiles = ceil_div(problem.m, kTile) * ceil_div(problem.n, kTile);
  launch_kernel(portable_gemm_kernel, {blocks_for(tiles, launch), kThreads, 2 * sizeof(Stage)}, launch,
                problem);
}

}  // namespace karat::kernels
