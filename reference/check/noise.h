// The noise tests: they find lost precision that stays inside each element's limit. Both look at
//
//   z = (error left after output rounding and drift) / sigma, negative toward zero
#pragma once

#include "reference/core/case.h"
#include "reference/core/expected.h"

namespace karat {

/// What the test of a whole output does about a small excess.
enum class NoisePolicy : uint8_t {
  off,      ///< the inputs are not random enough for it
  warn,     ///< they are a user's, so it may or may not fit
  enforce,  ///< every input is of the normal or the outliers class
};

NoisePolicy noise_policy(const Case& c);

/// Averages of z over rows.
struct Noise {
  double rms = 0;
  double rms_limit = 1;
  double mean = 0;
  double mean_limit = 1;

  /// Above 1 fails.
  [[nodiscard]] double use() const { return std::max(rms / rms_limit, std::abs(mean) / mean_limit); }
};

/// A tile, a row, a head or the like whose z is too large for chance, whatever the inputs.
struct NoisyPart {
  std::string place;  ///< "[0,16:32,3,64:80]"
  double rms = 0;
  double rms_limit = 1;
};

/// The z of one output. Elements whose sigma is 0 are left out.
class Deviations {
 public:
  Deviations(const Expectation& expected, const Tensor& actual, double extra_ulps = 0);

  [[nodiscard]] Noise whole() const;
  /// The worst part, of the smallest kind that has one.
  [[nodiscard]] std::optional<NoisyPart> noisy_part() const;

 private:
  /// Of the parts that have these extents.
  [[nodiscard]] std::optional<NoisyPart> noisy_part(const Shape& extents) const;

  const Expectation& expected_;
  Shape shape_;     ///< of the expectation's arrays
  Array<float> z_;  ///< NaN where left out
  double largest_ = 0;
};

inline Noise measure_noise(const Expectation& expected, const Tensor& actual) {
  return Deviations(expected, actual).whole();
}

}  // namespace karat
