#include "reference/core/values.h"

#include "reference/core/error.h"

namespace karat {
namespace {

/// What the classes share while they fill one tensor.
class Filler {
 public:
  Filler(Tensor& tensor, const Random& random)
      : tensor_(tensor),
        format_(format_of(scalar_dtype(tensor.dtype()))),
        random_(random),
        extra_(random.fork("extra")),
        choices_(random.fork("choices")) {}

  void scaled_normal(double scale) {
    fill([&](int64_t i) { return random_.normal(i) * scale; });
  }
  void positive() {
    fill([&](int64_t i) { return 0.5 + random_.uniform(i); });
  }
  /// Zero-mean, so that sums stay small enough for the output dtype to show a missing term.
  void integers() {
    parallel_for(tensor_.size(),
                 [&](int64_t i) { tensor_.set(i, static_cast<double>(random_.below(i, 5) - 2)); });
  }
  void outliers() {
    fill([&](int64_t i) { return random_.normal(i) * (extra_.below(i, 500) == 0 ? 61 : 1); });
  }

  /// A common offset of either sign, as large as still leaves two bits of the unit spread.
  void offset(int huge_exponent) {
    const int top = std::max(1, std::min({format_.mantissa_bits - 2, 20, huge_exponent}));
    const double size = power_of_two(top - static_cast<int>(choices_.below(0, (top + 1) / 2)));
    const double offset = choices_.below(1, 2) == 0 ? size : -size;
    fill([&](int64_t i) { return offset + random_.normal(i); });
  }

  /// Normal values with zeros, extremes, infinities and NaN mixed in: all kinds, or one kind alone.
  void special() {
    const double largest = format_.largest;
    const double normal = format_.smallest_normal();
    const double subnormal = format_.smallest_subnormal();
    const std::array specials = {0.0,     -0.0,     kInfinity, -kInfinity, -kInfinity, kNaN,
                                 largest, -largest, normal,    -normal,    subnormal,  -subnormal};
    const auto kinds = static_cast<int64_t>(specials.size());
    const std::array<int64_t, 3> spacings = {4, std::max<int64_t>(4, 2 * row_length()),
                                             std::max<int64_t>(4, tensor_.size() / 3)};
    const int64_t spacing = spacings[choices_.below(0, 3)];
    const int64_t only_kind = choices_.below(1, 2 * kinds);
    parallel_for(tensor_.size(), [&](int64_t i) {
      const int64_t draw = extra_.below(i, spacing * kinds);
      if (draw >= kinds) return store(i, random_.normal(i));
      tensor_.set(i, specials[only_kind < kinds ? only_kind : draw]);
    });
  }

  /// Patterns that random data never has.
  void structured() {
    const int64_t cols = row_length();
    const auto ramp = [&](int64_t i) {
      return static_cast<double>(i % cols) * 16 / static_cast<double>(cols) - 8;
    };
    switch (choices_.below(0, 7)) {
      case 0:  // one constant
        return fill([&](int64_t) { return 1 + choices_.uniform(1); });
      case 1:  // a constant per row
        return fill([&](int64_t i) { return random_.normal(i / cols); });
      case 2:  // rows that rise and fall in turn
        return fill([&](int64_t i) { return i / cols % 2 == 0 ? ramp(i) : -ramp(i); });
      case 3:  // neighbouring rows of very different size
        return fill([&](int64_t i) {
          return random_.normal(i) * power_of_two(static_cast<int>(extra_.below(i / cols, 11)) - 6);
        });
      case 4:  // zero rows, and zero runs of 128 within rows
        return fill([&](int64_t i) {
          const bool is_zero =
              extra_.below(i / cols, 4) == 1 || extra_.fork(i / cols).below(i % cols / 128, 4) == 1;
          return is_zero ? 0 : random_.normal(i);
        });
      case 5:  // mostly zeros
        return fill([&](int64_t i) { return extra_.below(i, 8) == 0 ? random_.normal(i) : 0; });
      default:  // one dominant element per row, often the last
        return fill([&](int64_t i) {
          const int64_t peak = std::min(extra_.below(i / cols, 2 * cols), cols - 1);
          return random_.normal(i) / 4 + (i % cols == peak ? 6 : 0);
        });
    }
  }

  /// Every pattern of the top 16 bits in turn. The bits below are zero, a tie, next to one, or random.
  void codes(uint64_t seed) {
    const int low_bits = std::max(format_.bits - 16, 0);
    const uint64_t low_mask = (uint64_t{1} << low_bits) - 1;
    const uint64_t used = format_.dtype == DType::tf32 ? 0xFFFFE000 : UINT64_MAX >> (64 - format_.bits);
    parallel_for(tensor_.size(), [&](int64_t i) {
      const std::array<uint64_t, 6> lows = {
          0, 0, 1, low_mask, (low_mask + 1) / 2, random_.bits(i) & low_mask};
      const uint64_t low = lows[extra_.below(i, lows.size())] & low_mask;
      tensor_.set_code(i, ((i + seed) << low_bits | low) & used);
    });
  }

  /// Integers over the whole range of their dtype.
  void random_bits() {
    parallel_for(tensor_.size(), [&](int64_t i) { tensor_.set_code(i, random_.bits(i)); });
  }

 private:
  [[nodiscard]] int64_t row_length() const {
    return tensor_.shape().empty() ? 1 : std::max<int64_t>(tensor_.shape().back(), 1);
  }
  /// Integers would be nearly all 0 and 1 at unit scale, so they get a larger one.
  void store(int64_t i, double value) {
    tensor_.set(i, is_integer(format_.dtype) ? value * 32 : value, Overflow::saturate);
  }
  template <class ValueAt>
  void fill(const ValueAt& value_at) {
    parallel_for(tensor_.size(), [&](int64_t i) { store(i, value_at(i)); });
  }

  Tensor& tensor_;
  const Format& format_;
  Random random_;   ///< one draw per element
  Random extra_;    ///< a second, independent draw per element or row
  Random choices_;  ///< draws that hold for the whole tensor
};

}  // namespace

const Names& common_value_classes() {
  static const Names kClasses = {"normal", "positive", "integers", "outliers",  "offset",
                                 "tiny",   "huge",     "special",  "structured"};
  return kClasses;
}

const Names& all_value_classes() {
  static const Names kClasses = [] {
    Names classes = common_value_classes();
    classes.emplace_back("codes");
    return classes;
  }();
  return kClasses;
}

void fill_values(Tensor& tensor, const Values& values, const Random& random, const Magnitudes& magnitudes) {
  const Format& format = format_of(tensor.dtype());
  const int tiny = std::max(format.min_exponent, magnitudes.tiny_exponent.value_or(INT32_MIN));
  const int huge = std::min(exponent_of(format.largest) - 1, magnitudes.huge_exponent.value_or(INT32_MAX));
  const std::string& name = values.name;
  Filler filler(tensor, random);
  if (name == "normal") return filler.scaled_normal(1);
  if (name == "positive") return filler.positive();
  if (name == "integers") return filler.integers();
  if (name == "outliers") return filler.outliers();
  if (name == "offset") return filler.offset(huge);
  if (name == "tiny") return filler.scaled_normal(power_of_two(tiny));
  if (name == "huge")
    return is_integer(tensor.dtype()) ? filler.random_bits() : filler.scaled_normal(power_of_two(huge));
  if (name == "special") return filler.special();
  if (name == "structured") return filler.structured();
  if (name == "codes") return filler.codes(values.seed);
  fail("unknown value class '{}'; {}", name, suggest(name, all_value_classes()));
}

}  // namespace karat
