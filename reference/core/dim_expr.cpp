#include "reference/core/dim_expr.h"

#include <algorithm>

namespace karat {

DimExpr::DimExpr(Kind kind, const DimExpr& a, const DimExpr& b)
    : kind_(kind),
      value_(apply(kind, a.value_, b.value_)),
      operands_(std::make_shared<const std::array<DimExpr, 2>>(std::array{a, b})) {}

int64_t DimExpr::apply(Kind kind, int64_t a, int64_t b) {
  constexpr int64_t kLimit = int64_t{1} << 62;
  int64_t result = 0;
  switch (kind) {
    case Kind::sum:
      return __builtin_add_overflow(a, b, &result) ? kLimit : result;
    case Kind::product:
      return __builtin_mul_overflow(a, b, &result) ? kLimit : std::min(result, kLimit);
    case Kind::quotient:
      return b > 0 ? a / b : 0;
    case Kind::minimum:
      return std::min(a, b);
    case Kind::maximum:
      return std::max(a, b);
    default:
      return a != 0 ? a : b;
  }
}

std::optional<int64_t> DimExpr::evaluate(const Lookup& known) const {
  if (!operands_) return kind_ == Kind::dim ? known(key_) : value_;
  const auto a = (*operands_)[0].evaluate(known);
  const auto b = (*operands_)[1].evaluate(known);
  return a && b ? std::optional(apply(kind_, *a, *b)) : std::nullopt;
}

std::optional<DimExpr::Solution> DimExpr::solve(int64_t extent, const Lookup& known) const {
  if (kind_ == Kind::dim && !known(key_)) return Solution(key_, extent);
  if (!operands_) return std::nullopt;
  const auto& [left, right] = *operands_;
  const auto a = left.evaluate(known);
  const auto b = right.evaluate(known);
  if (kind_ == Kind::or_else) {
    if (a) return (*a == 0 ? right : left).solve(extent, known);
    return b && *b != extent ? left.solve(extent, known) : std::nullopt;
  }
  if (!a && !b) return std::nullopt;
  const DimExpr& open = a ? right : left;
  const int64_t other = a ? *a : *b;
  if (kind_ == Kind::sum) return open.solve(extent - other, known);
  if (kind_ == Kind::product && other > 0 && extent % other == 0) return open.solve(extent / other, known);
  return std::nullopt;
}

Names DimExpr::keys() const {
  if (!operands_) return kind_ == Kind::dim ? Names{key_} : Names{};
  Names all = (*operands_)[0].keys();
  for (std::string& key : (*operands_)[1].keys()) {
    if (!contains(all, key)) all.push_back(std::move(key));
  }
  return all;
}

std::optional<AxisSource> DimExpr::in_terms_of(const std::string& key) const {
  if (kind_ == Kind::dim && key_ == key) return AxisSource{.key = key};
  AxisSource constant = {.key = key, .factor = 0, .addend = value_};
  if (!operands_) return constant;
  const auto a = (*operands_)[0].in_terms_of(key);
  const auto b = (*operands_)[1].in_terms_of(key);
  if (kind_ == Kind::or_else) return (*operands_)[0].value_ != 0 ? a : b;
  if (!a || !b) return std::nullopt;
  if (a->factor == 0 && b->factor == 0) return constant;
  if (kind_ == Kind::sum)
    return AxisSource{key, apply(kind_, a->factor, b->factor), apply(kind_, a->addend, b->addend)};
  if (kind_ != Kind::product || (a->factor != 0 && b->factor != 0)) return std::nullopt;
  const int64_t factor =
      a->factor != 0 ? apply(kind_, a->factor, b->addend) : apply(kind_, b->factor, a->addend);
  return AxisSource{key, factor, apply(kind_, a->addend, b->addend)};
}

DimExpr DimExpr::substitute(
    const std::function<std::optional<DimExpr>(const std::string& key)>& replacement) const {
  if (!operands_) return kind_ == Kind::dim ? replacement(key_).value_or(*this) : *this;
  return {kind_, (*operands_)[0].substitute(replacement), (*operands_)[1].substitute(replacement)};
}

bool DimExpr::operator==(const DimExpr& other) const {
  return kind_ == other.kind_ && value_ == other.value_ && key_ == other.key_ &&
         (!operands_ || *operands_ == *other.operands_);
}

Shape shape_of(const DimExprs& axes) {
  Shape shape(axes.size());
  std::transform(axes.begin(), axes.end(), shape.begin(), std::mem_fn(&DimExpr::value));
  return shape;
}

}  // namespace karat
