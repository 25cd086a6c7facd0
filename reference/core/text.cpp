#include "reference/core/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <numeric>
#include <utility>

namespace karat {
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter == b[j] ? 0 : 1)});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

}  // namespace

Names split(std::string_view text, std::string_view separators) {
  Names pieces;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    if (end > 0) pieces.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

Names split_words(std::string_view text) {
  std::string plain(text);
  for (const std::string_view blank : {"\xEF\xBB\xBF", "\xC2\xA0"}) {
    for (size_t at = plain.find(blank); at != std::string::npos; at = plain.find(blank, at)) {
      std::fill_n(&plain[at], blank.size(), ' ');
    }
  }
  return split(plain, " \t\r\n");
}

std::string join(const Names& names, std::string_view separator) {
  return fmt::format("{}", fmt::join(names, separator));
}

std::string join(const std::vector<int64_t>& numbers, std::string_view separator) {
  return fmt::format("{}", fmt::join(numbers, separator));
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

bool contains(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

std::optional<int64_t> parse_integer(std::string_view text) { return parse_number<int64_t>(text); }
std::optional<int64_t> parse_size(std::string_view text) {
  const bool is_kilo = text.ends_with('k') || text.ends_with('K');
  if (is_kilo) text.remove_suffix(1);
  const auto is_digit = [&](size_t i) { return i < text.size() && text[i] >= '0' && text[i] <= '9'; };
  std::string digits;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '_' || !is_digit(i - 1) || !is_digit(i + 1)) digits += text[i];
  }
  std::optional<int64_t> number = parse_integer(digits);
  if (number && is_kilo && __builtin_mul_overflow(*number, 1024, &*number)) return std::nullopt;
  return number;
}

std::optional<uint64_t> parse_unsigned(std::string_view text) { return parse_number<uint64_t>(text); }
std::optional<double> parse_real(std::string_view text) { return parse_number<double>(text); }

std::optional<bool> parse_flag(std::string_view text) {
  const std::string word = lowercase(text);
  if (contains({"true", "yes", "on", "1"}, word)) return true;
  if (contains({"false", "no", "off", "0"}, word)) return false;
  return std::nullopt;
}

std::string suggest(std::string_view name, const Names& choices) {
  const std::string wanted = lowercase(name.substr(0, 64));
  const std::string* nearest = nullptr;
  size_t best = std::max<size_t>(2, wanted.size() / 2) + 1;
  for (const std::string& choice : choices) {
    const bool is_part = wanted.size() > 2 && choice.find(wanted) != std::string::npos;
    const size_t distance = std::min(edit_distance(wanted, lowercase(choice)), is_part ? 2 : SIZE_MAX);
    if (distance < best) {
      best = distance;
      nearest = &choice;
    }
  }
  if (nearest == nullptr) return fmt::format("choices: {}", choices.empty() ? "none" : join(choices));
  return fmt::format("did you mean '{}'? (choices: {})", *nearest, join(choices));
}

std::string shell_quote(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-+=.,/:@%").find(letter) != std::string_view::npos;
  };
  if (!text.empty() && std::all_of(text.begin(), text.end(), is_plain)) return std::string(text);
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.4g} {}", bytes, kUnits[unit]);
}

}  // namespace karat
