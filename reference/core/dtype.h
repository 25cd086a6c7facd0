// Number formats: their codes, values and rounding. Exponents come from bits, never from log2.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace karat {

enum class DType : uint8_t { f64, f32, tf32, f16, bf16, e4m3, e5m2, e2m1, e8m0, c64, c128, i8, u8, i32, i64 };

/// What a value beyond the largest finite one becomes.
enum class Overflow : uint8_t {
  standard,  ///< infinity; NaN in e4m3 and e8m0; the largest value in e2m1, which has neither
  saturate,  ///< the largest finite value, for infinities too
};

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// 2^exponent for exponents of normal doubles.
constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

/// floor(log2 |x|) for normal doubles; -1023 for zero and 1024 for infinity and NaN.
constexpr int exponent_of(double x) {
  return static_cast<int>(std::bit_cast<uint64_t>(x) >> 52 & 0x7FF) - 1023;
}

struct Format {
  DType dtype;
  std::string_view name;
  int bits;           ///< of one element in a kernel's memory
  int mantissa_bits;  ///< stored fraction bits; 0 for integers
  int min_exponent;   ///< of the smallest normal value
  double largest;     ///< finite

  [[nodiscard]] constexpr double smallest_normal() const { return power_of_two(min_exponent); }
  [[nodiscard]] constexpr double smallest_subnormal() const {
    return smallest_normal() * power_of_two(-mantissa_bits);
  }
};

inline constexpr std::array<Format, 15> kFormats = {{
    {DType::f64, "f64", 64, 52, -1022, 0x1.fffffffffffffp1023},
    {DType::f32, "f32", 32, 23, -126, 0x1.fffffep127},
    {DType::tf32, "tf32", 32, 10, -126, 0x1.ffcp127},
    {DType::f16, "f16", 16, 10, -14, 65504},
    {DType::bf16, "bf16", 16, 7, -126, 0x1.fep127},
    {DType::e4m3, "e4m3", 8, 3, -6, 448},
    {DType::e5m2, "e5m2", 8, 2, -14, 57344},
    {DType::e2m1, "e2m1", 4, 1, 0, 6},
    {DType::e8m0, "e8m0", 8, 0, -127, 0x1p127},
    {DType::c64, "c64", 64, 23, -126, 0x1.fffffep127},
    {DType::c128, "c128", 128, 52, -1022, 0x1.fffffffffffffp1023},
    {DType::i8, "i8", 8, 0, 0, 127},
    {DType::u8, "u8", 8, 0, 0, 255},
    {DType::i32, "i32", 32, 0, 0, 2147483647},
    {DType::i64, "i64", 64, 0, 0, 0x1.fffffffffffffp62},
}};

constexpr const Format& format_of(DType dtype) { return kFormats[static_cast<size_t>(dtype)]; }
inline std::string name_of(DType dtype) { return std::string(format_of(dtype).name); }

constexpr bool is_integer(DType dtype) { return dtype >= DType::i8; }
constexpr bool is_complex(DType dtype) { return dtype == DType::c64 || dtype == DType::c128; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }
/// The dtype of a complex number's parts; any other dtype is its own.
constexpr DType scalar_dtype(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::c64 ? DType::f32 : DType::f64;
}
/// Bytes of one element in a Tensor, where e2m1 takes a whole byte.
constexpr int element_bytes(DType dtype) { return (format_of(dtype).bits + 7) / 8; }

/// Reads our names and those of NumPy, PyTorch, JAX and safetensors: bfloat16, torch.float8_e4m3fn, FP16,
/// half.
std::optional<DType> parse_dtype(std::string_view name);

/// The distance between neighbouring values of a float format around |x|.
constexpr double ulp(const Format& format, double x) {
  const int exponent = std::clamp(exponent_of(x), format.min_exponent, 1023);
  return power_of_two(exponent) * power_of_two(-format.mantissa_bits);
}

/// Rounds to the format's precision, ties to even, as if its exponent had no upper limit.
inline double round_precision(const Format& format, double x) {
  if (format.mantissa_bits == 52 || exponent_of(x) > 512) return x;
  // Next to this constant, doubles are exactly one ulp of the format apart, so the addition rounds.
  const double shift = ulp(format, x) * 0x1.8p52;
  return std::copysign((x + shift) - shift, x);
}

/// The value of `dtype` nearest to x, ties to even, subnormals kept. Integers clamp.
double round_to(DType dtype, double x, Overflow overflow = Overflow::standard);
/// The code of round_to(dtype, x, overflow). For a complex dtype, of one part.
uint64_t encode(DType dtype, double x, Overflow overflow = Overflow::standard);
/// The value of a code. Exact, apart from i64 beyond 2^53.
double decode(DType dtype, uint64_t code);

/// Whether x is nonzero and below the normal range of f32, where flushing hardware sees a zero.
constexpr bool is_f32_subnormal(double x) { return x != 0 && x > -0x1p-126 && x < 0x1p-126; }

}  // namespace karat
