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
    const auto specials = special_values();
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

  /// Normal values, but a third of the rows, or just a few, have one run of a special value. Half the time
  /// that is -infinity throughout, as a mask leaves it. One tensor in five is spared, so that it meets
  /// spoiled ones.
  void special_runs() {
    const auto specials = special_values();
    const int64_t cols = row_length();
    const int64_t rows = tensor_.size() / cols;
    const int64_t spacing = choices_.below(0, 2) == 0 ? 3 : std::max<int64_t>(rows, 3);
    const bool is_mask = choices_.below(1, 2) == 0;
    const bool is_spared = choices_.below(2, 5) == 0;
    const int64_t sure_row = choices_.below(3, rows);
    parallel_for(rows, cols, [&](int64_t row) {
      const Random own = extra_.fork(row);
      const bool has_run = !is_spared && (row == sure_row || own.below(0, spacing) == 0);
      const auto [begin, end] = has_run ? draw_run(own.fork("run"), cols) : Run{};
      const double special = is_mask ? -kInfinity : specials[own.below(1, std::ssize(specials))];
      for (int64_t col = 0, i = row * cols; col < cols; ++col, ++i)
        col >= begin&& col < end ? tensor_.set(i, special) : store(i, random_.normal(i));
    });
  }

  /// One value of either sign, from 0.5 to 2, whose products and sums have to be rounded.
  void constant() {
    fill([value = draw_level(0)](int64_t) { return value; });
  }

  /// Two values in random order, evenly or one to seven. The other is the first one's negative, 0, or
  /// unrelated.
  void two_valued() {
    const double first = draw_level(0);
    const double other = std::array{-first, 0.0, draw_level(1)}[choices_.below(4, 3)];
    const int64_t spacing = choices_.below(5, 2) == 0 ? 2 : 8;
    fill([&](int64_t i) { return random_.below(i, spacing) == 0 ? other : first; });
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
  struct Run {
    int64_t begin = 0;
    int64_t end = 0;
  };

  /// The whole row; its start or its end, cut anywhere, at a tile's edge or beside the last element; one
  /// tile.
  static Run draw_run(const Random& random, int64_t cols) {
    const int64_t tile = int64_t{32} << random.below(0, 3);
    const int64_t cut = random.below(1, cols);
    const int64_t edge = cut / tile * tile;
    const std::array<Run, 8> runs = {{{0, cols},
                                      {0, cols},
                                      {0, cut + 1},
                                      {0, std::max(edge, std::min(tile, cols / 2))},
                                      {0, cols - 1},
                                      {cut, cols},
                                      {1, cols},
                                      {edge, edge + tile}}};
    return runs[random.below(2, runs.size())];
  }
  [[nodiscard]] double draw_level(uint64_t number) const {
    return (choices_.below(2 * number, 2) == 0 ? 1 : -1) * (0.5 + 1.5 * choices_.uniform(2 * number + 1));
  }
  [[nodiscard]] std::array<double, 12> special_values() const {
    const double largest = format_.largest;
    const double normal = format_.smallest_normal();
    const double subnormal = format_.smallest_subnormal();
    return {0.0,     -0.0,     kInfinity, -kInfinity, -kInfinity, kNaN,
            largest, -largest, normal,    -normal,    subnormal,  -subnormal};
  }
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
    classes.insert(classes.end(), {"special_runs", "constant", "two_valued", "codes"});
    return classes;
  }();
  return kClasses;
}

Names variants_of(std::string_view name) {
  if (name == "special") return {"special_runs"};
  return name == "structured" ? Names{"constant", "two_valued"} : Names{};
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
  if (name == "special_runs") return filler.special_runs();
  if (name == "structured") return filler.structured();
  if (name == "constant") return filler.constant();
  if (name == "two_valued") return filler.two_valued();
  if (name == "codes") return filler.codes(values.seed);
  fail("unknown value class '{}'; {}", name, suggest(name, all_value_classes()));
}

}  // namespace karat
