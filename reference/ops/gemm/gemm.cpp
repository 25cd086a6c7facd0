// gemm: d[i,j] = c[i,j] + sum over p of A(i,p) * B(p,j), summed in f32 and rounded once.
// scaled_gemm: the same, where each element of A and B is an FP8 or FP4 code times the scale of its block.
//
// `layout` has one letter per operand: n stores A as [m,k] or B as [k,n], and t stores the transpose.
#include "reference/ops/gemm/gemm.h"

namespace karat {

void gemm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  expect_products(gemm_axes(c).products(inputs), model, expected.at("d"));
}

void scaled_gemm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Products products = gemm_axes(c).products(inputs);
  const GappedHeads heads(c);
  for (int64_t& column : products.columns) column = heads.column(column);
  expect_products(std::move(products), model, expected.at("d"));
}

}  // namespace karat
