#include "tools/report/output_tally.h"

#include <fmt/core.h>

#include <cmath>

#include "reference/core/text.h"

namespace karat {

void OutputTally::add(const OutputSummary& output, bool has_passed) {
  if (output.elements == 0) return;
  ++cases;
  compared += output.compared;
  elements += output.elements;
  exact += output.exact ? 1 : 0;
  sampled += output.sampled ? 1 : 0;
  weak += output.weak && has_passed ? 1 : 0;
  if (output.relative_limit == 0) return;
  const double limit = std::fmin(output.relative_limit, 0x1p64);  // JSON has no infinity
  ++limits[static_cast<int>(std::ceil(std::log2(limit)))];
  largest_limit = std::max(largest_limit, limit);
}

OutputTally& OutputTally::operator+=(const OutputTally& other) {
  cases += other.cases;
  compared += other.compared;
  elements += other.elements;
  exact += other.exact;
  sampled += other.sampled;
  weak += other.weak;
  for (const auto& [exponent, count] : other.limits) limits[exponent] += count;
  largest_limit = std::max(largest_limit, other.largest_limit);
  return *this;
}

double OutputTally::share_compared() const {
  return elements == 0 ? 1 : static_cast<double>(compared) / static_cast<double>(elements);
}

double OutputTally::median_limit() const {
  int64_t total = 0;
  for (const auto& [exponent, count] : limits) total += count;
  int64_t below = 0;
  for (const auto& [exponent, count] : limits) {
    below += count;
    if (2 * below > total) return std::min(std::ldexp(1.0, exponent), largest_limit);
  }
  return 0;
}

std::string format_share(double share) {
  if (share > 0 && share < 1e-3) return "<0.1%";
  return fmt::format("{:g}%", std::floor(1000 * share + (share < 0.999 ? 1e-9 : 0)) / 10);
}

std::string format_outputs(const OutputTallies& outputs) {
  Names parts;
  for (const auto& [name, tally] : outputs) {
    if (tally.cases == 0) continue;
    const std::string limit = tally.largest_limit > 0      ? fmt::format(" {:.1e}", tally.median_limit())
                              : tally.exact == tally.cases ? " exact"
                                                           : "";
    parts.push_back(fmt::format("{} {}{}", name, format_share(tally.share_compared()), limit));
  }
  return join(parts);
}

std::string describe_output(const OutputSummary& output) {
  OutputTally tally;
  tally.add(output, true);
  const std::string limit = output.relative_limit != 0
                                ? fmt::format(", to within {:.1e} of its RMS", output.relative_limit)
                            : output.exact ? ", bit for bit"
                                           : "";
  return fmt::format("{}: compared {} of {} elements ({}){}", output.name, output.compared, output.elements,
                     format_share(tally.share_compared()), limit);
}

std::string describe_weak_outputs(const Verdict& verdict) {
  Names names;
  for (const OutputSummary& output : verdict.outputs) {
    if (output.weak) names.push_back(output.name);
  }
  if (names.empty() || !verdict.passed()) return "";
  return fmt::format("warning: an all-zero {} would pass too, so this proves little", join(names, " or "));
}

}  // namespace karat
