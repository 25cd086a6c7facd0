#pragma once

#include "reference/core/op.h"
#include "reference/model/tolerances.h"
#include "tools/report/report.h"

namespace karat {

/// A map of the output that has the most wrong elements, or else of the one that uses most of its bound.
/// Nothing if no element of `outputs` is compared one by one.
std::optional<HeatMap> make_heat_map(const Case& c, const Expected& expected, const Tensors& outputs,
                                     const Model& model);

}  // namespace karat
