// Where an output's errors lie: along each axis a range, a remainder or a group that holds them all.
#include <numeric>

#include "reference/check/diagnose.h"
#include "reference/core/probe.h"

namespace karat {
namespace {

using Axis = Errors::Axis;
using Indices = std::vector<int64_t>;

/// Indices first, first + step, ... last of one axis.
struct Span {
  int64_t first;
  int64_t last;
  int64_t step;
  /// Of the axis's compared elements, the share that it holds.
  double share;
};

/// The span of an axis's errors, if they fill most of it and it leaves something out.
std::optional<Span> find_span(const Axis& axis, int64_t compared) {
  Indices hit;
  for (int64_t i = 0; i < axis.extent; ++i) {
    if (axis.wrong[i] > 0) hit.push_back(i);
  }
  int64_t step = 0;
  for (const int64_t i : hit) step = std::gcd(step, i - hit.front());
  if (hit.size() < 4) step = 1;  // a few indices have a common step by chance
  int64_t indices = 0;
  int64_t elements = 0;
  for (int64_t i = hit.front(); i <= hit.back(); i += step) {
    indices += axis.compared[i] > 0 ? 1 : 0;
    elements += axis.compared[i];
  }
  const bool misses_ends_by_chance = 8 * elements > 7 * compared && indices > std::ssize(hit);
  if (elements == compared || 4 * std::ssize(hit) < 3 * indices || misses_ends_by_chance) return std::nullopt;
  return Span{hit.front(), hit.back(), step, static_cast<double>(elements) / static_cast<double>(compared)};
}

/// The group whose rows are exactly the span. An index input's name says how it cuts an axis into groups.
std::optional<int64_t> find_group(const std::string& name, const Tensor& index, const Axis& axis,
                                  const Span& span) {
  const auto at = [&](int64_t i) { return static_cast<int64_t>(index[i]); };
  if (name.ends_with("_ids")) {
    if (index.size() != axis.extent) return std::nullopt;
    for (int64_t i = 0; i < axis.extent; ++i) {
      if ((at(i) == at(span.first)) != (i >= span.first && i <= span.last)) return std::nullopt;
    }
    return at(span.first);
  }
  for (int64_t group = 0, end = 0; group < index.size(); ++group) {
    const int64_t start = std::exchange(end, name.ends_with("_sizes") ? end + at(group) : at(group));
    if (end != span.last + 1) continue;
    if (name.ends_with("_sizes") && start == span.first) return group;
    if (name.starts_with("cu_seqlens") && start == span.first) return group - 1;
    // The rows between one group's end and the next one's start are not compared.
    if (name.ends_with("_ends") && start <= span.first &&
        std::accumulate(&axis.compared[start], &axis.compared[span.first], int64_t{0}) == 0)
      return group;
  }
  return std::nullopt;
}

std::optional<std::string> name_group(const Errors& errors, const Span& span) {
  const auto sources = find_axis_sources(errors.c);
  for (const auto& [name, tensor] : errors.inputs) {
    if (!is_integer(tensor.dtype()) || tensor.shape().size() != 1) continue;
    // With an axis for the groups themselves, the index cuts something other than the output's rows.
    const std::string& counted_by = sources.at(name)[0].key;
    const auto counts_groups = [&](const Axis& axis) { return !axis.key.empty() && axis.key == counted_by; };
    if (!name.ends_with("_ids") && std::any_of(errors.axes.begin(), errors.axes.end(), counts_groups))
      continue;
    if (const auto group = find_group(name, tensor, errors.axes[0], span))
      return fmt::format("group {} of {}", *group, name);
  }
  return std::nullopt;
}

std::string describe_span(const Errors& errors, const Axis& axis, const Span& span) {
  if (span.step > 1) {
    const bool is_whole = span.first < span.step && span.last + span.step >= axis.extent;
    return fmt::format("{} % {} = {}{}", axis.name, span.step, span.first % span.step,
                       is_whole ? "" : fmt::format(" (from {} to {})", span.first, span.last));
  }
  const int64_t count = span.last - span.first + 1;
  const std::string range =
      count == 1 ? std::to_string(span.first) : fmt::format("{} to {}", span.first, span.last);
  if (const auto group = &axis == errors.axes.data() ? name_group(errors, span) : std::nullopt)
    return fmt::format("{} ({} {})", *group, axis.name, range);
  if (span.last + 1 == axis.extent) {
    const int64_t tile = span.first & -span.first;
    return fmt::format("the last {} of {} ({}{})", count, axis.name, range,
                       tile >= 4 && count < tile ? fmt::format(", past a multiple of {}", tile) : "");
  }
  if (count >= 8 && std::has_single_bit(static_cast<uint64_t>(count)) && span.first % count == 0)
    return fmt::format("one tile of {} along {} ({})", count, axis.name, range);
  return fmt::format("index {} of {}", range, axis.name);
}

}  // namespace

std::optional<std::string> locate(const Errors& errors) {
  if (errors.wrong.size() < 2) return std::nullopt;  // the message names the one element
  Names places;
  double log_chance = 0;
  for (const Axis& axis : errors.axes) {
    const auto span = find_span(axis, errors.compared);
    if (!span) continue;
    // Roughly how likely scattered errors are to fall into such a span. The first error chooses its place,
    // unless it is the tail.
    const size_t hits = errors.wrong.size() - (span->last + 1 == axis.extent ? 0 : 1);
    const double own = static_cast<double>(hits) * std::log(span->share);
    if (own > std::log(0.05)) continue;
    log_chance += own;
    places.push_back(describe_span(errors, axis, *span));
  }
  if (log_chance > std::log(1e-5)) return std::nullopt;
  return fmt::format("the errors in {}{} lie in {}", errors.expected.is_sampled() ? "the sample of " : "",
                     errors.name, join(places, " and "));
}

}  // namespace karat
