#pragma once

#include "reference/core/filter.h"

namespace karat {

struct Shrunk {
  Case c;
  int runs = 0;
};

/// Looks for the simplest valid case within the filter on which `fails_alike` still holds, for at most about
/// `seconds`. The last case for which it returned true is the result.
Shrunk shrink_case(const Case& failing, const Filter& filter,
                   const std::function<bool(const Case&)>& fails_alike, double seconds);

}  // namespace karat
