#pragma once

#include "reference/core/filter.h"

namespace karat {

/// The case with the `launch.copies` along `dim` that takes a dense tensor past 2^31 elements, if the filter
/// admits that and a GPU can be expected to run it within a second or so.
/// With `widens`, it is the rows of a tensor that grow that long, and not their number.
std::optional<Case> copied_past_2_31(Case c, const Param& dim, const Filter& filter, bool widens = false);

}  // namespace karat
