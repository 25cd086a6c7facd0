// layernorm_bwd:   n = (x - mu) * rsigma     t = dy * g
//                  dx = rsigma * (t - mean t - n * mean (t * n))     the means run along a row
//                  dgamma = sum dy * n       dbeta = sum dy          the sums run down a column
// rmsnorm_bwd is the same without mu, mean t and dbeta.
//
// mu and rsigma are taken as given. dx cancels, so its bound follows the sizes of its terms.
#include <atomic>

#include "reference/ops/norm/norm_errors.h"

namespace karat {
namespace {

/// A sum of inexact terms.
struct Total {
  double value = 0;
  double bound = 0;
  double magnitude = 0;

  void add(const Estimate& term) {
    value += term.value;
    bound += term.bound;
    magnitude += term.largest();
  }
};

class Backward {
 public:
  Backward(const Case& c, const Tensors& inputs, const Model& model)
      : model_(model),
        rounding_(c, model),
        rows_(c["rows"]),
        cols_(c["cols"]),
        dy_(inputs.at("dy")),
        x_(inputs.at("x")),
        mu_(is_layernorm(c) ? &inputs.at("mu") : nullptr),
        rsigma_(inputs.at("rsigma")),
        gains_(norm_gains(c, inputs.at("gamma"), rounding_)),
        column_sum_(model.sum_of_products(dy_.dtype(), c.dtype("weight_dtype"), rows_)) {}

  /// Whether the forward pass has a result for the row.
  [[nodiscard]] bool is_valid(int64_t row) const {
    const double squares = RowMoments(x_, row).mean_square * static_cast<double>(cols_);
    return !model_.may_overflow(squares) && rsigma_[row] <= 0x1p63 &&
           !model_.may_overflow(std::abs(mu(row)) * rsigma_[row]);
  }

  void compute_dx(int64_t row, bool is_row_valid, Expectation& dx) const {
    Total sum_t;
    Total sum_tn;
    double largest_step = 0;
    double largest_x = 0;
    for (int64_t j = 0; j < cols_; ++j) {
      const Estimate t = scaled_dy(row, j);
      const Estimate tn = rounding_.product(t, normalised(row, j));
      sum_t.add(t);
      sum_tn.add(tn);
      const double x = std::abs(x_[row * cols_ + j]);
      // PyTorch multiplies dy by rsigma, or on the CPU by x, before a gain that may be small.
      const double before_gain = std::abs(dy_[row * cols_ + j]) * std::max(rsigma_[row], x);
      largest_step = std::max({largest_step, t.largest(), tn.largest(), before_gain});
      largest_x = std::max(largest_x, x);
    }
    // PyTorch forms cols * t on the GPU. On the CPU it sums t * x, and then multiplies by rsigma three times.
    const double factor =
        std::max(static_cast<double>(cols_), largest_x) * std::pow(std::max(rsigma_[row], 1.0), 3);
    const bool is_specified = is_row_valid && largest_step < rounding_.largest &&
                              !model_.may_overflow((sum_t.magnitude + sum_tn.magnitude) * factor);
    const Estimate mean_t = mu_ != nullptr ? mean_of(sum_t) : Estimate{};
    // PyTorch's CPU kernel takes mu out of the sum, as sum t * x - mu * sum t, and out of n * mean (t * n).
    // On a row with a large offset that loses as much as the forward pass's own mu may.
    const double offset = std::abs(mu(row)) * rsigma_[row];
    sum_tn.bound += 2 * rounding_.mean * offset * sum_t.magnitude;
    // PyTorch's GPU kernel forms t * x before the factor rsigma, which magnifies that product's underflow.
    sum_tn.bound += static_cast<double>(cols_) * model_.underflow() * rsigma_[row];
    const Estimate mean_tn = mean_of(sum_tn);
    const double from_offset = 2 * model_.unit() * offset * mean_tn.largest();
    for (int64_t j = 0; j < cols_; ++j) {
      const Estimate along_n = rounding_.product(normalised(row, j), mean_tn);
      Total terms;
      terms.add(scaled_dy(row, j));
      terms.add({-mean_t.value, mean_t.bound});
      terms.add({-along_n.value, along_n.bound + from_offset});
      // Two subtractions, and the factors rsigma and cols may go into each term.
      const Estimate result = rounding_.product(
          {terms.value, terms.bound + 5 * rounding_.step * terms.magnitude}, {rsigma_[row]});
      expect(dx, row * cols_ + j, result,
             is_specified && terms.magnitude * std::max(rsigma_[row], 1.0) < rounding_.largest);
    }
  }

  void compute_columns(int64_t begin, int64_t end, bool are_rows_valid, Expectation& dgamma,
                       Expectation* dbeta) const {
    struct Column {
      Total dgamma, dbeta;
      double largest_step = 0;  ///< dy times one factor of n, before the other
      bool has_only_integers = true;
    };
    std::vector<Column> columns(end - begin);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t j = begin; j < end; ++j) {
        const double dy = dy_[row * cols_ + j];
        Column& column = columns[j - begin];
        column.dgamma.add(rounding_.product({dy}, normalised(row, j)));
        // PyTorch's GPU kernel overflows in dy * (x - mu), though a small rsigma would bring that back.
        const double factor = std::max(std::abs(x_[row * cols_ + j] - mu(row)), rsigma_[row]);
        column.largest_step = std::max(column.largest_step, std::abs(dy) * factor);
        column.dbeta.add({dy});
        column.has_only_integers = column.has_only_integers && dy == std::trunc(dy);
      }
    }
    const auto expect_sum = [&](Expectation& output, int64_t j, const Total& total, bool is_exact,
                                double largest_step) {
      const double error = total.bound + column_sum_.bound * total.magnitude + column_sum_.underflow;
      expect(output, j, {total.value, is_exact ? 0 : error},
             are_rows_valid && !model_.may_overflow(total.magnitude) && !model_.may_overflow(largest_step));
    };
    for (int64_t j = begin; j < end; ++j) {
      const Column& column = columns[j - begin];
      expect_sum(dgamma, j, column.dgamma, rows_ == 0, column.largest_step);
      if (dbeta != nullptr)
        expect_sum(*dbeta, j, column.dbeta,
                   column.has_only_integers && column.dbeta.magnitude <= column_sum_.exact_limit, 0);
    }
  }

 private:
  [[nodiscard]] double mu(int64_t row) const { return mu_ != nullptr ? (*mu_)[row] : 0; }

  /// n, which a kernel may also form as x * rsigma - mu * rsigma.
  [[nodiscard]] Estimate normalised(int64_t row, int64_t j) const {
    return rounding_.product({x_[row * cols_ + j] - mu(row), 2 * rounding_.step * std::abs(mu(row))},
                             {rsigma_[row]}, 3);
  }
  [[nodiscard]] Estimate scaled_dy(int64_t row, int64_t j) const {
    return rounding_.product({dy_[row * cols_ + j]}, gains_[j]);
  }

  [[nodiscard]] Estimate mean_of(const Total& total) const {
    const auto count = static_cast<double>(cols_);
    return {total.value / count, (total.bound + (rounding_.mean + rounding_.step) * total.magnitude) / count +
                                     rounding_.underflow};
  }

  const Model& model_;
  NormRounding rounding_;
  int64_t rows_;
  int64_t cols_;
  const Tensor& dy_;
  const Tensor& x_;
  const Tensor* mu_;
  const Tensor& rsigma_;
  std::vector<Estimate> gains_;
  SumError column_sum_;
};

}  // namespace

void norm_bwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Backward backward(c, inputs, model);
  Expectation& dx = bounded_output(expected, "dx");
  std::atomic<bool> are_rows_valid = true;
  parallel_for(c["rows"], c["cols"], [&](int64_t row) {
    const bool is_valid = backward.is_valid(row);
    if (!is_valid) are_rows_valid = false;
    backward.compute_dx(row, is_valid, dx);
  });
  Expectation& dgamma = bounded_output(expected, "dgamma");
  Expectation* dbeta = is_layernorm(c) ? &bounded_output(expected, "dbeta") : nullptr;
  parallel_ranges(c["cols"], c["rows"], [&](int64_t begin, int64_t end) {
    backward.compute_columns(begin, end, are_rows_valid, dgamma, dbeta);
  });
}

}  // namespace karat
