// Argument checks of transpose and cast_transpose.
#include "common/checks.h"
#include "karat/call.h"
#include "karat/transpose.h"

namespace karat::kernels {

void TransposeArgs::check() const {
  using enum DType;
  const Checks checks("transpose");
  checks.tensor("x", x, {f32, f64, f16, bf16, e4m3, e5m2, u8, i32, i64}, {kAny, kAny});
  checks.tensor("y", y, {x.dtype}, {x.shape[1], x.shape[0]});
}

TransposeArgs TransposeArgs::from(const Call& call) { return {.x = call.tensor("x"), .y = call.tensor("y")}; }

void CastTransposeArgs::check() const {
  const Checks checks("cast_transpose");
  checks.tensor(dy.present() ? "dy" : "x", source(), kFloats, {kAny, kAny});
  const int64_t rows = source().shape[0];
  const int64_t cols = source().shape[1];
  const int64_t width = has_activation() ? cols * activation.halves() : cols;
  if (has_activation()) checks.tensor("x", x, {dy.dtype}, {rows, width});
  if (activation.clamped || activation.layout != GateLayout::act_first)
    throw Error("cast_transpose: the activation must be unclamped, with its activated half first");
  checks.tensor("y", y, kFloatsAndFp8s, {rows, width});
  checks.tensor("y_t", y_t, {y.dtype}, {width, rows});
  if (dy.present() && !(has_activation() && activation.gated)) {
    checks.tensor("dbias", dbias, {dy.dtype}, {cols});
  } else {
    checks.that(!dbias.present(), "the number of dbias outputs must be 0 without dy or with a gated kind", 1);
  }
  fp8.check("cast_transpose", y.dtype);
}

CastTransposeArgs CastTransposeArgs::from(const Call& call) {
  return {.dy = call.tensor("dy"),
          .x = call.tensor("x"),
          .y = call.tensor("y"),
          .y_t = call.tensor("y_t"),
          .dbias = call.tensor("dbias"),
          .activation = Activation::from(call),
          .fp8 = Fp8Output::from(call)};
}

}  // namespace karat::kernels
