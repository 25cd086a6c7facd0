// How rows of attention's results become expectations.
#pragma once

#include "reference/model/amax.h"
#include "reference/ops/attention/attention_case.h"

namespace karat {

/// An output whose last axis is a vector. Every element starts as exactly 0, which is what padding has to be.
class Results {
 public:
  /// Without `sampled_rows` it has every row. `scale` is that of an FP8 output.
  Results(const Model& model, Expected& expected, std::string name, Indices sampled_rows, double scale = 1);

  [[nodiscard]] Expectation& expectation() const { return output_; }
  /// Where rows of the output lie in the expectation's arrays.
  [[nodiscard]] Lines lines(const Indices& rows) const;
  void store(Estimates x, const Indices& rows);
  /// Lets those elements of the rows be a NaN or infinite, in the columns that the mask has, or in all.
  void admit_non_finite(const Indices& rows, const Mask& columns = {});
  /// No result is larger than `limit`. An FP8 output gets its amax.
  void finish(double limit);

 private:
  Expected& expected_;
  const std::string name_;
  Expectation& output_;
  const Precision f32_;
  const double scale_;
  Amax amax_;
};

/// The rows of a part that these positions of one head have.
Indices rows_of(const AttentionCase& problem, const RowMap& map, int64_t n, int64_t head, Indices positions);
/// Lets the elements be a NaN or infinite, if they are checked.
void admit_non_finite(const Lines& lines, Expectation& output, const Mask& columns = {});
/// The finite elements only have to be written.
void admit_any_value(const Lines& lines, Expectation& output);
/// One row: the columns in which one of the first `count` vectors is not finite.
Mask non_finite_columns(const Vectors& vectors, int64_t count);

}  // namespace karat
