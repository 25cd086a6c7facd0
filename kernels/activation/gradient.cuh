// The gradient of an activation as an element-wise op, for activation_bwd and cast_transpose.
#pragma once

#include "activation/gated_input.cuh"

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

/// Without kAnyForm it neither clamps nor interleaves, which saves registers.
template <int kBytes, bool kAnyForm>
struct GatedGradient {
  struct Loaded {
    Fetched<kBytes> dy;
    typename GatedInput<kBytes, kAnyForm>::Loaded x;
  };

  Matrix dy;
  GatedInput<kBytes, kAnyForm> x;
  ActivationFunction function;
  Matrix second_output;

  [[nodiscard]] __device__ bool interleaves() const { return x.is_interleaved(); }
  [[nodiscard]] __device__ __forceinline__ Loaded load(Spot spot) const { return {{dy, spot}, x.load(spot)}; }
  [[nodiscard]] __device__ __forceinline__ TwoResults compute(const Loaded& in, Spot /*spot*/) const {
    const GatePair dx = function.gated_gradient<kAnyForm>(widen(in.dy.pack(), dy.dtype), x.values(in.x));
    return {dx.a, dx.g};
  }
};

}  // namespace karat::kernels
