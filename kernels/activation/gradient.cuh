// The gradient of an activation as an element-wise op, for activation_bwd and cast_transpose.
#pragma once

#include "activation/functions.cuh"
#include "common/elementwise.cuh"
#include "common/fetch.cuh"

namespace karat::kernels {

template <int kBytes>
struct PlainGradient {
  struct Loaded {
    Fetched<kBytes> dy, x;
  };

  Matrix dy, x;
  ActivationFunction function;

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const { return {{dy, spot}, {x, spot}}; }
  [[nodiscard]] __device__ __forceinline__ Floats compute(const Loaded& in, Spot /*spot*/) const {
    return function(widen(in.x.pack(), dy.dtype)).slope * widen(in.dy.pack(), dy.dtype);
  }
};

template <int kBytes>
struct GatedGradient {
  struct Loaded {
    Fetched<kBytes> dy, a, g;
  };

  Matrix dy, a, g;
  ActivationFunction function;
  Matrix second_output;

  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const {
    return {{dy, spot}, {a, spot}, {g, spot}};
  }
  [[nodiscard]] __device__ __forceinline__ TwoResults compute(const Loaded& in, Spot /*spot*/) const {
    const Activated f = function(widen(in.a.pack(), dy.dtype));
    const Floats gradient = widen(in.dy.pack(), dy.dtype);
    return {f.slope * gradient * widen(in.g.pack(), dy.dtype), f.value * gradient};
  }
};

}  // namespace karat::kernels
