#include "reference/model/product_rows.h"

namespace karat {
namespace {

/// Whether a kernel may round code * scale and zero * scale apart, where the codes here are their difference.
bool rounds_zeros_apart(const Operand& operand, DType a, const Model& model) {
  return model.allows(Allowance::narrow_intermediates) && is_integer(operand.codes.tensor->dtype()) &&
         !is_integer(a);
}

/// Each run of terms under one scale is exact. It is rounded to f32 and scaled, and the runs are added in
/// f32.
SumError error_of_integers(const Product& product, const Model& model) {
  const int64_t terms = product.all_terms();
  const int64_t runs = ceil_div(terms, product.a.block_terms) + ceil_div(terms, product.b.block_terms) - 1;
  if (runs > 1) return model.plain_sum(DType::f32, runs);
  const double unit = model.unit();
  return {.bound = 6 * unit,
          .drift = 4 * unit,
          .sigma = 0x1p-44,  // of this reference, which scales each term in fp64

          .underflow = 8 * model.underflow(),
          .exact_limit = 1 / unit};
}

}  // namespace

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
  if (is_scaled && product_.a.codes.tensor != nullptr &&
      rounds_zeros_apart(operand_, product_.a.codes.tensor->dtype(), model_))
    panel.sizes += scale_values.isFinite().select(8 * scale_values.abs(), 0);  // the usual zero
  return panel;
}

ProductRules rules_of(const Product& product, DType a, const Model& model, DType result) {
  if (is_integer(a)) return {.errors = {error_of_integers(product, model)}};
  const DType b = product.b.codes.tensor->dtype();
  const DType operands = b == DType::f32 ? b : a;
  ProductRules rules = ProductRules::of(model, operands, operands, result, {product.all_terms()});
  if (product.b.scales.tensor == nullptr || format_of(a).bits <= 8) return rules;
  const Tolerance& weights = model.tolerances[a];
  rules.rounds_operands = true;
  rules.errors[0].bound += (rounds_zeros_apart(product.b, a, model) ? 4 : 1) * weights.unit;
  // All rows meet the same rounded weights, and one weight may rule a column. So only columns average them
  // out.
  const double columns = static_cast<double>(std::max<int64_t>(product.b.codes.tensor->shape().end()[-2], 1));
  const double shared = std::min(2 / std::sqrt(columns), 1.0);
  rules.errors[0].drift += shared * weights.unit;
  rules.errors[0].sigma += (1 + shared) * weights.unit / 2;
  // A whole multiple of a scale of that dtype loses nothing near zero.
  if (!is_integer(b) || product.b.scales.tensor->dtype() != a) rules.operand_underflow += weights.underflow;
  return rules;
}

}  // namespace karat
