// Argument checks of activation_fwd and activation_bwd.
#include "karat/activation.h"

#include <cmath>

#include "block/quantized_result.h"
#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {

void Activation::check(const char* op) const {
  if (!clamped) return;
  const Checks checks(op);
  if (!gated || function != Function::silu)
    throw Error(std::string(op) + ": only a gated silu can be clamped");
  checks.that(std::isfinite(limit) && limit >= 0, "limit must be finite and at least 0", limit);
  checks.that(slope >= 0x1p-8F && slope <= 256, "slope must be from 1/256 to 256", slope);
  checks.that(std::isfinite(offset), "offset must be finite", offset);
}

Activation Activation::from(const Call& call) {
  constexpr int kFunctions = 6;
  const int kind =
      call.choice<int>("kind", {"gelu", "silu", "qgelu", "relu", "srelu", "gelu_erf", "geglu", "swiglu",
                                "qgeglu", "reglu", "sreglu", "geglu_erf", "swiglu_clamped"});
  Activation activation = {
      .function = static_cast<Function>(kind % kFunctions),
      .gated = kind >= kFunctions,
      .relu_propagates_nan = call.has("relu_nan") && call.text("relu_nan") == "propagate"};
  if (call.has("gate_layout"))
    activation.layout = call.choice<GateLayout>("gate_layout", {"act_first", "act_last", "interleaved"});
  if (kind < 2 * kFunctions) return activation;
  activation.function = Function::silu;
  activation.clamped = true;
  activation.limit = call.real("limit");
  activation.slope = call.real("slope");
  activation.offset = call.real("offset");
  return activation;
}

void ActivationFwdArgs::check() const {
  const Checks checks("activation_fwd");
  quantize ? check_quantize("activation_fwd", *quantize)
           : checks.tensor("y", y, kFloatsAndFp8s, {kAny, kAny});
  const TensorView& result = quantize ? quantize->q : y;
  checks.tensor("x", x, kFloats, {result.shape[0], result.shape[1] * activation.halves()});
  activation.check("activation_fwd");
  fp8.check("activation_fwd", y.dtype);
}

ActivationFwdArgs ActivationFwdArgs::from(const Call& call) {
  return {.x = call.tensor("x"),
          .y = call.tensor("y"),
          .activation = Activation::from(call),
          .fp8 = Fp8Output::from(call),
          .quantize = quantize_from(call)};
}

void ActivationBwdArgs::check() const {
  const Checks checks("activation_bwd");
  checks.tensor("dy", dy, kFloats, {kAny, kAny});
  checks.tensor("x", x, {dy.dtype}, {dy.shape[0], dy.shape[1] * activation.halves()});
  checks.tensor("dx", dx, kFloatsAndFp8s, shape_of(x));
  activation.check("activation_bwd");
  fp8.check("activation_bwd", dx.dtype);
}

ActivationBwdArgs ActivationBwdArgs::from(const Call& call) {
  return {.dy = call.tensor("dy"),
          .x = call.tensor("x"),
          .dx = call.tensor("dx"),
          .activation = Activation::from(call),
          .fp8 = Fp8Output::from(call)};
}

}  // namespace karat::kernels
