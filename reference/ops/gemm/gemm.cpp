// gemm: the sum over p of A(i,p) * B(p,j), in f32. It passes through the epilogue, and is rounded once.
// scaled_gemm: the same, where each element of A and B is an FP8, FP4 or i8 code times the scale of its
// block.
//
// `layout` has one letter per operand: n stores A as [m,k] or B as [k,n], and t stores the transpose.
#include "reference/ops/gemm/gemm.h"

#include "reference/ops/gemm/epilogue.h"

namespace karat {
namespace {

/// The codes of A less the zero point of their row.
Tensor centred(const Case& c, const Tensor& codes, const Tensor& zeros) {
  Tensor differences(DType::i32, codes.shape());
  const bool has_k_last = c.text("layout")[0] == 'n';
  const int64_t cols = codes.shape()[1];
  parallel_for(codes.size(),
               [&](int64_t i) { differences.set(i, codes[i] - zeros[has_k_last ? i / cols : i % cols]); });
  return differences;
}

}  // namespace

void gemm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  expect_epilogue(c, inputs, gemm_axes(c).products(inputs), model, expected);
}

void scaled_gemm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Contraction product = gemm_axes(c);
  std::optional<Tensors> plain = product.with_plain_scales(inputs);
  if (inputs.contains("a_zero")) {
    if (!plain) plain = inputs;
    plain->at("a") = centred(c, inputs.at("a"), inputs.at("a_zero"));
  }
  Products products = product.products(plain ? *plain : inputs);
  const GappedHeads heads(c);
  for (int64_t& column : products.columns) column = heads.column(column);
  expect_epilogue(c, inputs, std::move(products), model, expected);
}

}  // namespace karat
