// Argument checks of softmax.
#include "karat/softmax.h"

#include <cmath>

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {

void SoftmaxFwdArgs::check() const {
  const Checks checks("softmax_fwd");
  checks.tensor("x", x, kFloats, {kAny, kAny, kAny, kAny});
  checks.like("y", y, x);
  checks.that(axis >= -4 && axis <= 3, "axis must be from -4 to 3", axis);
  checks.that(std::isfinite(scale), "scale must be finite", scale);
  if (mask != SoftmaxMask::tensor) return;
  const auto broadcast = [&](int leading) { return mask_tensor.shape[leading] == 1 ? 1 : x.shape[leading]; };
  checks.tensor("mask_tensor", mask_tensor, {DType::u8},
                {broadcast(0), broadcast(1), x.shape[2], x.shape[3]});
}

SoftmaxFwdArgs SoftmaxFwdArgs::from(const Call& call) {
  return {.x = call.tensor("x"),
          .y = call.tensor("y"),
          .mask_tensor = call.tensor("mask_tensor"),
          .scale = call.real("scale"),
          .axis = static_cast<int>(call.integer("axis")),
          .mask = call.choice<SoftmaxMask>("mask", {"none", "tensor", "causal", "causal_bottom_right"}),
          .mask_fill = call.choice<MaskFill>("mask_fill", {"exclude", "minus_10000"}),
          .empty_row = call.choice<EmptyRow>("empty_row", {"zero", "uniform", "unspecified"})};
}

}  // namespace karat::kernels
