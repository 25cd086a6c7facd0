// hc_prenorm_gemm: d[s] = a * b^T and sqr_sum[s] = each row's sum of squares, over split s of k.
#include "reference/model/sampling.h"
#include "reference/model/sums.h"
#include "reference/ops/gemm/gemm.h"

namespace karat {
namespace {

/// Where split s starts: k is dealt out in runs of 64, the first splits taking one run more.
int64_t split_start(const Case& c, int64_t s) {
  constexpr int64_t kRun = 64;
  const int64_t runs = ceil_div(c["k"], kRun);
  return std::min(c["k"], kRun * (s * (runs / c["num_splits"]) + std::min(s, runs % c["num_splits"])));
}

void expect_square_sums(const Product& split, const Precision& precision, Expectation& sqr_sum) {
  const Matrices& a = split.a.codes;
  for_each_block(std::ssize(split.rows), split.terms, [&](int64_t first, int64_t end) {
    // The square of a bf16 number is exact in f32.
    const Estimates squares = precision.exact(
        load(*a.tensor, Lines::range(first, end, a.row_step, split.terms).shifted(a.start)).square());
    store(sum(precision.dtype == DType::f32 ? squares : rounded(squares)),
          Lines::run(first, end).shifted(split.d_first_row), sqr_sum);
  });
}

}  // namespace

void hc_prenorm_gemm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& sqr_sum = bounded(expected, "sqr_sum");
  const Precision precision(model, DType::bf16);
  const int64_t m = c["m"];
  Products products = {.columns = index_range(0, m > 0 ? c["n"] : 0), .sampling = sampling_stream(c, inputs)};
  for (int64_t s = 0; s < c["num_splits"] && m > 0; ++s) {
    const int64_t start = split_start(c, s);
    const auto operand = [&](const char* name) {
      return Operand{
          .codes = {.tensor = &inputs.at(name), .start = start, .row_step = c["k"], .term_step = 1}};
    };
    products.parts.push_back({.a = operand("a"),
                              .b = operand("b"),
                              .terms = split_start(c, s + 1) - start,
                              .rows = index_range(0, m),
                              .d_first_row = s * m});
    expect_square_sums(products.parts.back(), precision, sqr_sum);
  }
  expect_products(std::move(products), model, expected.at("d"));
}

}  // namespace karat
