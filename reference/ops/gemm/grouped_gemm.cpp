// grouped_gemm and scaled_grouped_gemm: g products in one call.
//
// Along m, an index input assigns rows of `a` to groups, and a row of group e is multiplied by b[e]. Along k,
// it cuts the sum into groups, and d[e] is the sum over group e.
#include "reference/ops/gemm/epilogue.h"
#include "reference/ops/gemm/gemm.h"

namespace karat {
namespace {

/// Narrows the product of each group from the whole of k to its own terms.
void cut_terms(std::vector<Product>& parts, const Case& c, const Tensor& sizes) {
  const std::array<int64_t, 2> rows = {c["m"], c["n"]};
  const bool flat = has_flat_operands(c);
  for (size_t s = 0; s < rows.size(); ++s) {
    const Indices blocks =
        c.params.contains(kBlockCounts[s].key) ? kBlockCounts[s].starts(c, sizes) : Indices{};
    int64_t start = 0;
    for (int64_t e = 0; e < std::ssize(parts); ++e) {
      const int64_t terms = parts[e].terms = static_cast<int64_t>(sizes[e]);
      Operand& operand = s == 0 ? parts[e].a : parts[e].b;
      operand.codes.start = start * rows[s];
      if (flat) {
        operand.codes.row_step = terms;
        operand.codes.term_step = 1;
      }
      if (!blocks.empty()) operand.scales.start = blocks[e] * operand.scales.term_step;
      start += terms;
    }
  }
}

}  // namespace

void grouped_gemm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Contraction product = grouped_gemm_axes(c);
  Products products = groups_along_k(c) ? product.products(inputs) : product.frame(inputs);
  if (groups_along_k(c)) {
    cut_terms(products.parts, c, inputs.at("group_sizes"));
  } else if (!products.columns.empty()) {
    const Product first = product.product(inputs);
    for (Indices& rows : group_rows(c, inputs)) {
      products.parts.push_back(product.for_group(first, std::ssize(products.parts)));
      products.parts.back().rows = std::move(rows);
    }
  }
  expect_epilogue(c, inputs, std::move(products), model, expected);
}

}  // namespace karat
