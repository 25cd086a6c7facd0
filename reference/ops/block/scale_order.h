// The attribute `scale_layout`: a matrix of block scales in row-major order, or in the tiles of 128 x 4 that
// block-scaled tensor cores read.
#pragma once

#include "reference/ops/common.h"

namespace karat {

inline Param scale_layout_param() { return param::choice("scale_layout", {"plain", "swizzled"}); }
inline bool has_swizzled_scales(const Case& c) { return c.is("scale_layout", "swizzled"); }

/// Where scale (i, j) of a matrix of `cols` columns lies when it is swizzled.
inline int64_t swizzled_offset(int64_t i, int64_t j, int64_t cols) {
  return (i / 128 * ceil_div(cols, 4) + j / 4) * 512 + i % 32 * 16 + i % 128 / 32 * 4 + j % 4;
}

/// Where the case's layout puts scale `index` of a row-major matrix of `cols` columns.
class ScaleOrder {
 public:
  ScaleOrder(const Case& c, int64_t cols) : cols_(cols), is_swizzled_(has_swizzled_scales(c)) {}

  int64_t operator()(int64_t index) const {
    return is_swizzled_ ? swizzled_offset(index / cols_, index % cols_, cols_) : index;
  }

 private:
  int64_t cols_;
  bool is_swizzled_;
};

/// A row-major matrix of scales in the case's layout. An input keeps its values, and is padded with zeros.
TensorSpec in_scale_layout(const Case& c, TensorSpec plain);

/// The scales of the case's layout as a row-major matrix of `shape`.
Tensor plain_scales(const Case& c, const Tensor& scales, const Shape& shape);

}  // namespace karat
