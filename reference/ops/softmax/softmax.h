// The lines of a [b, h, rows, cols] tensor along `axis`, and which of their elements a mask leaves visible.
#pragma once

#include "reference/ops/common.h"

namespace karat {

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

  [[nodiscard]] bool has_mask() const { return mask_ != nullptr || diagonal_.has_value(); }
  [[nodiscard]] Visibility visibility(int64_t index) const {
    return has_mask() ? masked_visibility(index) : Visibility::visible;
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

inline bool is_visible(const SoftmaxLines& lines, int64_t index) {
  return lines.visibility(index) == SoftmaxLines::Visibility::visible;
}

MakeFunction make_softmax_x, make_softmax_mask, make_softmax_y;

ReferenceFunction softmax_fwd_reference, softmax_bwd_reference;
std::optional<std::string> check_softmax_sums(const Case& c, const Tensors& inputs, const Tensors& outputs,
                                              const Model& model);

}  // namespace karat
