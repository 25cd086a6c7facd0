// The noise test: it finds lost precision that stays inside a worst-case bound.
#pragma once

#include "reference/core/case.h"
#include "reference/core/expected.h"

namespace karat {

enum class NoisePolicy : uint8_t {
  off,      ///< the inputs are not random enough for the model
  warn,     ///< they are a user's, so the model may or may not fit
  enforce,  ///< every input is of the normal or the outliers class
};

NoisePolicy noise_policy(const Case& c);

/// Averages over rows of z: the error left after rounding and drift, over sigma, negative toward zero.
struct Noise {
  double rms = 0;
  double rms_limit = 1;
  double mean = 0;
  double mean_limit = 1;

  /// Above 1 fails.
  [[nodiscard]] double use() const { return std::max(rms / rms_limit, std::abs(mean) / mean_limit); }
};

/// Elements whose sigma is 0 are left out.
Noise measure_noise(const Expectation& expected, const Tensor& actual);

}  // namespace karat
