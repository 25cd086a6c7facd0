// The reference's number formats against the host conversions in CUDA's headers.
#include <gtest/gtest.h>

#ifdef KARAT_HAVE_CUDA
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include "tests/reference/formats.h"

namespace karat {
namespace {

using enum DType;

__nv_fp8_interpretation_t fp8_kind(DType dtype) { return dtype == e4m3 ? __NV_E4M3 : __NV_E5M2; }

double cuda_decode(DType dtype, uint16_t code) {
  switch (dtype) {
    case f16:
      return __half2float(__half_raw{code});
    case bf16:
      return __bfloat162float(__nv_bfloat16_raw{code});
    case e2m1:
      return __half2float(__nv_cvt_fp4_to_halfraw(code, __NV_E2M1));
    case e8m0:
      return __bfloat162float(__nv_cvt_e8m0_to_bf16raw(code));
    default:
      return __half2float(__nv_cvt_fp8_to_halfraw(code, fp8_kind(dtype)));
  }
}

uint16_t cuda_encode(DType dtype, double x, Overflow overflow) {
  switch (dtype) {
    case f16:
      return __half_raw(__double2half(x)).x;
    case bf16:
      return __nv_bfloat16_raw(__double2bfloat16(x)).x;
    case e2m1:
      return __nv_cvt_double_to_fp4(x, __NV_E2M1, cudaRoundNearest);
    default:
      return __nv_cvt_double_to_fp8(x, overflow == Overflow::saturate ? __NV_SATFINITE : __NV_NOSAT,
                                    fp8_kind(dtype));
  }
}

/// The same bits, or both NaN.
bool identical(double a, double b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b) || (std::isnan(a) && std::isnan(b));
}

void expect_same_rounding(DType dtype, Overflow overflow) {
  std::vector<double> magnitudes = {1e-300, 1e300, kInfinity, kNaN};
  for (const Gap& gap : gaps_of(dtype)) {
    magnitudes.insert(magnitudes.end(), {gap.low, gap.high, gap.tie(), std::nextafter(gap.tie(), 0),
                                         std::nextafter(gap.tie(), kInfinity)});
  }
  for (const double magnitude : magnitudes) {
    for (const double x : {magnitude, -magnitude}) {
      ASSERT_PRED2(identical, cuda_decode(dtype, encode(dtype, x, overflow)),
                   cuda_decode(dtype, cuda_encode(dtype, x, overflow)))
          << name_of(dtype) << " of " << std::hexfloat << x;
    }
  }
}

TEST(CudaFormats, AgreeOnTheValueOfEveryCode) {
  for (const DType dtype : {f16, bf16, e4m3, e5m2, e2m1, e8m0}) {
    for (int code = 0; code < 1 << format_of(dtype).bits; ++code) {
      ASSERT_PRED2(identical, decode(dtype, code), cuda_decode(dtype, code))
          << name_of(dtype) << " code " << code;
    }
  }
}

TEST(CudaFormats, AgreeOnEveryTieAndItsNeighbours) {
  for (const DType dtype : {f16, bf16, e4m3, e5m2, e2m1}) expect_same_rounding(dtype, Overflow::standard);
}

TEST(CudaFormats, AgreeWhenFp8Saturates) {
  for (const DType dtype : {e4m3, e5m2}) expect_same_rounding(dtype, Overflow::saturate);
}

// CUDA rounds to e8m0 only up or down, so only the powers of two themselves can be compared.
TEST(CudaFormats, AgreeOnEveryPowerOfTwoInE8m0) {
  for (int exponent = -130; exponent <= 130; ++exponent) {
    const double x = power_of_two(exponent);
    ASSERT_EQ(encode(e8m0, x), __nv_cvt_double_to_e8m0(x, __NV_NOSAT, cudaRoundPosInf)) << exponent;
  }
}

}  // namespace
}  // namespace karat
#else
TEST(CudaFormats, NeedTheToolkit) { GTEST_SKIP() << "this build has no CUDA headers"; }
#endif
