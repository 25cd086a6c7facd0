// The options that an op has gained since it was first released. A kernel that was written before them would
// ignore them and fail, so a kernel is given only those that it names.
#pragma once

#include "reference/core/filter.h"

namespace karat {

/// The op's dims, tensors and attributes as first released, with `kind=gelu,silu` as `kind`, `kind=gelu` and
/// `kind=silu`. Empty if it has not been released.
Names first_options(const Op& op);

/// Dims, attributes and optional tensors by name, and new words of older attributes as `kind=swiglu_clamped`.
const Names& later_options(const Op& op);

/// Narrows `domain` to the later options that it names, or that are among a function's `arguments`. Returns
/// the others, as reports list what was never varied.
Names keep_to_named_options(Filter& domain, const Op& op, const Names& arguments = {});

}  // namespace karat
