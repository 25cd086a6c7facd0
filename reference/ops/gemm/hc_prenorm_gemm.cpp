// hc_prenorm_gemm: d[s] = a * b^T and sqr_sum[s] = each row's sum of squares, over split s of k.
#include "reference/model/expect.h"
#include "reference/ops/gemm/gemm.h"

namespace karat {
namespace {

/// Where split s starts: k is dealt out in runs of 64, the first splits taking one run more.
int64_t split_start(const Case& c, int64_t s) {
  constexpr int64_t kRun = 64;
  const int64_t runs = ceil_div(c["k"], kRun);
  return std::min(c["k"], kRun * (s * (runs / c["num_splits"]) + std::min(s, runs % c["num_splits"])));
}

void expect_square_sums(const Product& split, const Model& model, Expectation& sqr_sum) {
  const Matrices& a = split.a.codes;
  const double narrow = model.narrow_unit(DType::bf16);
  const double relative = model.sum(split.terms) + narrow;
  // Tensor cores truncate, which loses a whole underflow step.
  const double absolute =
      static_cast<double>(split.terms + 32) * (2 * model.underflow() + model.narrow_underflow(DType::bf16));
  const double exact_limit = narrow > 0 ? 0 : std::exp2(model.tolerances[DType::f32].exact_bits);
  parallel_for(std::ssize(split.rows), split.terms, [&](int64_t i) {
    double sum = 0;
    bool is_integer = true;
    for (int64_t p = 0; p < split.terms; ++p) {
      const double x = (*a.tensor)[a.start + i * a.row_step + p];
      sum += x * x;
      is_integer = is_integer && x == std::trunc(x);
    }
    const int64_t at = split.d_row(i);
    sqr_sum.value[at] = sum;
    sqr_sum.bound[at] =
        (is_integer && sum <= exact_limit) || !std::isfinite(sum) ? 0 : relative * sum + absolute;
    if (std::isfinite(sum) && model.may_overflow(sum)) sqr_sum.state[at] = State::unspecified;
  });
}

}  // namespace

void hc_prenorm_gemm_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& sqr_sum = expected.at("sqr_sum");
  sqr_sum.make_bounded();
  sqr_sum.add_states();
  const int64_t m = c["m"];
  Products products = {.columns = index_range(0, m > 0 ? c["n"] : 0),
                       .wants_noise_model = noise_policy(c) != NoisePolicy::off};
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
    expect_square_sums(products.parts.back(), model, sqr_sum);
  }
  expect_products(std::move(products), model, expected.at("d"));
}

}  // namespace karat
