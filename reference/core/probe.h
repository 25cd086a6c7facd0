// What an op's declaration says about its tensors beyond any one case.
#pragma once

#include <map>

#include "reference/core/op.h"

namespace karat {

/// `partial` with defaults, and placeholders for the dims that have none: enough to ask for its tensors.
Case with_placeholders(Case partial);

/// The op's tensors, optional ones included, each with its `axes`. Where the op gives a plain Shape, they are
/// found by trying sizes. `c` needs all its params but need not be valid.
TensorSpecs tensors_with_axes(const Case& c);

/// Per tensor, the dim of which each axis is a multiple, or one more.
std::map<std::string, std::vector<AxisSource>, std::less<>> find_axis_sources(const Case& c);

/// Cases that between them have every tensor of the op, and lack each one that some case lacks. They differ
/// in flags, choices and dtypes, and need not be valid. An own op's start from its golden cases.
std::vector<Case> cases_with_every_tensor(const Op& op);

}  // namespace karat
