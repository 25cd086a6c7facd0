// The cases that a partial case line may stand for.
#pragma once

#include "reference/core/probe.h"

namespace karat {

/// Every case that differs from `partial` in its open dtype params, defaults first, with placeholders for
/// unknown dims.
std::vector<Case> dtype_variants(const Case& partial);
/// Every case that differs from `partial` in one open flag or choice, by that word: "layout=nn".
std::map<std::string, Case> attribute_variants(const Case& partial);

/// Optional inputs are among them.
Names tensor_names(const Case& partial, TensorSpec::Role role);
/// The words of attribute_variants that bring the tensor: "accumulate=true" for `c`.
Names words_that_add(const Case& partial, const std::string& name, TensorSpec::Role role);

}  // namespace karat
