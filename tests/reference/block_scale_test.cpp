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

}  // namespace
}  // namespace karat
