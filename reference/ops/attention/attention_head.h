// One head of attention, apart from any op's attributes and layouts:
//
//   S[i,j] = cap(scale * q[i].k[j]) - slope * |position[i] - j| + bias[i,j]
//   lse[i] = ln (sum_j exp(S[i,j]) + exp(sink))
//   P[i,j] = exp(S[i,j] - lse[i])                    o[i] = sum_j P[i,j] * M[i,j] * v[j]
//
// Keys are visited a tile at a time, so memory does not grow with their number.
#pragma once

#include <functional>

#include "reference/core/tensor.h"

namespace karat {

/// A block of about so many queries is the most efficient.
inline constexpr int64_t kBlockRows = 64;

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

/// Where vectors of one width come from.
struct Vectors {
  DType dtype = DType::f32;  ///< what a kernel multiplies them as
  int64_t width = 0;
  /// Writes the stored values of one vector, and returns the factor that makes them real values.
  std::function<double(int64_t index, double* values)> read;

  /// Vector i is the scalars of `tensor` from start + i * step on.
  static Vectors in(const Tensor& tensor, int64_t start, int64_t step, int64_t width, double factor = 1);
};

/// A query's ALiBi.
struct Alibi {
  double slope;
  int64_t position;
  /// A kernel may move all scores of the row by the slope times so many keys, which changes only lse.
  int64_t freedom = 0;
};

struct Attention {
  /// Writes one number for each of `keys`, given the query.
  using PerPair = std::function<void(int64_t query, const Indices& keys, double* numbers)>;

  Vectors q, k, v;
  /// The keys that a query may see. No other key is read, unless it lies between two of these spans.
  std::function<Span(int64_t query)> keys_of;
  double scale = 1;
  double soft_cap = 0;                        ///< if above 0, cap(z) = soft_cap * tanh(z / soft_cap)
  PerPair bias;                               ///< optional; -infinity hides a pair
  PerPair dropout;                            ///< optional: M
  std::function<Alibi(int64_t query)> alibi;  ///< optional
  std::function<double(int64_t query)> sink;  ///< optional; -infinity is none
};

/// How a kernel may round its weights before it multiplies by them.
struct Narrowing {
  DType dtype = DType::f32;
  /// It rounds weight * s, for some s between these two.
  double least_scale = 1;
  double most_scale = 1;
};

/// The values alone, by the online softmax. Each call adds the keys that its queries see to rows 0, 1, ...
class RunningSoftmax {
 public:
  /// With a width of 0, v is not read.
  RunningSoftmax(int64_t rows, int64_t width);

  void add(const Attention& attention, const Indices& queries);
  /// The largest score; the sink is none.
  [[nodiscard]] double max(int64_t row) const { return max_[row]; }
  [[nodiscard]] double sink(int64_t row) const { return sink_[row]; }
  [[nodiscard]] double lse(int64_t row) const;
  [[nodiscard]] double o(int64_t row, int64_t col) const {
    if (sum_[row] == 0) return 0;
    return o_[row * width_ + col] / (sum_[row] + std::exp(sink_[row] - max_[row]));
  }

 private:
  int64_t width_;
  std::vector<double> max_, sum_, sink_, o_;
};

}  // namespace karat
