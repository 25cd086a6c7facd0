// What the mutants share. Each kernel is correct with Fault::none, and takes its fault at run time, so that a
// mutant and its twin differ in nothing else. They are written to be short, not fast.
#pragma once

#include <vector>

#include "common/convert.cuh"
#include "common/team.cuh"
#include "karat/call.h"

namespace karat::kernels {

enum class Fault : uint8_t {
  none,
  unset_split_statistics,
  padded_variance,
  swapped_bounds,
  unguarded_scales,
  narrow_scratch,
  early_group_switch,
  barrier_in_branch,
  shared_statistics_race,
  early_refill,
  unmasked_padding,
  finite_minus_infinity,
  no_scale_floor,
  overflowing_tanh,
  three_valued_sign,
  narrow_accumulator,
  narrow_split_k,
  absorbed_log_sum,
  top_binade_and_ties,
  fixed_swizzle,
  misaligned_half,
  negative_remainder,
  borrowed_alignment,
  row_offset_32,
  matrix_offset_32,
  page_offset_32,
  batch_on_grid_z,
  zero_times_old_output,
  skipped_empty_group,
  waits_for_no_tile,
  unclamped_search,
  loop_bound_per_warp,
  wrong_soft_cap,
  addend_before_scale,
  writes_zeros,
  writes_nan,
  writes_nothing,
  caches_results,
  declines_everything,
};

/// A kernel, and the names of the mutants that are made from it.
struct Family {
  const char* op;
  const char* where;
  std::vector<std::pair<Fault, const char*>> mutants;
  void (*run)(const Call&, Fault);
  size_t (*workspace_bytes)(const Call&, Fault) = nullptr;
};

/// A tensor of up to four axes. `data` is null if the call does not have it.
struct View {
  void* data;
  DType dtype;
  int64_t shape[4] = {1, 1, 1, 1};
  int64_t strides[4] = {};

  View(const Call& call, const char* name) {
    const TensorView tensor = call.tensor(name);
    data = tensor.data;
    dtype = tensor.dtype;
    std::copy_n(tensor.shape.begin(), std::max(tensor.rank, 0), shape);
    std::copy_n(tensor.strides.begin(), std::max(tensor.rank, 0), strides);
  }

  [[nodiscard]] __device__ int64_t offset(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
  [[nodiscard]] __device__ char* address(int64_t offset) const {
    return static_cast<char*>(data) + offset * size_of(dtype);
  }
  [[nodiscard]] __device__ float load(int64_t offset) const { return load_float(data, offset, dtype); }

  /// An f32, f16 or bf16 element.
  template <class... Indices>
  __device__ float operator()(Indices... indices) const {
    return load(offset(indices...));
  }
  template <class... Indices>
  __device__ void set(float value, Indices... indices) const {
    store_float(data, offset(indices...), dtype, value);
  }
  /// An element of any other dtype.
  template <class T, class... Indices>
  __device__ T& at(Indices... indices) const {
    return static_cast<T*>(data)[offset(indices...)];
  }
};

inline constexpr int kThreads = 2 * kWarpSize;

/// A few blocks for each multiprocessor, which take the tiles in turn.
inline Grid grid_for(int64_t tiles, const Call& call, size_t shared_bytes = 0) {
  const int64_t blocks = std::min<int64_t>(tiles, int64_t{2} * usable_sms(call.launch()));
  return {static_cast<unsigned>(blocks), kThreads, shared_bytes};
}

/// For a kernel that uses for_each_item.
inline Grid grid_of_items(int64_t items, const Call& call) {
  return grid_for(ceil_div(items, kThreads), call);
}

/// Spreads `body(item)` over all the threads of the grid.
template <class Body>
__device__ void for_each_item(int64_t items, const Body& body) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < items; i += int64_t{gridDim.x} * kThreads)
    body(i);
}

/// A product as an `int` computes it.
__device__ inline int64_t times_in_32_bits(int64_t a, int64_t b) {
  return static_cast<int32_t>(static_cast<uint32_t>(a) * static_cast<uint32_t>(b));
}

__device__ inline float widen_e4m3(uint8_t code) {
  const auto magnitude = __uint_as_float((code & 0x7FU) << 20) * 0x1p120F;
  return (code & 0x7F) == 0x7F ? NAN : code < 0x80 ? magnitude : -magnitude;
}

/// 16 bytes of f32, f16 or bf16, read with one aligned load.
class Vector {
 public:
  static constexpr int kBytes = 16;

  __device__ Vector(const View& view, int64_t offset)
      : bits_(*reinterpret_cast<const uint4*>(view.address(offset))), dtype_(view.dtype) {}
  __device__ static int size(const View& view) { return kBytes / size_of(view.dtype); }
  __device__ float operator[](int i) const { return load_float(&bits_, i, dtype_); }

 private:
  uint4 bits_;
  DType dtype_;
};

}  // namespace karat::kernels
