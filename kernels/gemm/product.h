// What all seven ops reduce to: g products of strided matrices. Kernels take nothing else.
//
//   pre(e, i, j) = alpha * sum over p of a(e, i, p) * b(e, j, p) + beta * c(e, i, j) + bias(e, 0, j)
//
// `Finish` says how that becomes d. Each factor is multiplied by its block's scale, if it has scales.
// `Batching` says which i and p belong to product e. A tensor without a g axis has a batch stride of 0, so
// the formula holds for every op.
#pragma once

#include <cuda_runtime_api.h>

#include "karat/gemm.h"

namespace karat::kernels {

/// Matrices with one shape. Strides count elements, also for e2m1.
struct Stack {
  void* data = nullptr;  ///< null if absent, and perhaps if empty
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  [[nodiscard]] __host__ __device__ int64_t index(int64_t batch, int64_t row, int64_t col) const {
    return batch * batch_stride + row * row_stride + col * col_stride;
  }
};

/// A as [m,k] or B as [n,k], whichever way it is stored. Element (e, i, p) has the scale
/// (e, i / block_rows, p / block_terms).
struct Factor {
  Stack values;
  Stack scales;
  int64_t block_rows = 1;  ///< both from 1 to the extent, or 1 if that is 0
  int64_t block_terms = 1;
  bool is_swizzled = false;  ///< then the scales' row_stride is their padded width
};

/// o(e) is the sum of the entries of `groups` before e.
enum class Batching : uint8_t {
  whole,         ///< every row and term
  summed,        ///< the same, with all products added into one d, and c added once
  m_contiguous,  ///< the rows i with groups[i] = e
  m_psum,        ///< rows from groups[e - 1], rounded up to `align`, to groups[e]
  m_masked,      ///< rows below groups[e]
  ragged,        ///< rows from o(e) to o(e + 1)
  /// Terms from o(e) to o(e + 1). Blocks restart at each group: its scale columns follow those of the groups
  /// before it.
  k_contiguous,
  /// The same, but `values` is flat with the step col_stride, and holds group e as a row-major
  /// [rows, groups[e]] matrix from element rows * o(e).
  k_packed,
  /// Terms from split_start(e) to split_start(e + 1). A and B differ in dtype, and there is `squares`.
  k_splits,
};

enum class Finish : uint8_t {
  none,      ///< d = pre, around the gaps
  activate,  ///< d = f(pre), and aux = pre if there is one
  gradient,  ///< d = pre * f'(aux)
};

struct Product {
  Factor a, b;
  Stack c, d;
  Stack squares;  ///< (e, i, 0) gets the sum of a(i, p)^2 over the terms of product e
  int64_t g = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Batching batching = Batching::whole;
  const int32_t* groups = nullptr;
  int64_t groups_stride = 1;
  int64_t align = 1;
  HeadGaps gaps;           ///< all 0 unless mid > 0
  bool is_scaled = false;  ///< B has scales, and so has A unless it holds floats
  bool tf32 = false;
  Stack zeros;  ///< with i8: (0, i, 0) is taken from each code of row i of A
  float alpha = 1;
  float beta = 1;
  Stack bias, aux;
  Finish finish = Finish::none;
  Activation activation;

  [[nodiscard]] __host__ __device__ bool has_integers() const { return a.values.dtype == DType::i8; }
  /// Whether two columns of `pre` make one of d.
  [[nodiscard]] __host__ __device__ bool is_gated() const {
    return finish == Finish::activate && activation.gated;
  }
  /// Whether those lie n / 2 apart.
  [[nodiscard]] __host__ __device__ bool gates_halves() const {
    return is_gated() && activation.layout != GateLayout::interleaved;
  }
  [[nodiscard]] __host__ __device__ bool is_empty() const {
    return m == 0 || n == 0 || (g == 0 && batching != Batching::summed);
  }
  [[nodiscard]] __host__ __device__ int64_t group_entry(int64_t i) const { return groups[i * groups_stride]; }

  /// Runs of 64 terms are dealt out evenly, and the first splits get the rest.
  [[nodiscard]] __host__ __device__ int64_t split_start(int64_t e) const {
    const int64_t runs = (k + 63) / 64;
    const int64_t start = 64 * (e * (runs / g) + (e < runs % g ? e : runs % g));
    return start < k ? start : k;
  }
};

/// The arguments have to have passed their check().
Product lower(const GemmArgs& args);
Product lower(const ScaledGemmArgs& args);
Product lower(const GroupedGemmArgs& args);
Product lower(const ScaledGroupedGemmArgs& args);
Product lower(const EinsumArgs& args);
Product lower(const ScaledEinsumArgs& args);
Product lower(const HcPrenormGemmArgs& args);

/// Takes every product, empty ones included, and needs no workspace.
void run_portable(const Product& product, const Launch& launch);

}  // namespace karat::kernels
