// From the f32 sums that a pipeline has left in the workspace to d. A thread takes one strip of items.
#include "common/overlap.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/plan.h"

namespace karat::kernels::pipeline {
namespace {

constexpr int kThreads = 128;

struct Deferred {
  Finisher finisher;
  Stack parts;
  int splits;
  int64_t strips_across, strips;

  [[nodiscard]] __device__ __forceinline__ Floats total(const Strip& strip) const {
    Floats sums = {};
    const auto add_parts = [&](const auto& load) {
      float* first =
          static_cast<float*>(parts.data) + parts.index(strip.batch * splits, strip.row, strip.col);
#pragma unroll 4
      for (int split = 0; split < splits; ++split) {
        const Floats part = widen(load(first + split * parts.batch_stride), DType::f32);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) sums[i] += part[i];
      }
    };
    if (strip.count > 0 && strip.col % kPackSize == 0) {  // rows are padded to whole packs
      add_parts([](float* first) { return *reinterpret_cast<Pack<4>*>(first); });
    } else {
      add_parts(
          [&](float* first) { return load_pack<4>({reinterpret_cast<char*>(first), 1, strip.count}, 0); });
    }
    return sums;
  }
};

__global__ void __launch_bounds__(kThreads) finish_sums_kernel(const __grid_constant__ Deferred deferred) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Finisher& finisher = deferred.finisher;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < deferred.strips;
       index += int64_t{gridDim.x} * kThreads) {
    const auto [line, across] = divide(index, deferred.strips_across);
    const auto [batch, row] = divide(line, deferred.parts.rows);
    const Strip items = finisher.strip(batch, row, across * kPackSize);
    const Floats first = deferred.total(finisher.is_gated() ? finisher.source(items, 0) : items);
    finisher.finish(items, first, finisher.is_gated() ? deferred.total(finisher.source(items, 1)) : Floats{});
  }
}

}  // namespace

void finish_sums(const Plan& plan, const Launch& launch) {
  if (!plan.defers) return;
  const int splits = plan.schedule.splits;
  const auto finish = [&](const Stack& parts, const Product& whole) {
    const Finisher finisher(whole);
    const int64_t across = ceil_div(finisher.items(), kPackSize);
    const Deferred deferred = {finisher, parts, splits, across,
                               plan.d_batches / splits * parts.rows * across};
    launch_overlapped(finish_sums_kernel, {blocks_for(ceil_div(deferred.strips, kThreads), launch), kThreads},
                      launch, deferred);
  };
  Product rest = plan.product;
  if (splits == 1) {  // the pipeline has applied these
    rest.alpha = 1;
    rest.bias = {};
  }
  finish(plan.d, rest);
  if (plan.method == Method::prenorm) finish(plan.squares, {.d = plan.product.squares, .n = 1});
}

}  // namespace karat::kernels::pipeline
