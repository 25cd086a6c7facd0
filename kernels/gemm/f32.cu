// The product for full f32, which tensor cores do not have: dense or batched, with any strides.
//
// A block of 128 threads computes a 128 x 128 tile of d. Each thread holds 16 x 8 results, so six 16-byte
// reads of shared memory feed 128 multiply-adds. A step of 8 terms travels from global memory to registers
// while the step before it is multiplied, and then into the other of two stages (16.5 KiB in all).
#include "common/convert.cuh"
#include "gemm/kernels.h"

namespace karat::kernels {
namespace {

constexpr int kTile = 128;
constexpr int kStep = 8;
constexpr int kThreads = 128;
constexpr int kRowQuads = 4;
constexpr int kColQuads = 2;

struct Stage {
  alignas(16) float values[kStep][kTile + 4];  // the padding spreads a column over the banks
};

/// A thread's share of one operand's steps: two runs of four elements along the contiguous axis.
class Share {
 public:
  __device__ Share(const Stack& stack, int64_t batch, int64_t first_row)
      : stack_(stack), is_k_major_(stack.col_stride < stack.row_stride) {
    const int64_t pitch = is_k_major_ ? stack.row_stride : stack.col_stride;
    const float* tile = static_cast<const float*>(stack.data) + stack.index(batch, first_row, 0);
    rows_ = static_cast<int>(std::min<int64_t>(stack.rows - first_row, kTile));
    has_vectors_ = rows_ == kTile && (is_k_major_ ? stack.col_stride : stack.row_stride) == 1 &&
                   pitch % 4 == 0 && reinterpret_cast<uintptr_t>(tile) % 16 == 0;
    next_ = tile + stack.index(0, row(0), term(0));
    run_stride_ = is_k_major_ ? 64 * pitch : 4 * pitch;
  }

  /// Reads the next step, with zeros beyond the last row and from term `terms` on.
  __device__ __forceinline__ void fetch(int terms) {
    if (has_vectors_ && terms == kStep) {
#pragma unroll
      for (int run = 0; run < 2; ++run)
        held_[run] = *reinterpret_cast<const float4*>(next_ + run * run_stride_);
    } else {
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const int rows = rows_ - row(run);
        const int left = terms - term(run);
        const int count = rows <= 0 || left <= 0 ? 0 : is_k_major_ ? left : rows;
        const float* first = next_ + run * run_stride_;
        const int64_t step = is_k_major_ ? stack_.col_stride : stack_.row_stride;
        const auto element = [&](int i) { return i < count ? first[i * step] : 0; };
        held_[run] = {element(0), element(1), element(2), element(3)};
      }
    }
    next_ += kStep * stack_.col_stride;
  }

  __device__ __forceinline__ void put(Stage& stage) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int i = row(run);
      const int p = term(run);
      if (is_k_major_) {
        stage.values[p][i] = held_[run].x;
        stage.values[p + 1][i] = held_[run].y;
        stage.values[p + 2][i] = held_[run].z;
        stage.values[p + 3][i] = held_[run].w;
      } else {
        *reinterpret_cast<float4*>(&stage.values[p][i]) = held_[run];
      }
    }
  }

 private:
  [[nodiscard]] __device__ int row(int run) const {
    return static_cast<int>(is_k_major_ ? threadIdx.x / 2 + 64 * run : threadIdx.x % 32 * 4);
  }
  [[nodiscard]] __device__ int term(int run) const {
    return static_cast<int>(is_k_major_ ? threadIdx.x % 2 * 4 : threadIdx.x / 32 + 4 * run);
  }

  const Stack& stack_;
  bool is_k_major_;
  bool has_vectors_;
  int rows_;
  const float* next_;
  int64_t run_stride_;
  float4 held_[2] = {};
};

/// Reads kQuads runs of four values. A warp's runs are adjacent, and a thread's spread over 64 values.
template <int kQuads>
__device__ __forceinline__ void read_quads(float (&values)[4 * kQuads], const float* first) {
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const float4 four = *reinterpret_cast<const float4*>(first + quad * 64 / kQuads);
    values[4 * quad] = four.x;
    values[4 * quad + 1] = four.y;
    values[4 * quad + 2] = four.z;
    values[4 * quad + 3] = four.w;
  }
}

using Sums = float[4 * kRowQuads][4 * kColQuads];

__device__ __forceinline__ void multiply_stage(Sums& sums, const Stage& a, const Stage& b, int row, int col) {
#pragma unroll
  for (int p = 0; p < kStep; ++p) {
    float left[4 * kRowQuads];
    float right[4 * kColQuads];
    read_quads<kRowQuads>(left, &a.values[p][row]);
    read_quads<kColQuads>(right, &b.values[p][col]);
#pragma unroll
    for (int i = 0; i < 4 * kRowQuads; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * kColQuads; ++j) sums[i][j] = fmaf(left[i], right[j], sums[i][j]);
    }
  }
}

__device__ KARAT_NOINLINE void store_quad(const Product& p, int64_t batch, int64_t row, int64_t col,
                                          float4 four) {
  if (row >= p.m) return;
  const int64_t first = p.d.index(batch, row, col);
  float* target = static_cast<float*>(p.d.data) + first;
  if (p.d.dtype == DType::f32 && p.c.data == nullptr && p.d.col_stride == 1 && col + 4 <= p.n &&
      reinterpret_cast<uintptr_t>(target) % 16 == 0) {
    *reinterpret_cast<float4*>(target) = four;
    return;
  }
  const float sums[] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (col + j >= p.n) return;
    const float addend =
        p.c.data != nullptr ? load_float(p.c.data, p.c.index(batch, row, col + j), p.c.dtype) : 0;
    store_float(p.d.data, first + j * p.d.col_stride, p.d.dtype, sums[j] + addend);
  }
}

__global__ void __launch_bounds__(kThreads, 2) f32_product_kernel(const __grid_constant__ Product p) {
  auto* stages = shared_memory<Stage[2]>();
  const auto thread = static_cast<int>(threadIdx.x);
  const int row = thread / 64 * 64 + thread / 8 % 4 * 4;
  const int col = thread / 32 % 2 * 64 + thread % 8 * 4;
  const int64_t tiles_down = ceil_div(p.m, kTile);
  const int64_t tiles_across = ceil_div(p.n, kTile);
  for (int64_t tile = blockIdx.x; tile < p.g * tiles_down * tiles_across; tile += gridDim.x) {
    const auto [line, across] = divide(tile, tiles_across);
    const auto [batch, down] = divide(line, tiles_down);
    Share a(p.a.values, batch, down * kTile);
    Share b(p.b.values, batch, across * kTile);
    const auto fetch = [&](int64_t terms_left) {
      a.fetch(static_cast<int>(std::min(terms_left, int64_t{kStep})));
      b.fetch(static_cast<int>(std::min(terms_left, int64_t{kStep})));
    };
    Sums sums = {};
    fetch(p.k);
    int turn = 0;
    for (int64_t left = p.k; left > 0; left -= kStep, turn ^= 1) {
      a.put(stages[turn][0]);
      b.put(stages[turn][1]);
      __syncthreads();  // which also keeps the next step from overwriting the one before this
      fetch(left - kStep);
      multiply_stage(sums, stages[turn][0], stages[turn][1], row, col);
    }
    __syncthreads();  // the next tile may start on the stage that this one ended on
#pragma unroll
    for (int i = 0; i < 4 * kRowQuads; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * kColQuads; j += 4) {
        store_quad(p, batch, down * kTile + (row + i / 4 * 16 + i % 4), across * kTile + (col + j * 8),
                   {sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]});
      }
    }
  }
}

}  // namespace

const char* f32_declines(const Product& product) {
  if (product.a.values.dtype != DType::f32) return "the dtype is not f32";
  if (product.batching != Batching::whole) return "the sum runs over several batches";
  return product.is_empty() || product.k == 0 ? "the product is empty" : nullptr;
}

void run_f32(const Product& product, const Launch& launch) {
  const int64_t tiles = product.g * ceil_div(product.m, kTile) * ceil_div(product.n, kTile);
  launch_kernel(f32_product_kernel, {blocks_for(tiles, launch), kThreads, 4 * sizeof(Stage)}, launch,
                product);
}

}  // namespace karat::kernels
