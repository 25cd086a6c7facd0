// What the declarations, inputs and references of the ops that rearrange data share.
#pragma once

#include "reference/ops/moved_data.h"

namespace karat {

using Tiles = std::vector<Shape>;

/// Tensors cross to kernels with at most 12 axes, of which the matrix has 3.
inline constexpr size_t kMostTileSizes = 9;
inline constexpr int64_t kSwizzleChunkBytes = 16;

/// Reads 64x32/8x8, (64,32)(8,8), ((64,32),(8,8)) or none. Throws Error.
Tiles parse_tiles(std::string_view text);
DimExprs tiled_axes(const Case& c);
inline Shape tiled_shape(const Case& c) { return shape_of(tiled_axes(c)); }

MakeFunction make_flip_lengths, make_shift_segment_ids;

ReferenceFunction tile_reference, untile_reference, flip_sequences_reference, shift_right_reference,
    sinusoidal_positions_reference;

}  // namespace karat
