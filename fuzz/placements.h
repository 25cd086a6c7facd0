// Strides and offsets for generated cases.
#pragma once

#include "fuzz/draw.h"
#include "reference/core/filter.h"

namespace karat {

/// Gives each tensor that is not an alias its own offset and strides, within the filter.
void draw_placements(Case& c, const Filter& filter, Draw& draw);

/// Gives one tensor a stride that reaches past element 2^31, if the filter lets any have one. The tensors
/// take turns as `turn` rises.
void stretch_one_tensor(Case& c, const Filter& filter, Draw& draw, uint64_t turn);

/// The smallest strides that the rule allows with at least `padding` elements after each row; empty if dense.
Shape tight_strides(const TensorSpec& spec, const PlacementRule& rule, int64_t padding = 0);

/// A tensor's base or pitch is aligned to `bytes` when it is a multiple of this many elements.
int64_t aligned_elements(const TensorSpec& spec, int64_t bytes);

}  // namespace karat
