// Which rows of attention's results the references compute, and how they become expectations.
#pragma once

#include "reference/ops/attention/attention_case.h"

namespace karat {

/// The largest Euclidean norms among the valid vectors of one sequence and key/value head.
struct Norms {
  double q = 0, k = 0, v = 0, o = 0, dout = 0;
  /// An input is not finite or a product may overflow, so nothing there is specified.
  bool is_spoiled = false;
};

/// Positions that are computed together, in each of these sequences and heads.
struct Block {
  Span sequences, heads;
  Indices positions;  ///< ascending; some may be padding

  /// Those below `length`.
  [[nodiscard]] Indices below(int64_t length) const;
};

class Plan {
 public:
  /// A pair costs the reference `effort` times what a matrix product's d + dvo terms would.
  Plan(const AttentionCase& problem, const Model& model, double effort);

  [[nodiscard]] bool is_sampled() const { return run_ > 1; }
  [[nodiscard]] const Norms& norms(int64_t n, int64_t kv_head) const {
    return norms_[n * problem_.hk + kv_head];
  }
  /// Over those that are not spoiled; `is_spoiled` says whether any is.
  [[nodiscard]] const Norms& largest() const { return largest_; }

  /// Blocks of the map's queries or keys. With `by_bias`, one has all sequences and heads that share a bias.
  [[nodiscard]] std::vector<Block> blocks(const RowMap& map, bool by_bias = false) const;
  /// The rows of a part that the blocks have, if the plan is sampled.
  [[nodiscard]] Indices sampled_rows(const RowMap& map, const std::vector<Block>& blocks) const;
  /// Calls `body` on each, in parallel.
  void for_each(const std::vector<Block>& blocks, const std::function<void(const Block&)>& body) const;

 private:
  [[nodiscard]] Indices positions(int64_t label, int64_t length, int64_t capacity) const;

  const AttentionCase& problem_;
  std::vector<Norms> norms_;
  Norms largest_;
  double cost_ = 0;
  int64_t run_ = 1;  ///< one position in so many is computed
};

/// The interval in which a largest magnitude lies.
class Amax {
 public:
  void add(Estimate x);
  void add(const Amax& other);
  /// If some elements were not added, `limit` bounds them.
  void store(Expectation& amax, std::optional<double> limit) const;

 private:
  double low_ = 0, value_ = 0, high_ = 0;
};

/// An output whose last axis is a vector. Every element starts as exactly 0, which is what padding has to be.
class Results {
 public:
  /// Without `sampled_rows` it has every row.
  Results(Expected& expected, std::string name, Indices sampled_rows, bool wants_noise_model);

  [[nodiscard]] Expectation& expectation() const { return output_; }
  /// Where a row starts in the expectation's arrays.
  [[nodiscard]] int64_t start_of(int64_t row) const;
  void store(int64_t row, const std::function<Noisy(int64_t col)>& element) const;
  void leave_unspecified(int64_t row) const;
  /// No result is larger than `limit`. An FP8 output gets its amax and is scaled.
  void finish(const AttentionCase& problem, const Model& model, double limit) const;

 private:
  Expected& expected_;
  std::string name_;
  Expectation& output_;
};

}  // namespace karat
