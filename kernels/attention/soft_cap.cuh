// The soft cap's tanh on a warp's dot products.
//
// The softmax keeps the special function unit busy, and each instruction for a score shows in the time. So a
// warp whose arguments are all small takes the shortest minimax polynomial that is within about 2^-22 of
// tanh.
#pragma once

#include "attention/warp_rows.cuh"

namespace karat::kernels::attention {

/// Of a thread's dot products. Their bits are compared as integers, of which Hopper takes three at once.
struct Extremes {
  int highest[2];  ///< the bits of each row's maximum, or a negative number if that is negative
  float size;      ///< the largest magnitude, or NaN if there is one

  template <int kCount>
  __device__ __forceinline__ static Extremes of(const float (&dots)[kCount]) {
    int highest[2] = {INT32_MIN, INT32_MIN};
    unsigned lowest[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      // With casts in C++, the compiler keeps each number as an integer too.
      asm("{ .reg .b32 a, b; mov.b32 a, %2; mov.b32 b, %3;\n"
          "max.s32 %0, %0, a; max.s32 %0, %0, b; max.u32 %1, %1, a; max.u32 %1, %1, b; }"
          : "+r"(highest[i % 4 / 2]), "+r"(lowest[i % 4 / 2])
          : "f"(dots[i]), "f"(dots[i + 1]));
    }
    const auto negative_size = static_cast<int>(max(lowest[0], lowest[1]) & INT32_MAX);
    return {{highest[0], highest[1]}, __int_as_float(__vimax3_s32(highest[0], highest[1], negative_size))};
  }
};

/// Several branches need the squares. Taken before those, they would all need registers at once.
__device__ __forceinline__ float square_in_place(float x) {
  float square;
  asm volatile("mul.f32 %0, %1, %1;" : "=f"(square) : "f"(x));
  return square;
}

template <int kTerms>
struct OddPolynomial {
  float terms[kTerms];

  __device__ __forceinline__ float operator()(float x, float addend) const {
    const float square = square_in_place(x);
    float sum = terms[kTerms - 1];
#pragma unroll
    for (int i = kTerms - 2; i >= 0; --i) sum = fmaf(sum, square, terms[i]);
    return fmaf(sum, x, addend);
  }
};

/// tanh(factor * dot).
struct Tanh {
  float factor;

  /// Calls `use(polynomial)` with the shortest of kFewest to kMost terms that will do for the warp, and
  /// returns whether there is one. A thread can rule them out. `polynomial(times)` is a function from a dot
  /// product and an addend to times * tanh + addend.
  template <int kFewest, int kMost, class Use>
  __device__ __forceinline__ bool try_polynomial(const Extremes& extremes, bool may_use,
                                                 const Use& use) const {
    // With other factors, the terms would not be normal numbers.
    const float argument =
        may_use && factor > 0x1p-17F && factor < 0x1p10F ? extremes.size * factor : INFINITY;
    const auto try_one = [&]<int kTerms>(float reach, const float (&terms)[kTerms]) {
      if (kTerms < kFewest || kTerms > kMost || __all_sync(kWholeWarp, argument <= reach) == 0) return false;
      use([&](float times) { return evaluator(times, terms); });
      return true;
    };
    return try_one(0.125F, {0.99998995F, -0.330749F}) ||
           try_one(0.3125F, {0.999994934F, -0.332913425F, 0.124570269F}) ||
           try_one(0.5F, {1.0F, -0.333264602F, 0.131858534F, -0.0442290171F});
  }

  template <int kFewest, int kCount>
  __device__ __forceinline__ void apply(float (&dots)[kCount], const Extremes& extremes) const {
    const auto use = [&](const auto& polynomial) {
      const auto tanh = polynomial(1);
#pragma unroll
      for (float& dot : dots) dot = tanh(dot, -0.0F);
    };
    if (!try_polynomial<kFewest, 4>(extremes, true, use)) apply(dots);
  }

  /// For any arguments.
  template <int kCount>
  __device__ __forceinline__ void apply(float (&dots)[kCount]) const {
#pragma unroll
    for (float& dot : dots)
      dot = fmaf(reciprocal_flushing(1 + exp2_flushing(dot * (2 * kLog2E * factor))), -2, 1);
  }

  /// The derivative where the value is `tanh`.
  __device__ static float slope(float tanh) { return fmaf(-tanh, tanh, 1); }

 private:
  template <int kTerms>
  __device__ __forceinline__ OddPolynomial<kTerms> evaluator(float times,
                                                             const float (&terms)[kTerms]) const {
    OddPolynomial<kTerms> polynomial;
    float power = times * factor;
#pragma unroll
    for (int i = 0; i < kTerms; ++i, power *= factor * factor) polynomial.terms[i] = terms[i] * power;
    return polynomial;
  }
};

}  // namespace karat::kernels::attention
