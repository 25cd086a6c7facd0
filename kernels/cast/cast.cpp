// Argument checks of add, quantize and dequantize.
#include "karat/cast.h"

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {

void AddArgs::check() const {
  const Checks checks("add");
  checks.tensor("a", a, {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i32, DType::i64}, {kAny});
  checks.like("b", b, a);
  checks.like("y", y, a);
}

AddArgs AddArgs::from(const Call& call) {
  return {.a = call.tensor("a"), .b = call.tensor("b"), .y = call.tensor("y")};
}

void QuantizeArgs::check() const {
  const Checks checks("quantize");
  checks.tensor("x", x, kFloats, {kAny, kAny});
  checks.tensor("y", y, kFp8s, shape_of(x));
  fp8.check("quantize", y.dtype);
}

QuantizeArgs QuantizeArgs::from(const Call& call) {
  return {.x = call.tensor("x"), .y = call.tensor("y"), .fp8 = Fp8Output::from(call)};
}

void DequantizeArgs::check() const {
  const Checks checks("dequantize");
  checks.tensor("x", x, kFp8s, {kAny, kAny});
  checks.tensor("scale_inv", scale_inv, {DType::f32}, {1});
  checks.tensor("y", y, kFloats, shape_of(x));
}

DequantizeArgs DequantizeArgs::from(const Call& call) {
  return {.x = call.tensor("x"), .scale_inv = call.tensor("scale_inv"), .y = call.tensor("y")};
}

}  // namespace karat::kernels
