// Reading and writing case lines.
#include <fmt/format.h>

#include <charconv>
#include <set>

#include "reference/core/case.h"
#include "reference/core/op.h"

namespace karat {
namespace {

constexpr std::string_view kListSeparators = ",()[]";

Values parse_values(const Op& op, std::string_view text) {
  const size_t colon = text.find(':');
  Values values{.name = lowercase(text.substr(0, colon))};
  Names known = all_value_classes();
  for (const std::string& own : op.value_classes) {
    if (!contains(known, own)) known.push_back(own);
  }
  if (!contains(known, values.name) && values.name != kGivenValues) {
    fail("unknown value class '{}'; {}", values.name, suggest(values.name, known));
  }
  if (colon != std::string_view::npos) {
    const std::string_view seed = text.substr(colon + 1);
    const auto [end, error] = std::from_chars(seed.begin(), seed.end(), values.seed);
    if (error != std::errc() || end != seed.end())
      fail("a seed must be a whole number from 0 to 2^64-1, got '{}'", seed);
  }
  return values;
}

std::string format_values(const Values& values) {
  return values.name == kGivenValues ? values.name : fmt::format("{}:{}", values.name, values.seed);
}

/// Reads "1,2,3", with or without the brackets of a printed list.
template <class Number>
std::vector<Number> parse_list(std::string_view key, std::string_view text,
                               std::optional<Number> (*parse_one)(std::string_view)) {
  std::vector<Number> numbers;
  for (const std::string& piece : split(text, kListSeparators)) {
    const std::optional<Number> number = parse_one(piece);
    if (!number) fail("{} must be a list of numbers such as 264,1, got '{}'", key, text);
    numbers.push_back(*number);
  }
  return numbers;
}

std::map<int64_t, int64_t> find_large_integers(std::string_view list) {
  std::map<int64_t, int64_t> found;
  const Names pieces = split(list, kListSeparators);
  for (int64_t i = 0; i < std::ssize(pieces); ++i) {
    const int64_t number = parse_integer(pieces[i]).value_or(0);
    const auto rounded = static_cast<double>(number);
    if (rounded == 0x1p63 || static_cast<int64_t>(rounded) != number) found[i] = number;
  }
  return found;
}

std::string format_data(const TensorOptions& options, const std::vector<double>& data) {
  Names numbers;
  for (int64_t i = 0; i < std::ssize(data); ++i) {
    const std::optional<int64_t> exact = options.large_integer(i);
    numbers.push_back(exact ? fmt::to_string(*exact) : fmt::to_string(data[i]));
  }
  return join(numbers, ",");
}

/// A param may be written in capitals, as in M=2. A count whose plain name a tensor has taken may still go
/// by it, as in slots=8 for num_slots.
std::string canonical_key(const Op& op, const std::string& key) {
  for (const std::string& spelling : {key, lowercase(key), "num_" + key}) {
    if (op.find_param(spelling) != nullptr) return spelling;
  }
  return key;
}

void parse_tensor_option(Case& c, std::string_view key, std::string_view text) {
  static const Names kFields = {"strides", "offset", "values", "data", "alias", "present"};
  const size_t dot = key.find('.');
  const std::string_view field = key.substr(dot + 1);
  TensorOptions& options = c.options[std::string(key.substr(0, dot))];
  if (field == "strides") {
    options.strides = parse_list(key, text, parse_integer);
  } else if (field == "offset") {
    options.offset = std::get<int64_t>(param::integer(std::string(key), 0).parse(text));
  } else if (field == "values") {
    options.values = parse_values(*c.op, text);
  } else if (field == "data") {
    options.data = parse_list(key, text, parse_real);
    options.large_integers = find_large_integers(text);
  } else if (field == "alias") {
    options.alias = text;
  } else if (field == "present") {
    options.present = std::get<int64_t>(param::flag(std::string(key), false).parse(text)) != 0;
  } else {
    fail("unknown tensor option '{}' in {}; {}", field, key, suggest(field, kFields));
  }
}

void parse_word(Case& c, std::string_view key, std::string_view text) {
  if (key == "values") {
    c.values = parse_values(*c.op, text);
  } else if (key.find('.') != std::string_view::npos && !key.starts_with("launch.")) {
    parse_tensor_option(c, key, text);
  } else {
    c.params[std::string(key)] = c.op->param(key).parse(text);
  }
}

void append_options(std::string& line, const std::string& name, const TensorOptions& options) {
  if (options.present) line += fmt::format(" {}.present=true", name);
  if (!options.alias.empty()) line += fmt::format(" {}.alias={}", name, options.alias);
  if (!options.strides.empty()) line += fmt::format(" {}.strides={}", name, join(options.strides));
  if (options.offset != 0) line += fmt::format(" {}.offset={}", name, options.offset);
  if (options.values) line += fmt::format(" {}.values={}", name, format_values(*options.values));
  if (options.data) line += fmt::format(" {}.data={}", name, format_data(options, *options.data));
}

}  // namespace

Case parse_partial_case(const Op& op, std::string_view words) {
  Case c{.op = &op};
  std::set<std::string> seen;
  try {
    for (const std::string& word : split_words(words)) {
      const size_t equals = word.find('=');
      if (equals == std::string::npos || equals == 0)
        fail("expected key=value without spaces, got '{}'", word);
      const std::string key = canonical_key(op, word.substr(0, equals));
      if (!seen.insert(key).second) fail("{} is given twice", key);
      parse_word(c, key, std::string_view(word).substr(equals + 1));
    }
  } catch (const Error& error) {
    c.reject(error.what());
  }
  return c;
}

std::string Case::line() const {
  std::string line = op->name;
  for (const bool dims : {true, false}) {
    for (const Param& param : op->params) {
      if ((param.kind == Param::Kind::dim) != dims) continue;
      const Value& given = value(param.name);
      if (param.fallback && given == param.fallback(*this)) continue;
      line += fmt::format(" {}={}", param.name, param.format(given));
    }
  }
  for (const auto& [name, tensor_options] : options) append_options(line, name, tensor_options);
  return line + " values=" + format_values(values);
}

}  // namespace karat
