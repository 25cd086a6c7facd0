// Walks over the values of a narrow float format.
#pragma once

#include <vector>

#include "reference/core/dtype.h"

namespace karat {

/// Two neighbouring magnitudes. Above the largest one, `high` is where the next would be.
struct Gap {
  uint64_t low_code;
  double low;
  double high;

  [[nodiscard]] double tie() const { return (low + high) / 2; }
};

/// Every gap of a signed format of up to 16 bits.
inline std::vector<Gap> gaps_of(DType dtype) {
  std::vector<Gap> gaps;
  uint64_t code = 0;
  for (; decode(dtype, code) < format_of(dtype).largest; ++code)
    gaps.push_back({code, decode(dtype, code), decode(dtype, code + 1)});
  gaps.push_back({code, decode(dtype, code), 2 * decode(dtype, code) - decode(dtype, code - 1)});
  return gaps;
}

}  // namespace karat
