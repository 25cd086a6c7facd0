// Plain, scaled and grouped matrix products.
#pragma once

#include "mutant.cuh"

namespace karat::kernels::products {

/// d = a b + beta c, with a thread to an element. A deep product with few elements is split along k.
static __global__ void gemm(View a, View b, View c, float beta, View d, Fault fault) {
  const int64_t k = a.shape[1];
  const int64_t elements = d.shape[0] * d.shape[1];
  const int64_t slice = k >= 1024 && elements <= 4096 ? ceil_div(k, 4) : k;
  for_each_item(elements, [&](int64_t item) {
    const int64_t i = item / d.shape[1];
    const int64_t j = item % d.shape[1];
    float total = beta != 0 || fault == Fault::zero_times_old_output ? beta * c(i, j) : 0;
    for (int64_t first = 0; first < k; first += slice) {
      float sum = 0;
      for (int64_t p = first; p < std::min(first + slice, k); ++p) sum += a(i, p) * b(j, p);
      total += sum;
      if (fault != Fault::narrow_split_k) continue;
      d.set(total, i, j);
      total = d(i, j);
    }
    d.set(total, i, j);
  });
}

inline Family gemm_family() {
  return {.op = "gemm",
          .where = "dtype=f16,bf16 layout=nt strides=any align=1 empty=true",
          .mutants = {{Fault::narrow_split_k, "F16_narrow_split_k"},
                      {Fault::zero_times_old_output, "F27_zero_times_old_output"}},
          .run = [](const Call& call, Fault fault) {
            const bool adds = call.flag("accumulate");
            launch_kernel(gemm, grid_of_items(call.tensor("d").size(), call), call.launch(), View(call, "a"),
                          View(call, "b"), View(call, adds ? "c" : "d"), adds ? 1.0F : 0.0F, View(call, "d"),
                          fault);
          }};
}

/// A scale for each row and column. A block takes a strip of columns and first stages their scales.
static __global__ void scaled_gemm(View a, View b, View a_scale, View b_scale, View c, View d, Fault fault) {
  volatile float* scales = shared_memory<float>();
  const int64_t j = blockIdx.x * kThreads + threadIdx.x;
  if (j < d.shape[1] || fault == Fault::unguarded_scales) scales[threadIdx.x] = b_scale(j);
  for (int64_t i = blockIdx.y; i < d.shape[0] && j < d.shape[1]; i += gridDim.y) {
    const float addend = c.data != nullptr ? c(i, j) : 0;
    const bool adds_first = fault == Fault::addend_before_scale;
    float sum = adds_first ? addend : 0;
    for (int64_t p = 0; p < a.shape[1]; ++p)
      sum += widen_e4m3(a.at<uint8_t>(i, p)) * widen_e4m3(b.at<uint8_t>(j, p));
    d.set(sum * (a_scale(i) * scales[threadIdx.x]) + (adds_first ? 0 : addend), i, j);
  }
}

inline Family scaled_gemm_family() {
  return {.op = "scaled_gemm",
          .where =
              "a_dtype=e4m3 b_dtype=e4m3 layout=nt a_block_m=1 a_block_k=0 b_block_n=1 b_block_k=0 "
              "scale_dtype=f32 head_left=0 head_mid=0 head_right=0",
          .mutants = {{Fault::unguarded_scales, "F04_unguarded_scales"},
                      {Fault::addend_before_scale, "F33_addend_before_scale"}},
          .run = [](const Call& call, Fault fault) {
            Grid grid = grid_for(call.integer("m"), call, kThreads * sizeof(float));
            grid.blocks = {static_cast<unsigned>(ceil_div(call.integer("n"), kThreads)), grid.blocks.x};
            launch_kernel(scaled_gemm, grid, call.launch(), View(call, "a"), View(call, "b"),
                          View(call, "a_scale"), View(call, "b_scale"), View(call, "c"), View(call, "d"),
                          fault);
          }};
}

inline constexpr int kSide = 8;
inline constexpr int kDepth = 64;

struct GroupedStage {
  float a[kDepth][kSide];
  float b[kDepth][kSide];
  volatile int64_t group_start;
};

/// Groups along k. A block takes a square tile of every group in turn, through shared memory; its first
/// thread moves `group_start` on once a group's loads are done.
static __global__ void grouped_gemm(View a, View b, View group_sizes, View d, Fault fault) {
  GroupedStage& stage = *shared_memory<GroupedStage>();
  const int64_t across = ceil_div(d.shape[2], kSide);
  const int64_t top = blockIdx.x / across * kSide;
  const int64_t left = blockIdx.x % across * kSide;
  const unsigned row = threadIdx.x / kSide;
  const unsigned col = threadIdx.x % kSide;
  if (threadIdx.x == 0) stage.group_start = 0;
  __syncthreads();
  for (int64_t group = 0; group < d.shape[0]; ++group) {
    const int size = group_sizes.at<int>(group);
    if (size == 0 && fault == Fault::skipped_empty_group) continue;
    float sum = 0;
    for (int first = 0; first < size; first += kDepth) {
      const int depth = std::min(int{kDepth}, size - first);
      for (int p = static_cast<int>(row); p < depth; p += kSide) {
        const int64_t term = std::min(stage.group_start + first + p, a.shape[0] - 1);
        stage.a[p][col] = top + col < d.shape[1] ? a(term, top + col) : 0;
        stage.b[p][col] = left + col < d.shape[2] ? b(term, left + col) : 0;
      }
      const bool switches = threadIdx.x == 0 && first + depth == size;
      if (switches && fault == Fault::early_group_switch) stage.group_start = stage.group_start + size;
      __syncthreads();
      if (switches && fault != Fault::early_group_switch) stage.group_start = stage.group_start + size;
      for (int p = 0; p < depth; ++p) sum += stage.a[p][row] * stage.b[p][col];
      __syncthreads();
    }
    if (top + row < d.shape[1] && left + col < d.shape[2]) d.set(sum, group, top + row, left + col);
  }
}

inline Family grouped_gemm_family() {
  return {.op = "grouped_gemm",
          .where = "grouping=k_contiguous layout=tn dtype=f16,bf16 accumulate=false",
          .mutants = {{Fault::early_group_switch, "F06_early_group_switch"},
                      {Fault::skipped_empty_group, "F28_skipped_empty_group"}},
          .run = [](const Call& call, Fault fault) {
            const int64_t tiles = ceil_div(call.integer("m"), kSide) * ceil_div(call.integer("n"), kSide);
            launch_kernel(grouped_gemm, {static_cast<unsigned>(tiles), kThreads, sizeof(GroupedStage)},
                          call.launch(), View(call, "a"), View(call, "b"), View(call, "group_sizes"),
                          View(call, "d"), fault);
          }};
}

}  // namespace karat::kernels::products
