// The norms and softmax_bwd: known values, correct kernels written here in f32, and faulty ones.
#include <numeric>

#include "tests/reference/support.h"

namespace karat {
namespace {

using Row = std::vector<float>;
using testing::DoubleNear;

Row row_of(const Tensor& tensor, int64_t row) {
  Row values(tensor.shape().back());
  for (int64_t j = 0; j < std::ssize(values); ++j)
    values[j] = static_cast<float>(tensor[row * std::ssize(values) + j]);
  return values;
}

float mean_of(const Row& row) {
  return std::accumulate(row.begin(), row.end(), 0.0F) / static_cast<float>(row.size());
}

float squared_deviations(const Row& row, float mu) {
  return std::accumulate(row.begin(), row.end(), 0.0F,
                         [&](float sum, float x) { return sum + (x - mu) * (x - mu); });
}

struct Moments {
  float mu;
  float variance;
};

Moments two_passes(const Row& row) {
  return {mean_of(row), squared_deviations(row, mean_of(row)) / static_cast<float>(row.size())};
}

Moments running(const Row& row) {
  float count = 0;
  float mu = 0;
  float squares = 0;
  for (const float x : row) {
    const float step = x - mu;
    mu += step / ++count;
    squares += step * (x - mu);
  }
  return {mu, squares / count};
}

Moments over_one_less(const Row& row) {
  return {mean_of(row), squared_deviations(row, mean_of(row)) / static_cast<float>(row.size() - 1)};
}

Moments difference_of_squares(const Row& row) {
  const float mu = mean_of(row);
  return {mu, std::max(squared_deviations(row, 0) / static_cast<float>(row.size()) - mu * mu, 0.0F)};
}

Moments padding_counted(const Row& row) {
  Row padded = row;
  padded.resize(std::bit_ceil(row.size()));
  return {mean_of(row), squared_deviations(padded, mean_of(row)) / static_cast<float>(row.size())};
}

Verdict layernorm_with(Moments (*moments)(const Row&), const std::string& words) {
  const Problem problem("layernorm_fwd " + words);
  const Row gamma = row_of(problem.inputs.at("gamma"), 0);
  const Row beta = row_of(problem.inputs.at("beta"), 0);
  const int64_t cols = problem.c["cols"];
  Tensors outputs = problem.ideal();
  for (int64_t i = 0; i < problem.c["rows"]; ++i) {
    const Row x = row_of(problem.inputs.at("x"), i);
    const auto [mu, variance] = moments(x);
    const float rsigma = 1 / std::sqrt(variance + 1e-6F);
    outputs.at("mu").set(i, mu);
    outputs.at("rsigma").set(i, rsigma);
    for (int64_t j = 0; j < cols; ++j)
      outputs.at("y").set(i * cols + j, (x[j] - mu) * rsigma * gamma[j] + beta[j]);
  }
  return problem.verdict_on(outputs);
}

struct LayerNormGradient {
  bool subtracts_mean = true;
  int64_t rows_left_out = 0;  ///< of dgamma and dbeta

  Verdict operator()(const std::string& words) const {
    const Problem problem("layernorm_bwd " + words);
    const Row gamma = row_of(problem.inputs.at("gamma"), 0);
    const int64_t cols = problem.c["cols"];
    Tensors outputs = problem.ideal();
    Row dgamma(cols);
    Row dbeta(cols);
    for (int64_t i = 0; i < problem.c["rows"]; ++i) {
      const auto mu = static_cast<float>(problem.inputs.at("mu")[i]);
      const auto rsigma = static_cast<float>(problem.inputs.at("rsigma")[i]);
      const Row dy = row_of(problem.inputs.at("dy"), i);
      Row n = row_of(problem.inputs.at("x"), i);
      Row t(cols);
      Row tn(cols);
      for (int64_t j = 0; j < cols; ++j) {
        n[j] = n[j] * rsigma - mu * rsigma;
        t[j] = dy[j] * gamma[j];
        tn[j] = t[j] * n[j];
        if (i < rows_left_out) continue;
        dgamma[j] += dy[j] * n[j];
        dbeta[j] += dy[j];
      }
      const float mean_t = subtracts_mean ? mean_of(t) : 0;
      const float mean_tn = mean_of(tn);
      for (int64_t j = 0; j < cols; ++j)
        outputs.at("dx").set(i * cols + j, rsigma * (t[j] - mean_t - n[j] * mean_tn));
    }
    for (int64_t j = 0; j < cols; ++j) {
      outputs.at("dgamma").set(j, dgamma[j]);
      outputs.at("dbeta").set(j, dbeta[j]);
    }
    return problem.verdict_on(outputs);
  }
};

Verdict softmax_gradient(const std::string& words, int64_t left_out_of_sum = 0) {
  const Problem problem("softmax_bwd " + words);
  const int64_t cols = problem.c["cols"];
  const auto scale = static_cast<float>(problem.c.real("scale"));
  Tensors outputs = problem.ideal();
  for (int64_t i = 0; i < problem.c["rows"]; ++i) {
    const Row dy = row_of(problem.inputs.at("dy"), i);
    const Row y = row_of(problem.inputs.at("y"), i);
    const float sum = std::inner_product(dy.begin(), dy.end() - left_out_of_sum, y.begin(), 0.0F);
    for (int64_t j = 0; j < cols; ++j)
      outputs.at("dx").set(i * cols + j, scale * (dy[j] * y[j] - y[j] * sum));
  }
  return problem.verdict_on(outputs);
}

TEST(Norm, GivesKnownValues) {
  const Problem layer("layernorm_fwd rows=1 cols=2 epsilon=3 x.data=1,3 gamma.data=2,4 beta.data=10,20");
  EXPECT_THAT(layer.ideal("mu"), ElementsAre(2));
  EXPECT_THAT(layer.ideal("rsigma"), ElementsAre(0.5));
  EXPECT_THAT(layer.ideal("y"), ElementsAre(9, 22));
  const Problem rms(
      "rmsnorm_fwd rows=1 cols=2 epsilon=11 zero_centered_gamma=true x.data=1,3 gamma.data=3,-3");
  EXPECT_THAT(rms.ideal("y"), ElementsAre(1, -1.5));

  const Problem gradient(
      "layernorm_bwd rows=1 cols=2 dy.data=1,0 x.data=1,3 mu.data=2 rsigma.data=0.5 gamma.data=2,4");
  EXPECT_THAT(gradient.ideal("dx"), ElementsAre(0.375, -0.375));
  EXPECT_THAT(gradient.ideal("dgamma"), ElementsAre(-0.5, 0));
  EXPECT_THAT(gradient.ideal("dbeta"), ElementsAre(1, 0));
}

TEST(Norm, GivesBetaForAConstantRowUnlessEpsilonIsZero) {
  const std::string line = "layernorm_fwd rows=1 cols=2 x.data=7,7 beta.data=1,2";
  EXPECT_THAT(Problem(line).ideal("y"), ElementsAre(1, 2));
  EXPECT_THAT(Problem(line).ideal("rsigma"), ElementsAre(DoubleNear(1000, 1e-3)));
  EXPECT_EQ(Problem(line + " epsilon=0").expected.at("y").state_at(0), State::unspecified);
}

TEST(Norm, RoundGammaErasesASmallGamma) {
  const std::string line =
      "rmsnorm_fwd rows=1 cols=1 epsilon=0 weight_dtype=bf16 zero_centered_gamma=true x.data=2 "
      "gamma.data=0.001953125";
  EXPECT_THAT(Problem(line).ideal("y"), ElementsAre(1.001953125));
  EXPECT_THAT(Problem(line + " round_gamma=true").ideal("y"), ElementsAre(1));
}

TEST(Norm, LeavesOpenAGradientWhoseStepsMayOverflow) {
  const auto is_open = [](std::string_view line, const Model& model = {}) {
    return Problem(line, model).expected.at("dx").state_at(0) == State::unspecified;
  };
  EXPECT_TRUE(is_open("layernorm_bwd rows=1 cols=3 x.data=-100,0,100 dy.data=1e37,0,0 gamma.data=1,1,1"));
  EXPECT_FALSE(is_open("layernorm_bwd rows=1 cols=3 x.data=-100,0,100 dy.data=1e35,0,0 gamma.data=1,1,1"));
  const char* past_f16 = "rmsnorm_bwd rows=1 cols=2 dtype=f16 x.data=900,300 dy.data=1000,1 gamma.data=100,1";
  EXPECT_FALSE(is_open(past_f16));
  EXPECT_TRUE(is_open(past_f16, allowing("narrow_intermediates")));
}

TEST(Norm, RefusesANegativeRsigma) {
  EXPECT_THAT(error_of([] { return Problem("rmsnorm_bwd rows=2 cols=3 rsigma.data=1,-2"); }),
              HasSubstr("rsigma[1] = -2"));
}

TEST(RowOps, PassCorrectKernelsInEveryValueClass) {
  for (const std::string& values : common_value_classes()) {
    for (const char* shape :
         {"rows=60 cols=2", "rows=40 cols=7 dtype=f16", "rows=9 cols=130 dtype=bf16", "rows=3 cols=1000"}) {
      for (int seed = 0; seed < 4; ++seed) {
        const std::string words = fmt::format("{} values={}:{}", shape, values, seed);
        EXPECT_TRUE(passes(layernorm_with(two_passes, words))) << words;
        EXPECT_TRUE(passes(layernorm_with(running, words))) << words;
        EXPECT_TRUE(passes(LayerNormGradient{}(words))) << words;
        EXPECT_TRUE(passes(softmax_gradient(words + " scale=3"))) << words;
      }
    }
  }
}

TEST(Norm, CatchesAWrongVarianceOnShortRowsWithALargeOffset) {
  for (int seed = 0; seed < 16; ++seed) {
    const std::string words = fmt::format("rows=12 cols=6 values=offset:{}", seed);
    EXPECT_FALSE(passes(layernorm_with(over_one_less, words))) << words;
    EXPECT_FALSE(passes(layernorm_with(over_one_less, words + " dtype=bf16"))) << words;
    EXPECT_FALSE(passes(layernorm_with(difference_of_squares, words))) << words;
  }
}

TEST(Norm, LeavesOutARowWhereDyTimesXOverflowsBeforeASmallGain) {
  const auto state = [](const std::string& dy) {
    return Problem("layernorm_bwd rows=1 cols=2 x.data=2,-2 gamma.data=1e-4,1e-4 dy.data=1," + dy)
        .expected.at("dx")
        .state_at(0);
  };
  EXPECT_EQ(state("1e37"), State::checked);
  EXPECT_EQ(state("3e38"), State::unspecified);
}

TEST(Norm, LeavesOutAColumnWhereDyTimesOneFactorOfNOverflows) {
  const auto state = [](const std::string& line) { return Problem(line).expected.at("dgamma").state_at(0); };
  for (const std::string op : {"layernorm_bwd", "rmsnorm_bwd"}) {
    for (const std::string x : {"4,-4", "0.25,-0.25"}) {
      const std::string line = fmt::format("{} rows=1 cols=2 x.data={} dy.data=", op, x);
      EXPECT_EQ(state(line + "5e37,1"), State::checked) << line;
      EXPECT_EQ(state(line + "1e38,1"), State::unspecified) << line;
    }
  }
}

TEST(RowOps, CatchPlantedFaults) {
  EXPECT_FALSE(passes(layernorm_with(over_one_less, "rows=4 cols=768 dtype=bf16")));
  EXPECT_FALSE(passes(layernorm_with(padding_counted, "rows=4 cols=768 dtype=bf16 values=positive:0")));
  EXPECT_FALSE(passes(LayerNormGradient{.subtracts_mean = false}("rows=4 cols=4096 dtype=bf16")));
  EXPECT_FALSE(passes(LayerNormGradient{.rows_left_out = 1}("rows=20000 cols=3 values=integers:0")));
  EXPECT_FALSE(passes(softmax_gradient("rows=4 cols=1000 dtype=bf16", 1)));
}

TEST(SoftmaxBwd, TakesYAsGivenAndIgnoresWhatACausalMaskHides) {
  const Problem problem(
      "softmax_bwd rows=2 cols=2 scale=2 mask=causal dy.data=4,nan,1,3 y.data=0.5,inf,0.25,0.75");
  EXPECT_THAT(problem.ideal("dx"), ElementsAre(2, 0, -0.75, 0.75));
}

TEST(FusedNorm, AppliesItsStepsInOrder) {
  const std::string line =
      "rmsnorm_fwd rows=2 cols=2 epsilon=0 gamma.data=2,4 x.data=1,-5,2,2 residual.present=true "
      "residual.data=2,2,3,3 ";
  EXPECT_THAT(Problem(line).ideal("residual_out"), ElementsAre(3, -3, 5, 5));
  const std::string gate = line + "gate.present=true gate.data=0,0,0,0 gate_kind=sigmoid ";
  EXPECT_THAT(Problem(gate + "gate_at=before").ideal("y"), ElementsAre(2, -4, 2, 4));
  EXPECT_THAT(Problem(gate + "rows_per_mod=2 mod_scale.present=true mod_scale.data=1,2 "
                             "mod_shift.present=true mod_shift.data=10,20")
                  .ideal("y"),
              ElementsAre(12, 14, 12, 26));
  EXPECT_THAT(error_of([] { parse_case("rmsnorm_fwd rows=1 cols=1 residual_out.offset=1"); }),
              HasSubstr("residual_out is absent without residual.present=true"));
}

TEST(FusedNorm, TellsEachRoundingFromItsAbsence) {
  const std::string line = "rmsnorm_fwd rows=4 cols=256 dtype=bf16 residual.present=true ";
  const Problem unrounded(line);
  for (const char* rounding : {"norm_input=rounded", "round_before_gain=true"}) {
    const Problem rounded(line + rounding);
    EXPECT_FALSE(passes(rounded.verdict_on(unrounded.ideal()))) << rounding;
    EXPECT_FALSE(passes(unrounded.verdict_on(rounded.ideal()))) << rounding;
  }
}

TEST(FusedNorm, QuantizingARoundedResultNeedsAnAllowance) {
  const std::string line = "rmsnorm_fwd rows=4 cols=256 dtype=bf16";
  const Tensors outputs = ideal_outputs(
      compute_expected(parse_case("block_quantize m=4 n=256"), {{"x", Problem(line).ideal().at("y")}}));
  EXPECT_FALSE(passes(Problem(line + " quantize=true").verdict_on(outputs)));
  EXPECT_TRUE(passes(Problem(line + " quantize=true", allowing("narrow_intermediates")).verdict_on(outputs)));
}

}  // namespace
}  // namespace karat
