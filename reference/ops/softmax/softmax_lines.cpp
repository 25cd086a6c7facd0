#include "reference/ops/softmax/softmax.h"

namespace karat {

SoftmaxLines::SoftmaxLines(const Case& c, const Tensors& inputs)
    : shape_(softmax_shape(c)),
      length_(shape_[(c["axis"] + 4) % 4]),
      step_(dense_strides(shape_)[(c["axis"] + 4) % 4]),
      count_(count_elements(shape_) / std::max<int64_t>(length_, 1)) {
  if (inputs.contains("mask_tensor")) mask_ = &inputs.at("mask_tensor");
  if (c.is("mask", "causal")) diagonal_ = 0;
  if (c.is("mask", "causal_bottom_right")) diagonal_ = c["cols"] - c["rows"];
}

SoftmaxLines::Visibility SoftmaxLines::masked_visibility(int64_t index) const {
  const int64_t matrix_size = shape_[2] * shape_[3];
  const int64_t within = index % matrix_size;
  if (diagonal_)
    return within % shape_[3] <= within / shape_[3] + *diagonal_ ? Visibility::visible : Visibility::hidden;
  const Shape& extents = mask_->shape();
  const int64_t n = index / matrix_size / shape_[1] % extents[0];
  const int64_t a = index / matrix_size % shape_[1] % extents[1];
  const uint64_t byte = mask_->code((n * extents[1] + a) * matrix_size + within);
  if (byte > 1) return Visibility::invalid_mask_byte;
  return byte == 0 ? Visibility::visible : Visibility::hidden;
}

}  // namespace karat
