// The one kernel behind every op that only moves data.
//
// Data moves in units of 1 to 16 bytes, the largest that the layout allows. A thread works out where its
// units go, loads them all, and stores them. An op supplies `Move operator()(int64_t unit) const`.
#pragma once

#include "common/divisor.cuh"

namespace karat::kernels {

struct Move {
  const char* source = nullptr;  ///< null for zero bits
  char* target = nullptr;        ///< null to store nothing
};

/// The largest unit that is aligned in both tensors and never straddles a gap or the end of their last axes.
inline int unit_bytes(const TensorView& x, const TensorView& y) {
  uint64_t bits = 16;
  for (const TensorView* view : {&x, &y}) {
    const int last = view->rank - 1;
    const int64_t bytes = size_of(view->dtype);
    bits |= reinterpret_cast<uintptr_t>(view->data) | view->shape[last] * bytes;
    if (view->strides[last] != 1) bits |= bytes;
    for (int axis = 0; axis < last; ++axis) bits |= view->shape[axis] > 1 ? view->strides[axis] * bytes : 0;
  }
  return 1 << std::countr_zero(bits);
}

/// A rank-3 tensor whose last axis counts units.
class UnitTensor {
 public:
  /// Throws Error if a unit is a part of an element, and the elements are not neighbours.
  UnitTensor(const TensorView& view, int unit) : data_(static_cast<char*>(view.data)) {
    const int64_t bytes = size_of(view.dtype);
    if (view.strides[2] != 1 && unit < bytes) {
      throw Error("strided elements of " + std::to_string(bytes) +
                  " bytes must be aligned to that size, got " + std::to_string(unit));
    }
    steps_ = {view.strides[0] * bytes, view.strides[1] * bytes, view.strides[2] * unit};
  }

  [[nodiscard]] __device__ char* at(int64_t batch, int64_t row, int64_t unit) const {
    return data_ + batch * steps_[0] + row * steps_[1] + unit * steps_[2];
  }

 private:
  char* data_;
  std::array<int64_t, 3> steps_;
};

inline constexpr int kMoveThreads = 256;
inline constexpr int kMoveUnroll = 4;

template <class Unit, class Map>
__global__ void __launch_bounds__(kMoveThreads) move_kernel(const __grid_constant__ Map map, int64_t units) {
  constexpr int64_t kTile = int64_t{kMoveThreads} * kMoveUnroll;
  for (int64_t first = blockIdx.x * kTile + threadIdx.x; first < units; first += gridDim.x * kTile) {
    Move moves[kMoveUnroll];
#pragma unroll
    for (int u = 0; u < kMoveUnroll; ++u) {
      const int64_t unit = first + int64_t{u} * kMoveThreads;
      if (unit < units) moves[u] = map(unit);
    }
    Unit data[kMoveUnroll] = {};
#pragma unroll
    for (int u = 0; u < kMoveUnroll; ++u) {
      if (moves[u].source != nullptr) data[u] = __ldg(reinterpret_cast<const Unit*>(moves[u].source));
    }
#pragma unroll
    for (int u = 0; u < kMoveUnroll; ++u) {
      if (moves[u].target != nullptr) *reinterpret_cast<Unit*>(moves[u].target) = data[u];
    }
  }
}

/// Moves units 0 to `bytes / unit`.
template <class Map>
void launch_moves(const Map& map, int64_t bytes, int unit, const Launch& launch) {
  constexpr std::array kKernels = {move_kernel<uint8_t, Map>, move_kernel<uint16_t, Map>,
                                   move_kernel<uint32_t, Map>, move_kernel<uint2, Map>,
                                   move_kernel<uint4, Map>};
  const int64_t units = bytes / unit;
  const Grid grid = {.blocks = blocks_for(ceil_div(units, int64_t{kMoveThreads} * kMoveUnroll), launch),
                     .threads = kMoveThreads};
  launch_kernel(kKernels[std::countr_zero(static_cast<unsigned>(unit))], grid, launch, map, units);
}

}  // namespace karat::kernels
