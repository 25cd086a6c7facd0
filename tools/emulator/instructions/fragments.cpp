#include "tools/emulator/instructions/fragments.h"

#include <cfenv>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace karat::emulator {
namespace {

constexpr int kLines = 8;

[[gnu::always_inline]] inline Format format_of(Type type) {
  switch (type) {
    case Type::f16:
      return kF16;
    case Type::bf16:
      return kBf16;
    case Type::tf32:
      return kTf32;
    case Type::e4m3:
      return kE4m3;
    case Type::e5m2:
      return kE5m2;
    default:
      return kF32;
  }
}

template <class Packed, class T, class Function>
void transform(const void* packed, int count, T* __restrict values, const Function& function) {
  for (int i = 0; i < count; ++i) values[i] = function(static_cast<const Packed*>(packed)[i]);
}

/// `count` is a multiple of 8.
void widen_halves(const void* packed, int count, float* values) {
#ifdef __F16C__
  for (int i = 0; i < count; i += 8)
    _mm256_storeu_ps(values + i,
                     _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(packed) + i / 8)));
#else
  transform<uint16_t>(packed, count, values, [](uint32_t bits) { return widen(bits, kF16); });
#endif
}

template <class T>
const void* words_of(const Registers& registers, Slot slot) {
  return registers.lanes<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>(slot).data();
}

int elements_per_register(Type type) { return std::max(32 / bits_of(type), 1); }

/// Calls `action` with the values of k that a register of A or B spans, as a constant.
template <class Action>
void with_width(Type type, const Action& action) {
  switch (elements_per_register(type)) {
    case 1:
      return action(std::integral_constant<int, 4>());
    case 2:
      return action(std::integral_constant<int, 8>());
    case 4:
      return action(std::integral_constant<int, 16>());
    default:
      return action(std::integral_constant<int, 32>());
  }
}

/// Where a lane's sums with this index start; the lane adds 2t to the column and g to the row.
struct Corner {
  Corner(const Product& product, int index)
      : column((product.rows == kTileRows ? index / 4 : index / 2) * 8 + index % 2),
        row(product.rows == kTileRows ? index % 4 / 2 * kLines : 0) {}

  int column;
  int row;
};

/// The compiler does not see that arithmetic depends on the rounding mode, so it must not look in here.
[[gnu::noinline]] void fuse(const double* a, const double* b, volatile double* sums) {
  for (int i = 0; i < kTileRows; ++i) sums[i] = passing_nan(std::fma(a[i], *b, sums[i]), *b, sums[i], a[i]);
}

}  // namespace

bool Product::has_valid_types() const {
  const auto is_byte = [](Type type) { return type == Type::s8 || type == Type::u8; };
  const auto is_nibble = [](Type type) { return type == Type::s4 || type == Type::u4; };
  const auto is_sum = [](Type type) { return type == Type::f16 || type == Type::f32; };
  if (is_integer()) return c == d && ((is_byte(a) && is_byte(b)) || (is_nibble(a) && is_nibble(b)));
  if (is_fp8()) return (b == Type::e4m3 || b == Type::e5m2) && c == d && is_sum(d);
  if (a == Type::f16) return b == a && is_sum(c) && is_sum(d);
  const Type sum = a == Type::f64 ? Type::f64 : Type::f32;
  return (a == Type::bf16 || a == Type::tf32 || a == Type::f64) && b == a && c == sum && d == sum;
}

Type register_type(Type element) {
  return element == Type::f32 || element == Type::f64 ? element : Type::b32;
}
int register_count(Type element, int elements) { return elements / kLanes / elements_per_register(element); }

template <class T>
void Fragments<T>::unpack(Type type, const void* packed, int count, T* values) {
  if constexpr (std::is_same_v<T, float>) {
    switch (type) {
      case Type::f16:
        return widen_halves(packed, count, values);
      case Type::bf16:
        return transform<uint16_t>(packed, count, values, [](uint32_t bits) { return widen(bits, kBf16); });
      case Type::tf32:
        return transform<uint32_t>(packed, count, values,
                                   [](uint32_t bits) { return widen(bits >> 13, kTf32); });
      case Type::e4m3:
        return transform<uint8_t>(packed, count, values, [](uint32_t bits) { return widen(bits, kE4m3); });
      case Type::e5m2:
        return transform<uint8_t>(packed, count, values, [](uint32_t bits) { return widen(bits, kE5m2); });
      default:
        break;
    }
  } else if constexpr (std::is_same_v<T, int32_t>) {
    if (type == Type::s8) return transform<int8_t>(packed, count, values, std::identity());
    if (type == Type::u8) return transform<uint8_t>(packed, count, values, std::identity());
    if (type == Type::s4 || type == Type::u4) {
      const int sign = type == Type::s4 ? 8 : 0;
      for (int i = 0; i < count; ++i)
        values[i] = ((static_cast<const uint8_t*>(packed)[i / 2] >> i % 2 * 4 & 15) ^ sign) - sign;
      return;
    }
  }
  std::memcpy(values, packed, count * sizeof(T));
}

template <class T>
void Fragments<T>::read_a(const Registers& registers, const Slot* slots, const Product& product,
                          TileColumn<T>* a) {
  if (product.rows < kTileRows) std::fill_n(a, product.depth, TileColumn<T>{});
  alignas(32) std::array<T, size_t{kLanes} * 8> block;
  with_width(product.a, [&](auto width) {
    for (int start = 0; start < product.depth; start += width) {
      for (int row = 0; row < product.rows; row += kLines) {
        unpack(product.a, words_of<T>(registers, *slots++), kLines * width, block.data());
        T* first = &a[start][row];
#pragma GCC ivdep
#pragma GCC unroll 1
        for (int g = 0; g < kLines; ++g) {
#pragma GCC unroll 32
          for (int k = 0; k < decltype(width)::value; ++k) first[k * kTileRows + g] = block[g * width + k];
        }
      }
    }
  });
}

template <class T>
void Fragments<T>::read_b(const Registers& registers, const Slot* slots, const Product& product, T* b) {
  alignas(32) std::array<T, size_t{kLanes} * 8> block;
  with_width(product.b, [&](auto width) {
    for (int column = 0; column < product.columns; column += kLines) {
      for (int start = 0; start < product.depth; start += width) {
        unpack(product.b, words_of<T>(registers, *slots++), kLines * width, block.data());
        for (int g = 0; g < kLines; ++g)
          std::memcpy(b + (column + g) * product.depth + start, &block[g * width], width * sizeof(T));
      }
    }
  });
}

template <class T>
void Fragments<T>::read_c(const Registers& registers, const Slot* slots, const Product& product,
                          TileColumn<T>* sums) {
  if (product.rows < kTileRows) std::fill_n(sums, product.columns, TileColumn<T>{});
  for (int index = 0; index < product.rows * product.columns / kLanes; ++index) {
    const Corner corner(product, index);
    const auto scatter = [&](const auto& value) {
      T* first = &sums[corner.column][corner.row];
#pragma GCC ivdep
#pragma GCC unroll 1
      for (int g = 0; g < kLines; ++g) {
#pragma GCC unroll 4
        for (int t = 0; t < 4; ++t) first[2 * t * kTileRows + g] = value[4 * g + t];
      }
    };
    if (product.c == Type::f16) {
      Lanes<T> values;
      transform<uint32_t>(words_of<T>(registers, slots[index / 2]), kLanes, values.data(),
                          [&](uint32_t pair) { return static_cast<T>(widen(pair >> index % 2 * 16, kF16)); });
      scatter(values);
    } else {
      scatter(registers.lanes<T>(slots[index]));
    }
  }
}

template <class T>
void Fragments<T>::write_d(const Registers& registers, const Slot* slots, const Product& product,
                           const TileColumn<T>* sums) {
  const auto gather = [&](int index, Lanes<T>& values) {
    const Corner corner(product, index);
    const T* first = &sums[corner.column][corner.row];
#pragma GCC ivdep
#pragma GCC unroll 1
    for (int g = 0; g < kLines; ++g) {
#pragma GCC unroll 4
      for (int t = 0; t < 4; ++t) values[4 * g + t] = first[2 * t * kTileRows + g];
    }
  };
  const int count = register_count(product.d, product.rows * product.columns);
  for (int slot = 0; slot < count; ++slot) {
    if (product.d != Type::f16) {
      gather(slot, registers.lanes<T>(slots[slot]));
      continue;
    }
    Lanes<T> lower, upper;
    gather(2 * slot, lower);
    gather(2 * slot + 1, upper);
    for (int lane = 0; lane < kLanes; ++lane) {
      registers.lanes<uint32_t>(slots[slot])[lane] =
          narrow(static_cast<float>(upper[lane]), kF16) << 16 | narrow(static_cast<float>(lower[lane]), kF16);
    }
  }
}

template <class T>
void Fragments<T>::multiply(const Product& product, const TileColumn<T>* a, const T* b, bool is_b_k_major,
                            TileColumn<T>* sums) {
  if constexpr (std::is_same_v<T, float>) {
    const TensorCore core{format_of(product.a), format_of(product.b),
                          product.c == product.d ? format_of(product.d) : kF32};
    multiply_accumulate(core, {a, product.depth}, b, is_b_k_major, {sums, product.columns});
  } else if constexpr (std::is_same_v<T, double>) {
    constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    std::fesetround(kModes[static_cast<int>(product.rounding)]);
    for (int n = 0; n < product.columns; ++n) {
      for (int k = 0; k < product.depth; ++k) fuse(a[k].data(), b++, sums[n].data());
    }
    std::fesetround(FE_TONEAREST);
  } else {
    for (int n = 0; n < product.columns; ++n) {
      TileColumn<int32_t> products{};
      for (int k = 0; k < product.depth; ++k, ++b) {
        for (int i = 0; i < kTileRows; ++i) products[i] += a[k][i] * *b;
      }
      for (int i = 0; i < kTileRows; ++i) {
        const int64_t sum = int64_t{sums[n][i]} + products[i];
        sums[n][i] =
            static_cast<int32_t>(product.saturates ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum);
      }
    }
  }
}

template struct Fragments<float>;
template struct Fragments<double>;
template struct Fragments<int32_t>;

}  // namespace karat::emulator
