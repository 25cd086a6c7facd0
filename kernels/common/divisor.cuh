// Division by a number that is fixed for a launch, and mostly a power of two.
#pragma once

#include <bit>

#include "common/portable.cuh"

namespace karat::kernels {

class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value) {
    const auto bits = static_cast<uint64_t>(value);
    shift_ = std::has_single_bit(bits) ? std::countr_zero(bits) : -1;
  }

  [[nodiscard]] __host__ __device__ int64_t value() const { return value_; }

  /// For x >= 0.
  [[nodiscard]] __device__ __forceinline__ Quotient into(int64_t x) const {
    return shift_ >= 0 ? Quotient{x >> shift_, x & (value_ - 1)} : divide(x, value_);
  }

 private:
  int64_t value_ = 1;
  int shift_ = 0;
};

}  // namespace karat::kernels
