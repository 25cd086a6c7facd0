// The lines of a [b, h, rows, cols] tensor along `axis`, and which of their elements a mask leaves visible.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// b, h, rows, cols, dtype, scale, axis and mask.
std::vector<Param> softmax_params();
inline Shape softmax_shape(const Case& c) { return {c["b"], c["h"], c["rows"], c["cols"]}; }

class SoftmaxLines {
 public:
  enum class Visibility : uint8_t { visible, hidden, invalid_mask_byte };

  /// Without a `mask_tensor` among the inputs, mask=tensor hides nothing.
  SoftmaxLines(const Case& c, const Tensors& inputs);

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t length() const { return length_; }
  /// The distance between a line's elements in the dense tensor.
  [[nodiscard]] int64_t step() const { return step_; }
  /// Where the line starts in the dense tensor.
  [[nodiscard]] int64_t start(int64_t line) const { return line / step_ * length_ * step_ + line % step_; }

  [[nodiscard]] Visibility visibility(int64_t index) const {
    return mask_ == nullptr && !diagonal_ ? Visibility::visible : masked_visibility(index);
  }

 private:
  [[nodiscard]] Visibility masked_visibility(int64_t index) const;

  Shape shape_;
  int64_t length_;
  int64_t step_;
  int64_t count_;
  const Tensor* mask_ = nullptr;
  std::optional<int64_t> diagonal_;  ///< of a causal mask: j <= i + diagonal is visible
};

}  // namespace karat
