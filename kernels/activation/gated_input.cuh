// The input of a gated activation in an element-wise op, in any GateLayout.
#pragma once

#include "activation/functions.cuh"
#include "common/fetch.cuh"

namespace karat::kernels {

template <int kBytes, bool kMayInterleave = true>
class GatedInput {
 public:
  struct Loaded {
    Fetched<kBytes> first, second;
  };

  GatedInput(const TensorView& x, GateLayout layout) : is_interleaved_(layout == GateLayout::interleaved) {
    const auto [a, g] = gate_parts(x, layout);
    first_ = Matrix::of(is_interleaved_ ? x : a);
    second_ = Matrix::of(is_interleaved_ ? x : g);
  }

  [[nodiscard]] __device__ bool is_interleaved() const { return kMayInterleave && is_interleaved_; }

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const {
    const int64_t col = is_interleaved() ? 2 * spot.col : spot.col;
    return {{first_, {spot.row, col}}, {second_, {spot.row, is_interleaved() ? col + kPackSize : col}}};
  }

  [[nodiscard]] __device__ __forceinline__ GatePair values(const Loaded& in) const {
    const Floats first = widen(in.first.pack(), first_.dtype), second = widen(in.second.pack(), first_.dtype);
    return is_interleaved() ? deinterleaved(first, second) : GatePair{first, second};
  }

 private:
  Matrix first_, second_;
  bool is_interleaved_;
};

}  // namespace karat::kernels
