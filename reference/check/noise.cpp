#include "reference/check/noise.h"

#include <fmt/format.h>

#include <mutex>
#include <numeric>

#include "reference/check/compare.h"
#include "reference/core/op.h"

namespace karat {
namespace {

/// The average of one statistic over rows, and how far chance may move it. Errors within a row are
/// correlated, so it is the number of rows, not of elements, that narrows the margin.
struct Average {
  double value;
  double margin;
};

Average average_over_rows(std::vector<double> rows) {
  std::erase_if(rows, [](double x) { return std::isnan(x); });
  if (rows.empty()) return {.value = 0, .margin = 1};
  const auto n = static_cast<double>(rows.size());
  const double mean = std::accumulate(rows.begin(), rows.end(), 0.0) / n;
  double squares = 0;
  for (const double x : rows) squares += (x - mean) * (x - mean);
  const double spread = n < 32 ? 1 : std::min(std::sqrt(squares / (n - 1)), 1.0);
  return {.value = mean, .margin = 6 * spread / std::sqrt(n)};
}

/// No part fails with an RMS below this.
constexpr double kLeastLimit = 1.5;

/// The RMS that normal draws exceed less than once in e^20 times, if the squares of their weights add up to
/// `squares`, the largest is `largest` and all add up to 1. Laurent and Massart (2000), lemma 1.
double chance_rms(double squares, double largest) {
  constexpr double kLogOdds = 20;
  return std::max(std::sqrt(1 + 2 * std::sqrt(kLogOdds * squares) + 2 * kLogOdds * largest), kLeastLimit);
}

/// Elements whose terms are the same, or in proportion, have the same z and the same value over sigma. So the
/// clearly distinct sizes of that ratio are at most as many as the independent draws.
double count_distinct(std::vector<double> ratios) {
  std::sort(ratios.begin(), ratios.end());
  const double squares = std::transform_reduce(ratios.begin(), ratios.end(), ratios.begin(), 0.0);
  const double width = 0.04 * std::sqrt(squares / static_cast<double>(ratios.size()));
  double count = 0;
  double covered = -1;
  for (const double ratio : ratios) {
    if (ratio <= covered) continue;
    covered = ratio + width;
    ++count;
  }
  return count;
}

/// The z of one part, weighted toward the elements in which no drift can hide an error.
struct PartSums {
  double weights = 0, weight_squares = 0, largest_weight = 0, squares = 0;

  void add(double z, double drift_over_sigma) {
    const double root = 1 / (1 + std::min(drift_over_sigma * drift_over_sigma, 0x1p60));
    const double weight = root * root;
    weights += weight;
    weight_squares += weight * weight;
    largest_weight = std::max(largest_weight, weight);
    squares += weight * z * z;
  }
  [[nodiscard]] double rms() const { return weights > 0 ? std::sqrt(squares / weights) : 0; }
  [[nodiscard]] double limit() const {
    return chance_rms(weight_squares / weights / weights, largest_weight / weights);
  }
};

std::string describe_part(const Shape& index, const Shape& extents, const Shape& shape) {
  Names ranges;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t first = index[axis] * extents[axis];
    const int64_t end = std::min(first + extents[axis], shape[axis]);
    ranges.push_back(end == first + 1             ? std::to_string(first)
                     : end - first == shape[axis] ? ":"
                                                  : fmt::format("{}:{}", first, end));
  }
  return fmt::format("[{}]", join(ranges, ","));
}

}  // namespace

NoisePolicy noise_policy(const Case& c) {
  NoisePolicy policy = NoisePolicy::enforce;
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output() || is_integer(spec.dtype)) continue;
    const std::string& name = c.values_of(spec.name).name;
    if (name == kGivenValues || c.options_of(spec.name).data) {
      policy = NoisePolicy::warn;
    } else if (name != "normal" && name != "outliers") {
      return NoisePolicy::off;
    }
  }
  return policy;
}

Deviations::Deviations(const Expectation& expected, const Tensor& actual, double extra_ulps)
    : expected_(expected), shape_(expected.shape), z_(expected.sigma.size()) {
  if (expected.is_sampled()) shape_ = {std::ssize(expected.sampled_rows), std::ssize(expected.sampled_cols)};
  if (shape_.empty()) shape_ = {1};
  if (!expected.is_sampled()) shape_.back() = expected.cols();
  const Format& format = format_of(scalar_dtype(expected.dtype));
  std::mutex mutex;
  parallel_ranges(std::ssize(z_), 1, [&](int64_t begin, int64_t end) {
    double largest = 0;
    for (int64_t i = begin; i < end; ++i) {
      z_[i] = NAN;
      const double value = expected.value[i];
      if (!(expected.sigma[i] > 0) || expected.state_at(i) != State::checked ||
          !(std::abs(value) < format.largest))
        continue;
      const double got = actual[expected.position(i)];
      if (!std::isfinite(got)) continue;
      const double excused = expected.drift[i] + extra_ulps * ulp(format, value);
      const double z = std::max(rounding_gap(format, value, got) - excused, 0.0) / expected.sigma[i];
      z_[i] = static_cast<float>((got > value) == (value > 0) ? z : -z);
      largest = std::max(largest, z);
    }
    const std::scoped_lock lock(mutex);
    largest_ = std::max(largest_, largest);
  });
}

Noise Deviations::whole() const {
  if (z_.empty()) return {};
  struct Row {
    double values = 0;  ///< rows that repeat one another count once
    double rms = kNaN, mean = kNaN;
  };
  const int64_t cols = shape_.back();
  std::vector<Row> rows(z_.size() / cols);
  parallel_for(std::ssize(rows), cols, [&](int64_t row) {
    double values = 0, sum = 0, squares = 0, count = 0;
    for (int64_t i = row * cols; i < (row + 1) * cols; ++i) {
      if (std::isnan(z_[i])) continue;
      values += expected_.value[i] + expected_.sigma[i];
      sum += z_[i];
      squares += static_cast<double>(z_[i]) * z_[i];
      ++count;
    }
    if (count > 0) rows[row] = {values, std::sqrt(squares / count), sum / count};
  });
  std::ranges::stable_sort(rows, {}, &Row::values);
  std::vector<double> row_rms, row_mean;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i > 0 && rows[i].values == rows[i - 1].values && rows[i].rms == rows[i - 1].rms) continue;
    row_rms.push_back(rows[i].rms);
    row_mean.push_back(rows[i].mean);
  }
  const Average rms = average_over_rows(std::move(row_rms));
  const Average mean = average_over_rows(std::move(row_mean));
  return {
      .rms = rms.value, .rms_limit = 1 + rms.margin, .mean = mean.value, .mean_limit = 0.25 + mean.margin};
}

std::optional<NoisyPart> Deviations::noisy_part() const {
  if (largest_ <= kLeastLimit) return std::nullopt;
  const size_t last = shape_.size() - 1;
  std::vector<Shape> kinds;
  const auto add = [&](Shape extents) {
    for (size_t axis = 0; axis <= last; ++axis) extents[axis] = std::min(extents[axis], shape_[axis]);
    if (std::find(kinds.begin(), kinds.end(), extents) == kinds.end()) kinds.push_back(std::move(extents));
  };
  // Tiles across the last axis and any other. A tile of 16 x 16, wherever it lies, holds one of 8 x 8.
  for (const int64_t side : {8, 16}) {
    for (size_t axis = 0; axis <= last; ++axis) {
      Shape tile(shape_.size(), 1);
      tile[axis] = tile[last] = side;
      if (axis == last ? count_elements(shape_) == shape_[last] : shape_[axis] > 1) add(tile);
    }
  }
  Shape row(shape_.size(), 1);
  row[last] = shape_[last];
  add(row);
  for (size_t axis = 0; axis <= last; ++axis) {  // a sequence, a head, a column
    Shape slice = shape_;
    slice[axis] = 1;
    if (last > 0) add(slice);
  }
  add(shape_);
  for (const Shape& extents : kinds) {
    if (auto part = noisy_part(extents)) return part;
  }
  return std::nullopt;
}

std::optional<NoisyPart> Deviations::noisy_part(const Shape& extents) const {
  const size_t last = shape_.size() - 1;
  Shape counts;
  for (size_t axis = 0; axis <= last; ++axis) counts.push_back(ceil_div(shape_[axis], extents[axis]));
  const Shape steps = dense_strides(counts);
  const auto for_each_entry = [&](const auto& visit) {
    Shape index(last);
    for (int64_t start = 0; start < std::ssize(z_); start += shape_[last]) {
      int64_t part = 0;
      for (size_t axis = 0; axis < last; ++axis) part += index[axis] / extents[axis] * steps[axis];
      for (int64_t first = 0; first < shape_[last]; first += extents[last], ++part) {
        for (int64_t i = start + first; i < start + std::min(first + extents[last], shape_[last]); ++i) {
          if (!std::isnan(z_[i])) visit(part, i);
        }
      }
      for (size_t axis = last; axis-- > 0; index[axis] = 0) {
        if (++index[axis] < shape_[axis]) break;
      }
    }
  };
  std::vector<PartSums> parts(count_elements(counts));
  for_each_entry(
      [&](int64_t part, int64_t i) { parts[part].add(z_[i], expected_.drift[i] / expected_.sigma[i]); });

  std::map<int64_t, std::vector<double>> suspects;
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    if (parts[part].rms() > kLeastLimit && parts[part].rms() > parts[part].limit()) suspects[part];
  }
  if (suspects.empty()) return std::nullopt;
  for_each_entry([&](int64_t part, int64_t i) {
    if (const auto found = suspects.find(part); found != suspects.end())
      found->second.push_back(std::abs(expected_.value[i]) / expected_.sigma[i]);
  });
  // The elements of a row may all share one draw, as when the errors of its weights meet an offset in the
  // other operand, and so may those of a column. Only a vector's sums have nothing in common.
  const auto lines = static_cast<double>(std::min(count_elements(extents) / extents[last], extents[last]));
  const double most_draws = last == 0 ? kInfinity : 2 * lines - 0.5;
  std::optional<NoisyPart> worst;
  for (auto& [part, ratios] : suspects) {
    const double share = 1 / std::min(count_distinct(std::move(ratios)), most_draws);
    const double rms = parts[part].rms();
    const double limit = std::max(parts[part].limit(), chance_rms(share, share));
    if (rms / limit > (worst ? worst->rms / worst->rms_limit : 1))
      worst = {describe_part(unravel(part, counts), extents, shape_) +
                   (expected_.is_sampled() ? " of the sample" : ""),
               rms, limit};
  }
  return worst;
}

}  // namespace karat
