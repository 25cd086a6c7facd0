#pragma once

#include "reference/core/copies.h"

namespace karat {

/// Why the last of the case's copies need not have the case's own results, if so. That is found by trial: the
/// reference runs on other inputs followed by these, and has to give the same for these as for them alone.
std::optional<std::string> find_dependence(const Case& c, const Tensors& inputs, const Copies& copies);

}  // namespace karat
