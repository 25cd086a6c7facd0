#include "tools/cli/quantities.h"

#include <cmath>
#include <cstdlib>
#include <limits>
#include <map>

#include "reference/core/error.h"
#include "reference/core/text.h"

namespace karat {
namespace {

using Units = std::map<std::string, double>;

constexpr double kUnreadable = std::numeric_limits<double>::quiet_NaN();

/// The sum of numbers that each have a unit, in falling order. A lone number needs none.
double sum_of_amounts(const std::string& text, const Units& units) {
  const std::string lower = lowercase(text);
  double sum = 0;
  double last_unit = std::numeric_limits<double>::infinity();
  for (const char* at = lower.c_str(); *at != '\0';) {
    char* end = nullptr;
    const double number = std::strtod(at, &end);
    const std::string_view rest = end;
    const std::string_view suffix = rest.substr(0, rest.find_first_of("0123456789."));
    const auto unit = units.find(join(split_words(suffix), ""));
    if (end == at || unit == units.end() || unit->second >= last_unit) return kUnreadable;
    if (unit->first.empty() && at != lower.c_str()) return kUnreadable;
    last_unit = unit->first.empty() ? 0 : unit->second;
    sum += number * unit->second;
    at = end + suffix.size();
  }
  return sum;
}

double checked_amount(const std::string& option, const std::string& text, double amount, double largest,
                      const char* example) {
  if (!(amount > 0 && amount <= largest))
    fail("{} must be a positive amount such as {}, got '{}'", option, example, text);
  return amount;
}

}  // namespace

double parse_seconds(const std::string& option, const std::string& text) {
  static const Units kUnits = {{"", 1},        {"ms", 1e-3},   {"s", 1},       {"sec", 1},
                               {"seconds", 1}, {"m", 60},      {"min", 60},    {"minutes", 60},
                               {"h", 3600},    {"hr", 3600},   {"hour", 3600}, {"hours", 3600},
                               {"d", 86400},   {"day", 86400}, {"days", 86400}};
  const Names clock = split(text, ":");
  const std::string amounts = clock.size() == 3 ? clock[0] + "h" + clock[1] + "m" + clock[2] + "s" : text;
  return checked_amount(option, text, sum_of_amounts(amounts, kUnits), 1e9, "30s, 10m or 1h30m");
}

int64_t parse_bytes(const std::string& option, const std::string& text) {
  Units units = {{"", 1}, {"b", 1}};
  double size = 1;
  for (const std::string prefix : {"k", "m", "g", "t"})
    units[prefix] = units[prefix + "b"] = units[prefix + "i"] = units[prefix + "ib"] = size *= 1024;
  return static_cast<int64_t>(
      checked_amount(option, text, sum_of_amounts(text, units), size, "512MiB or 64GiB, up to 1TiB"));
}

int64_t parse_count(const std::string& option, const std::string& text, int64_t lowest, int64_t highest) {
  std::optional<int64_t> count = parse_integer(text);
  if (const double real = parse_real(text).value_or(kUnreadable);
      !count && std::abs(real) < 0x1p53 && real == std::floor(real))
    count = static_cast<int64_t>(real);
  if (!count || *count < lowest || *count > highest)
    fail("{} must be a whole number from {} to {}, got '{}'", option, lowest, highest, text);
  return *count;
}

std::string parse_device(const std::string& text) {
  const std::string name = lowercase(text);
  if (name.empty()) return "";
  if (name == "cpu" || name == "cpu:0") return "cpu";
  if (name == "cuda" || name == "gpu") return "0";
  const bool has_prefix = name.starts_with("cuda:") || name.starts_with("gpu:");
  const int64_t ordinal = parse_integer(has_prefix ? name.substr(name.find(':') + 1) : name).value_or(-1);
  if (ordinal < 0 || ordinal > 1024) fail("--device must be a GPU's number, cuda:N or cpu, got '{}'", text);
  return std::to_string(ordinal);
}

}  // namespace karat
