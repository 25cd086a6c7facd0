// The noise test: it finds lost precision that stays inside a worst-case bound.
#pragma once

#include "reference/model/expect.h"

namespace karat {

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
