// The soft cap, chunks, ALiBi slopes and sinks, which every attention op declares alike.
#pragma once

#include "reference/ops/common.h"

namespace karat {

/// `usual` so many times, then the others.
ValueList mostly(const Value& usual, int times, const ValueList& others);

Param soft_cap_param();
Param chunk_param();
/// 1, or the dim `sequences` for slopes of each sequence's own.
Param slopes_b_param(const std::string& sequences);

/// For the inputs so far, gives a function that says around where a head's rows have their lse.
using UsualLse = std::function<double(int64_t head)>(const InputContext&);

/// Both are optional.
TensorSpec slopes_input(const Case& c, const DimExpr& heads);
TensorSpec sinks_input(const DimExpr& heads, UsualLse* usual_lse);
void check_slopes_and_sinks(const Case& c, const Tensors& inputs);

double slope_of(const Tensors& inputs, int64_t sequence, int64_t head);

/// Under a causal mask, kernels differ in the constant that their ALiBi adds to a row. Only lse shows it,
/// unless a sink fixes it.
inline bool leaves_lse_free(const Tensors& inputs) {
  return inputs.contains("slopes") && !inputs.contains("sinks");
}

}  // namespace karat
