#include "reference/core/random.h"
#include "tests/reference/formats.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

using enum DType;

TEST(DType, EveryValueEncodesToItsCode) {
  for (const DType dtype : {f16, bf16, e4m3, e5m2, e2m1, e8m0, i8, u8}) {
    for (uint64_t code = 0; code < uint64_t{1} << format_of(dtype).bits; ++code) {
      const double value = decode(dtype, code);
      if (std::isnan(value)) continue;
      ASSERT_EQ(encode(dtype, value), code) << name_of(dtype);
    }
  }
}

TEST(DType, EveryTieGoesToTheEvenCodeAndItsNeighboursToTheNearest) {
  for (const DType dtype : {f16, bf16, e4m3, e5m2, e2m1}) {
    for (const Gap& gap : gaps_of(dtype)) {
      if (gap.high > format_of(dtype).largest) continue;
      ASSERT_EQ(encode(dtype, gap.tie()), gap.low_code + gap.low_code % 2) << name_of(dtype);
      ASSERT_EQ(round_to(dtype, std::nextafter(gap.tie(), 0)), gap.low) << name_of(dtype);
      ASSERT_EQ(round_to(dtype, -std::nextafter(gap.tie(), kInfinity)), -gap.high) << name_of(dtype);
      ASSERT_EQ(ulp(format_of(dtype), gap.low), gap.high - gap.low) << name_of(dtype);
    }
  }
}

TEST(DType, F32RoundsAsTheProcessorDoes) {
  const Random random(1);
  for (uint32_t top = 0; top < 0x7F80; ++top) {
    for (const uint32_t rest : {0U, 0xFFFFU, static_cast<uint32_t>(random.below(top, 0x10000))}) {
      const double low = std::bit_cast<float>(top << 16 | rest);
      const double tie = low + ulp(format_of(f32), low) / 2;
      for (const double x : {low, tie, -tie, std::nextafter(tie, 0), std::nextafter(tie, kInfinity)}) {
        ASSERT_EQ(encode(f32, x), std::bit_cast<uint32_t>(static_cast<float>(x))) << x;
      }
    }
  }
}

TEST(DType, Tf32IsAnF32WordRoundedAtBit13) {
  for (uint32_t word = 0; word < 0x7F800000; word += 0x2000) {
    for (const uint32_t rest : {0U, 0xFFFU, 0x1000U, 0x1001U}) {
      const uint32_t rounded = (word + rest + 0xFFF + (word >> 13 & 1)) & 0xFFFFE000;
      ASSERT_EQ(encode(tf32, std::bit_cast<float>(word + rest)), rounded);
    }
  }
  EXPECT_EQ(encode(tf32, kNaN), 0x7FFFE000U);
  EXPECT_EQ(encode(tf32, -kInfinity), 0xFF800000U);
}

TEST(DType, OverflowFollowsTheFormat) {
  EXPECT_EQ(encode(e4m3, 464), 0x7EU);
  EXPECT_TRUE(std::isnan(round_to(e4m3, 464.001)));
  EXPECT_TRUE(std::isnan(round_to(e4m3, -kInfinity)));
  EXPECT_EQ(encode(e5m2, 61439), 0x7BU);
  EXPECT_EQ(encode(e5m2, 61440), 0x7CU);
  EXPECT_EQ(round_to(f16, -65520), -kInfinity);
  EXPECT_EQ(round_to(bf16, 1e300), kInfinity);
  EXPECT_EQ(round_to(e2m1, -kInfinity), -6);
  EXPECT_TRUE(std::isnan(round_to(e8m0, 0x1p128)));
}

TEST(DType, SaturationClampsInfinityAndKeepsNaN) {
  EXPECT_EQ(round_to(e4m3, 1e9, Overflow::saturate), 448);
  EXPECT_EQ(round_to(e5m2, -kInfinity, Overflow::saturate), -57344);
  EXPECT_TRUE(std::isnan(round_to(e5m2, kNaN, Overflow::saturate)));
}

TEST(DType, UnderflowKeepsTheSign) {
  EXPECT_EQ(encode(e4m3, -0x1p-10), 0x80U);
  EXPECT_EQ(encode(e5m2, 0x1p-17), 0U);
  EXPECT_EQ(encode(f16, -1e-300), 0x8000U);
  EXPECT_EQ(encode(f64, -5e-324), 0x8000000000000001U);
  EXPECT_EQ(decode(e8m0, encode(e8m0, 0)), 0x1p-127);
}

TEST(DType, IntegersRoundAndClamp) {
  EXPECT_THAT(values_in(tensor_of(i8, {2.5, 3.5, -200, 200, kNaN})), ElementsAre(2, 4, -128, 127, 0));
  EXPECT_THAT(values_in(tensor_of(u8, {-1, 256})), ElementsAre(0, 255));
  EXPECT_EQ(encode(i32, -1), 0xFFFFFFFFU);
  EXPECT_EQ(encode(i64, -kInfinity), uint64_t{1} << 63);
}

TEST(DType, ReadsOtherLibrariesSpellings) {
  for (const Format& format : kFormats) EXPECT_EQ(parse_dtype(format.name), format.dtype);
  EXPECT_EQ(parse_dtype("bfloat16"), bf16);
  EXPECT_EQ(parse_dtype("torch.float8_e4m3fn"), e4m3);
  EXPECT_EQ(parse_dtype("jax.numpy.float32"), f32);
  EXPECT_EQ(parse_dtype("FP16"), f16);
  EXPECT_EQ(parse_dtype("half"), f16);
  EXPECT_EQ(parse_dtype("F8_E5M2"), e5m2);
  // The fnuz formats have another bias.
  for (const char* name : {"", "fp8", "float8_e4m3fnuz", "torch."}) EXPECT_FALSE(parse_dtype(name)) << name;
}

TEST(Tensor, HoldsAComplexNumberAsTwoScalars) {
  Tensor tensor(c64, {2, 3});
  tensor.set(11, 0.1);
  EXPECT_EQ(tensor.size(), 12);
  EXPECT_EQ(tensor[11], 0.1F);
  EXPECT_EQ(tensor[10], 0);
}

TEST(Tensor, RefusesImpossibleShapes) {
  EXPECT_EQ(error_of([] { (void)Tensor(f32, {2, -1}); }), "no tensor can have the shape [2,-1]");
  EXPECT_THAT(error_of([] { (void)Tensor(f32, {int64_t{1} << 40, int64_t{1} << 40}); }),
              HasSubstr("no tensor can have"));
  EXPECT_EQ(error_of([] { Tensor(f32, {2, 3}).reshape({5}); }), "cannot reshape [2,3] to [5]");
}

TEST(Tensor, LargestFiniteSkipsInfinityAndNaN) {
  EXPECT_EQ(tensor_of(f16, {1, -3, kInfinity, kNaN}).largest_finite(), 3);
}

}  // namespace
}  // namespace karat
