// Softmax attention of a block of queries over one key/value sequence, in fp64 with its error model:
//
//   S[i,j] = cap(scale * q[i].k[j]) + bias[i,j]      lse[i] = ln sum_j exp(S[i,j])
//   P[i,j] = exp(S[i,j] - lse[i])                    o[i]   = sum_j P[i,j] * M[i,j] * v[j]
//
// The model is a kernel that keeps S in f32, rounds P * M to a narrow dtype, and sums in f32 or on tensor
// cores, in any order. Keys are visited a tile at a time, so memory does not grow with their number. Nothing
// here knows an op's attributes or layouts. `attend` is the whole forward pass; the parts serve a backward.
#pragma once

#include "reference/ops/attention/weighted_sums.h"

namespace karat {

/// [begin, end)
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  [[nodiscard]] bool contains(int64_t i) const { return i >= begin && i < end; }
};

/// The least span that holds `span_of(i)` for every index.
Span cover(const Indices& indices, const std::function<Span(int64_t)>& span_of);
/// Calls `body` on consecutive runs of the span, each short enough for a tile.
void for_each_tile(Span span, const std::function<void(const Indices&)>& body);

struct Attention {
  /// Writes one number for each of `keys`, given the query.
  using PerPair = std::function<void(int64_t query, const Indices& keys, double* numbers)>;

  Vectors q, k, v;
  /// The keys that a query may see. No other key is read, unless it lies between two of these spans.
  std::function<Span(int64_t query)> keys_of;
  double scale = 1;
  double soft_cap = 0;  ///< if above 0, cap(z) = soft_cap * tanh(z / soft_cap)
  PerPair bias;         ///< optional; -infinity hides a pair
  PerPair dropout;      ///< optional: M
};

/// One block of queries. It runs on the calling thread, and is most efficient with about kBlockRows of them.
struct Attended {
  std::vector<Noisy> o;        ///< [queries, v.width]; exactly 0 for a query that sees no key
  std::vector<Estimate> lse;   ///< -infinity for such a query
  std::vector<Estimate> peak;  ///< the largest P
};

inline constexpr int64_t kBlockRows = 64;

/// A query's results are unspecified if it meets a NaN or an infinity, if an f32 intermediate may overflow,
/// or if the scores that matter are uncertain by more than 1.
Attended attend(const Attention& attention, const Indices& queries, const SumRules& rules,
                const Model& model);

/// S for a panel of queries and one of keys, row-major. Hidden pairs are -infinity.
class Scores {
 public:
  /// Without a model there are no bounds, and the panels need no sizes.
  Scores(const Attention& attention, const Model* model);

  void compute(const Panel& q, const Panel& k);
  [[nodiscard]] double operator[](int64_t pair) const { return dots_.value[pair]; }
  /// P of a visible pair. The kernel subtracts some number no larger than `offset_size` from the score.
  [[nodiscard]] Estimate probability(int64_t pair, double lse, double offset_size) const;

 private:
  const Attention& attention_;
  const Model* model_;
  Dots dots_;
  std::vector<double> bias_;
  double score_unit_ = 0;
  double exp_error_ = 0;
  double exp_underflow_ = 0;
};

/// The values alone, by the online softmax. Each call adds the keys that its queries see to rows 0, 1, ...
class RunningSoftmax {
 public:
  /// With a width of 0, v is not read.
  RunningSoftmax(int64_t rows, int64_t width);

  void add(const Attention& attention, const Indices& queries);
  [[nodiscard]] double max(int64_t row) const { return max_[row]; }
  [[nodiscard]] double lse(int64_t row) const { return max_[row] + std::log(sum_[row]); }
  [[nodiscard]] double o(int64_t row, int64_t col) const {
    return sum_[row] == 0 ? 0 : o_[row * width_ + col] / sum_[row];
  }

 private:
  int64_t width_;
  std::vector<double> max_, sum_, o_;
};

/// The scores of one row. Where they hardly differ, every P is rounded the same way, which is not noise.
class Spread {
 public:
  void add(double score) {
    count_ += 1;
    sum_ += score;
    squares_ += score * score;
  }
  [[nodiscard]] bool is_wide() const { return count_ * squares_ - sum_ * sum_ > 0.25 * count_ * count_; }

 private:
  double count_ = 0, sum_ = 0, squares_ = 0;
};

}  // namespace karat
