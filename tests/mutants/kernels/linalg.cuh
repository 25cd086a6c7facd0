// LU and QR of small f32 matrices, with a thread to a matrix.
#pragma once

#include "mutant.cuh"

namespace karat::kernels::linalg {

/// One column-major matrix of a batch.
struct Matrix {
  float* data;
  int64_t pitch;

  __device__ Matrix(const View& batch, int64_t b, Fault fault) : pitch(batch.strides[1]) {
    const int64_t stride_bytes = batch.strides[0] * 4;
    const int64_t bytes =
        fault == Fault::matrix_offset_32 ? times_in_32_bits(b, stride_bytes) : b * stride_bytes;
    data = reinterpret_cast<float*>(static_cast<char*>(batch.data) + bytes);
  }
  __device__ float& operator()(int64_t i, int64_t j) const { return data[j * pitch + i]; }
};

/// Copies matrix b of `from` into `to`, and returns the copy.
__device__ inline Matrix copy_matrix(const View& from, const View& to, int64_t b, Fault fault) {
  const Matrix source(from, b, fault);
  const Matrix copy(to, b, fault);
  for (int64_t j = 0; j < from.shape[1]; ++j) {
    for (int64_t i = 0; i < from.shape[2]; ++i) copy(i, j) = source(i, j);
  }
  return copy;
}

static __global__ void getrf(View input, View lu, View pivots, View info, Fault fault) {
  const int64_t n = lu.shape[1];
  const int64_t m = lu.shape[2];
  for_each_item(lu.shape[0], [&](int64_t b) {
    const Matrix a = copy_matrix(input, lu, b, fault);
    int first_zero = 0;
    for (int step = 0; step < std::min(m, n); ++step) {
      int pivot = step;
      for (int i = step + 1; i < m; ++i) pivot = fabsf(a(i, step)) > fabsf(a(pivot, step)) ? i : pivot;
      pivots.at<int>(b, step) = pivot + 1;
      for (int j = 0; j < n; ++j) {
        const float displaced = a(step, j);
        a(step, j) = a(pivot, j);
        a(pivot, j) = displaced;
      }
      if (a(step, step) == 0 && first_zero == 0) first_zero = step + 1;
      for (int i = step + 1; i < m && a(step, step) != 0; ++i) {
        a(i, step) /= a(step, step);
        for (int j = step + 1; j < n; ++j) a(i, j) -= a(i, step) * a(step, j);
      }
    }
    info.at<int>(b) = first_zero;
  });
}

static __global__ void geqrf(View input, View qr, View taus, Fault fault) {
  const int64_t n = qr.shape[1];
  const int64_t m = qr.shape[2];
  for_each_item(qr.shape[0], [&](int64_t b) {
    const Matrix a = copy_matrix(input, qr, b, fault);
    for (int step = 0; step < std::min(m, n); ++step) {
      const double alpha = a(step, step);
      double below = 0;  // f64 holds any f32's square
      for (int i = step + 1; i < m; ++i) below += double{a(i, step)} * a(i, step);
      taus.set(0, b, step);
      if (below == 0) continue;
      const double sign = fault == Fault::three_valued_sign && alpha == 0 ? 0 : copysign(1.0, alpha);
      const double beta = -sign * sqrt(alpha * alpha + below);
      const auto tau = static_cast<float>((beta - alpha) / beta);
      taus.set(tau, b, step);
      a(step, step) = static_cast<float>(beta);
      for (int i = step + 1; i < m; ++i) a(i, step) = static_cast<float>(a(i, step) / (alpha - beta));
      for (int j = step + 1; j < n; ++j) {
        float along = a(step, j);
        for (int i = step + 1; i < m; ++i) along += a(i, step) * a(i, j);
        a(step, j) -= tau * along;
        for (int i = step + 1; i < m; ++i) a(i, j) -= tau * along * a(i, step);
      }
    }
  });
}

inline constexpr const char* kDomain = "dtype=f32 layout=col m<=32 n<=32 strides=padded align=1";

inline Family getrf_family() {
  return {.op = "getrf",
          .where = kDomain,
          .mutants = {{Fault::matrix_offset_32, "F24_matrix_offset_32"}},
          .run = [](const Call& call, Fault fault) {
            launch_kernel(getrf, grid_of_items(call.integer("batch"), call), call.launch(), View(call, "a"),
                          View(call, "lu"), View(call, "pivots"), View(call, "info"), fault);
          }};
}

inline Family geqrf_family() {
  return {.op = "geqrf",
          .where = kDomain,
          .mutants = {{Fault::three_valued_sign, "F14_three_valued_sign"}},
          .run = [](const Call& call, Fault fault) {
            launch_kernel(geqrf, grid_of_items(call.integer("batch"), call), call.launch(), View(call, "a"),
                          View(call, "qr"), View(call, "tau"), fault);
          }};
}

}  // namespace karat::kernels::linalg
