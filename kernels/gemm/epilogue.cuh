// From a product's sums to d, eight columns at a time.
#pragma once

#include "activation/functions.cuh"
#include "common/strided.cuh"
#include "gemm/product.h"

namespace karat::kernels {

/// Up to kPackSize neighbouring columns of one row.
struct Strip {
  int64_t batch, row, col;
  int count;
};

/// A kernel argument. An item is a column of the product, or under a gate a column of d.
class Finisher {
 public:
  explicit Finisher(const Product& p)
      : c_(p.c),
        d_(p.d),
        bias_(p.bias),
        aux_(p.aux),
        alpha_(p.alpha),
        beta_(p.beta),
        items_(p.is_gated() ? p.n / 2 : p.n),
        gaps_(p.gaps),
        finish_(p.finish),
        has_gate_(p.finish != Finish::none && p.activation.gated),
        layout_(p.activation.layout),
        function_(p.activation) {}

  [[nodiscard]] __host__ __device__ int64_t items() const { return items_; }
  [[nodiscard]] __device__ bool is_gated() const { return has_gate_ && finish_ == Finish::activate; }
  [[nodiscard]] __device__ bool is_interleaved() const { return layout_ == GateLayout::interleaved; }

  /// The items from `first` on, and at most `most`.
  [[nodiscard]] __device__ Strip strip(int64_t batch, int64_t row, int64_t first,
                                       int most = kPackSize) const {
    return {batch, row, first, static_cast<int>(std::min<int64_t>(items_ - first, most))};
  }

  /// Under a gate, the two strips of sums that give these items.
  [[nodiscard]] __device__ Strip source(Strip items, int which) const {
    if (!is_interleaved()) return {items.batch, items.row, items.col + which * items_, items.count};
    const int count = 2 * items.count - which * kPackSize;
    return {items.batch, items.row, 2 * items.col + int64_t{which} * kPackSize,
            count < kPackSize ? count : kPackSize};
  }

  /// `second` counts only under a gate.
  __device__ __forceinline__ void finish(const Strip& items, const Floats& first,
                                         const Floats& second) const {
    Floats x = pre(is_gated() ? source(items, 0) : items, first);
    if (finish_ == Finish::gradient) {
      if (has_gate_) return store_gated_gradient(items, x);
      x = function_(load(aux_, items)).slope * x;
    } else if (has_gate_) {
      const Floats y = pre(source(items, 1), second);
      const GatePair pair = is_interleaved()                  ? deinterleaved(x, y)
                            : layout_ == GateLayout::act_last ? GatePair{y, x}
                                                              : GatePair{x, y};
      x = function_.gated(pair.a, pair.g);
    } else if (finish_ == Finish::activate) {
      x = function_(x).value;
    }
    if (gaps_.mid > 0) return store_gapped(items, x);
    store(d_, items, x);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Floats pre(const Strip& strip, Floats sums) const {
    const auto add = [&](float factor, const Floats& terms) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] = fmaf(factor, terms[i], sums[i]);
    };
    for (float& sum : sums.values) sum *= alpha_;
    if (bias_.data != nullptr) add(1, load(bias_, strip));
    if (c_.data != nullptr) add(beta_, load(c_, strip));
    if (finish_ == Finish::activate && aux_.data != nullptr) store(aux_, strip, sums);
    return sums;
  }

  /// A strip, whose columns may lie `step` apart.
  __device__ static Line line_of(const Stack& stack, const Strip& strip, int step = 1) {
    const int64_t first = stack.index(strip.batch, strip.row, strip.col);
    return {static_cast<char*>(stack.data) + first * (stack.dtype == DType::f32 ? 4 : 2),
            step * stack.col_stride, strip.count};
  }

  __device__ __forceinline__ static Floats load(const Stack& stack, const Strip& strip, int step = 1) {
    return load_floats(line_of(stack, strip, step), 0, stack.dtype);
  }

  __device__ __forceinline__ static void store(const Stack& stack, const Strip& strip, const Floats& values,
                                               int step = 1) {
    const Line line = line_of(stack, strip, step);
    if (stack.dtype == DType::f32) return store_pack(line, 0, narrow<4>(values, DType::f32));
    store_pack(line, 0, narrow<2>(values, stack.dtype));
  }

  __device__ __forceinline__ void store_gated_gradient(const Strip& items, const Floats& dy) const {
    const int step = is_interleaved() ? 2 : 1;
    Strip a = items, g = items;
    a.col = step * items.col + (layout_ == GateLayout::act_last ? items_ : 0);
    g.col = is_interleaved() ? a.col + 1 : items.col + (layout_ == GateLayout::act_first ? items_ : 0);
    const GatePair dx = function_.gated_gradient<true>(dy, {load(aux_, a, step), load(aux_, g, step)});
    store(d_, a, dx.a, step);
    store(d_, g, dx.g, step);
  }

  __device__ __forceinline__ void store_gapped(const Strip& strip, const Floats& values) const {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (i >= strip.count) break;
      const int64_t heads = divide(strip.col + i + gaps_.right, gaps_.left + gaps_.right).quotient;
      store_float(d_.data, d_.index(strip.batch, strip.row, strip.col + i + gaps_.mid * heads), d_.dtype,
                  values[i]);
    }
  }

  Stack c_, d_, bias_, aux_;
  float alpha_, beta_;
  int64_t items_;
  HeadGaps gaps_;
  Finish finish_;
  bool has_gate_;
  GateLayout layout_;
  ActivationFunction function_;
};

}  // namespace karat::kernels
