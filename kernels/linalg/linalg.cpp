// Argument checks of the factorizations.
#include "karat/linalg.h"

#include <algorithm>

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

/// Returns the shape of an output with one element per step.
std::vector<int64_t> check_matrices(const Checks& checks, const TensorView& a, const char* name,
                                    const TensorView& factors) {
  checks.tensor("a", a, {DType::f32, DType::f64, DType::c64, DType::c128}, {kAny, kAny, kAny});
  checks.like(name, factors, a);
  return {a.shape[0], std::min(a.shape[1], a.shape[2])};
}

MatrixLayout layout_of(const Call& call) { return call.choice<MatrixLayout>("layout", {"col", "row"}); }

}  // namespace

void GetrfArgs::check() const {
  const Checks checks("getrf");
  checks.tensor("pivots", pivots, {DType::i32}, check_matrices(checks, a, "lu", lu));
  checks.tensor("info", info, {DType::i32}, {a.shape[0]});
  const int64_t m = a.shape[layout == MatrixLayout::col ? 2 : 1];
  checks.that(m <= INT32_MAX, "m must fit in the i32 pivots", static_cast<double>(m));
}

GetrfArgs GetrfArgs::from(const Call& call) {
  return {.a = call.tensor("a"),
          .lu = call.tensor("lu"),
          .pivots = call.tensor("pivots"),
          .info = call.tensor("info"),
          .layout = layout_of(call)};
}

void GeqrfArgs::check() const {
  const Checks checks("geqrf");
  checks.tensor("tau", tau, {a.dtype}, check_matrices(checks, a, "qr", qr));
}

GeqrfArgs GeqrfArgs::from(const Call& call) {
  return {
      .a = call.tensor("a"), .qr = call.tensor("qr"), .tau = call.tensor("tau"), .layout = layout_of(call)};
}

}  // namespace karat::kernels
