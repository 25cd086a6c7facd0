// einsum and scaled_einsum: four fixed contractions of g pairs of matrices, with an optional addend.
#include "reference/ops/gemm/gemm.h"

namespace karat {

void einsum_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  expect_products(einsum_axes(c).products(inputs), model, expected.at("d"));
}

}  // namespace karat
