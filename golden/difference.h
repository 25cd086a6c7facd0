// What differs between goldens, beyond the last bits in which fp64 sums differ between CPUs.
#pragma once

#include "golden/store.h"

namespace karat {

/// One line per tensor that differs between two goldens of one case; none if they count as the same.
Names differences(const Golden& before, const Golden& after);

/// One line per case that is new or gone, and per tensor that differs. Cases are paired by their lines.
Names differences(const std::vector<Golden>& before, const std::vector<Golden>& after);

}  // namespace karat
