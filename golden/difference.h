// What differs between goldens, beyond the last bits in which fp64 sums differ between CPUs.
#pragma once

#include "golden/store.h"

namespace karat {

/// Results are what an op means: inputs, values, bits and the elements that stay untouched. Limits come from
/// the pass rule: bounds, drift, sigma and which elements are compared.
enum class Compared : uint8_t { results, results_and_limits };

/// One line per tensor that differs between two goldens of one case; none if they count as the same.
Names differences(const Golden& before, const Golden& after,
                  Compared compared = Compared::results_and_limits);

/// One line per case that is new or gone, and per tensor that differs. Cases are paired by their lines.
Names differences(const std::vector<Golden>& before, const std::vector<Golden>& after,
                  Compared compared = Compared::results_and_limits);

/// What a stored case is judged by: the `current` limits, around the stored results where it has them.
Expected with_stored_results(Expected current, const Expected& stored);

}  // namespace karat
