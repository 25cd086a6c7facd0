// Real and complex numbers behind one set of functions.
#pragma once

#include "common/team.cuh"

namespace karat::kernels {

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;
};

template <class T>
inline constexpr bool kIsComplex = !std::is_floating_point_v<T>;

template <class T>
__device__ auto real_part(T x) {
  if constexpr (kIsComplex<T>)
    return x.re;
  else
    return x;
}

template <class T>
using Real = std::conditional_t<std::is_same_v<T, float> || std::is_same_v<T, Complex<float>>, float, double>;

template <class T>
__device__ Real<T> imaginary_part(T x) {
  if constexpr (kIsComplex<T>)
    return x.im;
  else
    return 0;
}

/// A real T ignores `im`.
template <class T>
__device__ T from_parts(Real<T> re, [[maybe_unused]] Real<T> im = 0) {
  if constexpr (kIsComplex<T>)
    return {re, im};
  else
    return re;
}

template <class T>
__device__ T conjugate(T x) {
  return from_parts<T>(real_part(x), -imaginary_part(x));
}

template <class T>
__device__ T scaled(T x, Real<T> factor) {
  return from_parts<T>(real_part(x) * factor, imaginary_part(x) * factor);
}

template <class R>
__device__ Complex<R> operator+(Complex<R> x, Complex<R> y) {
  return {x.re + y.re, x.im + y.im};
}

template <class R>
__device__ Complex<R> operator-(Complex<R> x) {
  return {-x.re, -x.im};
}

template <class R>
__device__ Complex<R> operator*(Complex<R> x, Complex<R> y) {
  return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}

/// sum + x * y, in an order that compiles to fused multiply-adds alone.
template <class T>
__device__ T add_product(T sum, T x, T y) {
  if constexpr (kIsComplex<T>)
    return {sum.re + x.re * y.re - x.im * y.im, sum.im + x.re * y.im + x.im * y.re};
  else
    return sum + x * y;
}

/// What LAPACK ranks pivots by: |re| + |im|.
template <class T>
__device__ Real<T> magnitude(T x) {
  if constexpr (kIsComplex<T>)
    return std::abs(x.re) + std::abs(x.im);
  else
    return std::abs(x);
}

template <class T>
__device__ Real<T> squared_modulus(T x) {
  if constexpr (kIsComplex<T>)
    return x.re * x.re + x.im * x.im;
  else
    return x * x;
}

/// For an x that safe_scale has brought into range.
template <class T>
__device__ T reciprocal(T x) {
  if constexpr (kIsComplex<T>)
    return scaled(conjugate(x), 1 / squared_modulus(x));
  else
    return 1 / x;
}

/// A power of two that brings any finite non-zero `size` to where its square is far from overflow and
/// underflow.
__device__ inline float safe_scale(float size) {
  return size < 0x1p-40F ? 0x1p90F : size > 0x1p40F ? 0x1p-90F : 1;
}
__device__ inline double safe_scale(double size) {
  return size < 0x1p-400 ? 0x1p700 : size > 0x1p400 ? 0x1p-700 : 1;
}

/// Sums each aligned group of `width` lanes.
template <class T>
__device__ T sum_lanes(T x, unsigned width) {
  if constexpr (kIsComplex<T>)
    return {warp_reduce(x.re, Sum{}, width), warp_reduce(x.im, Sum{}, width)};
  else
    return warp_reduce(x, Sum{}, width);
}

struct Larger {
  template <class T>
  __device__ T operator()(T x, T y) const {
    return x > y ? x : y;
  }
};

/// Calls `body` with a zero of the dtype's C++ type.
template <class Body>
void dispatch_scalar(DType dtype, const Body& body) {
  if (dtype == DType::f32) return body(float{});
  if (dtype == DType::f64) return body(double{});
  if (dtype == DType::c64) return body(Complex<float>{});
  return body(Complex<double>{});
}

}  // namespace karat::kernels
