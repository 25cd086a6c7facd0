// cvt. One function converts between any two types, and the common conversions have loops that vectorise.
#include "tools/emulator/instructions/lanewise.h"
#include "tools/emulator/instructions/table.h"
#include "tools/emulator/numbers.h"

namespace karat::emulator {
namespace {

/// An integer type, as its bits and sign.
struct Range {
  static Range of(Type type) { return {static_cast<uint8_t>(bits_of(type)), emulator::is_signed(type)}; }

  [[nodiscard]] uint64_t highest() const { return ~uint64_t{0} >> (64 - bits + is_signed); }
  [[nodiscard]] int64_t lowest() const { return is_signed ? static_cast<int64_t>(~highest()) : 0; }
  [[nodiscard]] uint64_t extend(uint64_t value) const {
    value <<= 64 - bits;
    return is_signed ? static_cast<int64_t>(value) >> (64 - bits) : value >> (64 - bits);
  }
  [[nodiscard]] uint64_t clamp(uint64_t value, bool is_negative) const {
    return is_negative ? std::max(static_cast<int64_t>(value), lowest()) : std::min(value, highest());
  }

  uint8_t bits;
  bool is_signed;
};

constexpr Format format_of(Type type) {
  switch (type) {
    case Type::f64:
      return kF64;
    case Type::tf32:
      return kTf32;
    case Type::f16:
    case Type::f16x2:
      return kF16;
    case Type::bf16:
    case Type::bf16x2:
      return kBf16;
    default:
      return kF32;
  }
}

struct Conversion {
  Type to;
  Type from;
  Range to_range;
  Range from_range;
  Rounding rounding = Rounding::nearest;
  bool is_to_integer = false;  ///< in value, whatever the type
  bool flushes = false;
  bool saturates = false;  ///< to an integer's range, or to [0, 1]
  bool stays_finite = false;
  bool is_relu = false;
};

uint64_t float_to_integer(const Conversion& how, double value) {
  const Range range = how.to_range;
  if (std::isnan(value)) {
    return how.from == Type::f64 || range.bits == 64 ? range.extend(uint64_t{1} << (range.bits - 1)) : 0;
  }
  if (value < 0)
    return value <= static_cast<double>(range.lowest()) ? range.lowest() : static_cast<int64_t>(value);
  return value >= static_cast<double>(range.highest()) ? range.highest() : static_cast<uint64_t>(value);
}

/// Conversions to and from f64 keep a NaN's sign and the upper bits of its payload.
uint64_t convert_nan(const Conversion& how, uint64_t bits) {
  const Format to = format_of(how.to), from = format_of(how.from);
  if (to != kF64 && from != kF64) return to.nan();
  const uint64_t payload = bits << (64 - from.mantissa_bits) >> (64 - to.mantissa_bits);
  return ((bits & from.sign()) != 0 ? to.sign() : 0) | to.infinity() | to.smallest_normal() / 2 | payload;
}

uint64_t float_to_float(const Conversion& how, uint64_t bits, double value) {
  if (how.saturates) value = value > 0 ? std::min(value, 1.0) : 0;
  if (how.is_relu && value <= 0) value = 0;
  if (std::isnan(value)) return convert_nan(how, bits);
  const uint64_t result = encode(value, format_of(how.to), how.rounding, how.stays_finite);
  return how.flushes && how.to == Type::f32 ? flush(static_cast<uint32_t>(result), kF32) : result;
}

uint64_t convert(const Conversion& how, uint64_t bits) {
  if (is_integer(how.from)) {
    bits = how.from_range.extend(bits);
    const bool is_negative = how.from_range.is_signed && static_cast<int64_t>(bits) < 0;
    if (is_integer(how.to)) return how.to_range.clamp(bits, is_negative);
    if (how.saturates) return is_negative || bits == 0 ? 0 : format_of(how.to).one();
    return encode(is_negative, is_negative ? -bits : bits, 0, format_of(how.to), how.rounding);
  }
  const Format from = format_of(how.from);
  if (how.flushes && from == kF32 && how.to != Type::f16) {
    bits = std::bit_cast<uint32_t>(canonical(flush(widen(static_cast<uint32_t>(bits), from))));
  }
  double value = decode(bits, from);
  if (how.is_to_integer) value = round_to_integer(value, how.rounding);
  if (is_integer(how.to)) return float_to_integer(how, value);
  return float_to_float(how, bits, value) << (how.to == Type::tf32 ? kF32.bits() - kTf32.bits() : 0);
}

template <class To, class From>
To convert_one(Conversion how, From bits) {
  return static_cast<To>(convert(how, bits));
}

uint32_t convert_two(Conversion how, uint32_t upper, uint32_t lower) {
  return static_cast<uint32_t>(convert(how, upper) << 16 | convert(how, lower));
}

template <class To, class From>
To cast(From value) {
  return static_cast<To>(value);
}

template <const Format& kFormat>
uint32_t narrow_one(float value) {
  return narrow(value, kFormat);
}

template <const Format& kFormat>
[[gnu::always_inline]] inline uint32_t narrow_two(float upper, float lower) {
  return narrow(upper, kFormat) << 16 | narrow(lower, kFormat);
}

float widen_f16(uint32_t bits) { return canonical(widen(bits, kF16)); }
float widen_bf16(uint32_t bits) { return widen(bits, kBf16); }
float clamp_to_unit(float value) { return value > 0 ? std::min(value, 1.0F) : 0; }
float round_to_even(float value) { return canonical(std::nearbyint(value)); }
uint32_t round_to_tf32(float value) { return narrow(value, kTf32) << (kF32.bits() - kTf32.bits()); }

struct Away {
  bool stays_finite;
};

/// ptxas does this on the bits, and so drops the low bits of a NaN, which may leave an infinity.
uint32_t round_away_to_tf32(Away how, uint32_t bits) {
  constexpr uint32_t kLastPlace = 1U << (kF32.bits() - kTf32.bits());
  const auto is_finite = [](uint32_t each) { return (each & kF32.nan()) < kF32.infinity(); };
  bits = (bits + (is_finite(bits) ? kLastPlace / 2 : 0)) & -kLastPlace;
  return bits - (how.stays_finite && !is_finite(bits) ? kLastPlace : 0);
}

int32_t truncate(float value) {
  const auto within = static_cast<int32_t>(std::abs(value) < 0x1p31F ? value : 0);
  return value >= 0x1p31F ? INT32_MAX : value <= -0x1p31F ? INT32_MIN : within;
}

template <class Action>
void with_any_integer(Decoder& decoder, Type type, const Action& action) {
  with_type<uint8_t, uint16_t, uint32_t, uint64_t, int8_t, int16_t, int32_t, int64_t>(decoder, type, action);
}

/// Null if the conversion is not a common one.
Handler find_quick(Decoder& decoder, const Conversion& how) {
  Handler handler = nullptr;
  if (is_integer(how.to) && is_integer(how.from) && !how.saturates) {
    with_any_integer(decoder, how.to, [&]<class To> {
      with_any_integer(decoder, how.from, [&]<class From> { handler = lanewise<cast<To, From>>; });
    });
    return handler;
  }
  struct Row {
    Type to;
    Type from;
    Handler handler;
    Rounding rounding = Rounding::nearest;
    bool is_to_integer = false;
    bool saturates = false;
  };
  static constexpr Row kRows[] = {
      {Type::f32, Type::f16, lanewise<widen_f16>},
      {Type::f32, Type::bf16, lanewise<widen_bf16>},
      {Type::f16, Type::f32, lanewise<narrow_one<kF16>>},
      {Type::bf16, Type::f32, lanewise<narrow_one<kBf16>>},
      {Type::f16x2, Type::f32, lanewise<narrow_two<kF16>>},
      {Type::bf16x2, Type::f32, lanewise<narrow_two<kBf16>>},
      {Type::tf32, Type::f32, lanewise<round_to_tf32>},
      {Type::f64, Type::f32, lanewise<cast<double, float>>},
      {Type::f32, Type::f64, lanewise<cast<float, double>>},
      {Type::f32, Type::f32, lanewise<cast<uint32_t, uint32_t>>},
      {Type::f64, Type::f64, lanewise<cast<uint64_t, uint64_t>>},
      {Type::f32, Type::s32, lanewise<cast<float, int32_t>>},
      {Type::f32, Type::u32, lanewise<cast<float, uint32_t>>},
      {Type::f32, Type::s64, lanewise<cast<float, int64_t>>},
      {Type::s32, Type::f32, lanewise<truncate>, Rounding::zero, true},
      {Type::f32, Type::f32, lanewise<round_to_even>, Rounding::nearest, true},
      {Type::f32, Type::f32, lanewise<clamp_to_unit>, Rounding::nearest, false, true},
  };
  const auto* row = std::ranges::find_if(kRows, [&](const Row& each) {
    return each.to == how.to && each.from == how.from && each.rounding == how.rounding &&
           each.is_to_integer == how.is_to_integer && each.saturates == how.saturates;
  });
  return row == std::end(kRows) || how.flushes || how.stays_finite || how.is_relu ? nullptr : row->handler;
}

Handler find_general(const Conversion& how) {
  const bool is_from_wide = how.from_range.bits == 64;
  if (how.to == Type::f16x2 || how.to == Type::bf16x2) return lanewise<convert_two, Calls::active>;
  if (how.to_range.bits == 64) {
    return is_from_wide ? lanewise<convert_one<uint64_t, uint64_t>, Calls::active>
                        : lanewise<convert_one<uint64_t, uint32_t>, Calls::active>;
  }
  return is_from_wide ? lanewise<convert_one<uint32_t, uint64_t>, Calls::active>
                      : lanewise<convert_one<uint32_t, uint32_t>, Calls::active>;
}

bool is_scalar(Type type) {
  return is_unsigned(type) || is_signed(type) || type == Type::f16 || type == Type::bf16 ||
         type == Type::f32 || type == Type::f64;
}

void decode_cvt(Decoder& decoder) {
  const Type to = decoder.take_type(), from = decoder.take_type();
  Conversion how{to, from, Range::of(to), Range::of(from)};
  const int to_integer = decoder.take_one_of({"rni", "rzi", "rmi", "rpi"});
  how.is_to_integer = to_integer >= 0;
  const int rounding = how.is_to_integer ? to_integer : decoder.take_one_of({"rn", "rz", "rm", "rp"});
  how.rounding = static_cast<Rounding>(std::max(rounding, 0));
  how.flushes = decoder.take("ftz");
  how.saturates = decoder.take("sat");
  how.stays_finite = decoder.take("satfinite");
  how.is_relu = decoder.take("relu");

  const bool is_pair = how.to == Type::f16x2 || how.to == Type::bf16x2;
  const bool is_from_f32_only = is_pair || how.to == Type::tf32;
  if (is_from_f32_only ? how.from != Type::f32 : !is_scalar(how.to) || !is_scalar(how.from)) decoder.reject();
  decoder.write(0, how.to);
  decoder.read(1, how.from);
  if (is_pair) decoder.read(2, how.from);
  const Handler quick = find_quick(decoder, how);
  decoder.emit(quick != nullptr ? quick : find_general(how), how);
}

void decode_away(Decoder& decoder) {
  for (const char* modifier : {"rna", "tf32", "f32"}) decoder.need(modifier);
  emit_lanewise<round_away_to_tf32>(decoder, Away{decoder.take("satfinite")});
}

// Pairs of numbers of 8 bits or fewer. Those of 6 bits take a byte each.

struct Relu {
  bool is_on;

  [[nodiscard]] float operator()(float value) const { return is_on & (value <= 0) ? 0 : value; }
};

template <const Format& kFormat>
struct Pairs {
  static constexpr int kShift = kFormat.bits() == 4 ? 4 : 8;

  static uint32_t from_floats(Relu relu, float upper, float lower) {
    return narrow(relu(upper), kFormat, true) << kShift | narrow(relu(lower), kFormat, true);
  }

  static uint32_t from_halves(Relu relu, uint32_t pair) {
    return from_floats(relu, widen(pair >> 16, kF16), widen(pair, kF16));
  }

  /// Each code in f16, without and with .relu.
  static inline const auto kHalves = [] {
    std::array<std::array<uint16_t, 256>, 2> halves{};
    for (uint32_t code = 0; code < 256; ++code) {
      halves[0][code] = narrow(widen(code, kFormat), kF16);
      halves[1][code] = narrow(Relu{true}(widen(code, kFormat)), kF16);
    }
    return halves;
  }();

  static uint32_t to_halves(Relu relu, uint32_t pair) {
    const auto& halves = kHalves[relu.is_on ? 1 : 0];
    return uint32_t{halves[pair >> kShift & 255]} << 16 | halves[pair & 255];
  }

  static void decode(Decoder& decoder) {
    decoder.need_one_of({"e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "e2m1x2"});
    decoder.need("rn");
    const Relu relu{decoder.take("relu")};
    const Type packed = kShift == 4 ? Type::b8 : Type::b16;
    if (!decoder.take("satfinite")) {
      decoder.need("f16x2");
      decoder.write(0, Type::f16x2);
      decoder.read(1, packed);
      return decoder.emit(lanewise<to_halves>, relu);
    }
    const bool is_from_floats = decoder.need_one_of({"f32", "f16x2"}) == 0;
    decoder.write(0, packed);
    decoder.read(1, is_from_floats ? Type::f32 : Type::f16x2);
    if (is_from_floats) decoder.read(2, Type::f32);
    decoder.emit(is_from_floats ? lanewise<from_floats> : lanewise<from_halves>, relu);
  }
};

struct ToScale {
  Rounding rounding;
  bool stays_finite;
};

uint16_t scales_from_floats(ToScale how, float upper, float lower) {
  return encode_e8m0(upper, how.rounding, how.stays_finite) << 8 |
         encode_e8m0(lower, how.rounding, how.stays_finite);
}

uint16_t scales_from_halves(ToScale how, uint32_t pair) {
  return scales_from_floats(how, widen(pair >> 16, kBf16), widen(pair, kBf16));
}

uint32_t scales_to_halves(uint16_t pair) {
  return narrow_two<kBf16>(decode_e8m0(pair >> 8), decode_e8m0(pair & 0xff));
}

void decode_scales(Decoder& decoder) {
  decoder.need("ue8m0x2");
  if (decoder.take("rn")) {
    decoder.need("bf16x2");
    return emit_lanewise<scales_to_halves, Calls::active>(decoder);
  }
  const ToScale how{decoder.need_one_of({"rz", "rp"}) == 0 ? Rounding::zero : Rounding::up,
                    decoder.take("satfinite")};
  decoder.need_one_of({"f32", "bf16x2"}) == 0
      ? emit_lanewise<scales_from_floats, Calls::active>(decoder, how)
      : emit_lanewise<scales_from_halves, Calls::active>(decoder, how);
}

uint32_t pack(Range range, int32_t upper, int32_t lower, uint32_t rest) {
  const auto field = [&](int64_t value) { return range.clamp(value, value < 0) & ((1U << range.bits) - 1); };
  return static_cast<uint32_t>((uint64_t{rest} << range.bits | field(upper)) << range.bits | field(lower));
}

void decode_pack(Decoder& decoder) {
  for (const char* modifier : {"pack", "sat", "s32"}) decoder.need(modifier);
  const int type = decoder.need_one_of({"u2", "s2", "u4", "s4", "u8", "s8", "u16", "s16"});
  const Range how{static_cast<uint8_t>(2 << type / 2), type % 2 == 1};
  decoder.write(0, Type::b32);
  decoder.read(1, Type::s32);
  decoder.read(2, Type::s32);
  decoder.take("b32") ? decoder.read(3, Type::b32) : decoder.read_literal(0, Type::b32);
  decoder.emit(lanewise<pack, Calls::active>, how);
}

constexpr Form kForms[] = {
    {"cvt", "e4m3x2", Pairs<kE4m3>::decode},
    {"cvt", "e5m2x2", Pairs<kE5m2>::decode},
    {"cvt", "e2m3x2", Pairs<kE2m3>::decode},
    {"cvt", "e3m2x2", Pairs<kE3m2>::decode},
    {"cvt", "e2m1x2", Pairs<kE2m1>::decode},
    {"cvt", "ue8m0x2", decode_scales},
    {"cvt", "pack", decode_pack},
    {"cvt", "rna", decode_away},
    {"cvt", "", decode_cvt},
};

}  // namespace

Forms convert_forms() { return kForms; }

}  // namespace karat::emulator
