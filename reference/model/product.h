// The matrix products that fill an output, wherever their operands lie.
#pragma once

#include "reference/core/expected.h"
#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// Matrices inside a tensor, with the summed index as their columns: element (i, p) of matrix e is scalar
/// start + e * group_step + i * row_step + p * term_step.
struct Matrices {
  const Tensor* tensor = nullptr;
  int64_t start = 0;
  int64_t group_step = 0;
  int64_t row_step = 0;
  int64_t term_step = 0;
};

/// Element (i, p) is codes(i, p), times scales(i / block_rows, p / block_terms) if there are scales. Where
/// only B has them, a kernel may round its elements to the dtype of A. Integer codes on both sides have exact
/// sums.
struct Operand {
  Matrices codes;
  Matrices scales;
  int64_t block_rows = 1;
  int64_t block_terms = 1;
};

/// For each i of `rows`, row d_row(i) of the output is the sum of a(i,p) * b(j,p) over p < terms, and over
/// `groups` matrices of each operand from `first_group` on.
struct Product {
  Operand a;
  Operand b;
  int64_t terms = 0;
  Indices rows;
  int64_t first_group = 0;
  int64_t groups = 1;
  int64_t d_first_row = 0;
  int64_t d_row_step = 1;

  [[nodiscard]] int64_t d_row(int64_t i) const { return d_first_row + i * d_row_step; }
  [[nodiscard]] int64_t all_terms() const { return groups * terms; }
};

/// What fills one output. Rows that no product has are unspecified, and columns not listed are untouched.
struct Products {
  std::vector<Product> parts;
  Indices columns;                 ///< ascending: the output column of each row j of b
  const Tensor* addend = nullptr;  ///< shaped like the output
  /// An element is alpha * sum + beta * addend + bias[first_group, j].
  double alpha = 1, beta = 1;
  const Tensor* bias = nullptr;
  /// If set: the column that a sample has to keep along with another.
  std::function<int64_t(int64_t)> partner;
  Random sampling = Random(0);
};

/// Fills `d`, on a sample if the model says that the whole costs too much.
void expect_products(Products products, const Model& model, Expectation& d);

/// Where the tiny and huge classes of both operands lie, so that sums of `terms` products reach the ends of
/// `result` but seldom overflow f32.
Magnitudes product_magnitudes(DType result, int64_t terms);

}  // namespace karat
