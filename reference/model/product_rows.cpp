#include "reference/model/product_rows.h"

namespace karat {

Panel OperandReader::read(int64_t first) {
  constexpr int64_t kBand = 32;  // terms read together, so that either storage order is read in runs
  const Matrices& codes = operand_.codes;
  const Matrices& scales = operand_.scales;
  const bool is_scaled = scales.tensor != nullptr;
  const int64_t count = std::min(kTerms, product_.all_terms() - first);
  Doubles code_values(std::ssize(rows_), count),
      scale_values(is_scaled ? std::ssize(rows_) : 0, is_scaled ? count : 0);
  std::array<int64_t, kBand> code_at{}, scale_at{};
  for (int64_t band = 0; band < count; band += kBand) {
    const int64_t width = std::min(kBand, count - band);
    for (int64_t q = 0; q < width; ++q) {
      const int64_t e = product_.first_group + (first + band + q) / product_.terms;
      const int64_t p = (first + band + q) % product_.terms;
      code_at[q] = codes.start + e * codes.group_step + p * codes.term_step;
      scale_at[q] = scales.start + e * scales.group_step + p / operand_.block_terms * scales.term_step;
    }
    for (int64_t r = 0; r < code_values.rows(); ++r) {
      const int64_t code_row = rows_[r] * codes.row_step;
      const int64_t scale_row = is_scaled ? rows_[r] / operand_.block_rows * scales.row_step : 0;
      RowRange range = ranges_[r];
      double scale = 1;
      for (int64_t q = 0; q < width; ++q) {
        if (is_scaled && (q == 0 || scale_at[q] != scale_at[q - 1]))
          scale = (*scales.tensor)[scale_row + scale_at[q]];
        if (is_scaled) scale_values(r, band + q) = scale;
        range.add(code_values(r, band + q) = (*codes.tensor)[code_row + code_at[q]], scale);
      }
      ranges_[r] = range;
    }
  }
  Panel panel(codes.tensor->dtype(), std::move(code_values), scale_values);
  // A value that may round up to infinity in tf32 has no bound.
  if (panel.dtype == DType::f32 && model_.allows(Allowance::tf32))
    panel.sizes = (panel.sizes > format_of(DType::tf32).largest).select(kInfinity, panel.sizes);
  return panel;
}

ProductRules rules_of(const Product& product, const Model& model, DType result) {
  const DType b = product.b.codes.tensor->dtype();
  const DType operands = b == DType::f32 ? b : product.a.codes.tensor->dtype();
  return ProductRules::of(model, operands, operands, result, {product.all_terms()});
}

}  // namespace karat
