// Finding a softmax line in its rank-4 tensors, and the part of it that a causal mask leaves visible.
#pragma once

#include "common/pack.cuh"
#include "karat/softmax.h"

namespace karat::kernels {

/// A line's position on the three axes that are not reduced.
struct LinePosition {
  int64_t index[3];
};

inline int reduced_axis(int axis) { return (axis + 4) % 4; }
/// The k-th axis that is not reduced.
inline int outer_axis(int k, int axis) { return k < reduced_axis(axis) ? k : k + 1; }

/// One tensor's lines. An axis of extent 1 broadcasts.
struct LineTensor {
  char* data = nullptr;
  int64_t outer_bytes[3] = {};
  int64_t step = 0;

  static LineTensor of(const TensorView& view, int axis, int64_t length) {
    const int reduced = reduced_axis(axis);
    LineTensor tensor = {.data = static_cast<char*>(view.data),
                         .step = view.shape[reduced] == length ? view.strides[reduced] : 0};
    for (int k = 0; k < 3; ++k) {
      const int outer = outer_axis(k, axis);
      tensor.outer_bytes[k] = view.shape[outer] > 1 ? view.strides[outer] * size_of(view.dtype) : 0;
    }
    return tensor;
  }

  [[nodiscard]] __device__ Line line(const LinePosition& at, int64_t length) const {
    return {data + at.index[0] * outer_bytes[0] + at.index[1] * outer_bytes[1] + at.index[2] * outer_bytes[2],
            step, length};
  }
};

struct VisibleRange {
  int64_t begin;
  int64_t end;
};

class LineLayout {
 public:
  LineLayout(const TensorView& x, int axis, SoftmaxMask mask)
      : length_(x.shape[reduced_axis(axis)]),
        count_(length_ > 0 ? x.size() / length_ : 0),
        is_causal_(mask == SoftmaxMask::causal || mask == SoftmaxMask::causal_bottom_right),
        diagonal_(mask == SoftmaxMask::causal_bottom_right ? x.shape[3] - x.shape[2] : 0) {
    const auto slope = [](int of_axis) { return of_axis == 2 ? 1 : of_axis == 3 ? -1 : 0; };
    line_slope_ = slope(reduced_axis(axis));
    for (int k = 0; k < 3; ++k) {
      extents_[k] = x.shape[outer_axis(k, axis)];
      outer_slopes_[k] = slope(outer_axis(k, axis));
    }
  }

  [[nodiscard]] __host__ __device__ int64_t length() const { return length_; }
  [[nodiscard]] __host__ __device__ int64_t count() const { return count_; }

  [[nodiscard]] __device__ LinePosition position(int64_t line) const {
    const Quotient inner = divide(line, extents_[2]);
    const Quotient outer = divide(inner.quotient, extents_[1]);
    return {{outer.quotient, outer.remainder, inner.remainder}};
  }

  /// A causal mask shows the elements where diagonal + row - col is not negative.
  [[nodiscard]] __device__ VisibleRange visible(const LinePosition& at, int64_t length) const {
    if (!is_causal_) return {0, length};
    const int64_t slack = diagonal_ + at.index[1] * outer_slopes_[1] + at.index[2] * outer_slopes_[2];
    if (line_slope_ < 0) return {0, slack < length ? slack + 1 : length};
    if (line_slope_ > 0) return {slack < 0 ? -slack : 0, length};
    return {0, slack >= 0 ? length : 0};
  }

 private:
  int64_t length_;
  int64_t count_;
  int64_t extents_[3] = {};
  bool is_causal_;
  int64_t diagonal_;
  int line_slope_;
  int outer_slopes_[3] = {};
};

}  // namespace karat::kernels
