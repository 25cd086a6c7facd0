// Results that follow from each op's definition alone.
#include "reference/ops/cast/fp8_output.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

using testing::DoubleNear;
using testing::IsNan;
using testing::Pointwise;
using Numbers = std::vector<double>;

std::vector<uint64_t> codes_in(const Tensor& tensor) {
  std::vector<uint64_t> codes(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) codes[i] = tensor.code(i);
  return codes;
}

TEST(Add, RoundsOnceToEven) {
  EXPECT_THAT(Problem("add n=5 dtype=f16 a.data=2048,2048,65504,inf,0.5 b.data=1,3,16,-inf,0.25").ideal("y"),
              ElementsAre(2048, 2052, kInfinity, IsNan(), 0.75));
  EXPECT_THAT(codes_in(Problem("add n=2 dtype=bf16 a.data=-0,-1 b.data=-0,1").ideal().at("y")),
              ElementsAre(0x8000, 0));
}

TEST(Add, IntegersWrap) {
  EXPECT_THAT(Problem("add n=2 dtype=i32 a.data=2147483647,-5 b.data=1,3").ideal("y"),
              ElementsAre(-0x1p31, -2));
  EXPECT_THAT(codes_in(Problem("add n=1 dtype=i64 a.data=-9223372036854775808 b.data=-1").ideal().at("y")),
              ElementsAre(INT64_MAX));
}

TEST(Quantize, TakesAmaxBeforeScalingAndClamping) {
  const Problem problem("quantize rows=1 cols=3 x.data=1,-1000,6.25 scale.data=3");
  EXPECT_THAT(problem.ideal("y"), ElementsAre(3, -448, 18));
  EXPECT_THAT(problem.ideal("amax"), ElementsAre(1000));
  EXPECT_THAT(problem.ideal("scale_inv"), ElementsAre(1.0F / 3));
}

TEST(Quantize, RoundsTheProductToF32First) {
  // The exact product lies just above the tie at 17; in f32 it is the tie.
  const Problem problem("quantize rows=1 cols=1 x.data=170 scale.data=0.1");
  ASSERT_EQ(round_to(DType::e4m3, 170 * problem.inputs.at("scale")[0]), 18);
  EXPECT_THAT(problem.ideal("y"), ElementsAre(16));
}

TEST(Quantize, SaturatesUnlessToldNotTo) {
  const std::string line = "quantize rows=1 cols=4 x.data=464,465,61440,-inf scale.data=1 ";
  EXPECT_THAT(Problem(line).ideal("y"), ElementsAre(448, 448, 448, -448));
  EXPECT_THAT(Problem(line + "saturate=false").ideal("y"), ElementsAre(448, IsNan(), IsNan(), IsNan()));
  EXPECT_THAT(Problem(line + "out_dtype=e5m2").ideal("y"), ElementsAre(448, 448, 57344, -57344));
  EXPECT_THAT(Problem(line + "out_dtype=e5m2 saturate=false").ideal("y"),
              ElementsAre(448, 448, kInfinity, -kInfinity));
  EXPECT_THAT(Problem(line).ideal("amax"), ElementsAre(kInfinity));
}

TEST(Quantize, UnderflowKeepsItsSign) {
  const Problem problem("quantize rows=1 cols=4 x.data=-0,-1e-9,0.0009765625,0.001 scale.data=1");
  EXPECT_THAT(codes_in(problem.ideal().at("y")), ElementsAre(0x80, 0x80, 0, 1));
}

TEST(Quantize, AmaxSkipsNaNUnlessItPropagates) {
  const std::string line = "quantize rows=1 cols=2 x.data=nan,-2 ";
  EXPECT_THAT(Problem(line).ideal("amax"), ElementsAre(2));
  EXPECT_THAT(Problem(line + "amax_nan=propagate").ideal("amax"), ElementsAre(IsNan()));
  EXPECT_THAT(Problem(line + "amax_in.present=true amax_in.data=5").ideal("amax"), ElementsAre(5));
}

TEST(Quantize, WritesAmaxAndScaleInvWithoutElements) {
  const Problem problem("quantize rows=0 cols=8 scale.data=4 amax_in.present=true amax_in.data=2.5");
  EXPECT_THAT(problem.ideal("amax"), ElementsAre(2.5));
  EXPECT_THAT(problem.ideal("scale_inv"), ElementsAre(0.25));
}

TEST(Fp8Output, ScalesABoundedResultAndBoundsItsAmax) {
  Problem problem("quantize rows=1 cols=2 scale.data=4");
  const Precision f32(problem.model);
  CastOutput output(problem.c, problem.inputs, problem.model, "y", problem.expected);
  output.store(with_drift(f32.exact(Doubles{{-3, 2.75}}), Doubles{{0.125, 0.5}}), Lines::run(0, 2));
  output.finish();
  const Expectation& y = problem.expected.at("y");
  EXPECT_THAT(y.value, ElementsAre(-12, 11));
  EXPECT_THAT(y.bound, Pointwise(DoubleNear(1e-5), Numbers{0.5, 2}));
  EXPECT_EQ(problem.expected.at("amax").value[0], 3);
  EXPECT_NEAR(problem.expected.at("amax").bound[0], 0.25, 1e-5);
}

TEST(Dequantize, MultipliesAndPassesNonFiniteValuesThrough) {
  EXPECT_THAT(
      Problem("dequantize rows=1 cols=4 dtype=e5m2 out_dtype=f16 x.data=-3,57344,-inf,nan scale_inv.data=1.5")
          .ideal("y"),
      ElementsAre(-4.5, kInfinity, -kInfinity, IsNan()));
  EXPECT_THAT(Problem("dequantize rows=1 cols=1 x.data=7 scale_inv.data=0.1").ideal("y"),
              ElementsAre(7 * 0.1F));
}

/// The unrounded result, with -1 for an unspecified element.
Numbers softmax(const std::string& words) {
  const Expectation y = Problem("softmax_fwd " + words).expected.at("y");
  Numbers values(y.size());
  for (int64_t i = 0; i < y.size(); ++i) values[i] = y.state_at(i) == State::unspecified ? -1 : y.value[i];
  return values;
}

auto near(const Numbers& values) { return Pointwise(DoubleNear(1e-9), values); }

constexpr double kLogisticOfOne = 0.7310585786300049;

TEST(Softmax, ScalesBeforeTheMaximum) {
  EXPECT_THAT(softmax("rows=1 cols=3 x.data=1,2,3"), near({0.09003057317, 0.24472847105, 0.66524095577}));
  EXPECT_THAT(softmax("rows=1 cols=2 x.data=1000,1002 scale=-0.5"),
              near({kLogisticOfOne, 1 - kLogisticOfOne}));
  EXPECT_THAT(softmax("rows=1 cols=2 x.data=1,9 scale=0"), near({0.5, 0.5}));
}

TEST(Softmax, ReducesAnyAxis) {
  const Numbers columns = {0.5, 1 - kLogisticOfOne, 0.5, kLogisticOfOne};
  for (const char* shape : {"rows=2 axis=-2", "rows=2 axis=2", "h=2 rows=1 axis=1", "b=2 rows=1 axis=-4"}) {
    EXPECT_THAT(softmax(std::string(shape) + " cols=2 x.data=5,0,5,1"), near(columns)) << shape;
  }
}

TEST(Softmax, CausalMasksKeepTheirDiagonal) {
  EXPECT_THAT(softmax("rows=2 cols=3 scale=0 mask=causal"), near({1, 0, 0, 0.5, 0.5, 0}));
  EXPECT_THAT(softmax("rows=2 cols=3 scale=0 mask=causal_bottom_right"),
              near({0.5, 0.5, 0, 1. / 3, 1. / 3, 1. / 3}));
  EXPECT_THAT(softmax("rows=2 cols=2 scale=0 mask=causal axis=-2"), near({0.5, 0, 0.5, 1}));
}

TEST(Softmax, EmptyLinesFollowEmptyRow) {
  const std::string words = "rows=3 cols=2 scale=0 mask=causal_bottom_right empty_row=";
  EXPECT_THAT(softmax(words + "zero"), near({0, 0, 1, 0, 0.5, 0.5}));
  EXPECT_THAT(softmax(words + "uniform"), near({0.5, 0.5, 1, 0, 0.5, 0.5}));
  EXPECT_THAT(softmax(words + "unspecified"), near({-1, -1, 1, 0, 0.5, 0.5}));
}

TEST(Softmax, AMaskByteOfOneHidesAndBroadcasts) {
  const std::string words = "b=2 h=2 rows=1 cols=2 mask=tensor mask_tensor.data=0,1,1,0 ";
  EXPECT_THAT(softmax(words + "mask_b=2"), near({1, 0, 1, 0, 0, 1, 0, 1}));
  EXPECT_THAT(softmax(words + "mask_h=2"), near({1, 0, 0, 1, 1, 0, 0, 1}));
}

TEST(Softmax, HiddenAndMinusInfiniteElementsAreExactlyZero) {
  const Problem problem("softmax_fwd rows=1 cols=3 mask=tensor mask_tensor.data=1,0,0 x.data=nan,-inf,2");
  EXPECT_THAT(problem.ideal("y"), ElementsAre(0, 0, 1));
  EXPECT_THAT(problem.expected.at("y").bound, ElementsAre(0, 0, testing::Gt(0)));
}

TEST(Softmax, ABadLineIsUnspecifiedAndLeavesTheOthersAlone) {
  for (const char* bad : {"nan,1", "inf,1", "-inf,-inf", "3e38,1"}) {
    EXPECT_THAT(softmax(fmt::format("rows=2 cols=2 scale=2 x.data={},4,4", bad)), near({-1, -1, 0.5, 0.5}))
        << bad;
  }
  EXPECT_THAT(softmax("rows=2 cols=2 mask=tensor mask_tensor.data=2,0,1,0"), near({-1, -1, 0, 1}));
}

TEST(Softmax, Minus10000GivesHiddenElementsAShareNearTheFill) {
  const std::string words = "rows=1 cols=2 mask=tensor mask_fill=minus_10000 empty_row=uniform ";
  EXPECT_THAT(softmax(words + "mask_tensor.data=0,1 x.data=0,5"), near({1, 0}));
  EXPECT_THAT(softmax(words + "mask_tensor.data=0,1 x.data=-9999,5"),
              near({kLogisticOfOne, 1 - kLogisticOfOne}));
  EXPECT_THAT(softmax(words + "mask_tensor.data=0,1 x.data=-10001,5"), near({0, 0}));
  EXPECT_THAT(softmax(words + "mask_tensor.data=1,1"), near({0, 0}));
  EXPECT_THAT(softmax(words + "mask_tensor.data=0,0 x.data=-10000,-10001"), near({0, 0}));
  EXPECT_THAT(softmax(words + "mask_tensor.data=0,0 x.data=-20000,-20000"), near({0.5, 0.5}));
}

TEST(Gemm, EveryLayoutStoresTheSameProduct) {
  for (const char* words : {"layout=nn a.data=1,2,3,4,5,6 b.data=7,8,9,10,11,12",
                            "layout=nt a.data=1,2,3,4,5,6 b.data=7,9,11,8,10,12",
                            "layout=tn a.data=1,4,2,5,3,6 b.data=7,8,9,10,11,12",
                            "layout=tt a.data=1,4,2,5,3,6 b.data=7,9,11,8,10,12"}) {
    EXPECT_THAT(Problem(std::string("gemm m=2 n=2 k=3 ") + words).ideal("d"), ElementsAre(58, 64, 139, 154))
        << words;
  }
}

TEST(Gemm, AnEmptySumIsTheAddendOrZero) {
  EXPECT_THAT(Problem("gemm m=1 n=2 k=0").ideal("d"), ElementsAre(0, 0));
  EXPECT_THAT(Problem("gemm m=1 n=2 k=0 accumulate=true c.data=1.5,-2").ideal("d"), ElementsAre(1.5, -2));
}

TEST(Gemm, TheBoundFollowsTheTermsNotTheResult) {
  const Expectation d =
      Problem("gemm m=1 n=1 k=2 accumulate=true a.data=1.5,-1.5 b.data=2,2 c.data=0.5").expected.at("d");
  EXPECT_EQ(d.value[0], 0.5);
  EXPECT_DOUBLE_EQ(d.bound[0], (2 + 32) * 0x1p-24 * 6.5);
}

TEST(Gemm, IntegerSumsAreExactWhileTheAccumulatorHoldsThem) {
  const auto bound = [](const std::string& words) {
    return Problem("gemm m=1 n=1 " + words).expected.at("d").bound[0];
  };
  EXPECT_EQ(bound("k=50000 dtype=bf16 values=integers:1"), 0);
  EXPECT_EQ(bound("k=5 a.data=2048,2048,2048,2048,0 b.data=2048,2048,2048,2048,1"), 0);
  EXPECT_GT(bound("k=5 a.data=2048,2048,2048,2048,1 b.data=2048,2048,2048,2048,1"), 0);
}

TEST(Gemm, NonFiniteTermsSpreadAndAPossibleOverflowIsUnspecified) {
  EXPECT_THAT(Problem("gemm m=1 n=3 k=2 a.data=inf,1 b.data=-1,1,0,1,1,-inf").ideal("d"),
              ElementsAre(-kInfinity, IsNan(), IsNan()));
  EXPECT_THAT(Problem("gemm m=1 n=2 k=2 a.data=3e38,-3e38 b.data=1,1,0.5,0").expected.at("d").state,
              ElementsAre(State::unspecified, State::checked));
}

}  // namespace
}  // namespace karat
