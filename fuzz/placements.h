// Strides and offsets for generated cases.
#pragma once

#include "fuzz/draw.h"
#include "reference/core/filter.h"

namespace karat {

/// Gives each tensor that is not an alias its own offset and strides, within the filter.
void draw_placements(Case& c, const Filter& filter, Draw& draw);

/// An axis whose stride can reach past element 2^31.
struct FarAxis {
  std::string tensor;
  size_t axis;
};

/// Those that the filters admit: first every tensor's outermost, then every tensor's next, and so on.
std::vector<FarAxis> find_far_axes(const Op& op, const std::vector<Filter>& filters);
/// Gives the axis such a stride. Returns false if it cannot have one in this case.
bool stretch(Case& c, const FarAxis& far, const Filter& filter, Draw& draw);

/// The smallest strides that the rule allows with at least `padding` elements after each row; empty if dense.
Shape tight_strides(const TensorSpec& spec, const PlacementRule& rule, int64_t padding = 0);

/// A tensor's base or pitch is aligned to `bytes` when it is a multiple of this many elements.
int64_t aligned_elements(const TensorSpec& spec, int64_t bytes);

}  // namespace karat
