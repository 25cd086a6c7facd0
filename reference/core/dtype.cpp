#include "reference/core/dtype.h"

#include "reference/core/text.h"

namespace karat {
namespace {

/// Bits below the mantissa in a code: tf32 sits in an f32 word.
constexpr int unused_bits(const Format& format) { return format.dtype == DType::tf32 ? 13 : 0; }
constexpr uint64_t sign_bit(const Format& format) { return uint64_t{1} << (format.bits - 1); }
constexpr bool has_infinity(DType dtype) {
  return dtype != DType::e4m3 && dtype != DType::e2m1 && dtype != DType::e8m0;
}

/// The code nearest to a magnitude within the range of a signed float format narrower than f64.
inline uint64_t magnitude_code(const Format& format, double magnitude) {
  const int exponent = std::max(exponent_of(magnitude), format.min_exponent);
  // Doubles next to 2^52 are whole numbers, so the sum rounds, and its low bits count the steps.
  const double sum = magnitude * power_of_two(format.mantissa_bits - exponent) + 0x1p52;
  const auto steps = static_cast<int64_t>(std::bit_cast<uint64_t>(sum) & 0xFFFFFFFF);
  const int64_t binades = exponent - format.min_exponent;
  return static_cast<uint64_t>((binades << format.mantissa_bits) + steps) << unused_bits(format);
}

/// Of a value within the format's range. With a constant format this is a few instructions.
[[gnu::always_inline]] inline uint64_t ordinary_code(const Format& format, double x) {
  return std::bit_cast<uint64_t>(x) >> 63 << (format.bits - 1) | magnitude_code(format, std::abs(x));
}

double decode_magnitude(const Format& format, uint64_t code) {
  code >>= unused_bits(format);
  const int binades = std::max(static_cast<int>(code >> format.mantissa_bits), 1) - 1;
  const int64_t steps = static_cast<int64_t>(code) - (int64_t{binades} << format.mantissa_bits);
  const double magnitude =
      static_cast<double>(steps) * power_of_two(format.min_exponent + binades - format.mantissa_bits);
  if (magnitude <= format.largest) return magnitude;
  return has_infinity(format.dtype) && steps == int64_t{1} << format.mantissa_bits ? kInfinity : kNaN;
}

double round_to_integer(const Format& format, double x) {
  if (std::isnan(x)) return 0;
  const double lowest = format.dtype == DType::u8 ? 0 : -power_of_two(format.bits - 1);
  return std::clamp(std::nearbyint(x), lowest, format.largest);
}

}  // namespace

std::optional<DType> parse_dtype(std::string_view name) {
  static const std::array<Names, kFormats.size()> kSpellings = {{
      {"float64", "fp64", "double"},
      {"float32", "fp32", "float", "single"},
      {"tfloat32", "tensorfloat32"},
      {"float16", "fp16", "half"},
      {"bfloat16"},
      {"float8_e4m3fn", "float8_e4m3", "fp8_e4m3", "fp8e4m3", "f8_e4m3", "f8e4m3fn", "e4m3fn"},
      {"float8_e5m2", "fp8_e5m2", "fp8e5m2", "f8_e5m2", "f8e5m2"},
      {"float4_e2m1fn", "float4_e2m1", "fp4_e2m1", "fp4", "f4", "e2m1fn"},
      {"float8_e8m0fnu", "float8_e8m0", "f8_e8m0", "ue8m0", "e8m0fnu"},
      {"complex64", "cfloat"},
      {"complex128", "cdouble"},
      {"int8"},
      {"uint8", "byte"},
      {"int32", "int"},
      {"int64", "long"},
  }};
  for (const Format& format : kFormats) {
    if (name == format.name) return format.dtype;
  }
  const std::string word = lowercase(name.substr(name.rfind('.') + 1));  // drops "torch." and "jax.numpy."
  for (const Format& format : kFormats) {
    if (word == format.name || contains(kSpellings[static_cast<size_t>(format.dtype)], word))
      return format.dtype;
  }
  return std::nullopt;
}

double round_to(DType dtype, double x, Overflow overflow) {
  const Format& format = format_of(dtype);
  if (is_integer(dtype)) return round_to_integer(format, x);
  if (std::isnan(x)) return dtype == DType::e2m1 ? format.largest : x;
  if (dtype == DType::e8m0) x = std::max(std::abs(x), format.smallest_normal());
  const double rounded = round_precision(format, x);
  if (std::abs(rounded) <= format.largest) return rounded;
  if (overflow == Overflow::saturate || dtype == DType::e2m1) return std::copysign(format.largest, x);
  return has_infinity(dtype) ? std::copysign(kInfinity, x) : kNaN;
}

uint64_t encode(DType dtype, double x, Overflow overflow) {
  if (std::abs(x) <= format_of(DType::f16).largest) {
    if (dtype == DType::bf16) return ordinary_code(format_of(DType::bf16), x);
    if (dtype == DType::f16) return ordinary_code(format_of(DType::f16), x);
    if (dtype == DType::f32) return ordinary_code(format_of(DType::f32), x);
  }
  dtype = scalar_dtype(dtype);
  const Format& format = format_of(dtype);
  if (dtype > DType::f64 && dtype < DType::e8m0 && std::abs(x) <= format.largest)
    return ordinary_code(format, x);
  const double value = round_to(dtype, x, overflow);
  if (is_integer(dtype))
    return static_cast<uint64_t>(static_cast<int64_t>(value)) & (UINT64_MAX >> (64 - format.bits));
  if (dtype == DType::e8m0) return std::isnan(value) ? 0xFF : exponent_of(value) + 127;
  const uint64_t step = uint64_t{1} << unused_bits(format);
  if (std::isnan(value)) return sign_bit(format) - step;
  if (dtype == DType::f64) return std::bit_cast<uint64_t>(value);
  const uint64_t sign = std::signbit(value) ? sign_bit(format) : 0;
  return sign | (magnitude_code(format, format.largest) + (std::isinf(value) ? step : 0));
}

double decode(DType dtype, uint64_t code) {
  switch (scalar_dtype(dtype)) {
    case DType::f64:
      return std::bit_cast<double>(code);
    case DType::f32:
    case DType::tf32:
      return std::bit_cast<float>(static_cast<uint32_t>(code));
    case DType::e8m0:
      return code == 0xFF ? kNaN : power_of_two(static_cast<int>(code) - 127);
    case DType::i8:
      return static_cast<int8_t>(code);
    case DType::u8:
      return static_cast<uint8_t>(code);
    case DType::i32:
      return static_cast<int32_t>(code);
    case DType::i64:
      return static_cast<double>(static_cast<int64_t>(code));
    default: {
      const Format& format = format_of(dtype);
      const double magnitude = decode_magnitude(format, code & (sign_bit(format) - 1));
      return (code & sign_bit(format)) != 0 ? -magnitude : magnitude;
    }
  }
}

}  // namespace karat
