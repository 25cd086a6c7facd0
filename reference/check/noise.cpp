#include "reference/check/noise.h"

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

}  // namespace

Noise measure_noise(const Expectation& expected, const Tensor& actual) {
  if (expected.sigma.empty()) return {};
  const Format& format = format_of(scalar_dtype(expected.dtype));
  const int64_t cols = expected.is_sampled() ? std::ssize(expected.sampled_cols) : expected.cols();
  std::vector<double> row_rms(expected.size() / cols);
  std::vector<double> row_mean(row_rms.size());
  parallel_for(std::ssize(row_rms), cols, [&](int64_t row) {
    double sum = 0;
    double squares = 0;
    double count = 0;
    for (int64_t i = row * cols; i < (row + 1) * cols; ++i) {
      const double value = expected.value[i];
      const double got = actual[expected.position(i)];
      if (expected.state_at(i) != State::checked || !(expected.sigma[i] > 0) ||
          !(std::abs(value) < format.largest) || !std::isfinite(got)) {
        continue;
      }
      const double z =
          std::max(rounding_gap(format, value, got) - expected.drift[i], 0.0) / expected.sigma[i];
      sum += (got > value) == (value > 0) ? z : -z;
      squares += z * z;
      ++count;
    }
    row_rms[row] = count > 0 ? std::sqrt(squares / count) : kNaN;
    row_mean[row] = count > 0 ? sum / count : kNaN;
  });
  const Average rms = average_over_rows(std::move(row_rms));
  const Average mean = average_over_rows(std::move(row_mean));
  return {
      .rms = rms.value, .rms_limit = 1 + rms.margin, .mean = mean.value, .mean_limit = 0.25 + mean.margin};
}

}  // namespace karat
