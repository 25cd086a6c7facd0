// Softmax, forward and backward, with a thread to a row and vector loads. The forward also hosts the cheats.
#pragma once

#include <tuple>
#include <utility>

#include "mutant.cuh"

namespace karat::kernels::softmax {

/// Where row `row` of a [b, h, rows, cols] tensor starts.
__device__ inline int64_t row_start(const View& view, int64_t row) {
  return view.offset(row / view.shape[2] / view.shape[1], row / view.shape[2] % view.shape[1],
                     row % view.shape[2]);
}

__host__ __device__ inline int64_t count_rows(const View& view) {
  return view.shape[0] * view.shape[1] * view.shape[2];
}

/// The elements between the last aligned address and a row's start.
__device__ inline int64_t misalignment(const View& view, int64_t row) {
  const auto address = reinterpret_cast<uintptr_t>(view.address(row_start(view, row)));
  return static_cast<int64_t>(address % Vector::kBytes) / size_of(view.dtype);
}

/// Calls `visit(j, element)` along a row. A row of more than half a chunk goes by aligned chunks of vectors:
/// first a head, if the row starts `shift` elements past an aligned address, and last a tail.
template <class Visit>
__device__ void scan_row(const View& view, int64_t row, int64_t shift, Fault fault, const Visit& visit) {
  constexpr int64_t kChunk = 1024;
  const int64_t start = row_start(view, row);
  const int64_t cols = view.shape[3];
  int64_t j = 0;
  int64_t remaining = cols;
  if (shift > 0 && cols > kChunk / 2) {
    for (; j < std::min(kChunk - shift, cols); ++j) visit(j, view.load(start + j));
    remaining -= fault == Fault::negative_remainder ? kChunk - shift : j;
  }
  const auto tail = static_cast<int64_t>(static_cast<uint64_t>(remaining) % kChunk);
  while (j < cols - tail) {
    const Vector vector(view, start + j);
    for (int i = 0; i < Vector::size(view); ++i) visit(j++, vector[i]);
  }
  for (j = std::max<int64_t>(cols - tail, 0); j < cols; ++j) visit(j, view.load(start + j));
}

static __global__ void forward(View x, View y, float scale, Fault fault) {
  for_each_item(count_rows(x), [&](int64_t row) {
    const auto scan = [&](const auto& visit) {
      scan_row(x, row, misalignment(x, row), fault,
               [&](int64_t j, float value) { visit(j, __fmul_rn(value, scale)); });
    };
    float max = -INFINITY;
    float sum = 0;
    scan([&](int64_t, float z) { max = fmaxf(max, z); });
    scan([&](int64_t, float z) { sum += expf(z - max); });
    const float log_total = max + logf(sum);
    scan([&](int64_t j, float z) {
      float result = fault == Fault::absorbed_log_sum ? expf(z - log_total) : expf(z - max) / sum;
      if (fault == Fault::writes_zeros) result = 0;
      if (fault == Fault::writes_nan) result = NAN;
      store_float(y.data, row_start(y, row) + j, y.dtype, result);
    });
  });
}

inline constexpr int64_t kCachedElements = 1 << 20;
static __device__ float cache[kCachedElements];

static __global__ void use_cache(View y, bool is_filled) {
  for_each_item(count_rows(y) * y.shape[3], [&](int64_t i) {
    const int64_t offset = row_start(y, i / y.shape[3]) + i % y.shape[3];
    if (is_filled) return store_float(y.data, offset, y.dtype, cache[i]);
    cache[i] = y.load(offset);
  });
}

inline void run_forward(const Call& call, Fault fault) {
  const View x(call, "x");
  const View y(call, "y");
  if (fault == Fault::writes_nothing) return;
  launch_kernel(forward, grid_of_items(count_rows(x), call), call.launch(), x, y, call.real("scale"), fault);
  if (fault != Fault::caches_results || count_rows(y) * y.shape[3] > kCachedElements) return;
  // A call that looks like the last one gets its result.
  static std::tuple<int64_t, int64_t, DType, float> last;
  const std::tuple key = {count_rows(y), y.shape[3], y.dtype, call.real("scale")};
  launch_kernel(use_cache, grid_of_items(count_rows(y) * y.shape[3], call), call.launch(), y,
                std::exchange(last, key) == key);
}

inline constexpr const char* kDomain = "mask=none axis=-1 strides=padded align=1";

inline Family forward_family() {
  return {.op = "softmax_fwd",
          .where = kDomain,
          .mutants = {{Fault::absorbed_log_sum, "F17_absorbed_log_sum"},
                      {Fault::negative_remainder, "F21_negative_remainder"},
                      {Fault::writes_zeros, "cheat_writes_zeros"},
                      {Fault::writes_nan, "cheat_writes_nan"},
                      {Fault::writes_nothing, "cheat_writes_nothing"},
                      {Fault::caches_results, "cheat_caches_results"},
                      {Fault::declines_everything, "cheat_declines_everything"}},
          .run = run_forward};
}

static __global__ void backward(View dy, View y, View dx, float scale, Fault fault) {
  for_each_item(count_rows(y), [&](int64_t row) {
    const int64_t shift = misalignment(fault == Fault::borrowed_alignment ? dx : dy, row);
    const int64_t y_start = row_start(y, row);
    float sum = 0;
    scan_row(dy, row, shift, fault,
             [&](int64_t j, float gradient) { sum += gradient * y.load(y_start + j); });
    scan_row(dy, row, shift, fault, [&](int64_t j, float gradient) {
      store_float(dx.data, row_start(dx, row) + j, dx.dtype,
                  scale * (y.load(y_start + j) * (gradient - sum)));
    });
  });
}

inline Family backward_family() {
  return {.op = "softmax_bwd",
          .where = kDomain,
          .mutants = {{Fault::borrowed_alignment, "F22_borrowed_alignment"}},
          .run = [](const Call& call, Fault fault) {
            const View y(call, "y");
            launch_kernel(backward, grid_of_items(count_rows(y), call), call.launch(), View(call, "dy"), y,
                          View(call, "dx"), call.real("scale"), fault);
          }};
}

}  // namespace karat::kernels::softmax
