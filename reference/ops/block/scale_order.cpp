#include "reference/ops/block/scale_order.h"

namespace karat {

TensorSpec in_scale_layout(const Case& c, TensorSpec plain) {
  if (!has_swizzled_scales(c)) return plain;
  TensorSpec swizzled = plain;
  swizzled.set_axes({round_up(plain.axes[0], 128), round_up(plain.axes[1], 4)});
  swizzled.dense_only = true;
  if (plain.is_output()) return swizzled;
  swizzled.make = [plain = std::move(plain)](Tensor& tensor, const InputContext& context) {
    Tensor scales(plain.dtype, plain.shape);
    plain.make ? plain.make(scales, context) : fill_from_class(scales, context, plain.magnitudes);
    const ScaleOrder place(context.c, plain.shape[1]);
    parallel_for(scales.size(), [&](int64_t i) { tensor.set_code(place(i), scales.code(i)); });
  };
  return swizzled;
}

Tensor plain_scales(const Case& c, const Tensor& scales, const Shape& shape) {
  Tensor plain(scales.dtype(), shape);
  const ScaleOrder place(c, shape[1]);
  parallel_for(plain.size(), [&](int64_t i) { plain.set_code(i, scales.code(place(i))); });
  return plain;
}

}  // namespace karat
