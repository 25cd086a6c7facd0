// Fills in the params that a case line leaves out from the tensors that a user supplies. It knows no op: it
// tries values and looks at the tensors that the op then declares.
#pragma once

#include "golden/supplied_tensor.h"
#include "reference/core/probe.h"

namespace karat {

/// Every case that differs from `partial` in its open dtype params, with stand-ins for unknown dims.
std::vector<Case> dtype_variants(const Case& partial);
/// Every case that differs from `partial` in one open flag or choice, by that word: "layout=nn".
std::map<std::string, Case> attribute_variants(const Case& partial);

/// Throws an Error if raw bits could be of several dtypes.
Case infer_dtypes(Case partial, const SuppliedTensors& supplied);
/// Returns a complete case in which every supplied tensor fits its shape, give or take folded axes. Throws
/// Error.
Case infer_dims(const Case& partial, const SuppliedTensors& supplied);

}  // namespace karat
