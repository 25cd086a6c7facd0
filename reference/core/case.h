// A case: one line of text that fixes a problem and its input bits.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "reference/core/error.h"
#include "reference/core/param.h"
#include "reference/core/values.h"

namespace karat {

struct Op;
struct TensorSpec;

/// What a case says about one tensor: the `a.strides=264,1` words.
struct TensorOptions {
  Shape strides;       ///< in elements; empty for dense
  int64_t offset = 0;  ///< in elements, from an aligned address
  std::optional<Values> values;
  std::optional<std::vector<double>> data;
  std::string alias;  ///< the input whose buffer, strides and offset this output shares
  bool present = false;
  /// By their place in `data`: the whole numbers that a double cannot hold.
  std::map<int64_t, int64_t> large_integers;

  /// The exact value of data[i], if that is one of those.
  [[nodiscard]] std::optional<int64_t> large_integer(int64_t i) const;

  bool operator==(const TensorOptions&) const = default;
};

struct Case {
  const Op* op = nullptr;
  std::map<std::string, Value, std::less<>> params;
  Values values;
  std::map<std::string, TensorOptions, std::less<>> options;

  [[nodiscard]] const Value& value(std::string_view key) const;
  /// A dim or an integer attribute.
  [[nodiscard]] int64_t operator[](std::string_view key) const { return std::get<int64_t>(value(key)); }
  /// The same, for use in a shape.
  [[nodiscard]] DimExpr dim(std::string_view key) const { return {std::string(key), (*this)[key]}; }
  [[nodiscard]] double real(std::string_view key) const { return std::get<double>(value(key)); }
  [[nodiscard]] bool flag(std::string_view key) const { return (*this)[key] != 0; }
  [[nodiscard]] const std::string& text(std::string_view key) const {
    return std::get<std::string>(value(key));
  }
  [[nodiscard]] bool is(std::string_view key, std::string_view word) const { return text(key) == word; }
  [[nodiscard]] DType dtype(std::string_view key) const;

  [[nodiscard]] const TensorOptions& options_of(std::string_view tensor) const;
  [[nodiscard]] const Values& values_of(std::string_view tensor) const;
  /// The op's tensors, less the optional inputs that are absent.
  [[nodiscard]] std::vector<TensorSpec> tensors() const;
  /// The least memory traffic: every tensor once.
  [[nodiscard]] double bytes() const;
  [[nodiscard]] double flops() const;

  /// The canonical line, which leaves out defaults.
  [[nodiscard]] std::string line() const;

  /// Throws an Error with the op's name in front unless `holds`. The message names the rule and the value.
  template <class... Args>
  void require(bool holds, fmt::format_string<Args...> format, Args&&... args) const {
    if (!holds) reject(fmt::format(format, std::forward<Args>(args)...));
  }
  [[noreturn]] void reject(std::string_view message) const;

  bool operator==(const Case&) const = default;
};

/// Reads the words after the op's name. Omitted params stay unset, so that a caller can take them from files.
Case parse_partial_case(const Op& op, std::string_view words);
/// Gives omitted params their defaults and checks every rule. Throws Error.
Case complete(Case c);
/// Checks every rule of a case that has all its params. Throws Error.
void validate(const Case& c);

inline Case parse_case(const Op& op, std::string_view words) {
  return complete(parse_partial_case(op, words));
}

}  // namespace karat
