// Division of 31-bit numbers by a number that is known beforehand, in five instructions and not thirty.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels::attention {

struct SmallDivisor {
  int value = 0;
  unsigned inverse = 0;

  SmallDivisor() = default;
  __host__ __device__ explicit SmallDivisor(int divisor)
      : value(divisor), inverse(divisor > 0 ? UINT32_MAX / divisor : 0) {}

  struct Result {
    int quotient, remainder;
  };

  /// For x >= 0 and a positive value.
  [[nodiscard]] __device__ Result into(int x) const {
    const auto near = static_cast<int>(uint64_t{inverse} * static_cast<unsigned>(x) >> 32);
    const int rest = x - near * value;
    return rest >= value ? Result{near + 1, rest - value} : Result{near, rest};
  }
};

}  // namespace karat::kernels::attention
