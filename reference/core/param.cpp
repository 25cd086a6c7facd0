#include "reference/core/param.h"

#include <fmt/format.h>

#include "reference/core/case.h"
#include "reference/core/error.h"
#include "reference/core/op.h"

namespace karat {
namespace {

double to_f32(double x) { return round_to(DType::f32, x); }

void check_range(const Param& param, double number, std::string_view text) {
  if (number < param.lowest) fail("{} must be at least {}, got {}", param.name, param.lowest, text);
  if (number > param.highest) fail("{} must be at most {}, got {}", param.name, param.highest, text);
}

std::string parse_word(const Param& param, std::string_view text) {
  std::string word = param.respell ? param.respell(text) : lowercase(text);
  if (param.kind == Param::Kind::dtype) {
    if (const auto dtype = parse_dtype(text)) word = name_of(*dtype);
  }
  if (param.kind != Param::Kind::text && !contains(param.words, word)) {
    fail("{} cannot be '{}'; {}", param.name, text, suggest(text, param.words));
  }
  return word;
}

}  // namespace

Param&& Param::by_default(Value value) && {
  fallback = [value = std::move(value)](const Case&) { return value; };
  return std::move(*this);
}

Param&& Param::by_default(std::function<Value(const Case&)> function) && {
  fallback = std::move(function);
  return std::move(*this);
}

Param&& Param::following(std::function<DimExpr(const Case&)> function) && {
  fallback = [function](const Case& c) { return Value(function(c).value()); };
  follows = std::move(function);
  return std::move(*this);
}

Param&& Param::by_default_as(std::string other) && {
  if (is_whole_number()) follows = [other](const Case& c) { return c.dim(other); };
  fallback = [other = std::move(other)](const Case& c) { return c.value(other); };
  return std::move(*this);
}

Param&& Param::at_least(double value) && {
  lowest = value;
  return std::move(*this);
}

Param&& Param::at_most(double value) && {
  highest = value;
  return std::move(*this);
}

Param&& Param::one_of(std::function<ValueList(const Case&)> function) && {
  allowed = std::move(function);
  return std::move(*this);
}

Param&& Param::trying(ValueList values) && {
  for (Value& value : values) {
    if (kind == Kind::real) value = to_f32(std::get<double>(value));
  }
  tried = [values = std::move(values)](const Case&) { return values; };
  return std::move(*this);
}

Param&& Param::trying(std::function<ValueList(const Case&)> function) && {
  tried = std::move(function);
  return std::move(*this);
}

Param&& Param::spelled_by(std::function<std::string(std::string_view)> function) && {
  respell = std::move(function);
  return std::move(*this);
}

Param&& Param::only_with(std::string key, Names values) && {
  condition_key = std::move(key);
  condition_values = std::move(values);
  return std::move(*this);
}

Value Param::parse(std::string_view text) const {
  switch (kind) {
    case Kind::dim:
    case Kind::integer: {
      // A param that takes every 64-bit pattern, such as a seed, may also be written unsigned.
      if (const auto bits = parse_unsigned(text); bits && lowest == -0x1p63)
        return static_cast<int64_t>(*bits);
      const auto number = parse_size(text);
      if (!number)
        fail("{} must be a whole number of at most {} bits, got '{}'", name, lowest == -0x1p63 ? 64 : 63,
             text);
      check_range(*this, static_cast<double>(*number), text);
      return *number;
    }
    case Kind::real: {
      const double number = to_f32(parse_real(text).value_or(kNaN));
      if (!std::isfinite(number)) fail("{} must be a finite f32 number, got '{}'", name, text);
      check_range(*this, number, text);
      return number;
    }
    case Kind::flag: {
      const auto flag = parse_flag(text);
      if (!flag) fail("{} must be true or false, got '{}'", name, text);
      return int64_t{*flag ? 1 : 0};
    }
    default:
      return parse_word(*this, text);
  }
}

std::string Param::format(const Value& value) const {
  if (const auto* word = std::get_if<std::string>(&value)) return *word;
  if (const auto* number = std::get_if<double>(&value)) return fmt::format("{}", static_cast<float>(*number));
  if (kind == Kind::flag) return std::get<int64_t>(value) != 0 ? "true" : "false";
  return std::to_string(std::get<int64_t>(value));
}

bool Param::applies(const Case& c) const {
  if (condition_key.empty()) return true;
  return contains(condition_values, c.op->param(condition_key).format(c.value(condition_key)));
}

ValueList Param::candidates(const Case& c) const {
  if (!applies(c)) return {fallback(c)};
  if (tried) return tried(c);
  if (allowed) return allowed(c);
  if (kind == Kind::dim) return {};
  if (kind == Kind::flag) return {int64_t{0}, int64_t{1}};
  if (words.empty()) return {fallback(c)};
  return {words.begin(), words.end()};
}

namespace param {

Param dim(std::string name) {
  return {.name = std::move(name), .kind = Param::Kind::dim, .lowest = 0, .highest = kLargestDim};
}

Param integer(std::string name, int64_t fallback) {
  return Param{.name = std::move(name), .kind = Param::Kind::integer, .lowest = 0, .highest = kLargestDim}
      .by_default(fallback);
}

Param real(std::string name, double fallback) {
  return Param{.name = std::move(name), .kind = Param::Kind::real}.by_default(to_f32(fallback));
}

Param flag(std::string name, bool fallback) {
  return Param{.name = std::move(name), .kind = Param::Kind::flag}.by_default(int64_t{fallback ? 1 : 0});
}

Param choice(std::string name, Names words) {
  const std::string first = words.front();
  return Param{.name = std::move(name), .kind = Param::Kind::choice, .words = std::move(words)}.by_default(
      first);
}

Param dtype(std::string name, const std::vector<DType>& dtypes) {
  Names words;
  for (const DType each : dtypes) words.push_back(name_of(each));
  Param declared = choice(std::move(name), std::move(words));
  declared.kind = Param::Kind::dtype;
  return declared;
}

Param text(std::string name, std::string fallback) {
  return Param{.name = std::move(name), .kind = Param::Kind::text}.by_default(std::move(fallback));
}

}  // namespace param
}  // namespace karat
