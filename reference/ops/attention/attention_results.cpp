#include "reference/ops/attention/attention_results.h"

#include "reference/ops/attention/attention_core.h"

namespace karat {

Results::Results(const Model& model, Expected& expected, std::string name, Indices sampled_rows, double scale)
    : expected_(expected), name_(std::move(name)), output_(expected.at(name_)), f32_(model), scale_(scale) {
  if (!sampled_rows.empty()) {
    std::sort(sampled_rows.begin(), sampled_rows.end());
    output_.sampled_rows = std::move(sampled_rows);
    output_.sampled_cols = index_range(0, output_.cols());
  }
  if (is_fp8(output_.dtype)) output_.overflow = Overflow::saturate;
  bounded_sum(expected, name_);
  parallel_for(output_.size(), [&](int64_t i) {
    output_.value[i] = output_.bound[i] = output_.drift[i] = output_.sigma[i] = 0;
  });
}

Lines Results::lines(const Indices& rows) const {
  const Indices& sample = output_.sampled_rows;
  Lines lines = {rows, output_.cols()};
  for (int64_t& row : lines.starts)
    row = (sample.empty() ? row : std::lower_bound(sample.begin(), sample.end(), row) - sample.begin()) *
          lines.length;
  return lines;
}

void Results::store(Estimates x, const Indices& rows) {
  if (is_fp8(output_.dtype)) x = scaled_to_fp8(std::move(x), scale_, f32_, amax_);
  karat::store(x, lines(rows), output_);
}

void Results::admit_non_finite(const Indices& rows, const Mask& columns) {
  karat::admit_non_finite(lines(rows), output_, columns);
  amax_.leave_unspecified();
}

void Results::finish(double limit) {
  if (output_.is_sampled()) output_.magnitude_limit = limit * scale_;
  if (is_fp8(output_.dtype))
    amax_.store(expected_.at(name_ + "_amax"), output_.is_sampled() ? std::optional(limit) : std::nullopt);
}

Indices rows_of(const AttentionCase& problem, const RowMap& map, int64_t n, int64_t head, Indices positions) {
  const int64_t first_slot = problem.tokens(map, n).first_slot;
  for (int64_t& position : positions) position = map.row(n, first_slot + position, head);
  return positions;
}

void admit_non_finite(const Lines& lines, Expectation& output, const Mask& columns) {
  lines.for_each([&](int64_t i, int64_t at) {
    if (output.state[at] == State::checked && (columns.size() == 0 || columns(i % lines.length)))
      output.state[at] = State::checked_if_finite;
  });
}

void admit_any_value(const Lines& lines, Expectation& output) {
  lines.for_each([&](int64_t, int64_t at) {
    if (output.state[at] == State::checked && std::isfinite(output.value[at]))
      output.state[at] = State::written;
  });
}

Mask non_finite_columns(const Vectors& vectors, int64_t count) {
  Mask columns = Mask::Zero(1, vectors.width);
  for_each_tile({0, count}, [&](const Indices& some) {
    columns = columns || !load_values(vectors, some).isFinite().colwise().all();
  });
  return columns;
}

}  // namespace karat
