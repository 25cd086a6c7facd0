// The exact and bound tests, element by element.
#pragma once

#include "reference/core/expected.h"
#include "reference/model/tolerances.h"

namespace karat {

struct Comparison {
  int64_t compared = 0;
  int64_t wrong = 0;
  /// The entry of the Expectation that uses most of its bound; the first, among equals.
  int64_t worst = -1;
  /// Its distance from the reference over its bound; infinite for a wrong element that has no bound.
  double worst_use = 0;
  /// Whether some compared element would reject a zero.
  bool rejects_zeros = false;
  /// Whether the right result has anything but zeros among those.
  bool has_nonzero = false;
  /// Some elements were not computed, and only held to a wide bound.
  bool is_sampled = false;
  /// Outside the sample of a sampled reference: elements that are NaN, or larger than any can be, and the
  /// first.
  int64_t impossible = 0;
  int64_t first_impossible = -1;
};

Comparison compare(const Expectation& expected, const Tensor& actual, const Tolerance& tolerance);

/// The median limit of the compared elements over their RMS, from 256 of them.
double relative_limit(const Expectation& expected, const Tolerance& tolerance);

/// Whether the scalar at `position` of `actual` would be right for that entry of `expected`.
bool admits(const Expectation& expected, int64_t entry, const Tensor& actual, int64_t position,
            const Tolerance& tolerance);

/// "3 of 64 elements wrong; d[0,5] = 12, expected exactly 13", for a comparison that found something.
std::string describe(const Comparison& comparison, std::string_view name, const Expectation& expected,
                     const Tensor& actual, const Tolerance& tolerance);

/// The distance from `value` to the nearest real that rounds to `rounded`, a finite value of `format`.
double rounding_gap(const Format& format, double value, double rounded);

/// "d[2,7]", or "lu[0,1,2].imag" in a complex tensor.
std::string element_name(std::string_view name, const Tensor& tensor, int64_t scalar);

}  // namespace karat
