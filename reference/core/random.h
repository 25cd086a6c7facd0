#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace karat {

/// A counter-based generator: draw i depends on the key and i alone, and uses no libm, so inputs are the same
/// bits on every machine and thread count. Case lines name their inputs through it, so it never changes.
class Random {
 public:
  explicit constexpr Random(uint64_t seed) : key_(mix(seed + kGoldenRatio)) {}

  /// An independent stream.
  [[nodiscard]] constexpr Random fork(uint64_t label) const { return Random(key_ ^ mix(label + 1)); }
  [[nodiscard]] constexpr Random fork(std::string_view label) const {
    Random stream = *this;
    for (const char letter : label) stream = stream.fork(static_cast<uint8_t>(letter));
    return stream;
  }

  [[nodiscard]] constexpr uint64_t bits(uint64_t i) const { return mix(key_ + i * kGoldenRatio); }
  /// In [0, bound).
  [[nodiscard]] constexpr int64_t below(uint64_t i, int64_t bound) const {
    return static_cast<int64_t>((static_cast<__uint128_t>(bits(i)) * static_cast<uint64_t>(bound)) >> 64);
  }
  /// In [0, 1).
  [[nodiscard]] constexpr double uniform(uint64_t i) const {
    return static_cast<double>(static_cast<int64_t>(bits(i) >> 11)) * 0x1p-53;
  }
  /// Mean 0, variance 1, tails to 5.8: a binomial of 32 trials, smoothed by a uniform step.
  [[nodiscard]] constexpr double normal(uint64_t i) const {
    constexpr double kInverseDeviation = 0.35172622905632955;  // 1 / sqrt(32/4 + 1/12)
    const uint64_t word = bits(i);
    const int64_t steps = (int64_t{std::popcount(word >> 32)} << 32) + static_cast<uint32_t>(word);
    return static_cast<double>(steps - (int64_t{33} << 31)) * (0x1p-32 * kInverseDeviation);
  }

 private:
  static constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

  /// The SplitMix64 finaliser.
  static constexpr uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace karat
