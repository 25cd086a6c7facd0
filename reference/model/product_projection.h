// The check of a whole product at a fraction of its cost. For random signs x over a group of columns, d x has
// to be c x + a (b^T x), with c for all the addends. Whatever the elements' errors are, the signs make them
// add up like noise.
#pragma once

#include "reference/model/product_rows.h"

namespace karat {

class Projections {
 public:
  /// Each projection spans `width` columns.
  Projections(const Products& products, const Model& model, DType result, int64_t width);

  /// No result is larger than this. Infinity if one may be non-finite or unspecified.
  [[nodiscard]] double magnitude_limit() const { return magnitude_limit_; }
  /// What is wrong with the output, if anything.
  [[nodiscard]] std::optional<std::string> check(const Tensor& d) const;

 private:
  /// Of one row of an operand.
  struct Survey {
    double norm = 0;  ///< Euclidean; infinite if an element is not finite
    double total = 0;
    double root_of_fourth_powers = 0;
    Regularity regularity;
    RowRange range;
  };

  struct Part {
    Indices d_rows;
    int64_t terms = 0;
    bool is_scaled = false;
    ProductRules rules;
    std::vector<Survey> a, b;
    Doubles projected, addend_norms;  ///< [rows, groups]
  };

  /// Calls `visit(panel, first term)` on the way.
  void survey(const Product& product, const Operand& operand, std::span<const int64_t> rows, Survey* surveys,
              const std::function<void(const Panel&, int64_t)>& visit) const;
  [[nodiscard]] Part project(const Product& product, const Products& products) const;
  [[nodiscard]] double largest_result(const Part& part) const;
  /// About the most that an element's error may be as a mean.
  [[nodiscard]] double typical_error(const Part& part, const Survey& a, const Survey& b, double got) const;

  Model model_;
  DType result_;
  Indices columns_;
  int64_t width_;
  Eigen::ArrayXd signs_;
  double alpha_;
  double narrow_;  ///< of rounding the product before the addends join it
  std::vector<Part> parts_;
  double magnitude_limit_ = 0;
};

}  // namespace karat
