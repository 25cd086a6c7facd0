// The extent of an axis as an expression of a case's dims, such as 2 * cols or ceil_div(k, block_k).
// Inference solves it for a dim, and a compiler's symbolic sizes follow it.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "reference/core/tensor.h"
#include "reference/core/text.h"

namespace karat {

/// `factor` times the dim or integer attribute `key`, plus `addend`. `key` is empty for any other axis.
struct AxisSource {
  std::string key;
  int64_t factor = 1;
  int64_t addend = 0;  ///< 1 for running totals, which have an entry before the first
};

class DimExpr {
 public:
  /// The value of a dim, if it is known yet.
  using Lookup = std::function<std::optional<int64_t>(const std::string& key)>;
  using Solution = std::pair<std::string, int64_t>;

  DimExpr(int64_t constant = 0) : value_(constant) {}  // NOLINT(google-explicit-constructor): as in 2 * cols
  /// Case::dim makes these.
  DimExpr(std::string key, int64_t value) : kind_(Kind::dim), value_(value), key_(std::move(key)) {}

  /// Products stop at 2^62, which no valid case reaches.
  friend DimExpr operator*(const DimExpr& a, const DimExpr& b) { return {Kind::product, a, b}; }
  friend DimExpr operator+(const DimExpr& a, const DimExpr& b) { return {Kind::sum, a, b}; }
  friend DimExpr operator-(const DimExpr& a, const DimExpr& b) { return a + -1 * b; }
  friend DimExpr operator/(const DimExpr& a, const DimExpr& b) {
    return b == 1 ? a : DimExpr(Kind::quotient, a, b);
  }
  friend DimExpr ceil_div(const DimExpr& a, const DimExpr& b) {
    return b == 1 ? a : (a + b + DimExpr(-1)) / b;
  }
  friend DimExpr round_up(const DimExpr& a, const DimExpr& b) { return ceil_div(a, b) * b; }
  friend DimExpr min(const DimExpr& a, const DimExpr& b) { return {Kind::minimum, a, b}; }
  friend DimExpr max(const DimExpr& a, const DimExpr& b) { return {Kind::maximum, a, b}; }
  /// This, or `other` where this is 0.
  [[nodiscard]] DimExpr or_else(const DimExpr& other) const { return {Kind::or_else, *this, other}; }

  /// In the case that it was made for.
  [[nodiscard]] int64_t value() const { return value_; }
  /// Nothing if it needs a dim that is not known.
  [[nodiscard]] std::optional<int64_t> evaluate(const Lookup& known) const;
  /// The one unknown dim, and the value of it that gives `extent`. Nothing if several values would.
  [[nodiscard]] std::optional<Solution> solve(int64_t extent, const Lookup& known) const;

  /// Each dim and integer attribute that it names, once.
  [[nodiscard]] Names keys() const;
  /// As a linear function of `key`, at every size, with the other dims as they are.
  [[nodiscard]] std::optional<AxisSource> in_terms_of(const std::string& key) const;
  /// The two sides of a product.
  [[nodiscard]] const std::array<DimExpr, 2>* factors() const {
    return kind_ == Kind::product ? operands_.get() : nullptr;
  }
  /// With each dim replaced by what `replacement` returns for it, if anything.
  [[nodiscard]] DimExpr substitute(
      const std::function<std::optional<DimExpr>(const std::string& key)>& replacement) const;

  bool operator==(const DimExpr& other) const;

 private:
  enum class Kind : uint8_t { constant, dim, sum, product, quotient, minimum, maximum, or_else };

  DimExpr(Kind kind, const DimExpr& a, const DimExpr& b);
  static int64_t apply(Kind kind, int64_t a, int64_t b);

  Kind kind_ = Kind::constant;
  int64_t value_;
  std::string key_;
  std::shared_ptr<const std::array<DimExpr, 2>> operands_;
};

/// A shape whose axes are expressions.
using DimExprs = std::vector<DimExpr>;

Shape shape_of(const DimExprs& axes);

}  // namespace karat
