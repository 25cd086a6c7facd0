// The three tests of the pass rule and the tolerance table, on expectations built by the tests themselves.
#include "reference/check/compare.h"

#include "reference/check/noise.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

using enum DType;

Expectation bounded(DType dtype, const std::vector<double>& values, double bound,
                    Overflow overflow = Overflow::standard) {
  Expectation expected{.dtype = dtype, .shape = {std::ssize(values)}, .overflow = overflow};
  expected.value.assign(values.begin(), values.end());
  expected.bound.assign(values.size(), bound);
  return expected;
}

Expectation exact(DType dtype, const std::vector<double>& values) {
  Expectation expected{.dtype = dtype, .shape = {std::ssize(values)}};
  expected.make_exact() = tensor_of(dtype, values);
  return expected;
}

Comparison compared(const Expectation& expected, const std::vector<double>& actual,
                    const Tolerances& table = {}) {
  return compare(expected, tensor_of(expected.dtype, actual), table[expected.dtype]);
}

/// Every value of a narrow dtype that one expected element admits, in ascending order, with NaN last.
std::string admitted(const Expectation& expected, const Tolerances& table = {}) {
  std::vector<double> values;
  bool admits_nan = false;
  Tensor actual(expected.dtype, {1});
  for (uint64_t code = 0; code < uint64_t{1} << format_of(expected.dtype).bits; ++code) {
    actual.set_code(0, code);
    if (compare(expected, actual, table[expected.dtype]).wrong > 0) continue;
    admits_nan = admits_nan || std::isnan(actual[0]);
    if (!std::isnan(actual[0])) values.push_back(actual[0]);
  }
  std::stable_sort(values.begin(), values.end());
  Names words;
  for (const double value : values) words.push_back(fmt::format("{}", value));
  if (admits_nan) words.emplace_back("nan");
  return join(words, " ");
}

std::string description(const Expectation& expected, const std::vector<double>& actual) {
  return describe(compared(expected, actual), "y", expected, tensor_of(expected.dtype, actual), {});
}

Tolerances overridden(std::string_view text) {
  Tolerances table;
  table.override_row(text);
  return table;
}

TEST(ExactTest, AdmitsOneCodeWithItsSign) {
  EXPECT_EQ(admitted(exact(e4m3, {18})), "18");
  EXPECT_EQ(admitted(exact(e4m3, {-0.0})), "-0");
}

TEST(ExactTest, ComparesNaNPayloadsOnlyInACopy) {
  Expectation expected = exact(f16, {kNaN});
  Tensor other_nan(f16, {1});
  other_nan.set_code(0, 0xFE01);
  EXPECT_EQ(compare(expected, other_nan, Tolerances()[f16]).wrong, 0);
  expected.make_copied().set(0, kNaN);
  EXPECT_EQ(compare(expected, other_nan, Tolerances()[f16]).wrong, 1);
}

TEST(ExactTest, SeesTheLastBitOfAnI64) {
  const Expectation expected = exact(i64, {0x1p60});
  Tensor actual = expected.bits;
  actual.set_code(0, actual.code(0) + 1);
  const Comparison comparison = compare(expected, actual, Tolerances()[i64]);
  ASSERT_EQ(comparison.wrong, 1);
  EXPECT_THAT(describe(comparison, "y", expected, actual, {}), HasSubstr("y[0] = 1152921504606846977"));
}

TEST(BoundTest, OnlyAValueNearATieMayTakeEitherNeighbour) {
  EXPECT_EQ(admitted(bounded(e4m3, {17}, 0)), "16");
  EXPECT_EQ(admitted(bounded(e4m3, {17}, 1e-9)), "16 18");
  EXPECT_EQ(admitted(bounded(e4m3, {17.1}, 0.09)), "18");
  EXPECT_EQ(admitted(bounded(e4m3, {-17.1}, 0.11)), "-18 -16");
}

TEST(BoundTest, ValuesLieCloserBelowAPowerOfTwo) {
  EXPECT_EQ(admitted(bounded(e4m3, {16}, 0.75)), "15 16");
  EXPECT_EQ(admitted(bounded(bf16, {-256}, 0.75)), "-256 -255");
  EXPECT_EQ(rounding_gap(format_of(e4m3), 15, 16), 0.5);
  EXPECT_EQ(rounding_gap(format_of(e4m3), -15, -16), 0.5);
  EXPECT_EQ(rounding_gap(format_of(e4m3), 17.25, 16), 0.25);
  EXPECT_EQ(rounding_gap(format_of(e4m3), 0, 0x1p-6), 0x1p-6 - 0x1p-10);
}

TEST(BoundTest, IgnoresTheSignOfZero) { EXPECT_EQ(admitted(bounded(e5m2, {0}, 0)), "0 -0"); }

TEST(BoundTest, AnEndMayBeInfiniteOrSaturated) {
  EXPECT_EQ(admitted(bounded(f16, {65519}, 2)), "65504 inf");
  EXPECT_EQ(admitted(bounded(e5m2, {-70000}, 1)), "-inf");
  EXPECT_EQ(admitted(bounded(e5m2, {70000}, 1, Overflow::saturate)), "57344");
  EXPECT_EQ(admitted(bounded(e4m3, {460}, 30, Overflow::saturate)), "416 448");
}

TEST(BoundTest, E4m3OverflowsToNaN) {
  EXPECT_EQ(admitted(bounded(e4m3, {460}, 1)), "448");
  EXPECT_EQ(admitted(bounded(e4m3, {463}, 2)), "448 nan");
  EXPECT_EQ(admitted(bounded(e4m3, {-465}, 2)), "-448 nan");
  EXPECT_EQ(admitted(bounded(e4m3, {500}, 2)), "nan");
  EXPECT_EQ(admitted(bounded(e4m3, {-500}, 2)), "nan");
}

TEST(BoundTest, NonFiniteValuesMatchInKindAndSign) {
  EXPECT_EQ(admitted(bounded(e5m2, {kInfinity}, 1e9)), "inf");
  EXPECT_EQ(admitted(bounded(e5m2, {-kInfinity}, 0, Overflow::saturate)), "-57344");
  EXPECT_EQ(admitted(bounded(e5m2, {kNaN}, 1e9)), "nan");
  EXPECT_EQ(compared(bounded(f32, {1, 1}, 1e30), {kNaN, kInfinity}).wrong, 2);
}

TEST(BoundTest, ABrokenBoundFailsAndNamesTheElement) {
  EXPECT_THAT(description(bounded(f32, {1}, kNaN), {2}), HasSubstr("y[0] = 2"));
}

TEST(BoundTest, ComparesOnlyCheckedElements) {
  Expectation expected = bounded(f32, {1, 1, 1, 1}, 0);
  expected.state = {State::unspecified, State::untouched, State::written, State::checked};
  const Comparison comparison = compared(expected, {kNaN, 2, 3, 1});
  EXPECT_EQ(comparison.compared, 1);
  EXPECT_EQ(comparison.wrong, 0);
}

TEST(BoundTest, FindsTheFirstWorstElementOfALargeOutput) {
  std::vector<double> actual(300000, 1);
  const Expectation expected = bounded(f64, actual, 0.5);
  actual[7] = 1.25;
  EXPECT_NEAR(compared(expected, actual).worst_use, 0.5, 1e-12);
  actual[100000] = actual[299999] = 3;
  const Comparison comparison = compared(expected, actual);
  EXPECT_EQ(comparison.wrong, 2);
  EXPECT_EQ(comparison.worst, 100000);
}

TEST(Describe, NamesTheElementAndWhatWasExpected) {
  EXPECT_EQ(description(exact(e4m3, {1, 2}), {1, 3}),
            "1 of 2 elements wrong; y[1] = 3 (0x44), expected exactly 2 (0x40)");
  EXPECT_EQ(description(bounded(bf16, {13}, 0), {12}),
            "1 of 1 elements wrong; y[0] = 12, expected exactly 13");
  EXPECT_EQ(
      description(bounded(f32, {1, 1}, 0.25), {2, 3}),
      "2 of 2 elements wrong; y[1] = 3, expected 1 +- 0.25 before rounding (8 times the allowed error)");
  EXPECT_EQ(element_name("lu", Tensor(c64, {2, 3}), 9), "lu[1,1].imag");
}

/// The noise of `rows` rows whose values are about `value`, with sigma 1, and whose errors are error(row,
/// column).
template <class ErrorAt>
Noise noise_of(int64_t rows, double value, double drift, const ErrorAt& error) {
  Expectation expected = bounded(f64, std::vector<double>(rows * 8, value), 100);
  expected.shape = {rows, 8};
  expected.drift.assign(rows * 8, drift);
  expected.sigma.assign(rows * 8, 1);
  Tensor actual(f64, expected.shape);
  for (int64_t i = 0; i < actual.size(); ++i) {
    expected.value[i] += static_cast<double>(i) / 64;
    actual.set(i, expected.value[i] + error(i / 8, i % 8));
  }
  return measure_noise(expected, actual);
}

TEST(NoiseTest, TheMarginNarrowsWithTheNumberOfRows) {
  const auto twice_sigma = [](int64_t, int64_t column) { return column % 2 == 0 ? 2 : -2; };
  const Noise few = noise_of(9, 100, 0, twice_sigma);
  EXPECT_NEAR(few.rms, 2, 1e-9);
  EXPECT_NEAR(few.mean, 0, 1e-9);
  EXPECT_EQ(few.rms_limit, 3);
  EXPECT_EQ(few.mean_limit, 2.25);
  EXPECT_NEAR(noise_of(64, 100, 0, twice_sigma).use(), 2, 1e-9);
}

TEST(NoiseTest, TheSpreadAcrossRowsIsCappedAtOne) {
  EXPECT_EQ(noise_of(64, 100, 0, [](int64_t row, int64_t) { return row % 2 * 50; }).rms_limit, 1.75);
}

TEST(NoiseTest, BiasIsNegativeTowardZeroAndCountsBeyondTheDrift) {
  const auto down = [](int64_t, int64_t) { return -0.75; };
  EXPECT_NEAR(noise_of(64, 100, 0.25, down).mean, -0.5, 1e-9);
  EXPECT_NEAR(noise_of(64, -100, 0.25, down).mean, 0.5, 1e-9);
  EXPECT_NEAR(noise_of(64, 100, 0.25, down).use(), 2, 1e-6);
  EXPECT_EQ(noise_of(64, 100, 1, down).use(), 0);
}

TEST(NoiseTest, AppliesToRandomClassesAndOnlyWarnsOnAUsersValues) {
  const auto policy = [](const std::string& words) {
    return noise_policy(parse_case("gemm m=1 n=1 k=1 " + words));
  };
  EXPECT_EQ(policy("b.values=outliers"), NoisePolicy::enforce);
  EXPECT_EQ(policy("b.values=positive"), NoisePolicy::off);
  EXPECT_EQ(policy("values=given"), NoisePolicy::warn);
  EXPECT_EQ(policy("a.data=1"), NoisePolicy::warn);
}

TEST(Judge, CountsWhatItComparedAndNoticesAWeakCase) {
  const Problem problem("softmax_fwd rows=3 cols=2 mask=causal_bottom_right empty_row=unspecified");
  const Verdict verdict = problem.verdict_on(problem.ideal());
  EXPECT_EQ(verdict.elements, 6);
  EXPECT_EQ(verdict.compared, 4);
  EXPECT_FALSE(verdict.weak);
  const Problem zeros("gemm m=2 n=2 k=0");
  EXPECT_TRUE(zeros.verdict_on(zeros.ideal()).weak);
}

TEST(Judge, RefusesOutputsThatDoNotFit) {
  const Problem problem("add n=4");
  const auto error = [&](const Tensors& outputs) {
    return error_of([&] { (void)problem.verdict_on(outputs); });
  };
  EXPECT_EQ(error({{"y", Tensor(f32, {3})}}), "add: y must be f32 [4], got f32 [3]");
  EXPECT_EQ(error({{"y", Tensor(f16, {4})}}), "add: y must be f32 [4], got f16 [4]");
  EXPECT_EQ(error({{"z", Tensor(f32, {4})}}), "add: this case has no output 'z'");
}

TEST(Judge, RunsTheCheckOfAUsersOpOnlyWithEveryOutput) {
  Problem problem("quantize rows=1 cols=2");
  Op op = *problem.c.op;
  op.check_outputs = [](const Case&, const Tensors&, const Tensors&, const Model&) {
    return "the residual is large";
  };
  problem.c.op = &op;
  Tensors outputs = problem.ideal();
  EXPECT_EQ(problem.verdict_on(outputs).message, "the residual is large");
  outputs.erase("amax");
  EXPECT_EQ(problem.verdict_on(outputs).message, "the residual is large");
  op.is_own = true;
  EXPECT_TRUE(passes(problem.verdict_on(outputs)));
}

TEST(Tolerances, RowsFollowFromTheFormats) {
  const Tolerances table;
  EXPECT_EQ(table[bf16].unit, 0x1p-8);
  EXPECT_EQ(table[f16].underflow, 0x1p-25);
  EXPECT_EQ(table[e4m3].largest, 448);
  EXPECT_EQ(table[e4m3].exact_bits, 13);
  EXPECT_EQ(table[c64].unit, 0x1p-24);
  EXPECT_EQ(table[i32].unit, 0);
  EXPECT_EQ(Model().sum(1000), 1032 * 0x1p-24);
  for (const Format& format : kFormats) EXPECT_FALSE(table[format.dtype].reason.empty()) << format.name;
}

TEST(Tolerances, ExtraUlpsWidenBoundedAndExactOutputs) {
  EXPECT_EQ(admitted(bounded(e4m3, {24}, 0), overridden("e4m3:extra_ulps=1")), "22 24 26");
  EXPECT_EQ(admitted(exact(e4m3, {24}), overridden("e4m3:extra_ulps=2")), "20 22 24 26 28");
  EXPECT_EQ(admitted(exact(e4m3, {24}), overridden("e5m2:extra_ulps=2")), "24");
}

TEST(Tolerances, PlainAtolAndRtolReplaceTheBound) {
  EXPECT_EQ(admitted(bounded(e4m3, {24}, 100), overridden("e4m3:atol=1,rtol=0.05")), "22 24 26");
  EXPECT_EQ(admitted(exact(e4m3, {24}), overridden("float8_e4m3fn:rtol=0.1")), "22 24 26");
  EXPECT_EQ(admitted(bounded(e4m3, {24.5}, 100), overridden("e4m3:atol=0")), "24");
  EXPECT_EQ(admitted(bounded(e5m2, {kInfinity}, 0), overridden("e5m2:rtol=9")), "inf");
}

TEST(Tolerances, AnOverriddenRowReachesTheReference) {
  const Model model{.tolerances = overridden("bf16:sum_base=0.5,sum_per_term=0")};
  const Problem problem("gemm m=1 n=1 k=2 dtype=bf16 a.data=1.5,-2.5 b.data=1,1", model);
  EXPECT_DOUBLE_EQ(problem.expected.at("d").bound[0], 2);
  EXPECT_FALSE(model.is_default());
  EXPECT_THAT(model.tolerances.overrides(), ElementsAre("bf16:sum_base=0.5,sum_per_term=0"));
}

TEST(Tolerances, BadOverridesAreRefused) {
  const auto error = [](const char* text) { return error_of([&] { overridden(text); }); };
  for (const char* text : {"", "bf16", "bf16:", "bf17:atol=1", "atol=1"})
    EXPECT_THAT(error(text), HasSubstr("expected DTYPE:FIELD=NUMBER"));
  for (const char* text : {"f32:atol", "f32:atol=-1", "f32:atol=inf", "f32:atol=x"})
    EXPECT_THAT(error(text), HasSubstr("finite and at least 0"));
  EXPECT_THAT(error("f32:extra_ulp=1"), HasSubstr("unknown field 'extra_ulp'; did you mean 'extra_ulps'?"));
}

TEST(Allowances, ParseNamesAndCombine) {
  EXPECT_THAT((Allowances::parse("fast_math, TF32") | Allowances::parse("tf32")).names(),
              ElementsAre("tf32", "fast_math"));
  EXPECT_TRUE(Allowances::parse("").empty());
  EXPECT_THAT(error_of([] { Allowances::parse("fastmath"); }),
              HasSubstr("unknown allowance 'fastmath'; did you mean 'fast_math'?"));
}

}  // namespace
}  // namespace karat
