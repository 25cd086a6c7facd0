// Argument checks and kernel choice of the norms.
#include "karat/norm.h"

#include <cmath>

#include "common/checks.h"
#include "karat/call.h"
#include "norm/kernels.h"

namespace karat::kernels {
namespace {

/// What both directions take.
template <class Args>
void check_shared(const Checks& checks, const Args& args) {
  checks.tensor("x", args.x, kFloats, {kAny, kAny});
  checks.that(args.x.shape[1] >= 1, "cols must be at least 1", static_cast<double>(args.x.shape[1]));
  checks.tensor("gamma", args.gamma, kFloats, {args.x.shape[1]});
  checks.tensor("rsigma", args.rsigma, {DType::f32}, {args.x.shape[0]});
  if (args.options.centered) checks.like("mu", args.mu, args.rsigma);
  checks.that(args.options.sm_margin >= 0, "sm_margin must be at least 0",
              static_cast<double>(args.options.sm_margin));
}

NormOptions options_from(const Call& call) {
  const NormGain shifted =
      call.flag("round_gamma") ? NormGain::rounded_one_plus_gamma : NormGain::one_plus_gamma;
  return {.centered = call.op().starts_with("layernorm"),
          .gain = call.flag("zero_centered_gamma") ? shifted : NormGain::gamma,
          .sm_margin = call.integer("sm_margin")};
}

#ifdef KARAT_HOPPER
constexpr const char* kWideRows = "cols>=4097 strides=any align=1 empty=true alias=true";
#endif

}  // namespace

void NormFwdArgs::check() const {
  const char* op = options.centered ? "layernorm_fwd" : "rmsnorm_fwd";
  const Checks checks(op);
  check_shared(checks, *this);
  if (options.centered) checks.like("beta", beta, gamma);
  checks.tensor("y", y, kFloatsAndFp8s, shape_of(x));
  checks.that(std::isfinite(epsilon) && epsilon >= 0, "epsilon must be finite and at least 0", epsilon);
  fp8.check(op, y.dtype);
}

NormFwdArgs NormFwdArgs::from(const Call& call) {
  return {.x = call.tensor("x"),
          .y = call.tensor("y"),
          .gamma = call.tensor("gamma"),
          .beta = call.tensor("beta"),
          .mu = call.tensor("mu"),
          .rsigma = call.tensor("rsigma"),
          .epsilon = call.real("epsilon"),
          .options = options_from(call),
          .fp8 = Fp8Output::from(call)};
}

Kernels<NormFwdArgs> NormFwdArgs::kernels() {
  static constexpr Kernel<NormFwdArgs> kKernels[] = {
      {.name = "few_rows",
       .run = norm::run_few_rows,
       .declines = norm::few_rows_declines,
       .where = "rows<=2048 cols<=16384 cols%8=0 strides=padded align=16 empty=true alias=true"},
      {.name = "row", .run = norm::run_row, .declines = norm::row_declines},
#ifdef KARAT_HOPPER
      {.name = "cluster", .run = norm::run_cluster, .declines = norm::cluster_declines, .where = kWideRows},
#endif
      {.name = "two_pass", .run = norm::run_two_pass},
  };
  return kKernels;
}

void NormBwdArgs::check() const {
  const Checks checks(options.centered ? "layernorm_bwd" : "rmsnorm_bwd");
  check_shared(checks, *this);
  checks.tensor("dy", dy, kFloats, shape_of(x));
  checks.like("dx", dx, x);
  checks.like("dgamma", dgamma, gamma);
  if (options.centered) checks.like("dbeta", dbeta, gamma);
}

NormBwdArgs NormBwdArgs::from(const Call& call) {
  return {.dy = call.tensor("dy"),
          .x = call.tensor("x"),
          .dx = call.tensor("dx"),
          .mu = call.tensor("mu"),
          .rsigma = call.tensor("rsigma"),
          .gamma = call.tensor("gamma"),
          .dgamma = call.tensor("dgamma"),
          .dbeta = call.tensor("dbeta"),
          .options = options_from(call)};
}

Kernels<NormBwdArgs> NormBwdArgs::kernels() {
  static constexpr Kernel<NormBwdArgs> kKernels[] = {
      {.name = "row",
       .run = norm::run_row,
       .declines = norm::row_declines,
       .workspace_bytes = norm::partials_bytes},
#ifdef KARAT_HOPPER
      {.name = "cluster",
       .run = norm::run_cluster,
       .declines = norm::cluster_declines,
       .workspace_bytes = norm::partials_bytes,
       .where = kWideRows},
#endif
      {.name = "two_pass", .run = norm::run_two_pass, .workspace_bytes = norm::two_pass_bytes},
  };
  return kKernels;
}

}  // namespace karat::kernels
