// Dims and attributes: the `key=value` words that an op accepts.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "reference/core/dim_expr.h"
#include "reference/core/dtype.h"
#include "reference/core/text.h"

namespace karat {

struct Case;

/// Dims, integers and flags are int64_t; reals are f32 values held as double; the rest is canonical text.
using Value = std::variant<int64_t, double, std::string>;
using ValueList = std::vector<Value>;

/// The largest dim. An op that multiplies dims into one extent has to keep that product from overflowing.
inline constexpr int64_t kLargestDim = int64_t{1} << 36;

/// One dim or attribute. Its functions may read the params declared before it.
struct Param {
  enum class Kind : uint8_t { dim, integer, real, flag, choice, dtype, text };

  std::string name;
  Kind kind;
  double lowest = -kInfinity;
  double highest = kInfinity;
  /// Every word that a choice or dtype may be.
  Names words;
  /// The value when a case line omits it. A dim may have none.
  std::function<Value(const Case&)> fallback;
  /// Narrows the valid values, given the earlier params.
  std::function<ValueList(const Case&)> allowed;
  /// What fuzzing tries, where the valid values are too many to list.
  std::function<ValueList(const Case&)> tried;
  /// Turns other spellings into the canonical one; throws Error for nonsense.
  std::function<std::string(std::string_view)> respell;
  /// Unless the param `condition_key` is one of `condition_values`, this one has to keep its default.
  std::string condition_key;
  Names condition_values;
  /// `fallback` as an expression, for a size that follows other dims.
  std::function<DimExpr(const Case&)> follows;

  Param&& by_default(Value value) &&;
  Param&& by_default(std::function<Value(const Case&)> function) &&;
  /// Defaults to the value of an earlier param.
  Param&& by_default_as(std::string other) &&;
  /// Defaults to an expression of earlier dims.
  Param&& following(std::function<DimExpr(const Case&)> function) &&;
  Param&& at_least(double value) &&;
  Param&& at_most(double value) &&;
  Param&& one_of(std::function<ValueList(const Case&)> function) &&;
  Param&& trying(ValueList values) &&;
  Param&& trying(std::function<ValueList(const Case&)> function) &&;
  Param&& spelled_by(std::function<std::string(std::string_view)> function) &&;
  Param&& only_with(std::string key, Names values) &&;

  /// Reads any accepted spelling. The Error names the rule and the value, but not the op.
  [[nodiscard]] Value parse(std::string_view text) const;
  [[nodiscard]] std::string format(const Value& value) const;
  [[nodiscard]] bool applies(const Case& c) const;
  /// The values that fuzzing chooses from; empty for a dim that may be any size.
  [[nodiscard]] ValueList candidates(const Case& c) const;
  [[nodiscard]] bool is_whole_number() const { return kind == Kind::dim || kind == Kind::integer; }
  /// Whether this is a `launch.*` hint, which leaves the maths alone.
  [[nodiscard]] bool is_hint() const { return name.starts_with("launch."); }
};

/// Declarations, for an op's parameter list. The first choice or dtype is the default.
namespace param {
Param dim(std::string name);
Param integer(std::string name, int64_t fallback);
Param real(std::string name, double fallback);
Param flag(std::string name, bool fallback);
Param choice(std::string name, Names words);
Param dtype(std::string name, const std::vector<DType>& dtypes);
Param text(std::string name, std::string fallback);
}  // namespace param

}  // namespace karat
