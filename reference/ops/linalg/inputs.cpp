// The value classes of whole matrices.
#include "reference/ops/linalg/batch.h"
#include "reference/ops/linalg/linalg.h"

namespace karat::linalg {
namespace {

/// Turns one matrix of normal values into one of a class. It uses no libm, like every value class.
class Shaper {
 public:
  Shaper(Matrix<Complex>& a, const Random& random, DType dtype, int largest_exponent)
      : a_(a),
        steps_(std::min(a.rows(), a.cols())),
        random_(random),
        mantissa_bits_(format_of(dtype).mantissa_bits),
        range_(largest_exponent) {}

  void shape(const std::string& name) {
    if (name == "singular") return singular();
    if (name == "rank_deficient") return rank_deficient();
    if (name == "ill_conditioned") return ill_conditioned();
    if (name == "permutation") return permutation();
    if (name == "badly_scaled") return badly_scaled();
    if (name == "triangular") return triangular();
    dominant();
  }

 private:
  /// One column of zeros, and now and then more, or all.
  void singular() {
    const int64_t sure = random_.below(0, steps_);
    const int64_t spacing = std::array{1, 3, 3, 1000, 1000, 1000}[random_.below(1, 6)];
    for (int64_t j = 0; j < a_.cols(); ++j) {
      if (j == sure || random_.below(2 + j, spacing) == 0) a_.col(j).setZero();
    }
  }

  /// Small integers, each row a sum of two of the first few, so that the rank is exact in any dtype.
  void rank_deficient() {
    const int64_t rank = 1 + random_.below(0, std::max<int64_t>(steps_ - 1, 1));
    const auto small = [](double x) { return static_cast<double>(static_cast<int>(2 * x)); };
    a_.topRows(rank) =
        a_.topRows(rank).unaryExpr([&](Complex x) { return Complex(small(x.real()), small(x.imag())); });
    for (int64_t i = rank; i < a_.rows(); ++i)
      a_.row(i) = a_.row(random_.below(2 * i, rank)) + a_.row(random_.below(2 * i + 1, rank));
    shuffle_rows();
  }

  /// Each column differs from the one before by less and less, down to a few ulps.
  void ill_conditioned() {
    for (int64_t j = 1; j < a_.cols(); ++j) {
      const auto depth = static_cast<int>((mantissa_bits_ - 3) * std::min(j + 1, steps_) / steps_);
      a_.col(j) = a_.col(j - 1) + a_.col(j) * power_of_two(-depth);
    }
  }

  void permutation() {
    a_.setIdentity();
    shuffle_rows();
  }

  /// Rows, columns and the whole matrix each have a scale of their own.
  void badly_scaled() {
    const auto exponent = [&](int64_t draw) {
      return static_cast<int>(random_.below(draw, 2 * int64_t{range_ / 3} + 1)) - range_ / 3;
    };
    for (int64_t j = 0; j < a_.cols(); ++j) {
      for (int64_t i = 0; i < a_.rows(); ++i)
        a_(i, j) *= power_of_two(exponent(0) + exponent(2 * i + 1) + exponent(2 * j + 2));
    }
  }

  void triangular() { a_.triangularView<Eigen::StrictlyLower>().setZero(); }

  /// One element of each column is far above the rest, so every pivot is beyond doubt.
  void dominant() {
    const auto size = static_cast<double>(4 * steps_ + 8);
    for (int64_t j = 0; j < steps_; ++j) a_(j, j) += random_.below(j, 2) == 0 ? size : -size;
    shuffle_rows();
  }

  void shuffle_rows() {
    const Random order = random_.fork("order");
    for (int64_t i = 1; i < a_.rows(); ++i) a_.row(i).swap(a_.row(order.below(i, i + 1)));
  }

  Matrix<Complex>& a_;
  int64_t steps_;
  Random random_;
  int mantissa_bits_;
  int range_;
};

}  // namespace

/// A class of whole matrices takes the first of a batch and about half of the others; the rest are normal. So
/// does `special`, since a NaN in an early column leaves most of a matrix unspecified.
void make_matrices(Tensor& tensor, const InputContext& context) {
  // Squares overflow and underflow here, but factors and their round-off do not.
  const int range = scalar_dtype(tensor.dtype()) == DType::f32 ? 96 : 900;
  fill_from_class(tensor, context, {.tiny_exponent = -range, .huge_exponent = range});
  const std::string& name = context.values.name;
  if (tensor.size() == 0 || (!context.values.is_special() && !contains(kMatrixClasses, name))) return;

  const Batch batch(context.c);
  const int64_t parts = is_complex(tensor.dtype()) ? 2 : 1;
  const int64_t size = batch.m * batch.n * parts;
  const Random choices = context.random.fork("matrices");
  parallel_for(batch.count, size, [&](int64_t b) {
    const bool is_chosen = b == 0 || choices.below(b, 2) == 0;
    if (context.values.is_special()) {
      for (int64_t i = b * size; !is_chosen && i < (b + 1) * size; ++i)
        tensor.set(i, context.random.normal(i));
    } else if (is_chosen) {
      Matrix<Complex> a = batch.matrix<Complex>(tensor, b);
      Shaper(a, choices.fork(b), tensor.dtype(), range).shape(name);
      batch.for_each_element(b, [&](int64_t i, int64_t j, int64_t at) {
        tensor.set(parts * at, a(i, j).real());
        if (parts == 2) tensor.set(2 * at + 1, a(i, j).imag());
      });
    }
  });
}

}  // namespace karat::linalg
