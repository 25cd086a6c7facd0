// The steps of attention_head.h in the error arithmetic. `attend` is the whole forward pass; the parts serve
// a backward.
//
// The model is a kernel that keeps S in f32, rounds P * M to a narrow dtype, and sums in f32 or on tensor
// cores, in any order.
#pragma once

#include "reference/model/sums.h"
#include "reference/ops/attention/attention_head.h"

namespace karat {

/// What an unfused kernel keeps its steps in, which is never 8 bits wide.
inline DType step_dtype(DType dtype) { return format_of(dtype).bits <= 8 ? DType::bf16 : dtype; }

/// One vector to a row.
Panel load_panel(const Vectors& vectors, const Indices& wanted);
Doubles load_values(const Vectors& vectors, const Indices& wanted);

/// Some queries with some keys.
struct Pairs {
  Pairs(const Attention& attention, const Indices& queries, const Indices& keys);

  Mask hidden;
  Doubles bias, alibi;  ///< 0 where hidden; empty if the head has none
  Doubles alibi_sizes;  ///< what a kernel may add in place of `alibi`, at most
};

/// M
Doubles dropout_factors(const Attention& attention, const Indices& queries, const Indices& keys);

/// How a kernel takes dot products of stored vectors.
ProductRules dot_rules(const Model& model, const Panel& a, const Panel& b);
/// Every vector of `a` with every vector of `b`.
Estimates dots(const Precision& precision, const Panel& a, const Panel& b);

/// P, which is exactly 0 where hidden. `lse` is one column. With a cap, `cap_slopes` gets its derivative.
Estimates probabilities(const Attention& attention, const Pairs& pairs, const Panel& q, const Panel& k,
                        const Estimates& lse, Estimates* cap_slopes = nullptr);

/// Unfused code rounds the lse that it subtracts, which scales all that is in proportion to that row of P.
Estimates with_rounded_lse(Estimates x, const Estimates& lse);

/// Sums of stored vectors under weights that a kernel computes and then rounds, a tile of them at a time.
class WeightedSums {
 public:
  /// Row r has at most terms[r] weights.
  WeightedSums(const Precision& precision, const Indices& terms, const Vectors& x, const Narrowing& narrowing,
               DType result);

  /// `weights` has a column for each vector of `x`.
  void add(const Estimates& weights, const Panel& x);
  /// A kernel may hold the sums of row r `headroom[r]` times as large until they are complete.
  [[nodiscard]] Estimates result(const Eigen::ArrayXd& headroom) const;
  [[nodiscard]] std::vector<Regularity> regularity() const { return sums_.left_regularity(); }

 private:
  [[nodiscard]] Estimates narrowed(Estimates weights) const;

  const Model& model_;
  const Narrowing narrowing_;
  const ProductRules rules_;
  ProductSum sums_;
  Eigen::ArrayXd totals_;  ///< of each row's weights
  Doubles largest_x_;      ///< of each column
};

/// The results of a block of queries, one to a row.
struct Attended {
  Estimates o;     ///< exactly 0 for a query that sees no key
  Estimates lse;   ///< the sink, or -infinity, for such a query
  Estimates peak;  ///< the largest P
  Mask sees_no_key;
};

/// It runs on the calling thread. A result is unspecified if it depends on a NaN or an infinity, if an f32
/// intermediate may overflow, or if the scores that matter are uncertain by more than 1.
Attended attend(const Precision& precision, const Attention& attention, const Indices& queries,
                const Narrowing& narrowing, DType result);

}  // namespace karat
