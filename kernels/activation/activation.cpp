// Argument checks of activation_fwd and activation_bwd.
#include "karat/activation.h"

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {

Activation Activation::from(const Call& call) {
  constexpr int kFunctions = 6;
  const int kind = call.choice<int>("kind", {"gelu", "silu", "qgelu", "relu", "srelu", "gelu_erf", "geglu",
                                             "swiglu", "qgeglu", "reglu", "sreglu", "geglu_erf"});
  return {.function = static_cast<Function>(kind % kFunctions),
          .gated = kind >= kFunctions,
          .relu_propagates_nan = call.text("relu_nan") == "propagate"};
}

void ActivationFwdArgs::check() const {
  const Checks checks("activation_fwd");
  checks.tensor("y", y, kFloatsAndFp8s, {kAny, kAny});
  checks.tensor("x", x, kFloats, {y.shape[0], y.shape[1] * activation.halves()});
  fp8.check("activation_fwd", y.dtype);
}

ActivationFwdArgs ActivationFwdArgs::from(const Call& call) {
  return {.x = call.tensor("x"),
          .y = call.tensor("y"),
          .activation = Activation::from(call),
          .fp8 = Fp8Output::from(call)};
}

void ActivationBwdArgs::check() const {
  const Checks checks("activation_bwd");
  checks.tensor("dy", dy, kFloats, {kAny, kAny});
  checks.tensor("x", x, {dy.dtype}, {dy.shape[0], dy.shape[1] * activation.halves()});
  checks.tensor("dx", dx, kFloatsAndFp8s, shape_of(x));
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
