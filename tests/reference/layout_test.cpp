// Results that follow from the definitions of the layout and sequence ops.
#include "tests/reference/support.h"

namespace karat {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

TEST(Tile, NestsItsLevels) {
  const Problem problem("tile m=128 n=128 dtype=f16 tiles=64x32/8x8 values=codes:0");
  const Tensor y = problem.ideal().at("y");
  ASSERT_THAT(y.shape(), ElementsAre(1, 2, 4, 8, 4, 8, 8));
  EXPECT_EQ(y.code(((((1 * 4 + 1) * 8 + 0) * 4 + 1) * 8 + 6) * 8 + 5), 70 * 128 + 45);
}

TEST(Tile, PadsWithZerosThatUntileIgnores) {
  EXPECT_THAT(Problem("tile m=1 n=3 tiles=2x2 x.data=1,2,3").ideal("y"), ElementsAre(1, 2, 0, 0, 3, 0, 0, 0));
  EXPECT_THAT(Problem("untile m=1 n=3 tiles=2x2 y.data=1,2,9,9,3,9,9,9").ideal("x"), ElementsAre(1, 2, 3));
}

TEST(Tile, SwizzlesChunksWithinARow) {
  const std::map<int, std::array<int, 8>> flips = {
      {128, {0, 1, 2, 3, 4, 5, 6, 7}}, {64, {0, 0, 1, 1, 2, 2, 3, 3}}, {32, {0, 0, 0, 0, 1, 1, 1, 1}}};
  for (const auto& [bytes, of_row] : flips) {
    const int n = bytes / 2;
    const Problem problem(
        fmt::format("tile m=8 n={0} dtype=f16 tiles=8x{0} swizzle={1} values=codes:0", n, bytes));
    const Tensor y = problem.ideal().at("y");
    for (int row = 0; row < 8; ++row) EXPECT_EQ(y.code(row * n + of_row[row] * 8), row * n) << bytes;
  }
}

TEST(Tile, ReadsEverySpellingOfTiles) {
  const auto spelled = [](const std::string& text) {
    return parse_case("tile m=1 n=1 tiles=" + text).text("tiles");
  };
  for (const char* text : {"64x32/8x8", "64X32/8X8", "(64,32)(8,8)", "((64,32),(8,8))", "[[64,32],[8,8]]"})
    EXPECT_EQ(spelled(text), "64x32/8x8");
  EXPECT_EQ(spelled("(8,)"), "8");
  EXPECT_EQ(spelled("()"), "none");
}

TEST(Tile, RefusesBadTilesAndSwizzles) {
  const auto error = [](const std::string& rest) {
    return error_of([&] { parse_case("tile m=1 n=1 " + rest); });
  };
  for (const std::string text : {"0x8", "8x", "2x2x2", "ax8"})
    EXPECT_THAT(error("tiles=" + text), HasSubstr("one or two sizes"));
  for (const std::string text : {"8x8/3x8", "8/2x2"})
    EXPECT_THAT(error("tiles=" + text), HasSubstr("must divide"));
  EXPECT_THAT(error("tiles=1x1/1x1/1x1/1x1/1x1"), HasSubstr("at most 9 sizes"));
  EXPECT_THAT(error("swizzle=128"),
              HasSubstr("tile: with swizzle=128 the last axis of y must be 128 bytes, got 32"));
}

TEST(FlipSequences, ReversesThePaddingToo) {
  const std::string line = "flip_sequences len=5 dim=1 x.data=1,2,3,4,5 lengths.data=";
  EXPECT_THAT(Problem(line + "3").ideal("y"), ElementsAre(3, 2, 1, 5, 4));
  EXPECT_THAT(Problem(line + "0").ideal("y"), ElementsAre(5, 4, 3, 2, 1));
  EXPECT_THAT(error_of([&] { Problem(line + "6"); }), HasSubstr("from 0 to len=5, got lengths[0] = 6"));
}

TEST(ShiftRight, WritesZeroWhereASegmentStarts) {
  const Problem problem(
      "shift_right len=5 dim=1 segmented=true x.data=1,nan,3,4,5 segment_ids.data=7,7,0,0,7");
  EXPECT_THAT(problem.ideal("y"), ElementsAre(0, 1, 0, 3, 0));
}

TEST(SinusoidalPositions, OrdersColumnsByVariant) {
  const auto second_row = [](const std::string& rest) {
    const std::vector<double> y = Problem("sinusoidal_positions len=2 " + rest).ideal("y");
    return std::vector(y.begin() + std::ssize(y) / 2, y.end());
  };
  EXPECT_THAT(second_row("dim=3 max_scale=8"),
              Pointwise(DoubleNear(1e-7), {std::sin(1), std::cos(1), std::sin(0.25)}));
  EXPECT_THAT(second_row("dim=5 variant=split min_scale=2 max_scale=8"),
              Pointwise(DoubleNear(1e-7), {std::sin(2), std::sin(0.5), std::cos(2), std::cos(0.5), 0.0}));
}

TEST(SinusoidalPositions, PassesF32AnglesButNotF16Frequencies) {
  const Problem problem("sinusoidal_positions len=2048 dim=46");
  const auto table = [&](DType frequency_dtype) {
    Tensors outputs = problem.ideal();
    for (int t = 0; t < 2048; ++t) {
      for (int j = 0; j < 46; ++j) {
        const float w = std::exp(static_cast<float>(j - j % 2) * -(std::log(10000.0F) / 46));
        const float angle = static_cast<float>(t) * static_cast<float>(round_to(frequency_dtype, w));
        outputs.at("y").set(t * 46 + j, j % 2 == 0 ? std::sin(angle) : std::cos(angle));
      }
    }
    return outputs;
  };
  EXPECT_TRUE(passes(problem.verdict_on(table(DType::f32))));
  EXPECT_FALSE(passes(problem.verdict_on(table(DType::f16))));
}

}  // namespace
}  // namespace karat
