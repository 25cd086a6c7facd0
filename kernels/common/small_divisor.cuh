// Division of numbers below 2^31 by one that is fixed for a launch, as a multiply and a shift.
#pragma once

#include <bit>

#include "common/portable.cuh"

namespace karat::kernels {

class SmallDivisor {
 public:
  struct Result {
    unsigned quotient, remainder;
  };

  SmallDivisor() = default;
  /// 0 counts as 1.
  explicit SmallDivisor(int64_t value)
      : value_(static_cast<unsigned>(std::clamp<int64_t>(value, 1, int64_t{1} << 31))),
        shift_(31 + static_cast<unsigned>(std::bit_width(value_ - 1))),
        factor_(static_cast<unsigned>(ceil_div(uint64_t{1} << shift_, value_))) {}

  [[nodiscard]] __host__ __device__ unsigned value() const { return value_; }

  [[nodiscard]] __host__ __device__ Result into(unsigned x) const {
    const auto quotient = static_cast<unsigned>(uint64_t{x} * factor_ >> shift_);
    return {quotient, x - quotient * value_};
  }

 private:
  unsigned value_ = 1, shift_ = 31, factor_ = 1U << 31;
};

}  // namespace karat::kernels
