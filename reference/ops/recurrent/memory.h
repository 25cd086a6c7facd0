// The state of one sequence and head of linear_recurrence, with its error.
//
// A running bound for each element would grow without limit. The columns are independent, and a step maps a
// column's error through (I - beta k k^T) diag(decay), whose norm is known. So the worst case is on each
// column's 2-norm, and so is the drift: the errors of the decays and of the f32 state itself.
//
// All other errors are roundings of what a token reads or writes, and average out. They enter along that
// token's key. A column carries their total variance, and the head keeps track of the directions it lies in.
// No credit is taken for what the delta rule erases, since a kernel that takes many tokens at once does not
// erase its own errors until later.
#pragma once

#include "reference/model/sums.h"

namespace karat::recurrence {

using Column = Eigen::ArrayXd;

/// A row of Estimates as a column. One element is repeated.
struct Vector {
  Column value, bound;

  void load(const Estimates& x, int64_t row, int64_t length);
};

struct Token {
  Vector q, k, decay;
  double beta, beta_bound;
  Column v;
};

/// Unspecified where the bound is not finite.
struct Estimate {
  double value, bound, drift, variance;
};

/// How a column's variance is shared among the directions of the keys.
class Directions {
 public:
  explicit Directions(int64_t dk);

  /// Returns what is left of a column's variance.
  double decay(const Column& decays);
  void add(const Column& key, double variance);
  /// The share of it that a product with `query` has.
  [[nodiscard]] double share_along(const Column& query) const;
  [[nodiscard]] double share_of(int64_t channel) const;

 private:
  static constexpr int kSamples = 8;

  Column diagonal_;  ///< of the covariance, which itself would take dk^2 steps for each token
  double total_ = 0;
  Eigen::Array<double, Eigen::Dynamic, kSamples> samples_;  ///< the keys, summed with random signs
  uint64_t tokens_ = 0;
};

class Memory {
 public:
  struct Rules {
    const Precision& precision;
    bool is_delta;
    double scale, skip;
  };

  /// `initial` is [dk, dv].
  Memory(const Rules& rules, Doubles initial);

  /// Takes a token in, and returns its output.
  const std::vector<Estimate>& step(const Token& token);
  [[nodiscard]] Estimate element(int64_t channel, int64_t column) const;
  [[nodiscard]] bool is_specified(int64_t column) const { return errors_[column].bound < kInfinity; }

 private:
  struct Error {
    double bound = 0, drift = 0;  ///< in the 2-norm
    double variance = 0;          ///< of all its elements together
    double newest = 0;            ///< what the last token added to that, over its key's squared length
    double recent = 0;            ///< the sum of the squares of what the last chunk of tokens wrote
    double norm = 0;              ///< of the column itself
    double peak = 0;              ///< the largest sum of sizes that the column has had
  };
  /// Sums down each column, for the terms x[c] * S[c, j] of a product with x.
  struct Sums {
    Column terms, sizes, squares, bounds;
    Column state_squares, state_sizes;

    explicit Sums(int64_t dv);
  };

  void decay_and_recall(const Token& token);
  void find_written(const Token& token);
  void write_and_read(const Token& token);
  void find_output(const Token& token);
  /// Of a term that has been through `x`, relative to its square.
  [[nodiscard]] double relative_variance(const Vector& x) const;

  Rules rules_;
  SumError dot_;
  double unit_, underflow_;  ///< of a step that may be narrowed
  double sum_underflow_;
  Doubles s_;
  std::vector<Error> errors_;
  Directions directions_;
  Sums sums_;
  Column written_;
  std::vector<Estimate> output_;
  /// A kernel that takes a chunk of tokens subtracts running sums of g, which are about so large.
  double log_decays_ = 0;
  double key_variance_ = 0;
};

}  // namespace karat::recurrence
