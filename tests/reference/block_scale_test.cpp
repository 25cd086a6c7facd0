// Results that follow from the definitions of the block-scaling ops.
#include "tests/reference/support.h"

namespace karat {
namespace {

using testing::IsNan;

Problem quantize_row(const std::string& rest) { return Problem("block_quantize m=1 dtype=f32 " + rest); }

TEST(BlockQuantize, FloorsAmaxAndNotTheScale) {
  EXPECT_THAT(quantize_row("n=1 x.data=0").ideal("scale"), ElementsAre(1e-4F / 448));
  EXPECT_THAT(quantize_row("n=1 x.data=0 scale_rule=pow2_up").ideal("scale"), ElementsAre(0x1p-22));
  EXPECT_THAT(quantize_row("n=1 x.data=0 scale_rule=mx").ideal("scale"), ElementsAre(0x1p-127));
}

TEST(BlockQuantize, Pow2UpRoundsUpAndMxClips) {
  const std::string line = "n=3 block_n=1 x.data=500,448,448.00003 scale_dtype=e8m0 scale_rule=";
  EXPECT_THAT(quantize_row(line + "pow2_up").ideal("scale"), ElementsAre(2, 1, 2));
  EXPECT_THAT(quantize_row(line + "pow2_up").ideal("q"), ElementsAre(256, 448, 224));
  EXPECT_THAT(quantize_row(line + "mx").ideal("scale"), ElementsAre(1, 1, 1));
  EXPECT_THAT(quantize_row(line + "mx").ideal("q"), ElementsAre(448, 448, 448));
}

TEST(BlockQuantize, BreaksTiesAsAsked) {
  const std::string line = "n=6 out_dtype=e2m1 scale_rule=mx x.data=0.75,-1.75,3.5,5,3.5000002,-0.25";
  EXPECT_THAT(quantize_row(line).ideal("q"), ElementsAre(1, -2, 4, 4, 4, 0));
  EXPECT_THAT(quantize_row(line + " tie=zero").ideal("q"), ElementsAre(0.5, -1.5, 3, 4, 4, 0));
  EXPECT_EQ(quantize_row(line).ideal().at("q").code(5), 8);
  EXPECT_EQ(quantize_row(line + " tie=zero").ideal().at("q").code(5), 0);
}

TEST(BlockQuantize, ANonFiniteValueSpoilsOnlyItsBlock) {
  const Problem problem = quantize_row("n=5 block_n=2 x.data=nan,1,2,3,-inf");
  using enum State;
  EXPECT_THAT(problem.expected.at("scale").state, ElementsAre(unspecified, checked, unspecified));
  EXPECT_THAT(problem.expected.at("q").state,
              ElementsAre(unspecified, unspecified, checked, checked, unspecified));
}

TEST(BlockQuantize, MultiplyingByTheReciprocalOfQmaxNeedsFastMath) {
  for (const std::string allowance : {"", "fast_math"}) {
    const Problem problem("block_quantize m=200 n=16", allowing(allowance));
    const Tensor& x = problem.inputs.at("x");
    Tensors outputs = problem.ideal();
    for (int64_t row = 0; row < 200; ++row) {
      float amax = 0;
      for (int64_t i = 16 * row; i < 16 * row + 16; ++i)
        amax = std::max(amax, std::abs(static_cast<float>(x[i])));
      const float scale = amax * (1.0F / 448);
      outputs.at("scale").set(row, scale);
      for (int64_t i = 16 * row; i < 16 * row + 16; ++i)
        outputs.at("q").set(i, static_cast<float>(x[i]) / scale);
    }
    EXPECT_EQ(problem.verdict_on(outputs).passed(), !allowance.empty());
    outputs.at("q").set_code(7, outputs.at("q").code(7) ^ 2);
    EXPECT_FALSE(passes(problem.verdict_on(outputs)));
  }
}

TEST(BlockDequantize, DecodesBothEndsOfE8m0) {
  const Problem problem(
      "block_dequantize m=1 n=3 dtype=e2m1 block_n=1 scale_dtype=e8m0 q.data=6,6,0 scale.data=0,1.7e38,nan");
  EXPECT_THAT(problem.ideal("x"), ElementsAre(6 * 0x1p-127, kInfinity, IsNan()));
}

TEST(ScaleLayout, TransposesAndRepeatsRows) {
  const Problem problem("scale_layout mn=4 k=200 block_mn=3 scale.data=1,2,3,4");
  EXPECT_THAT(problem.ideal("out"), ElementsAre(1, 1, 1, 3, 2, 2, 2, 4));
}

TEST(ScaleLayout, StartsEachGroupOnANewWord) {
  const Problem problem(
      "scale_layout g=3 mn=1 k=6 block_k=1 format=packed_ue8m0_k_grouped group_sizes.data=5,0,1 "
      "scale.data=1,2,4,8,0.5,16");
  const Tensor out = problem.ideal().at("out");
  EXPECT_EQ(out.code(0), 0x8281807F);
  EXPECT_EQ(out.code(4), 0x7E);
  EXPECT_EQ(out.code(8), 0x83);
  EXPECT_EQ(problem.expected.at("out").state_at(1), State::unspecified);
}

TEST(ScaleLayout, RefusesInputsThatItCannotPack) {
  const auto error = [](const std::string& rest) {
    return error_of([&] { Problem("scale_layout mn=1 " + rest); });
  };
  const std::string grouped = "g=2 k=128 format=packed_ue8m0_k_grouped ";
  EXPECT_THAT(error("k=1 format=packed_ue8m0 scale.data=3"),
              HasSubstr("powers of two, got scale[0,0,0] = 3"));
  EXPECT_THAT(error(grouped + "group_sizes.data=100,27"), HasSubstr("must sum to k=128, got 127"));
  EXPECT_THAT(error(grouped + "group_sizes.data=129,-1"), HasSubstr("got group_sizes[1] = -1"));
  EXPECT_THAT(error(grouped + "group_sizes.data=100,28 out_rows=1"),
              HasSubstr("out_rows must be at least 2"));
}

TEST(BlockQuantize, Int8DividesAndBreaksTiesAsAsked) {
  const std::string line = "block_quantize m=1 n=4 out_dtype=i8 x.data=-254,1,-3,5 tie=";
  EXPECT_THAT(Problem(line + "even").ideal("q"), ElementsAre(-127, 0, -2, 2));
  EXPECT_THAT(Problem(line + "zero").ideal("q"), ElementsAre(-127, 0, -1, 2));
  EXPECT_THAT(Problem(line + "away").ideal("q"), ElementsAre(-127, 1, -2, 3));
}

TEST(BlockQuantize, SwizzlesScalesInTilesOf128By4) {
  const std::string line = "block_quantize m=130 n=6 block_n=1";
  const std::vector<double> plain = Problem(line).ideal("scale");
  const Problem swizzled(line + " scale_layout=swizzled");
  EXPECT_THAT(swizzled.expected.at("scale").shape, ElementsAre(256, 8));
  const std::vector<double> scales = swizzled.ideal("scale");
  EXPECT_EQ(scales[16], plain[6]);                   // (1, 0)
  EXPECT_EQ(scales[4 + 3], plain[32 * 6 + 3]);       // (32, 3)
  EXPECT_EQ(scales[1536 + 17], plain[129 * 6 + 5]);  // (129, 5)
  EXPECT_EQ(swizzled.expected.at("scale").state_at(512 + 2), State::unspecified);
}

/// The verdict on a kernel that wrote one scale and these codes.
Verdict verdict_on_block(const Problem& problem, double scale, const std::vector<double>& codes) {
  Tensors outputs = problem.ideal();
  outputs.at("scale").set(0, scale);
  for (int64_t i = 0; i < std::ssize(codes); ++i) outputs.at("q").set(i, codes[i]);
  return problem.verdict_on(outputs);
}

TEST(BlockQuantize, Nvfp4JudgesCodesAgainstTheKernelsOwnScale) {
  // 102 / 6 = 17 lies midway between two e4m3 values.
  const Problem problem("block_quantize m=1 n=3 scale_rule=nvfp4 global_scale.data=1 x.data=102,42,12");
  EXPECT_TRUE(passes(verdict_on_block(problem, 16, {6, 3, 1})));
  EXPECT_TRUE(passes(verdict_on_block(problem, 16, {6, 3, 0.5})));  // 0.75 is a tie too
  EXPECT_TRUE(passes(verdict_on_block(problem, 18, {6, 2, 0.5})));
  EXPECT_THAT(verdict_on_block(problem, 18, {6, 3, 0.5}).message, HasSubstr("given the kernel's own choice"));
  EXPECT_FALSE(passes(verdict_on_block(problem, 15, {6, 3, 1})));
  EXPECT_THAT(error_of([] { Problem("block_quantize m=1 n=1 scale_rule=nvfp4 global_scale.data=0"); }),
              HasSubstr("global_scale must be from 2^-100 to 2^100, got 0"));
}

TEST(QuantizedResult, TakesEitherPowerOfTwoButNothingBetween) {
  const Problem problem("activation_fwd rows=1 cols=2 kind=srelu quantize=true scale_rule=mx x.data=16,3");
  EXPECT_TRUE(passes(verdict_on_block(problem, 1, {256, 9})));
  EXPECT_TRUE(passes(verdict_on_block(problem, 0.5, {448, 18})));
  EXPECT_FALSE(passes(verdict_on_block(problem, 0.5, {256, 9})));
  EXPECT_THAT(verdict_on_block(problem, 0.75, {352, 12}).message,
              HasSubstr("must be a power of two from 0.5 to 1, got 0.75"));
}

}  // namespace
}  // namespace karat
