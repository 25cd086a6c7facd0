// The two kinds of product in attention, a tile at a time and with their error models: dot products of stored
// vectors, and sums of stored vectors under weights that a kernel computes and then rounds.
#pragma once

#include <functional>
#include <vector>

#include "reference/ops/estimate.h"

namespace karat {

using Indices = std::vector<int64_t>;

/// Where vectors of one width come from.
struct Vectors {
  DType dtype = DType::f32;  ///< what a kernel multiplies them as
  int64_t width = 0;
  /// Writes the stored values of one vector, and returns the factor that makes them real values.
  std::function<double(int64_t index, double* values)> read;

  /// Vector i is the scalars of `tensor` from start + i * step on.
  static Vectors in(const Tensor& tensor, int64_t start, int64_t step, int64_t width, double factor = 1);
};

/// Some of those vectors, row-major.
struct Panel {
  DType dtype = DType::f32;
  int64_t width = 0;
  Indices indices;
  Array<double> values;
  Array<double> sizes;   ///< what each value counts as in a bound
  Array<double> totals;  ///< the sum of each vector's sizes

  void load_values(const Vectors& vectors, const Indices& wanted) { load(vectors, wanted, false); }
  void load(const Vectors& vectors, const Indices& wanted, bool with_sizes = true);
  [[nodiscard]] int64_t count() const { return std::ssize(indices); }
};

/// Copies a row-major [rows, cols] matrix as [cols, rows].
void transpose(const Array<double>& matrix, int64_t rows, int64_t cols, Array<double>& transposed);

/// What an unfused kernel keeps its steps in, which is never 8 bits wide.
inline DType step_dtype(DType dtype) { return format_of(dtype).bits <= 8 ? DType::bf16 : dtype; }

/// Dot products. A bound is infinite where a kernel's sum may overflow.
struct Dots {
  Array<double> value, bound;

  /// Every vector of `a` with every vector of `b`, row-major; without a model, the values alone.
  void compute(const Panel& a, const Panel& b, const Model* model);
  /// Each vector of `a` with the one of `b` in the same place.
  void compute_paired(const Panel& a, const Panel& b, const Model& model);
};

/// An estimate with its noise model.
struct Noisy : Estimate {
  double drift = 0;
  double sigma = 0;

  [[nodiscard]] Noisy times(double factor) const;
  /// `expected` is bounded and has states.
  void store(Expectation& expected, int64_t i) const;
};

/// How a kernel may round its weights before it multiplies by them.
struct Narrowing {
  DType dtype = DType::f32;
  /// It rounds weight * s, for some s between these two.
  double least_scale = 1;
  double most_scale = 1;
};

struct SumRules {
  Narrowing weights;
  DType result = DType::f32;
  bool wants_noise_model = false;
};

/// sums[r] = sum over c of weight(r, c) * x[c]. For each tile of x: start, set the weights that count, add.
class WeightedSums {
 public:
  /// Row r has at most terms[r] weights.
  WeightedSums(const Indices& terms, const Vectors& x, const SumRules& rules, const Model& model);

  void start(int64_t cols);
  /// Weights that are `alike`, here or across rows, may all be rounded in the same direction.
  void set(int64_t row, int64_t col, Estimate weight, bool is_alike = false);
  void add(const Panel& x);

  [[nodiscard]] bool has_weights(int64_t row) const { return rows_[row].has_weights; }
  /// A kernel may hold the sum `headroom` times as large until it is complete.
  [[nodiscard]] Noisy result(int64_t row, int64_t col, double headroom) const;

 private:
  struct Row {
    SumError sum;
    double total = 0;  ///< of the weights' magnitudes and errors
    double squares = 0;
    double alike_squares = 0;
    bool has_weights = false;
    bool may_overflow = false;
  };

  const Model& model_;
  int64_t width_;
  bool wants_noise_model_;
  bool saturates_;
  double unit_, underflow_, largest_, least_scale_;
  double largest_x_ = 0;
  int64_t cols_ = 0;
  std::vector<Row> rows_;
  /// Value, bound and variance: of each weight of the tile, and of each sum.
  std::array<Array<double>, 3> weights_, sums_;
  Array<double> transposed_, product_;
};

}  // namespace karat
