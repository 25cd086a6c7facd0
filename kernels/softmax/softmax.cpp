// Argument checks of softmax.
#include "karat/softmax.h"

#include <cmath>

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

void check_attributes(const Checks& checks, int axis, float scale) {
  checks.that(axis >= -4 && axis <= 3, "axis must be from -4 to 3", axis);
  checks.that(std::isfinite(scale), "scale must be finite", scale);
}

SoftmaxMask mask_from(const Call& call) {
  return call.choice<SoftmaxMask>("mask", {"none", "tensor", "causal", "causal_bottom_right"});
}

}  // namespace

void SoftmaxFwdArgs::check() const {
  const Checks checks("softmax_fwd");
  checks.tensor("x", x, kFloats, {kAny, kAny, kAny, kAny});
  checks.like("y", y, x);
  check_attributes(checks, axis, scale);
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
          .mask = mask_from(call),
          .mask_fill = call.choice<MaskFill>("mask_fill", {"exclude", "minus_10000"}),
          .empty_row = call.choice<EmptyRow>("empty_row", {"zero", "uniform", "unspecified"})};
}

void SoftmaxBwdArgs::check() const {
  const Checks checks("softmax_bwd");
  checks.tensor("y", y, kFloats, {kAny, kAny, kAny, kAny});
  checks.like("dy", dy, y);
  checks.like("dx", dx, y);
  check_attributes(checks, axis, scale);
}

SoftmaxBwdArgs SoftmaxBwdArgs::from(const Call& call) {
  return {.dy = call.tensor("dy"),
          .y = call.tensor("y"),
          .dx = call.tensor("dx"),
          .scale = call.real("scale"),
          .axis = static_cast<int>(call.integer("axis")),
          .mask = mask_from(call)};
}

}  // namespace karat::kernels
