// Comparisons and selections.
#include "tools/emulator/decode/builder.h"
#include "tools/emulator/instructions/lanewise.h"
#include "tools/emulator/instructions/table.h"
#include "tools/emulator/numbers.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace karat::emulator {
namespace {

/// Every comparison is one of these, perhaps with its operands swapped or its result inverted.
enum class Test : uint8_t { equal, less, less_or_equal, less_or_greater, ordered };

struct Comparison {
  std::string_view name;
  Test test;
  bool swaps;
  bool inverts;
};

constexpr Comparison kComparisons[] = {
    {"eq", Test::equal, false, false},
    {"neu", Test::equal, false, true},
    {"ne", Test::less_or_greater, false, false},
    {"equ", Test::less_or_greater, false, true},
    {"lt", Test::less, false, false},
    {"geu", Test::less, false, true},
    {"gt", Test::less, true, false},
    {"leu", Test::less, true, true},
    {"le", Test::less_or_equal, false, false},
    {"gtu", Test::less_or_equal, false, true},
    {"ge", Test::less_or_equal, true, false},
    {"ltu", Test::less_or_equal, true, true},
    {"lo", Test::less, false, false},
    {"hi", Test::less, true, false},
    {"ls", Test::less_or_equal, false, false},
    {"hs", Test::less_or_equal, true, false},
    {"num", Test::ordered, false, false},
    {"nan", Test::ordered, false, true},
};

template <class T, Test kTest, bool kFlushes>
bool holds(T a, T b) {
  if constexpr (kFlushes) return holds<T, kTest, false>(flush(a), flush(b));
  if (kTest == Test::equal) return a == b;
  if (kTest == Test::less) return a < b;
  if (kTest == Test::less_or_equal) return a <= b;
  if (kTest == Test::less_or_greater) return (a < b) | (b < a);
  return (a < b) | (b <= a);
}

/// The lanes whose value is negative.
template <class T>
[[gnu::always_inline]] inline LaneMask signs_of(const Lanes<T>& values) {
  LaneMask signs = 0;
#ifdef __AVX2__
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes; lane += 32 / sizeof(T)) {
    const __m256 some = _mm256_loadu_ps(reinterpret_cast<const float*>(&values[lane]));
    signs |= static_cast<LaneMask>(sizeof(T) == 4 ? _mm256_movemask_ps(some)
                                                  : _mm256_movemask_pd(_mm256_castps_pd(some)))
             << lane;
  }
#else
  for (int lane = 0; lane < kLanes; ++lane)
    signs |= kLaneBits[lane] & -static_cast<LaneMask>(values[lane] < 0);
#endif
  return signs;
}

/// The options are what to invert the result with.
template <class T, Test kTest, bool kFlushes>
[[gnu::flatten]] void compare(Warp& warp, const Step& step, LaneMask lanes) {
  // A narrow type is compared in the upper bits of its register, which keeps the vectors whole.
  using Whole = std::conditional_t<sizeof(T) < 4 && std::is_signed_v<T>, int32_t, Held<T>>;
  using Result = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  const auto operand = [](const Lanes<Held<T>>& values, int lane) -> Whole {
    if constexpr (sizeof(T) < 4) return static_cast<Whole>(values[lane] << 16);
    return values[lane];
  };
  const auto &a = warp.lanes<Held<T>>(step[1]), &b = warp.lanes<Held<T>>(step[2]);
  alignas(32) Lanes<Result> results;
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane)
    results[lane] = holds<Whole, kTest, kFlushes>(operand(a, lane), operand(b, lane)) ? -1 : 0;
  warp.write_predicate(step[0], signs_of(results) ^ step.options<LaneMask>(), lanes);
}

template <class T, bool kFlushes = false>
Handler comparer(Test test) {
  constexpr Handler kHandlers[] = {compare<T, Test::equal, kFlushes>, compare<T, Test::less, kFlushes>,
                                   compare<T, Test::less_or_equal, kFlushes>,
                                   compare<T, Test::less_or_greater, kFlushes>,
                                   compare<T, Test::ordered, kFlushes>};
  return kHandlers[static_cast<size_t>(test)];
}

void emit_comparison(Decoder& decoder, const Comparison& how, Type type, const ptx::Operand& result,
                     const ptx::Operand& a, const ptx::Operand& b) {
  decoder.write(result, Type::pred);
  decoder.read(how.swaps ? b : a, type);
  decoder.read(how.swaps ? a : b, type);
  const LaneMask inversion = how.inverts ? kAllLanes : 0;
  if (type == Type::f32 && decoder.take("ftz"))
    return decoder.emit(comparer<float, true>(how.test), inversion);
  with_type<uint16_t, uint32_t, uint64_t, int16_t, int32_t, int64_t, float, double>(
      decoder, type, [&]<class T> { decoder.emit(comparer<T>(how.test), inversion); });
}

const Comparison& take_comparison(Decoder& decoder) {
  for (const Comparison& comparison : kComparisons) {
    if (decoder.take(comparison.name)) return comparison;
  }
  decoder.reject();
}

enum class Combination : int8_t { none = -1, with_and, with_or, with_xor };

/// Gives p and q of `setp p|q` from a comparison's result.
void combine(Warp& warp, const Step& step, LaneMask lanes) {
  const LaneMask result = warp.predicate(step[2]);
  const LaneMask other = warp.predicate(step[3]);
  const auto how = step.options<Combination>();
  const auto with_other = [&](LaneMask x) {
    return how == Combination::with_and ? x & other : how == Combination::with_or ? x | other : x ^ other;
  };
  warp.write_predicate(step[0], with_other(result), lanes);
  warp.write_predicate(step[1], with_other(~result), lanes);
}

/// What setp and set have in common.
void emit_predicates(Decoder& decoder, Type type, const ptx::Operand& target) {
  const auto how = static_cast<Combination>(decoder.take_one_of({"and", "or", "xor"}));
  const bool is_pair = target.kind == ptx::Operand::Kind::pair;
  const bool is_plain = how == Combination::none && !is_pair;
  const ptx::Operand result = is_plain ? target : decoder.builder().temporary(Type::pred);
  emit_comparison(decoder, take_comparison(decoder), type, result, decoder.operand(1), decoder.operand(2));
  if (is_plain) return;
  decoder.write(is_pair ? target.items[0] : target, Type::pred);
  decoder.write(is_pair ? target.items[1] : ptx::Operand{.name = "_"}, Type::pred);
  decoder.read(result, Type::pred);
  how == Combination::none ? decoder.read_literal(0, Type::pred) : decoder.read(3, Type::pred);
  decoder.emit(combine, how);
}

void decode_setp(Decoder& decoder) { emit_predicates(decoder, decoder.take_type(), decoder.operand(0)); }

template <class T>
T select(T a, T b, bool takes_first) {
  return takes_first ? a : b;
}

void emit_selection(Decoder& decoder, Type type, const ptx::Operand& a, const ptx::Operand& b,
                    const ptx::Operand& condition) {
  if (bits_of(type) < 16) decoder.reject();
  decoder.write(0, type);
  decoder.read(a, type);
  decoder.read(b, type);
  decoder.read(condition, Type::pred);
  decoder.emit(bits_of(type) == 64 ? lanewise<select<uint64_t>> : lanewise<select<uint32_t>>);
}

void decode_selp(Decoder& decoder) {
  emit_selection(decoder, decoder.take_type(), decoder.operand(1), decoder.operand(2), decoder.operand(3));
}

ptx::Operand number(int64_t value) { return {.kind = ptx::Operand::Kind::integer, .value = value}; }

void decode_set(Decoder& decoder) {
  const Type type = decoder.take_type();
  if (bits_of(type) != 32) decoder.reject();
  const ptx::Operand result = decoder.builder().temporary(Type::pred);
  emit_predicates(decoder, decoder.take_type(), result);
  emit_selection(decoder, type, number(type == Type::f32 ? 1 : -1), number(0), result);
}

void decode_slct(Decoder& decoder) {
  const Type type = decoder.take_type();
  const ptx::Operand result = decoder.builder().temporary(Type::pred);
  emit_comparison(decoder, {.test = Test::less_or_equal}, decoder.take_type(), result, number(0),
                  decoder.operand(3));
  emit_selection(decoder, type, decoder.operand(1), decoder.operand(2), result);
}

constexpr Form kForms[] = {
    {"setp", "", decode_setp},
    {"set", "", decode_set},
    {"selp", "", decode_selp},
    {"slct", "", decode_slct},
};

}  // namespace

Forms compare_forms() { return kForms; }

}  // namespace karat::emulator
