// Argument checks and kernel choice of the norms.
#include "karat/norm.h"

#include <cmath>

#include "block/quantized_result.h"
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

void check_fusion(const Checks& checks, const NormFusion& fusion, const TensorView& x) {
  if (fusion.residual.present() || fusion.residual_out.present()) {
    checks.tensor("residual", fusion.residual, {x.dtype, DType::f32}, shape_of(x));
    checks.like("residual_out", fusion.residual_out, fusion.residual);
  }
  if (fusion.gate.present()) checks.like("gate", fusion.gate, x);
  checks.that(fusion.rows_per_mod >= 1, "rows_per_mod must be at least 1",
              static_cast<double>(fusion.rows_per_mod));
  const int64_t mod_rows = x.shape[0] > 0 ? (x.shape[0] - 1) / fusion.rows_per_mod + 1 : 0;
  if (fusion.mod_scale.present())
    checks.tensor("mod_scale", fusion.mod_scale, {x.dtype}, {mod_rows, x.shape[1]});
  if (fusion.mod_shift.present())
    checks.tensor("mod_shift", fusion.mod_shift, {x.dtype}, {mod_rows, x.shape[1]});
}

NormFusion fusion_from(const Call& call) {
  return {.residual = call.tensor("residual"),
          .residual_out = call.tensor("residual_out"),
          .gate = call.tensor("gate"),
          .mod_scale = call.tensor("mod_scale"),
          .mod_shift = call.tensor("mod_shift"),
          .rows_per_mod = call.integer("rows_per_mod"),
          .rounds_input = call.text("norm_input") == "rounded",
          .rounds_before_gain = call.flag("round_before_gain"),
          .gate_at = call.choice<GateAt>("gate_at", {"after", "before"}),
          .gate_kind = call.choice<GateKind>("gate_kind", {"silu", "sigmoid"})};
}

/// For the forward kernels that have the norm alone.
const char* plain_declines(const NormFwdArgs& args) {
  const NormFusion& fusion = args.fusion;
  if (fusion.residual.present() || fusion.gate.present() || fusion.mod_scale.present() ||
      fusion.mod_shift.present() || fusion.rounds_before_gain || args.quantize)
    return "the norm has further steps";
  // They copy the 16-byte chunks that cover a row, and with them elements that another team writes.
  const bool has_whole_chunks = args.x.strides[1] == 1 && (args.x.shape[1] | args.x.strides[0]) % 8 == 0 &&
                                reinterpret_cast<uintptr_t>(args.x.data) % 16 == 0;
  return args.y.data == args.x.data && args.x.size() > 0 && !has_whole_chunks
             ? "unaligned rows are overwritten"
             : nullptr;
}

template <const char* (*kDeclines)(const NormFwdArgs&)>
const char* plain_or(const NormFwdArgs& args) {
  const char* reason = plain_declines(args);
  return reason != nullptr ? reason : kDeclines(args);
}

constexpr const char* kPlainCases = "options=y.alias strides=any align=1 empty=true alias=true";

}  // namespace

void NormFwdArgs::check() const {
  const char* op = options.centered ? "layernorm_fwd" : "rmsnorm_fwd";
  const Checks checks(op);
  check_shared(checks, *this);
  if (options.centered) checks.like("beta", beta, gamma);
  if (quantize) check_quantize(op, *quantize);
  quantize ? checks.tensor("q", quantize->q, {quantize->q.dtype}, shape_of(x))
           : checks.tensor("y", y, kFloatsAndFp8s, shape_of(x));
  check_fusion(checks, fusion, x);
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
          .fp8 = Fp8Output::from(call),
          .fusion = fusion_from(call),
          .quantize = quantize_from(call)};
}

Kernels<NormFwdArgs> NormFwdArgs::kernels() {
  static constexpr Kernel<NormFwdArgs> kKernels[] = {
      {.name = "few_rows",
       .run = norm::run_few_rows,
       .declines = plain_or<norm::few_rows_declines>,
       .where =
           "options=y.alias rows<=2048 cols<=16384 cols%8=0 strides=padded align=16 empty=true alias=true"},
      {.name = "row", .run = norm::run_row, .declines = plain_or<norm::row_declines>, .where = kPlainCases},
#ifdef KARAT_HOPPER
      {.name = "cluster",
       .run = norm::run_cluster,
       .declines = plain_or<norm::cluster_declines>,
       .where = "options=y.alias cols>=4097 strides=any align=1 empty=true alias=true"},
#endif
      {.name = "two_pass", .run = norm::run_two_pass, .declines = plain_declines, .where = kPlainCases},
      {.name = "fused",
       .run = norm::run_fused,
       .declines = norm::fused_declines,
       .where = "cols<=16384 cols%8=0 block_m=1 block_n=0,16,32,64,128,256 strides=padded align=16 "
                "scale.strides=any scale.align=1 empty=true alias=true"},
      {.name = "realigned",
       .run = norm::run_realigned,
       .declines = norm::realigned_declines,
       .where = "cols>=128 cols<=16384 block_m=1 block_n=0,16,32,64,128,256 strides=padded align=1 "
                "scale.strides=any empty=true alias=true"},
      {.name = "streamed",
       .run = norm::run_streamed,
       .workspace_bytes = unfused_workspace_bytes<NormFwdArgs>},
  };
  return kKernels;
}

void NormBwdArgs::check() const {
  const Checks checks(options.centered ? "layernorm_bwd" : "rmsnorm_bwd");
  check_shared(checks, *this);
  checks.tensor("dy", dy, kFloats, shape_of(x));
  checks.like("dx", dx, x);
  if (dresidual_out.present()) checks.like("dresidual_out", dresidual_out, x);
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
          .options = options_from(call),
          .dresidual_out = call.tensor("dresidual_out")};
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
       .where = "cols>=4097 strides=any align=1 empty=true alias=true"},
#endif
      {.name = "two_pass", .run = norm::run_two_pass, .workspace_bytes = norm::two_pass_bytes},
  };
  return kKernels;
}

}  // namespace karat::kernels
