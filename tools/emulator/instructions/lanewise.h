// Makes an instruction of a function on one lane's values.
#pragma once

#include <utility>

#include "tools/emulator/decode/decoder.h"
#include "tools/emulator/machine/warp.h"

namespace karat::emulator {

/// How a register holds a T.
template <class T>
using Held = std::conditional_t<(sizeof(T) < 4), uint32_t, T>;

/// Which lanes a function is called for. `all` vectorises, but the function has to bear any arguments.
enum class Calls : uint8_t { all, active };

namespace detail {

template <class T>
struct Source {
  Source(const Registers& registers, Slot slot) : values(registers.lanes<Held<T>>(slot)) {}
  T operator[](int lane) const { return static_cast<T>(values[lane]); }
  const Lanes<Held<T>>& values;
};

template <>
struct Source<bool> {
  Source(const Registers& registers, Slot slot) : values(registers.predicate(slot)) {}
  bool operator[](int lane) const { return has_lane(values, lane); }
  LaneMask values;
};

/// An idle lane may hold an integer, which as a float is subnormal and costs the CPU a hundred cycles.
template <class T>
T or_zero(T value, bool is_active) {
  if constexpr (!std::is_floating_point_v<T>) {
    return value;
  } else {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    return std::bit_cast<T>(std::bit_cast<Bits>(value) & -static_cast<Bits>(is_active));
  }
}

template <class Result, Calls kCalls, class Function, class... Sources>
[[gnu::always_inline]] inline void apply(const Registers& registers, Slot target, LaneMask lanes,
                                         const Function& function, const Sources... sources) {
  if constexpr (std::is_same_v<Result, bool>) {
    LaneMask results = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      results |= kLaneBits[lane] & -static_cast<LaneMask>(function(sources[lane]...));
    registers.write_predicate(target, results, lanes);
  } else if (kCalls == Calls::active) {
    auto& results = registers.lanes<Held<Result>>(target);
    for (const int lane : LanesOf(lanes)) results[lane] = function(sources[lane]...);
  } else if (std::is_floating_point_v<Result> && lanes != kAllLanes) {
    Lanes<Held<Result>> some;
    for (int lane = 0; lane < kLanes; ++lane)
      some[lane] = function(or_zero(sources[lane], has_lane(lanes, lane))...);
    registers.write(target, some, lanes);
  } else {
    // The target may be a source too, but no lane's result depends on another lane.
    Lanes<Held<Result>> some;
    auto& results = lanes == kAllLanes ? registers.lanes<Held<Result>>(target) : some;
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) results[lane] = function(sources[lane]...);
    if (lanes != kAllLanes) registers.write(target, some, lanes);
  }
}

template <auto kFunction, Calls kCalls, class Options, class Result, class... Arguments>
struct Lanewise {
  static void name_operands(Decoder& decoder) {
    int index = 0;
    decoder.write(index, type_of<Result>());
    (decoder.read(++index, type_of<Arguments>()), ...);
  }

  [[gnu::flatten]] static void run(Warp& warp, const Step& step, LaneMask lanes) {
    const auto call = [&step](Arguments... arguments) {
      if constexpr (std::is_void_v<Options>) {
        return kFunction(arguments...);
      } else {
        return kFunction(step.options<Options>(), arguments...);
      }
    };
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      apply<Result, kCalls>(warp, step[0], lanes, call, Source<Arguments>(warp, step[kIndex + 1])...);
    }(std::index_sequence_for<Arguments...>{});
  }
};

template <auto kFunction, Calls kCalls, class Result, class First, class... Rest>
auto describe(Result (*)(First, Rest...)) {
  if constexpr (std::is_arithmetic_v<First>) {
    return Lanewise<kFunction, kCalls, void, Result, First, Rest...>{};
  } else {
    return Lanewise<kFunction, kCalls, First, Result, Rest...>{};
  }
}

}  // namespace detail

/// The handler of `result = kFunction(sources...)`, whose operands are in that order. A bool is a predicate.
/// A first parameter that is a struct or an enum gets the step's options.
template <auto kFunction, Calls kCalls = Calls::all>
inline constexpr Handler lanewise = decltype(detail::describe<kFunction, kCalls>(kFunction))::run;

/// Names the operands by the function's types, and emits that handler.
template <auto kFunction, Calls kCalls = Calls::all, class Options = std::byte>
void emit_lanewise(Decoder& decoder, const Options& options = {}) {
  decltype(detail::describe<kFunction, kCalls>(kFunction))::name_operands(decoder);
  decoder.emit(lanewise<kFunction, kCalls>, options);
}

/// Calls `action.operator()<T>()` for the T that `type` is; bits count as unsigned. Rejects other types.
template <class... Ts, class Action>
void with_type(Decoder& decoder, Type type, const Action& action) {
  if (is_untyped(type))
    type =
        static_cast<Type>(static_cast<int>(type) - static_cast<int>(Type::b8) + static_cast<int>(Type::u8));
  if (!((type == type_of<Ts>() && (action.template operator()<Ts>(), true)) || ...)) decoder.reject();
}

template <class Action>
void with_integer(Decoder& decoder, Type type, const Action& action) {
  with_type<uint16_t, uint32_t, uint64_t, int16_t, int32_t, int64_t>(decoder, type, action);
}

/// For operations that do not depend on the sign or on bits above the type's: T is uint32_t or uint64_t.
template <class Action>
void with_word(Decoder& decoder, Type type, const Action& action) {
  if (!is_integer(type) || bits_of(type) < 16) decoder.reject();
  bits_of(type) == 64 ? action.template operator()<uint64_t>() : action.template operator()<uint32_t>();
}

}  // namespace karat::emulator
