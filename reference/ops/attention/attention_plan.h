// Which rows of attention's results the references compute, and in which blocks.
#pragma once

#include "reference/ops/attention/attention_case.h"

namespace karat {

/// Of the finite ones among the first `count` vectors. Sets `has_others` if there is another.
double largest_norm(const Vectors& vectors, int64_t count, bool& has_others);

/// The largest Euclidean norms among the finite, valid vectors of one sequence and key/value head.
struct Norms {
  double q = 0, k = 0, v = 0, o = 0, dout = 0;
  /// A score may be a NaN or infinite, hidden or not, in a row whose query is finite.
  bool has_non_finite_scores = false;
  bool has_non_finite_v = false;
  /// Either of those, or any other input is not finite, or another product may overflow.
  bool has_non_finite = false;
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
  /// Over the heads in which all is finite; `has_non_finite` says whether there is another.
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
  Random random_;
  std::vector<Norms> norms_;
  Norms largest_;
  double cost_ = 0;
  int64_t run_ = 1;  ///< one position in so many is computed
};

}  // namespace karat
