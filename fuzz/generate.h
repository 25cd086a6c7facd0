#pragma once

#include "reference/core/filter.h"

namespace karat {

/// Case number `index` of a seed. Returns nothing if `most_tries` find no case of `op` that the filter
/// admits.
std::optional<Case> generate_case(const Op& op, const Filter& filter, uint64_t seed, uint64_t index,
                                  int most_tries = 1000);

}  // namespace karat
