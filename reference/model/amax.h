// The largest magnitude among results that come from several threads, and the interval in which it lies.
#pragma once

#include <atomic>
#include <mutex>

#include "reference/model/estimates.h"

namespace karat {

class Amax {
 public:
  /// A NaN is skipped, and noted.
  void add(const Doubles& exact);
  void add(const Estimates& x);
  void leave_unspecified() { merge(0, 0, kInfinity, true); }

  [[nodiscard]] double value() const { return value_; }
  [[nodiscard]] bool saw_nan() const { return saw_nan_; }
  /// If some results were not added, `limit` bounds them.
  void store(Expectation& amax, std::optional<double> limit = {}) const;

 private:
  void merge(double low, double value, double high, bool is_unspecified = false);

  std::mutex mutex_;
  double low_ = 0, value_ = 0, high_ = 0;
  std::atomic<bool> saw_nan_ = false;
  bool is_unspecified_ = false;
};

/// What a kernel stores of r in an FP8 output. It holds r in f32, or unfused in the input dtype, takes the
/// maximum of that, and scales it in `f32`.
Estimates scaled_to_fp8(Estimates r, double scale, const Precision& f32, Amax& amax);

}  // namespace karat
