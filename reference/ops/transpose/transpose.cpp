// transpose:       y[j,i] = x[i,j], bit for bit
// cast_transpose:  y = cast(r)   y_t[j,i] = y[i,j]   dbias[j] = sum over i of r[i,j], unscaled and unrounded
//                  r is x, dy, or the gradient of an activation, as `fusion` says
#include "reference/ops/transpose/transpose.h"

#include "reference/model/sums.h"
#include "reference/ops/activation/activation_kinds.h"
#include "reference/ops/cast/fp8_output.h"

namespace karat {
namespace {

template <class Word>
void transpose_words(const void* x, const Shape& shape, void* y) {
  using Words = Eigen::Array<Word, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  constexpr int64_t kSide = 32;  // of a tile that stays in the cache
  const int64_t rows = shape[0];
  const int64_t cols = shape[1];
  const Eigen::Map<const Words> from(static_cast<const Word*>(x), rows, cols);
  Eigen::Map<Words> to(static_cast<Word*>(y), cols, rows);
  const int64_t across = ceil_div(cols, kSide);
  parallel_for(ceil_div(rows, kSide) * across, kSide * kSide, [&](int64_t tile) {
    const int64_t i = tile / across * kSide, height = std::min(kSide, rows - i);
    const int64_t j = tile % across * kSide, width = std::min(kSide, cols - j);
    to.block(j, i, width, height) = from.block(i, j, height, width).transpose();
  });
}

void transpose_bits(const Tensor& x, Tensor& y) {
  const int bytes = element_bytes(x.dtype());
  const auto transpose = bytes == 1   ? transpose_words<uint8_t>
                         : bytes == 2 ? transpose_words<uint16_t>
                         : bytes == 4 ? transpose_words<uint32_t>
                                      : transpose_words<uint64_t>;
  transpose(x.data(), x.shape(), y.data());
}

template <class T>
Array<T> transposed(const Array<T>& x, const Shape& shape) {
  Array<T> y(x.size());
  if (!x.empty()) transpose_words<std::conditional_t<sizeof(T) == 1, uint8_t, T>>(x.data(), shape, y.data());
  return y;
}

void expect_transposed(const Expectation& y, Expectation& y_t) {
  if (y.kind == Expectation::Kind::exact) transpose_bits(y.bits, y_t.make_exact());
  y_t.overflow = y.overflow;
  y_t.value = transposed(y.value, y.shape);
  y_t.bound = transposed(y.bound, y.shape);
  y_t.state = transposed(y.state, y.shape);
}

/// Calls `r` on the columns, a few at a time, and sums them.
void expect_dbias(const Case& c, Expected& expected, const std::function<Estimates(const Lines&)>& r) {
  Expectation& dbias = bounded_sum(expected, "dbias");
  for_each_block(c["cols"], c["rows"], [&](int64_t first, int64_t end) {
    store(sum(r(Lines::columns(first, end, c["rows"], c["cols"]))), Lines::run(first, end), dbias);
  });
}

}  // namespace

void transpose_reference(const Case& /*c*/, const Tensors& inputs, const Model& /*model*/,
                         Expected& expected) {
  transpose_bits(inputs.at("x"), expected.at("y").make_copied());
}

void cast_transpose_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Precision precision(model, c.dtype("dtype"));
  const auto input = [&](const char* name, const Lines& lines) {
    return precision.input(inputs, name, lines);
  };
  if (!has_activation(c)) {
    cast_exact(c, inputs, model, inputs.at(source_name(c)), "y", expected);
    if (has_dbias(c)) expect_dbias(c, expected, [&](const Lines& columns) { return input("dy", columns); });
  } else if (CastOutput y(c, inputs, model, "y", expected); has_dbias(c)) {
    const Activation f(c, precision);
    expect_dbias(c, expected, [&](const Lines& columns) {
      Estimates r = f.gradient(input("dy", columns), input("x", columns));
      y.store(r, columns);
      return r;
    });
    y.finish();
  } else {
    expect_activation(c, inputs, model, y);
    y.finish();
  }
  expect_transposed(expected.at("y"), expected.at("y_t"));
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
