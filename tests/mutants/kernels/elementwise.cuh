// Gated activations, casts and a transpose.
#pragma once

#include "mutant.cuh"

namespace karat::kernels::elementwise {

__device__ inline float activate(float x, bool is_gelu, Fault fault) {
  if (!is_gelu) return x / (1 + expf(-x));
  const float argument = 0.7978845608F * (x + 0.044715F * x * x * x);
  const float growth = expf(2 * argument);
  return 0.5F * x * (1 + (fault == Fault::overflowing_tanh ? (growth - 1) / (growth + 1) : tanhf(argument)));
}

/// A thread takes a vector's worth of both halves of a row, with vector loads if the width allows.
static __global__ void gated(View x, View y, bool is_gelu, Fault fault) {
  const int64_t cols = y.shape[1];
  const int64_t size = Vector::size(x);
  const bool has_vectors = (fault == Fault::misaligned_half ? 2 * cols : cols) % size == 0;
  const int64_t per_row = ceil_div(cols, size);
  for_each_item(y.shape[0] * per_row, [&](int64_t item) {
    const int64_t i = item / per_row;
    const int64_t first = item % per_row * size;
    if (has_vectors && first + size <= cols) {
      const Vector activated(x, x.offset(i, first));
      const Vector linear(x, x.offset(i, cols + first));
      for (int j = 0; j < size; ++j) y.set(activate(activated[j], is_gelu, fault) * linear[j], i, first + j);
      return;
    }
    for (int64_t j = first; j < std::min(first + size, cols); ++j)
      y.set(activate(x(i, j), is_gelu, fault) * x(i, cols + j), i, j);
  });
}

inline Family activation_family() {
  return {.op = "activation_fwd",
          .where = "kind=geglu,swiglu out_dtype=f32,f16,bf16",
          .mutants = {{Fault::overflowing_tanh, "F13_overflowing_tanh"},
                      {Fault::misaligned_half, "F20_misaligned_half"}},
          .run = [](const Call& call, Fault fault) {
            launch_kernel(gated, grid_of_items(call.tensor("y").size(), call), call.launch(), View(call, "x"),
                          View(call, "y"), call.text("kind") == "geglu", fault);
          }};
}

/// To nearest even and saturating, without the hardware's conversion.
__device__ inline uint8_t narrow_to_e4m3(float value, Fault fault) {
  constexpr uint32_t kLargest = 0x7E;
  const bool is_faulty = fault == Fault::top_binade_and_ties;
  const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
  const float size = fabsf(value);
  if (std::isnan(size)) return 0x7F;
  if (size < 0x1p-6F) return sign | static_cast<uint32_t>(rintf(size * 0x1p9F));
  const uint32_t bits = __float_as_uint(size) - (120U << 23);
  if (is_faulty && bits >> 23 >= 15) return sign | kLargest;
  const uint32_t half = is_faulty ? 0x80000 : 0x7FFFF + (bits >> 20 & 1);
  return sign | std::min((bits + half) >> 20, uint32_t{kLargest});
}

/// One warp.
static __global__ void quantize(View x, View scale, View amax_in, View y, View amax, View scale_inv,
                                Fault fault) {
  float largest = amax_in.data != nullptr ? amax_in(0) : 0;
  for (int64_t item = threadIdx.x; item < x.shape[0] * x.shape[1]; item += kWarpSize) {
    const float value = x.load(item);
    largest = fmaxf(largest, fabsf(value));
    static_cast<uint8_t*>(y.data)[item] = narrow_to_e4m3(value * scale(0), fault);
  }
  amax.set(warp_reduce(largest, Max{}), 0);
  scale_inv.set(1 / scale(0), 0);
}

inline Family quantize_family() {
  return {.op = "quantize",
          .where = "out_dtype=e4m3 saturate=true amax_nan=ignore",
          .mutants = {{Fault::top_binade_and_ties, "F18_top_binade_and_ties"}},
          .run = [](const Call& call, Fault fault) {
            launch_kernel(quantize, {1, kWarpSize}, call.launch(), View(call, "x"), View(call, "scale"),
                          View(call, "amax_in"), View(call, "y"), View(call, "amax"), View(call, "scale_inv"),
                          fault);
          }};
}

inline constexpr int64_t kRun = 128;

/// Each thread quantizes a run of a row into shared memory, and the first thread stores the whole tile.
static __global__ void block_quantize(View x, View q, View scale, float amax_floor, Fault fault) {
  auto* staged = shared_memory<uint8_t>();
  const int64_t per_row = scale.shape[1];
  const int64_t runs = x.shape[0] * per_row;
  const auto length = [&](int64_t run) { return std::min(int64_t{kRun}, x.shape[1] - run % per_row * kRun); };
  for (int64_t first = int64_t{blockIdx.x} * kThreads; first < runs; first += int64_t{gridDim.x} * kThreads) {
    if (const int64_t run = first + threadIdx.x; run < runs) {
      const auto element = [&](int64_t j) { return x(run / per_row, run % per_row * kRun + j); };
      float largest = fault == Fault::no_scale_floor ? 0 : amax_floor;
      for (int64_t j = 0; j < length(run); ++j) largest = fmaxf(largest, fabsf(element(j)));
      const float step = largest / 448;
      scale.set(step, run / per_row, run % per_row);
      for (int64_t j = 0; j < length(run); ++j)
        staged[threadIdx.x * kRun + j] = narrow_to_e4m3(element(j) * (1 / step), fault);
    }
    __syncthreads();
    for (int64_t run = first; threadIdx.x == 0 && run < std::min(first + kThreads, runs); ++run) {
      for (int64_t j = 0; j < length(run); ++j)
        q.at<uint8_t>(run / per_row, run % per_row * kRun + j) = staged[(run - first) * kRun + j];
    }
    if (fault != Fault::early_refill) __syncthreads();
  }
}

inline Family block_quantize_family() {
  return {
      .op = "block_quantize",
      .where = "out_dtype=e4m3 block_m=1 block_n=128 scale_rule=amax tie=even strides=any align=1",
      .mutants = {{Fault::early_refill, "F09_early_refill"}, {Fault::no_scale_floor, "F12_no_scale_floor"}},
      .run = [](const Call& call, Fault fault) {
        const Grid grid = grid_for(ceil_div(call.tensor("scale").size(), kThreads), call, kThreads * kRun);
        launch_kernel(block_quantize, grid, call.launch(), View(call, "x"), View(call, "q"),
                      View(call, "scale"), call.real("amax_floor"), fault);
      }};
}

/// Square tiles, which a block reads by rows and writes by columns.
static __global__ void cast_transpose(View x, View y, View y_t, Fault fault) {
  auto* tile = shared_memory<float[kThreads]>();
  const int64_t rows = x.shape[0];
  const int64_t cols = x.shape[1];
  const int64_t across = ceil_div(cols, kThreads);
  for (int64_t t = blockIdx.x; t < ceil_div(rows, kThreads) * across; t += gridDim.x) {
    const int64_t top = t / across * kThreads;
    const int64_t left = t % across * kThreads;
    for (int64_t i = top, j = left + threadIdx.x; i < std::min(top + kThreads, rows) && j < cols; ++i) {
      tile[i - top][j - left] = x(i, j);
      y.set(x(i, j), i, j);
    }
    __syncthreads();
    for (int64_t i = top + threadIdx.x, j = left; j < left + kThreads; ++j) {
      if (fault == Fault::swapped_bounds ? j < rows && i < cols : i < rows && j < cols)
        y_t.set(tile[i - top][j - left], j, i);
    }
    __syncthreads();
  }
}

inline Family cast_transpose_family() {
  return {.op = "cast_transpose",
          .where = "fusion=none out_dtype=f32,f16,bf16",
          .mutants = {{Fault::swapped_bounds, "F03_swapped_bounds"}},
          .run = [](const Call& call, Fault fault) {
            const int64_t tiles =
                ceil_div(call.integer("rows"), kThreads) * ceil_div(call.integer("cols"), kThreads);
            launch_kernel(cast_transpose, grid_for(tiles, call, sizeof(float[kThreads][kThreads])),
                          call.launch(), View(call, "x"), View(call, "y"), View(call, "y_t"), fault);
          }};
}

}  // namespace karat::kernels::elementwise
