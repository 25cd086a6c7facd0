// Reading the operands of products, for their sums and for choosing a sample of them.
#pragma once

#include "reference/ops/gemm/product.h"

namespace karat {

/// Calls `visit(r, p, code, scale)` for term p of each rows[r]. One thread walks a whole row.
template <class Visit>
void walk(const Product& product, const Operand& operand, const Indices& rows, const Visit& visit) {
  constexpr int64_t kBand =
      64;  // rows and terms walked together, so that either storage order is read in runs
  const Matrices& codes = operand.codes;
  const Matrices& scales = operand.scales;
  const int64_t terms = product.all_terms();
  parallel_for(ceil_div(std::ssize(rows), kBand), kBand * terms, [&](int64_t band) {
    std::array<int64_t, kBand> code_at{};
    std::array<int64_t, kBand> scale_at{};
    for (int64_t first = 0; first < terms; first += kBand) {
      const int64_t count = std::min(kBand, terms - first);
      for (int64_t q = 0; q < count; ++q) {
        const int64_t e = product.first_group + (first + q) / product.terms;
        const int64_t p = (first + q) % product.terms;
        code_at[q] = codes.start + e * codes.group_step + p * codes.term_step;
        scale_at[q] = scales.start + e * scales.group_step + p / operand.block_terms * scales.term_step;
      }
      for (int64_t r = band * kBand; r < std::min((band + 1) * kBand, std::ssize(rows)); ++r) {
        const int64_t code_row = rows[r] * codes.row_step;
        const int64_t scale_row = rows[r] / operand.block_rows * scales.row_step;
        for (int64_t q = 0; q < count; ++q) {
          visit(r, first + q, (*codes.tensor)[code_row + code_at[q]],
                scales.tensor != nullptr ? (*scales.tensor)[scale_row + scale_at[q]] : 1.0);
        }
      }
    }
  });
}

/// What the error model has to know about one row of an operand.
struct RowRange {
  double largest_code = 0;    ///< finite
  double largest_scale = 0;   ///< infinity included
  double smallest_scale = 1;  ///< zero aside, and at most 1
  bool is_integer = true;     ///< codes that fit tf32, times whole powers of two

  void add(double code, double scale) {
    const double size = std::abs(code);
    const double factor = std::abs(scale);
    if (size > largest_code && size < kInfinity) largest_code = size;
    if (factor > largest_scale) largest_scale = factor;
    if (factor < smallest_scale && factor > 0) smallest_scale = factor;
    is_integer = is_integer && size <= 2048 && size == std::trunc(size) && factor >= 1 &&
                 factor == power_of_two(exponent_of(factor));
  }
};

/// The most that an f32 intermediate may reach, in whichever order a kernel applies the scales.
inline double scaled_intermediate(const RowRange& a, const RowRange& b, int64_t terms) {
  const double codes = std::max(a.largest_code, 1.0) * std::max(b.largest_code, 1.0);
  return std::max(a.largest_scale, b.largest_scale) * codes * static_cast<double>(terms) +
         a.largest_scale * b.largest_scale;
}

/// Products run side by side where there are enough for every thread; otherwise each uses all threads.
inline void for_each_part(const Products& products, const std::function<void(int64_t)>& body) {
  constexpr int64_t kMany = 32;
  const int64_t count = std::ssize(products.parts);
  const Product& first = products.parts.front();
  const int64_t cost = (std::ssize(first.rows) + 1) * std::ssize(products.columns) * (first.all_terms() + 1);
  parallel_for(count, count >= kMany ? cost : 1, body);
}

/// Chooses a sample, unless the products are cheap or may have non-finite results, which a scan could not
/// judge.
void choose_sample(const Products& products, const Model& model, Expectation& d);

}  // namespace karat
