// The error arithmetic, and what the pass rule makes of it.
#include <numeric>
#include <set>

#include "reference/check/noise.h"
#include "reference/model/sums.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

const Model kPlain;
const Precision kF32(kPlain);

Doubles row_of(int64_t count, const std::function<double(int64_t)>& element) {
  Doubles row(1, count);
  for (int64_t i = 0; i < count; ++i) row(i) = static_cast<float>(element(i));
  return row;
}

Doubles normal_row(int64_t count, uint64_t seed) {
  return row_of(count, [&](int64_t i) { return Random(seed).normal(i); });
}

Estimates number(double x) { return kF32.exact(Doubles::Constant(1, 1, x)); }
bool is_unspecified(const Estimates& x) { return std::isinf(x.bound(0)); }

Regularity regularity_of(const Doubles& row) {
  RegularityMeter meter(1, 0);
  meter.add(row, row.abs());
  return meter.result().front();
}

TEST(Estimates, HoldAnF32KernelWithinTenTimesItsError) {
  const Doubles a = normal_row(4096, 1), b = normal_row(4096, 2);
  const Estimates x = kF32.exact(a), y = kF32.exact(b);
  const Estimates formula =
      (x - y) * y * 0.3 / (square(x) + 1) + exp_minus(x, y) * rsqrt(square(y) + 0.5, 0.5);
  double largest_use = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    const auto p = static_cast<float>(a(i)), q = static_cast<float>(b(i));
    const float kernel = (p - q) * q * 0.3F / (p * p + 1) + std::exp(p - q) * (1 / std::sqrt(q * q + 0.5F));
    largest_use = std::max(largest_use, std::abs(kernel - formula.value(i)) / formula.bound(i));
  }
  EXPECT_LE(largest_use, 1);
  EXPECT_GT(largest_use, 0.1);
}

TEST(Estimates, KnowWhatIsExactAndWhatIsUnspecified) {
  const Estimates overflowed = number(1e30) * number(1e30);
  EXPECT_FALSE(is_unspecified(overflowed));
  EXPECT_TRUE(is_unspecified(overflowed * number(1e-30)));
  EXPECT_EQ(exp_minus(number(-3e38), number(3e38)).value(0), 0);

  const Estimates infinite = number(kInfinity) * number(2);
  EXPECT_TRUE(infinite.value(0) == kInfinity && infinite.bound(0) == 0);
  EXPECT_TRUE(is_unspecified(number(kInfinity) * (number(1e-30) * number(1e-30))));
  EXPECT_TRUE(is_unspecified(finite(infinite)));
  EXPECT_EQ((number(0) * (number(3) / number(7))).bound(0), 0);
}

TEST(Sum, IsFarTighterThanTheWorstCaseOnlyWhereRoundingsAverageOut) {
  constexpr int64_t kTerms = 4096;
  const auto share_of_worst_case = [](const Doubles& terms) {
    return sum(kF32.exact(terms)).limit()(0) / (kPlain.sum(kTerms) * terms.abs().sum());
  };
  EXPECT_LT(share_of_worst_case(normal_row(kTerms, 1)), 0.05);
  EXPECT_GT(share_of_worst_case(row_of(kTerms, [](int64_t) { return 0.1; })), 0.99);
  EXPECT_GT(share_of_worst_case(row_of(kTerms, [](int64_t i) { return i % 2 == 0 ? 0.1 : -0.101; })), 0.5);
  EXPECT_GT(
      share_of_worst_case(row_of(kTerms, [](int64_t i) { return 0.1 * static_cast<double>(i - 2048); })),
      0.5);
}

TEST(Regularity, CountsRepeatsAndSigns) {
  const Regularity normal = regularity_of(normal_row(4096, 3));
  EXPECT_TRUE(normal.repeats < 3 && !normal.has_few_values && normal.coherence < 0.003);
  const Regularity three = regularity_of(row_of(3000, [](int64_t i) {
    return i % 3 == 0 ? -2 : i % 3 == 1 ? 1.9 : 2.1;
  }));
  EXPECT_TRUE(three.has_few_values);
  EXPECT_GT(three.repeats, 900);
  EXPECT_GT(regularity_of(normal_row(4096, 4).abs()).coherence, 0.99);
}

/// The ideal outputs, with `error` times the RMS added to 16 x 16 elements of `name`, under random signs.
Tensors with_wrong_tile(Tensors outputs, const std::string& name, int64_t top, int64_t left, double error) {
  Tensor& output = outputs.at(name);
  const Array<double> values = output.to_doubles();
  const double rms =
      std::sqrt(Eigen::Map<const Eigen::ArrayXd>(values.data(), output.size()).square().mean());
  for (int64_t i = 0; i < 256; ++i) {
    const int64_t at = (top + i / 16) * output.shape().back() + left + i % 16;
    output.set(at, output[at] + (Random(0).below(i, 2) == 0 ? error : -error) * rms);
  }
  return outputs;
}

TEST(Noise, FindsOneTileOfAUsersTensorsAndNamesIt) {
  Problem problem("gemm m=64 n=64 k=4096");
  problem.model = allowing("tf32");
  problem.expected = compute_expected(problem.c, problem.inputs, problem.model);
  problem.c.values.name = kGivenValues;
  const Verdict verdict = problem.verdict_on(with_wrong_tile(problem.ideal(), "d", 16, 32, 0.0022));
  EXPECT_EQ(verdict.kind, FailureKind::imprecise);
  EXPECT_THAT(verdict.message,
              testing::ContainsRegex(R"(^d\[(16|24):(24|32),(32|40):(40|48)\] is within its limits)"));
}

TEST(Noise, TakesElementsThatRepeatOneAnotherForOneDraw) {
  Expectation expected = {.shape = {16, 16}};
  expected.make_bounded();
  expected.add_noise_model();
  const auto noisy_part = [&](const std::function<double(int64_t)>& value) {
    Tensor actual(DType::f32, expected.shape);
    for (int64_t i = 0; i < actual.size(); ++i) {
      expected.value[i] = value(i);
      expected.drift[i] = 0;
      expected.sigma[i] = 0.01;
      actual.set(i, value(i) + 0.04);
    }
    return Deviations(expected, actual).noisy_part();
  };
  EXPECT_FALSE(noisy_part([](int64_t) { return 1.5; }));
  EXPECT_TRUE(noisy_part([](int64_t i) { return Random(0).normal(i); }));
}

TEST(Summary, SaysHowTightEachOutputWasAndWhichIsWeak) {
  const Problem product("gemm m=8 n=8 k=4096 dtype=bf16");
  const OutputSummary d = product.verdict_on(product.ideal()).outputs.front();
  EXPECT_TRUE(d.relative_limit > 1e-4 && d.relative_limit < 1e-3 && !d.weak) << d.relative_limit;

  Model loose;
  loose.tolerances.override_row("bf16:atol=10");
  const Problem norm("rmsnorm_fwd rows=2 cols=8 dtype=bf16", loose);
  const Verdict verdict = norm.verdict_on(norm.ideal());
  EXPECT_TRUE(verdict.weak);
  for (const OutputSummary& output : verdict.outputs) EXPECT_EQ(output.weak, output.name == "y");
}

TEST(Sampling, FollowsTheSeed) {
  for (const std::string line : {"gemm m=300 n=200 k=16", "attention_fwd sq=300 d=4"}) {
    std::set<Indices> samples;
    for (const char* seed : {"1", "2", "3"}) {
      const Problem problem(line + " values=normal:" + seed, {.sampling_threshold = 60000});
      samples.insert(problem.expected.at(line[0] == 'g' ? "d" : "o").sampled_rows);
    }
    EXPECT_EQ(samples.size(), 3) << line;
  }
}

TEST(Sampling, HoldsEveryElementToTheLargestPossibleResult) {
  for (const auto& [line, name] :
       {std::pair("gemm m=300 n=200 k=16", "d"), std::pair("attention_fwd sq=300 d=4", "o"),
        std::pair("attention_bwd sq=300 d=4", "dk"),
        std::pair("mqa_logits m=300 n=60 heads=2 head_dim=16 k_end.values=full", "logits")}) {
    const Problem sampled(line, {.sampling_threshold = 60000});
    const Tensors right = Problem(line).ideal();
    ASSERT_TRUE(sampled.verdict_on(right).sampled) << line;
    for (int64_t at = 0; at < right.at(name).size(); at += right.at(name).size() / 7) {
      Tensors outputs = right;
      outputs.at(name).set(at, 1e30);
      EXPECT_TRUE(sampled.verdict_on(outputs).failed()) << line << " at " << at;
    }
  }
}

TEST(Sampling, ProjectionsFindATileThatTheSampleMisses) {
  for (const char* line :
       {"gemm m=600 n=500 k=64 dtype=bf16 accumulate=true", "scaled_gemm m=600 n=500 k=128"}) {
    const Problem sampled(line, {.sampling_threshold = 6400});
    const Expectation& d = sampled.expected.at("d");
    const Tensors right = Problem(line).ideal();
    EXPECT_TRUE(passes(sampled.verdict_on(right)));
    const auto gap = std::adjacent_find(d.sampled_rows.begin(), d.sampled_rows.end(),
                                        [](int64_t a, int64_t b) { return b - a > 16; });
    ASSERT_NE(gap, d.sampled_rows.end());
    EXPECT_THAT(sampled.verdict_on(with_wrong_tile(right, "d", *gap + 1, 100, 0.1)).message,
                HasSubstr("under random signs"));
  }
}

/// The states of `o` in the last and first query's first two columns, with one NaN in an input of the last
/// token.
std::vector<State> states_with_nan_in(const std::string& input) {
  const Case c = parse_case("attention_fwd sq=4 d=2 mask=causal");
  Tensors inputs = make_inputs(c);
  inputs.at(input).set(6, kNaN);
  const Expectation o = compute_expected(c, inputs).at("o");
  return {o.state[6], o.state[7], o.state[0], o.state[1]};
}

TEST(NaN, LeavesOpenOnlyWhatDependsOnIt) {
  using enum State;
  EXPECT_THAT(states_with_nan_in("q"), ElementsAre(unspecified, unspecified, checked, checked));
  EXPECT_THAT(states_with_nan_in("k"),
              ElementsAre(unspecified, unspecified, checked_if_finite, checked_if_finite));
  EXPECT_THAT(states_with_nan_in("v"), ElementsAre(unspecified, checked, checked_if_finite, checked));

  const Problem norm("layernorm_bwd rows=2 cols=2 x.data=nan,1,2,3");
  EXPECT_THAT(norm.expected.at("dx").state, ElementsAre(unspecified, unspecified, checked, checked));
  EXPECT_THAT(norm.expected.at("dbeta").state, ElementsAre(checked, checked));
}

TEST(NaN, AnElementThatItMayReachIsRightOrNotFinite) {
  const Problem problem("attention_fwd sq=2 d=1 mask=causal k.data=1,nan");
  const auto with_first = [&](double value) {
    Tensor o = problem.ideal().at("o");
    o.set(0, value);
    return problem.verdict_on({{"o", o}});
  };
  EXPECT_TRUE(passes(with_first(kNaN)));
  EXPECT_TRUE(passes(with_first(problem.inputs.at("v")[0])));
  EXPECT_TRUE(with_first(7).failed());
}

/// dx of layernorm_bwd in f32, with mu taken out of the sum or with the last term left out.
Tensors layernorm_gradient(const Problem& problem, bool has_last_term) {
  const auto floats = [&](const char* name, int64_t first, int64_t count) -> Eigen::ArrayXf {
    return load(problem.inputs.at(name), Lines::run(first, first + count)).transpose().cast<float>();
  };
  const int64_t cols = problem.c["cols"];
  Tensor dx(DType::f32, problem.inputs.at("x").shape());
  for (int64_t row = 0; row < problem.c["rows"]; ++row) {
    const Eigen::ArrayXf x = floats("x", row * cols, cols),
                         t = floats("dy", row * cols, cols) * floats("gamma", 0, cols);
    const float mu = floats("mu", row, 1)(0), rsigma = floats("rsigma", row, 1)(0);
    const Eigen::ArrayXf tx = t * x;
    const float mean_tn =
        (std::accumulate(tx.begin(), tx.end(), 0.0F) - mu * std::accumulate(t.begin(), t.end(), 0.0F)) *
        rsigma / static_cast<float>(cols);
    const Eigen::ArrayXf result = rsigma * (t - t.mean() - (x - mu) * rsigma * (has_last_term ? mean_tn : 0));
    store(result.cast<double>().transpose(), Lines::rows(row, row + 1, cols), dx);
  }
  return {{"dx", dx}};
}

TEST(Allowance, ExpandedDifferencesWidenNothingByDefault) {
  const std::string line = "layernorm_bwd rows=16 cols=768 values=offset:3";
  const Problem plain(line), allowed(line, allowing("expanded_differences"));
  EXPECT_TRUE(plain.verdict_on(layernorm_gradient(plain, false)).failed());
  EXPECT_TRUE(plain.verdict_on(layernorm_gradient(plain, true)).failed());
  EXPECT_TRUE(passes(allowed.verdict_on(layernorm_gradient(allowed, true))));
}

}  // namespace
}  // namespace karat
