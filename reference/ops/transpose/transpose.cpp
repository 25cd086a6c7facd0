// transpose:       y[j,i] = x[i,j], bit for bit
// cast_transpose:  y = cast(r)   y_t[j,i] = y[i,j]   dbias[j] = sum over i of r[i,j], unscaled and unrounded
//                  r is x, dy, or the gradient of an activation, as `fusion` says
#include "reference/ops/transpose/transpose.h"
#include "reference/ops/activation/activation_kinds.h"
#include "reference/ops/cast/fp8_output.h"
#include "reference/ops/estimate.h"

namespace karat {
namespace {

/// Calls `move(from, to)` with the index of each element of a matrix of this shape, and its index in the
/// transpose.
template <class Move>
void for_each_transposed(const Shape& shape, const Move& move) {
  constexpr int64_t kStrip = 32;  // columns that stay in the cache together
  const int64_t rows = shape[0];
  const int64_t cols = shape[1];
  if (rows == 0) return;
  parallel_for(ceil_div(cols, kStrip), rows * kStrip, [&](int64_t strip) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = strip * kStrip; j < std::min(cols, (strip + 1) * kStrip); ++j)
        move(i * cols + j, j * rows + i);
    }
  });
}

void transpose_bits(const Tensor& x, Tensor& y) {
  for_each_transposed(x.shape(), [&](int64_t from, int64_t to) { y.set_code(to, x.code(from)); });
}

template <class T>
Array<T> transposed(const Array<T>& x, const Shape& shape) {
  Array<T> y(x.size());
  if (!x.empty()) for_each_transposed(shape, [&](int64_t from, int64_t to) { y[to] = x[from]; });
  return y;
}

void expect_transposed(const Expectation& y, Expectation& y_t) {
  if (y.kind == Expectation::Kind::exact) transpose_bits(y.bits, y_t.make_exact());
  y_t.overflow = y.overflow;
  y_t.value = transposed(y.value, y.shape);
  y_t.bound = transposed(y.bound, y.shape);
  y_t.state = transposed(y.state, y.shape);
}

class ColumnSum {
 public:
  void add(Estimate term) {
    sum_ += term.value;
    carried_ += term.bound;
    if (std::isfinite(term.value)) magnitude_ += std::abs(term.value);
    is_integral_ = is_integral_ && term.bound == 0 && term.value == std::trunc(term.value);
  }

  [[nodiscard]] Estimate result(const Model& model, int64_t rows) const {
    if (model.may_overflow(magnitude_ + carried_)) return Estimate::unspecified();
    const bool is_exact = is_integral_ && magnitude_ <= std::exp2(model.tolerances[DType::f32].exact_bits);
    if (is_exact || !std::isfinite(sum_)) return {sum_, 0};
    return {sum_, carried_ + model.sum(rows) * (magnitude_ + carried_) +
                      static_cast<double>(rows) * model.underflow()};
  }

 private:
  double sum_ = 0;
  double magnitude_ = 0;
  double carried_ = 0;
  bool is_integral_ = true;
};

/// `term(i)` is element i of r.
template <class Term>
void expect_dbias(const Case& c, const Model& model, const Term& term, Expected& expected) {
  if (!has_dbias(c)) return;
  const int64_t rows = c["rows"];
  const int64_t cols = c["cols"];
  Expectation& dbias = expected.at("dbias");
  dbias.make_bounded();
  dbias.add_states();
  parallel_ranges(cols, std::max<int64_t>(rows, 1), [&](int64_t begin, int64_t end) {
    std::vector<ColumnSum> sums(end - begin);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = begin; j < end; ++j) sums[j - begin].add(term(i * cols + j));
    }
    for (int64_t j = begin; j < end; ++j) sums[j - begin].result(model, rows).store(dbias, j);
  });
}

}  // namespace

void transpose_reference(const Case& /*c*/, const Tensors& inputs, const Model& /*model*/,
                         Expected& expected) {
  transpose_bits(inputs.at("x"), expected.at("y").make_copied());
}

void cast_transpose_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& y = expected.at("y");
  if (has_activation(c)) {
    expect_activation(c, inputs, model, y);
    const auto term = [&](int64_t i) {
      return y.state[i] == State::unspecified ? Estimate::unspecified() : Estimate{y.value[i], y.bound[i]};
    };
    expect_dbias(c, model, term, expected);
    cast_bounded(c, inputs, model, "y", expected);
  } else {
    const Tensor& r = inputs.at(source_name(c));
    const Rounding math(model, r.dtype());
    expect_dbias(c, model, [&](int64_t i) { return math.input(r[i]); }, expected);
    cast_exact(c, inputs, model, r, "y", expected);
  }
  expect_transposed(y, expected.at("y_t"));
}

std::optional<std::string> check_orientations(const Case& /*c*/, const Tensors& /*inputs*/,
                                              const Tensors& outputs, const Model& /*model*/) {
  if (!outputs.contains("y") || !outputs.contains("y_t")) return std::nullopt;
  const Tensor& y = outputs.at("y");
  const Tensor& y_t = outputs.at("y_t");
  Tensor wanted(y_t.dtype(), y_t.shape());
  transpose_bits(y, wanted);
  for (int64_t at = 0; at < y_t.size(); ++at) {
    if (y_t.code(at) == wanted.code(at) || (std::isnan(y_t[at]) && std::isnan(wanted[at]))) continue;
    const Shape index = unravel(at, y_t.shape());
    return fmt::format("y_t must have the bits of y, got y_t[{0},{1}] = {2} and y[{1},{0}] = {3}", index[0],
                       index[1], y_t[at], wanted[at]);
  }
  return std::nullopt;
}

}  // namespace karat
