// activation_fwd, activation_bwd, transpose and cast_transpose.
#include "tests/reference/support.h"

namespace karat {
namespace {

using Function = std::function<float(float)>;

/// The verdict on a plain kernel that computes f(x), or dy * f(x), in f32.
Verdict verdict_on(const std::string& line, const Function& f, std::string_view allowances = "") {
  const Problem problem(line, allowing(allowances));
  const bool is_gradient = problem.inputs.contains("dy");
  Tensors outputs = problem.ideal();
  Tensor& result = outputs.at(is_gradient ? "dx" : "y");
  const Tensor& x = problem.inputs.at("x");
  for (int64_t i = 0; i < x.size(); ++i)
    result.set(
        i, f(static_cast<float>(x[i])) * static_cast<float>(is_gradient ? problem.inputs.at("dy")[i] : 1));
  return problem.verdict_on(outputs);
}

float sigmoid(float t) { return 1 / (1 + std::exp(-t)); }
float gelu_tanh(float x) { return std::tanh(0.79788456F * x * (1 + 0.044715F * x * x)); }
float gelu(float x) { return x * (0.5F + 0.5F * gelu_tanh(x)); }
float gelu_slope(float x) {
  const float t = gelu_tanh(x);
  return 0.5F * x * ((1 - t * t) * (0.79788456F + 0.1070322243F * x * x)) + 0.5F * (1 + t);
}
float phi(float x) { return 0.5F * (1 + std::erf(x / std::sqrt(2.0F))); }
float erf_gelu(float x) { return x * phi(x); }
float erf_gelu_slope(float x) { return phi(x) + x * std::exp(-0.5F * x * x) * 0.39894228F; }
float silu(float x) { return x * sigmoid(x); }
float silu_slope(float x) { return x * (sigmoid(x) * (1 - sigmoid(x))) + sigmoid(x); }
float qgelu(float x) { return x * sigmoid(1.702F * x); }
float qgelu_slope(float x) { return silu_slope(1.702F * x); }

TEST(Activation, GivesKnownValues) {
  const std::map<std::string, std::array<double, 4>> known = {
      {"gelu", {0.841191990608, -0.045402305912, 1.082964083846, -0.086099256624}},
      {"silu", {0.731058578630, -0.238405844044, 0.927670511871, -0.090784248785}},
      {"qgelu", {0.845795765933, -0.064341376856, 1.067779606556, -0.073815354309}},
      {"srelu", {1, 0, 2, 0}}};
  for (const auto& [kind, values] : known) {
    const Problem forward("activation_fwd rows=1 cols=2 x.data=1,-2 kind=" + kind);
    const Problem backward("activation_bwd rows=1 cols=2 x.data=1,-2 dy.data=1,1 kind=" + kind);
    for (int i = 0; i < 2; ++i) {
      EXPECT_NEAR(forward.expected.at("y").value[i], values[i], 1e-12) << kind;
      EXPECT_NEAR(backward.expected.at("dx").value[i], values[2 + i], 1e-12) << kind;
    }
  }
}

TEST(Activation, ActivatesTheFirstHalf) {
  EXPECT_THAT(Problem("activation_fwd rows=1 cols=2 kind=sreglu x.data=3,-1,5,7").ideal("y"),
              ElementsAre(45, 0));
  EXPECT_THAT(Problem("activation_bwd rows=1 cols=1 kind=sreglu x.data=3,5 dy.data=2").ideal("dx"),
              ElementsAre(60, 18));
}

TEST(Activation, MultipliesWhereASelectWouldHideInfinity) {
  EXPECT_THAT(Problem("activation_bwd rows=1 cols=3 kind=relu x.data=0,nan,inf dy.data=inf,1,2").ideal("dx"),
              ElementsAre(testing::IsNan(), 0, 2));
}

TEST(Activation, PassesTheTextbookFormulasInF32) {
  const std::map<std::string, std::pair<Function, Function>> kernels = {
      {"gelu", {gelu, gelu_slope}},
      {"gelu_erf", {erf_gelu, erf_gelu_slope}},
      {"silu", {silu, silu_slope}},
      {"qgelu", {qgelu, qgelu_slope}}};
  for (const auto& [kind, functions] : kernels) {
    for (const char* values : {"codes:0", "normal:1"}) {
      const std::string words = " rows=256 cols=256 kind=" + kind + " x.values=" + values;
      EXPECT_TRUE(passes(verdict_on("activation_fwd" + words, functions.first))) << words;
      EXPECT_TRUE(passes(verdict_on("activation_bwd" + words, functions.second))) << words;
    }
  }
}

TEST(Activation, CatchesPlantedFaults) {
  const std::string words = " rows=32 cols=64 ";
  EXPECT_TRUE(verdict_on("activation_fwd dtype=bf16" + words, erf_gelu).failed());
  EXPECT_TRUE(verdict_on("activation_bwd dtype=bf16" + words, erf_gelu_slope).failed());
  EXPECT_TRUE(verdict_on("activation_fwd kind=qgelu" + words, [](float x) {
                return x * sigmoid(1.70201F * x);
              }).failed());
  EXPECT_TRUE(verdict_on("activation_bwd kind=relu values=integers:1" + words, [](float x) {
                return x >= 0 ? 1.0F : 0.0F;
              }).failed());
}

TEST(Activation, NeedsAnAllowanceForACoarseTanhOrANarrowSigmoid) {
  const auto coarse = [](float x) {
    return x * (0.5F + 0.5F * static_cast<float>(round_to(DType::f16, gelu_tanh(x))));
  };
  const std::string gelu_line = "activation_fwd rows=32 cols=64 dtype=bf16";
  EXPECT_TRUE(verdict_on(gelu_line, coarse).failed());
  EXPECT_TRUE(passes(verdict_on(gelu_line, coarse, "fast_math")));

  const auto narrow = [](float x) { return x * static_cast<float>(round_to(DType::bf16, sigmoid(x))); };
  EXPECT_TRUE(verdict_on(gelu_line + " kind=silu", narrow).failed());
  EXPECT_TRUE(passes(verdict_on(gelu_line + " kind=silu", narrow, "narrow_intermediates")));
}

TEST(Activation, TakesAmaxBeforeScalingAndAfterTheGate) {
  const Problem problem(
      "activation_fwd rows=1 cols=2 kind=reglu out_dtype=e4m3 x.data=30,1,-20,3 scale.data=2");
  EXPECT_THAT(problem.ideal("y"), ElementsAre(-448, 6));
  EXPECT_THAT(problem.ideal("amax"), ElementsAre(600));
  Tensors outputs = problem.ideal();
  outputs.at("amax").set(0, 600.001);
  EXPECT_TRUE(problem.verdict_on(outputs).failed());
}

TEST(Activation, LeavesOpenAnFp8ResultThatOverflowsBeforeItsScale) {
  const Problem problem(
      "activation_fwd rows=1 cols=2 kind=reglu out_dtype=e4m3 x.data=1e10,1e10,1e29,1e28 scale.data=1e-37");
  EXPECT_THAT(problem.expected.at("y").state, ElementsAre(State::unspecified, State::checked));
}

TEST(Activation, LeavesOpenAResultThatOverflowsAsANarrowIntermediate) {
  const char* line = "activation_fwd rows=1 cols=2 kind=srelu dtype=f16 out_dtype=f32 x.data=200,300";
  EXPECT_EQ(Problem(line).expected.at("y").state_at(1), State::checked);
  const Problem unfused(line, allowing("narrow_intermediates"));
  EXPECT_EQ(unfused.expected.at("y").state_at(0), State::checked);
  EXPECT_EQ(unfused.expected.at("y").state_at(1), State::unspecified);
}

TEST(Activation, AcceptsAnErfSlopeThatIsRoundedAwayInTheFarTail) {
  const Tensors zero = {{"dx", Tensor(DType::f32, {1, 1})}};
  const std::string line = "activation_bwd rows=1 cols=1 kind=gelu_erf dy.data=1 x.data=";
  EXPECT_TRUE(passes(Problem(line + "-12.5").verdict_on(zero)));
  EXPECT_FALSE(passes(Problem(line + "-4.5").verdict_on(zero)));
}

TEST(Activation, AcceptsAGradientWhoseFirstProductUnderflows) {
  const Problem problem("activation_bwd rows=1 cols=1 kind=silu dy.data=1e-30 x.data=-30");
  const float sigmoid = 1 / (1 + std::exp(30.0F));
  Tensor dx(DType::f32, {1, 1});
  dx.set(0, 1e-30F * sigmoid * (1 - 30 * (1 - sigmoid)));
  EXPECT_TRUE(passes(problem.verdict_on({{"dx", dx}})));
  dx.set(0, 1.1 * dx[0]);
  EXPECT_FALSE(passes(problem.verdict_on({{"dx", dx}})));
}

TEST(Transpose, KeepsThePayloadOfANan) {
  const Problem problem("transpose rows=2 cols=3 dtype=f16 values=codes:32256");
  Tensors outputs = problem.ideal();
  EXPECT_EQ(outputs.at("y").code(1), 32256 + 3);
  outputs.at("y").set_code(1, 32256);
  EXPECT_TRUE(problem.verdict_on(outputs).failed());
}

TEST(CastTranspose, SumsTheUnscaledUnroundedResult) {
  const Problem problem("cast_transpose rows=2 cols=2 fusion=dbias dy.data=17,1,1000,2 scale.data=2");
  EXPECT_THAT(problem.ideal("y_t"), ElementsAre(32, 448, 2, 4));
  EXPECT_THAT(problem.ideal("dbias"), ElementsAre(1017, 3));
  EXPECT_EQ(problem.expected.at("dbias").bound[0], 0);
}

TEST(CastTranspose, RejectsOrientationsThatDifferWithinTheBound) {
  const Problem problem("cast_transpose rows=2 cols=3 fusion=dact_dbias out_dtype=f32");
  Tensors outputs = problem.ideal();
  outputs.at("y_t").set_code(1, outputs.at("y_t").code(1) + 1);
  EXPECT_THAT(problem.verdict_on(outputs).message, HasSubstr("y_t must have the bits of y, got y_t[0,1]"));
}

TEST(CastTranspose, TiesTheKindToTheFusion) {
  EXPECT_EQ(parse_case("cast_transpose rows=1 cols=1 fusion=dgated").text("kind"), "geglu");
  EXPECT_THAT(error_of([] { parse_case("cast_transpose rows=1 cols=1 fusion=dgated kind=silu"); }),
              HasSubstr("kind must be geglu or"));
}

TEST(ClampedSwiglu, ClampsTheActivatedInputFromAboveOnly) {
  const std::string words =
      " rows=1 cols=3 kind=swiglu_clamped limit=2 slope=100 gate_layout=interleaved x.data=5,1,1,-9,-3,2";
  const Problem forward("activation_fwd" + words);
  EXPECT_THAT(forward.ideal("y"), ElementsAre(4, -1, 0));
  EXPECT_GT(forward.expected.at("y").value[2], -1e-120);
  const Problem backward("activation_bwd" + words + " dy.data=1,1,1");
  const std::vector<double> dx = backward.ideal("dx");
  EXPECT_THAT(std::vector(dx.begin(), dx.begin() + 4), ElementsAre(0, 2, -1, 0));
  EXPECT_EQ(backward.expected.at("dx").state_at(5), State::unspecified);  // exactly at the limit
}

}  // namespace
}  // namespace karat
