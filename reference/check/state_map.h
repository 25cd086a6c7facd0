// The state of every element of an output, sampled or not.
#pragma once

#include <algorithm>

#include "reference/core/expected.h"

namespace karat {

/// An element outside the sample has the state of the last sampled row and column at or before it. So a
/// sample includes the first row and column of every stretch that is unspecified or untouched, and of what
/// follows it.
class StateMap {
 public:
  explicit StateMap(const Expectation& expected) : expected_(expected), cols_(expected.cols()) {
    if (!expected.is_sampled() || expected.state.empty()) return;
    for (int64_t j = 0; j < cols_; ++j) entry_of_column_.push_back(last_at(expected.sampled_cols, j));
  }

  [[nodiscard]] State operator[](int64_t position) const {
    if (entry_of_column_.empty()) return expected_.state_at(position);
    return expected_
        .state[last_at(expected_.sampled_rows, position / cols_) * std::ssize(expected_.sampled_cols) +
               entry_of_column_[position % cols_]];
  }
  [[nodiscard]] bool must_be_written(int64_t position) const {
    return karat::must_be_written((*this)[position]);
  }

 private:
  static int64_t last_at(const std::vector<int64_t>& sample, int64_t line) {
    return std::max<int64_t>(std::upper_bound(sample.begin(), sample.end(), line) - sample.begin() - 1, 0);
  }

  const Expectation& expected_;
  int64_t cols_;
  std::vector<int64_t> entry_of_column_;
};

}  // namespace karat
