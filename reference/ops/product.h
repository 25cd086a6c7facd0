// Matrix products in fp64 with their error model. Eigen stays behind this header.
#pragma once

#include "reference/check/tolerances.h"
#include "reference/core/expected.h"
#include "reference/core/op.h"

namespace karat {

/// A matrix inside a tensor, with the summed index as its columns: element (i, p) is scalar
/// start + i * row_step + p * term_step.
struct Operand {
  const Tensor& tensor;
  int64_t rows;
  int64_t row_step;
  int64_t term_step;
  int64_t start = 0;
};

/// d[i,j] = addend[i,j] + sum over p < terms of a(i,p) * b(j,p).
struct Product {
  Operand a;
  Operand b;
  int64_t terms;
  const Tensor* addend = nullptr;
  bool wants_noise_model = false;
};

/// Fills `d`, an [a.rows, b.rows] output, on a sample if the model says that the whole costs too much.
void expect_product(const Product& product, const Model& model, Expectation& d);

/// Where the tiny and huge classes of both operands lie, so that sums of `terms` products reach the ends of
/// `result` but seldom overflow f32.
Magnitudes product_magnitudes(DType result, int64_t terms);

/// out = a * b^T for row-major a [m,k], b [n,k] and out [m,n]. Each thread computes whole tiles of `out`.
void multiply_nt(const double* a, const double* b, double* out, int64_t m, int64_t n, int64_t k);

}  // namespace karat
