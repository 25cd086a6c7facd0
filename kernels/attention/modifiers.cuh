// A soft cap, ALiBi slopes and sinks as kernels see them.
#pragma once

#include <cfloat>

#include "attention/modifiers.h"
#include "attention/tensors.cuh"

namespace karat::kernels::attention {

struct Modifiers {
  float soft_cap = 0, inverse_cap = 0;  ///< both 0 without a cap
  Strided slopes;                       ///< [sequence, head]
  Strided sinks;

  static Modifiers of(const ModifierArgs& args) {
    // A smaller cap leaves all weights 1, and a larger one all scores as they are.
    const float cap = std::clamp(args.soft_cap, 0x1p-60F, 0x1p100F);
    Modifiers modifiers = {args.soft_cap > 0 ? cap : 0, args.soft_cap > 0 ? 1 / cap : 0,
                           Strided::of(args.slopes), Strided::of(args.sinks)};
    if (args.slopes.rank == 1) std::swap(modifiers.slopes.strides[0], modifiers.slopes.strides[1]);
    return modifiers;
  }

  [[nodiscard]] __host__ __device__ bool caps() const { return soft_cap > 0; }
  [[nodiscard]] __host__ __device__ bool change_scores() const { return caps() || slopes.present(); }

  [[nodiscard]] __device__ __forceinline__ float capped(float score) const {
    return caps() ? soft_cap * tanhf(score * inverse_cap) : score;
  }
  /// The cap's derivative where it gives `capped_score`.
  [[nodiscard]] __device__ float cap_slope(float capped_score) const {
    const float tanh = capped_score * inverse_cap;
    return caps() ? fmaf(-tanh, tanh, 1) : 1;
  }
  [[nodiscard]] __device__ float slope(int64_t sequence, int64_t head) const {
    return slopes.present() ? slopes.at<float>(sequence, head) : 0;
  }
  [[nodiscard]] __device__ float sink(int64_t head) const {
    return sinks.present() ? sinks.at<float>(head) : -INFINITY;
  }
};

/// The end of a softmax whose largest score is `largest`, and whose keys have `sum` of exp(score - largest).
struct Normalizer {
  float denominator;  ///< of those exponentials; infinite if there is nothing to divide
  float lse;

  __device__ static Normalizer of(float largest, float sum, float sink) {
    if (sum == 0) return {INFINITY, sink};
    const float top = fmaxf(largest, sink);
    return {sum + expf(sink - largest), top + logf(sum * expf(largest - top) + expf(sink - top))};
  }
};

}  // namespace karat::kernels::attention
