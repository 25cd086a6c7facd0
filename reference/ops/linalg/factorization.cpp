#include "reference/ops/linalg/factorization.h"

namespace karat {
namespace {

/// The threshold of LAPACK's test suite.
constexpr double kLargestRatio = 30;

const Names kMatrixClasses = {"singular",     "rank_deficient", "ill_conditioned", "permutation",
                              "badly_scaled", "triangular",     "dominant"};

/// Turns one matrix of normal values into one of a class. It uses no libm, like every value class.
class Shaper {
 public:
  Shaper(Matrix<Complex>& a, const Random& random, DType dtype, int largest_exponent)
      : a_(a), random_(random), mantissa_bits_(format_of(dtype).mantissa_bits), range_(largest_exponent) {}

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
    const int64_t sure = random_.below(0, a_.steps());
    const int64_t spacing = std::array{1, 3, 3, 1000, 1000, 1000}[random_.below(1, 6)];
    a_.for_each([&](int64_t i, int64_t j) {
      if (j == sure || random_.below(2 + j, spacing) == 0) a_(i, j) = 0;
    });
  }

  /// Small integers, each row a sum of two of the first few, so that the rank is exact in any dtype.
  void rank_deficient() {
    const int64_t rank = 1 + random_.below(0, std::max<int64_t>(a_.steps() - 1, 1));
    const auto small = [](double x) { return static_cast<double>(static_cast<int>(2 * x)); };
    a_.for_each([&](int64_t i, int64_t j) {
      a_(i, j) = i < rank ? Complex(small(a_(i, j).real()), small(a_(i, j).imag()))
                          : a_(random_.below(2 * i, rank), j) + a_(random_.below(2 * i + 1, rank), j);
    });
    shuffle_rows();
  }

  /// Each column differs from the one before by less and less, down to a few ulps.
  void ill_conditioned() {
    a_.for_each([&](int64_t i, int64_t j) {
      const auto depth = static_cast<int>((mantissa_bits_ - 3) * std::min(j + 1, a_.steps()) / a_.steps());
      if (j > 0) a_(i, j) = a_(i, j - 1) + a_(i, j) * power_of_two(-depth);
    });
  }

  void permutation() {
    a_.for_each([&](int64_t i, int64_t j) { a_(i, j) = i == j ? 1 : 0; });
    shuffle_rows();
  }

  /// Rows, columns and the whole matrix each have a scale of their own.
  void badly_scaled() {
    const auto exponent = [&](int64_t draw) {
      return static_cast<int>(random_.below(draw, 2 * int64_t{range_ / 3} + 1)) - range_ / 3;
    };
    a_.for_each([&](int64_t i, int64_t j) {
      a_(i, j) *= power_of_two(exponent(0) + exponent(2 * i + 1) + exponent(2 * j + 2));
    });
  }

  void triangular() {
    a_.for_each([&](int64_t i, int64_t j) { a_(i, j) = i > j ? 0 : a_(i, j); });
  }

  /// One element of each column is far above the rest, so every pivot is beyond doubt.
  void dominant() {
    const auto size = static_cast<double>(4 * a_.steps() + 8);
    for (int64_t j = 0; j < a_.steps(); ++j) a_(j, j) += random_.below(j, 2) == 0 ? size : -size;
    shuffle_rows();
  }

  void shuffle_rows() {
    const Random order = random_.fork("order");
    for (int64_t i = 1; i < a_.rows(); ++i) a_.swap_rows(i, order.below(i, i + 1));
  }

  Matrix<Complex>& a_;
  Random random_;
  int mantissa_bits_;
  int range_;
};

/// A class of whole matrices takes the first of a batch and about half of the others; the rest are normal. So
/// does `special`, since one NaN leaves a whole matrix unspecified.
void make_matrices(Tensor& tensor, const Making& making) {
  // Squares overflow and underflow here, but factors and their round-off do not.
  const int range = scalar_dtype(tensor.dtype()) == DType::f32 ? 96 : 900;
  fill_from_class(tensor, making, {.tiny_exponent = -range, .huge_exponent = range});
  const std::string& name = making.values.name;
  if (tensor.size() == 0 || (name != "special" && !contains(kMatrixClasses, name))) return;

  const MatrixIndex index(making.c);
  const int64_t parts = is_complex(tensor.dtype()) ? 2 : 1;
  const int64_t size = index.m * index.n * parts;
  const Random choices = making.random.fork("matrices");
  parallel_for(tensor.shape()[0], size, [&](int64_t b) {
    const bool is_chosen = b == 0 || choices.below(b, 2) == 0;
    if (name == "special") {
      for (int64_t i = b * size; !is_chosen && i < (b + 1) * size; ++i)
        tensor.set(i, making.random.normal(i));
    } else if (is_chosen) {
      Matrix<Complex> a(index.m, index.n);
      a.for_each([&](int64_t i, int64_t j) {
        a(i, j) = parts == 2 ? element<Complex>(tensor, index(b, i, j)) : tensor[index(b, i, j)];
      });
      Shaper(a, choices.fork(b), tensor.dtype(), range).shape(name);
      a.for_each([&](int64_t i, int64_t j) {
        tensor.set(parts * index(b, i, j), a(i, j).real());
        if (parts == 2) tensor.set(2 * index(b, i, j) + 1, a(i, j).imag());
      });
    }
  });
}

double lu_flops(const Case& c) {
  const auto r = static_cast<double>(std::min(c["m"], c["n"]));
  const auto longer = static_cast<double>(std::max(c["m"], c["n"]));
  return static_cast<double>(c["batch"]) * r * r * (longer - r / 3) * (is_complex(c.dtype("dtype")) ? 4 : 1);
}

Names bench_cases() {
  Names lines = {"batch=10000 m=8 n=8",  "batch=10000 m=16 n=16",  "batch=10000 m=32 n=32",
                 "batch=2000 m=64 n=64", "batch=1000 m=128 n=128", "batch=256 m=256 n=256"};
  for (const char* dtype : {"f64", "c64", "c128"}) {
    lines.push_back(fmt::format("batch=10000 m=32 n=32 dtype={}", dtype));
    lines.push_back(fmt::format("batch=1000 m=128 n=128 dtype={}", dtype));
  }
  return lines;
}

}  // namespace

Arithmetic::Arithmetic(const Case& c, const Model& model) {
  const DType dtype = scalar_dtype(c.dtype("dtype"));
  unit = model.tolerances[dtype].unit;
  underflow = dtype == DType::f32 ? model.underflow() : format_of(dtype).smallest_subnormal();
  largest = format_of(dtype).largest;
}

Finding Arithmetic::judge_ratio(std::string_view name, double residual, int64_t dim, double norm,
                                int64_t rows) const {
  if (residual == 0) return std::nullopt;
  // Each element of a column may underflow, but a zero matrix leaves nothing to round.
  const double rounding_of_norm = norm == 0 ? 0 : norm * unit + static_cast<double>(rows) * underflow;
  const double ratio = residual / rounding_of_norm / static_cast<double>(dim);
  if (ratio < kLargestRatio) return std::nullopt;
  return fmt::format("{} is {:.3g}, expected under {}", name, ratio, kLargestRatio);
}

TensorSpecs matrix_tensors(const Case& c, const std::string& factors) {
  const Shape shape =
      c.is("layout", "col") ? Shape{c["batch"], c["n"], c["m"]} : Shape{c["batch"], c["m"], c["n"]};
  TensorSpecs specs = {input("a", c.dtype("dtype"), shape), output(factors, c.dtype("dtype"), shape, {"a"})};
  specs[0].make = make_matrices;
  return specs;
}

void expect_element(Expectation& expected, int64_t i, Complex value, double bound, State state) {
  const int64_t parts = is_complex(expected.dtype) ? 2 : 1;
  for (int64_t part = 0; part < parts; ++part) {
    expected.value[parts * i + part] = part == 0 ? value.real() : value.imag();
    expected.bound[parts * i + part] = state == State::checked ? bound : 0;
    expected.state[parts * i + part] = state;
  }
}

Finding summarize(const std::vector<Finding>& findings) {
  const auto is_wrong = [](const Finding& finding) { return finding.has_value(); };
  const auto first = std::find_if(findings.begin(), findings.end(), is_wrong);
  if (first == findings.end()) return std::nullopt;
  return fmt::format("{} of {} matrices wrong; in matrix {}, {}",
                     std::count_if(first, findings.end(), is_wrong), findings.size(),
                     first - findings.begin(), **first);
}

Op declare_factorization(std::string name, std::string summary, const std::string& factors,
                         double factor_flops) {
  using enum DType;
  const std::string in_place = " " + factors + ".alias=a";
  Op op = {
      .name = std::move(name),
      .summary = std::move(summary),
      .params = {param::dim("batch").by_default(int64_t{1}), param::dim("m"), param::dim("n"),
                 param::dtype("dtype", {f32, f64, c64, c128}), param::choice("layout", {"col", "row"})},
      .flops = [=](const Case& c) { return factor_flops * lu_flops(c); },
      // Round-off decides the factors of a rank-deficient matrix, so no outside code could confirm such a
      // golden.
      .golden_cases = {"batch=2 m=0 n=3", "batch=3 m=1 n=1 dtype=c64 values=normal:1",
                       "batch=9 m=3 n=3 values=normal:2",
                       "batch=4 m=4 n=5 dtype=f64 layout=row values=normal:3",
                       "batch=3 m=5 n=2 dtype=c64 values=normal:4" + in_place,
                       "batch=2 m=6 n=6 dtype=c128 layout=row values=normal:5",
                       "m=35 n=34 values=dominant:6" + in_place, "batch=5 m=7 n=6 values=singular:7",
                       "batch=4 m=9 n=9 dtype=c64 values=permutation:8",
                       "batch=3 m=10 n=5 a.offset=1 a.strides=70,1,6 values=ill_conditioned:9",
                       "batch=3 m=4 n=4 dtype=f64 values=triangular:10", "batch=2 m=5 n=8 values=huge:11",
                       "batch=2 m=8 n=3 dtype=c128 values=tiny:12", "batch=12 m=4 n=3 values=special:13"},
      .verify_cases = {"batch=3 m=70 n=70 values=rank_deficient:1",
                       "batch=2 m=200 n=100 values=badly_scaled:2",
                       "batch=2 m=40 n=300 dtype=c64 layout=row values=singular:3" + in_place,
                       "m=600 n=20 dtype=f64 values=ill_conditioned:4", "batch=20 m=32 n=32 dtype=c128",
                       fmt::format("batch=3 m=20 n=20 a.strides=1100000000,20,1{}", in_place)},
      .bench_cases = bench_cases(),
      .model_cases = {{"Rigid-body mass matrices, 7 joints", "batch=65536 m=7 n=7"},
                      {"MIMO channels, 64 antennas and 16 users", "batch=3300 m=64 n=16 dtype=c64"},
                      {"Stiff chemistry Jacobians, 53 species", "batch=4096 m=54 n=54 dtype=f64" + in_place},
                      {"Glow invertible 1x1 convolutions", "batch=32 m=48 n=48 layout=row"}},
  };
  op.value_classes.insert(op.value_classes.end(), kMatrixClasses.begin(), kMatrixClasses.end());
  return op;
}

}  // namespace karat
