// The seven ops' arguments as read from a call, and their kernels.
#include "karat/gemm.h"

#include <vector>

#include "gemm/families.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

GemmLayout layout_of(const Call& call) { return call.choice<GemmLayout>("layout", {"nt", "nn", "tn", "tt"}); }

EinsumExpr expr_of(const Call& call) {
  return call.choice<EinsumExpr>("expr", {"bmk_bnk_mn", "bhr_hdr_bhd", "bhd_hdr_bhr", "bhd_bhr_hdr"});
}

Epilogue epilogue_of(const Call& call) {
  if (!call.has("kind")) return {};
  return {.alpha = call.real("alpha"),
          .beta = call.real("beta"),
          .bias = call.tensor("bias"),
          .activation = call.text("kind") == "none" ? std::nullopt : std::optional(Activation::from(call)),
          .aux = call.tensor("aux"),
          .is_gradient = call.text("epilogue") == "dact"};
}

/// The members that the argument structs share by name.
template <class Args>
Args read_call(const Call& call) {
  Args args;
  args.a = call.tensor("a");
  args.b = call.tensor("b");
  args.c = call.tensor("c");
  args.d = call.tensor("d");
  if constexpr (requires { args.layout; }) args.layout = layout_of(call);
  if constexpr (requires { args.expr; }) args.expr = expr_of(call);
  if constexpr (requires { args.tf32; }) args.tf32 = call.text("dtype") == "tf32";
  if constexpr (requires { args.blocks; }) {
    args.a_scale = call.tensor("a_scale");
    args.b_scale = call.tensor("b_scale");
    args.blocks = {call.integer("a_block_m"), call.integer("a_block_k"), call.integer("b_block_n"),
                   call.integer("b_block_k")};
  }
  if constexpr (requires { args.epilogue; }) args.epilogue = epilogue_of(call);
  if constexpr (requires { args.gaps; }) {
    args.gaps = {call.integer("head_left"), call.integer("head_mid"), call.integer("head_right")};
    args.a_zero = call.tensor("a_zero");
    args.swizzled = call.has("scale_layout") && call.text("scale_layout") == "swizzled";
  }
  if constexpr (requires { args.grouping; }) {
    args.grouping =
        call.choice<Grouping>("grouping", {"m_contiguous", "m_psum", "m_masked", "k_contiguous", "ragged"});
    const bool has_ids = args.grouping == Grouping::m_contiguous;
    const bool has_ends = args.grouping == Grouping::m_psum;
    args.groups = call.tensor(has_ids ? "group_ids" : has_ends ? "group_ends" : "group_sizes");
    if (has_ids || has_ends) args.align = call.integer("align");
  }
  return args;
}

template <class Args>
constexpr Kernel<Args> kPortable = {.name = "portable", .run = [](const Args& args, const Launch& launch) {
                                      run_portable(lower(args), launch);
                                    }};

template <class Args>
constexpr Kernel<Args> kF32 = {
    .name = "f32",
    .run = [](const Args& args, const Launch& launch) { run_f32(lower(args), launch); },
    .declines = [](const Args& args) { return f32_declines(lower(args)); },
    .where = "dtype=f32 strides=any align=1 alias=true"};

template <class Args, const Family& kFamily, Splitting kSplitting = Splitting::allowed>
constexpr Kernel<Args> planned(const char* name) {
  constexpr bool kHasDType = requires(Args args) { args.tf32; };
  return {.name = name,
          .run = [](const Args& args, const Launch& launch) { kFamily.run(lower(args), launch, kSplitting); },
          .declines = [](const Args& args) { return kFamily.declines(lower(args)); },
          .workspace_bytes =
              [](const Args& args, const Launch& launch) {
                return kFamily.workspace_bytes(lower(args), launch, kSplitting);
              },
          .where = kHasDType ? "dtype=tf32,f16,bf16 strides=any align=1 alias=true"
                             : "strides=any align=1 alias=true"};
}

/// For calls without a workspace.
template <const Family& kFamily>
constexpr Kernel<GemmArgs> in_place(const char* name) {
  return {
      .name = name,
      .run = planned<GemmArgs, kFamily, Splitting::never>(name).run,
      .declines =
          [](const GemmArgs& args) {
            const Product product = lower(args);
            if (const char* reason = kFamily.declines(product)) return reason;
            return kFamily.workspace_bytes(product, {}, Splitting::never) == 0
                       ? nullptr
                       : "a and b need a unit stride, which for tf32 is along k, and a base and pitch in "
                         "multiples of 16 bytes; without TMA, the length of a line too; and an activation "
                         "has to be one that the pipeline applies itself";
          },
      .where =
          "dtype=tf32,f16,bf16 strides=any align=1 alias=true a.strides=padded a.align=16 b.strides=padded "
          "b.align=16"};
}

/// `kOwn` are the op's own kernels, after those on tensor cores and before the portable kernel.
template <class Args, const Kernel<Args>&... kOwn>
Kernels<Args> list_kernels() {
  static const std::vector<Kernel<Args>> kKernels = [] {
    std::vector<Kernel<Args>> list;
    [[maybe_unused]] constexpr bool kIsGemm = std::is_same_v<Args, GemmArgs>;
#ifdef KARAT_HOPPER
    list.push_back(planned<Args, kHopper>("hopper"));
    if constexpr (kIsGemm) list.push_back(in_place<kHopper>("hopper_in_place"));
#endif
#ifndef KARAT_EMULATOR
    if constexpr (!std::is_same_v<Args, HcPrenormGemmArgs>) list.push_back(planned<Args, kMma>("mma"));
    if constexpr (kIsGemm) list.push_back(in_place<kMma>("mma_in_place"));
#endif
    list.insert(list.end(), {kOwn..., kPortable<Args>});
    return list;
  }();
  return kKernels;
}

}  // namespace

GemmArgs GemmArgs::from(const Call& call) { return read_call<GemmArgs>(call); }
ScaledGemmArgs ScaledGemmArgs::from(const Call& call) { return read_call<ScaledGemmArgs>(call); }
GroupedGemmArgs GroupedGemmArgs::from(const Call& call) { return read_call<GroupedGemmArgs>(call); }
ScaledGroupedGemmArgs ScaledGroupedGemmArgs::from(const Call& call) {
  return read_call<ScaledGroupedGemmArgs>(call);
}
EinsumArgs EinsumArgs::from(const Call& call) { return read_call<EinsumArgs>(call); }
ScaledEinsumArgs ScaledEinsumArgs::from(const Call& call) { return read_call<ScaledEinsumArgs>(call); }

HcPrenormGemmArgs HcPrenormGemmArgs::from(const Call& call) {
  return {
      .a = call.tensor("a"), .b = call.tensor("b"), .d = call.tensor("d"), .sqr_sum = call.tensor("sqr_sum")};
}

Kernels<GemmArgs> GemmArgs::kernels() { return list_kernels<GemmArgs, kF32<GemmArgs>>(); }
Kernels<EinsumArgs> EinsumArgs::kernels() { return list_kernels<EinsumArgs, kF32<EinsumArgs>>(); }
Kernels<ScaledGemmArgs> ScaledGemmArgs::kernels() { return list_kernels<ScaledGemmArgs>(); }
Kernels<GroupedGemmArgs> GroupedGemmArgs::kernels() { return list_kernels<GroupedGemmArgs>(); }
Kernels<ScaledGroupedGemmArgs> ScaledGroupedGemmArgs::kernels() {
  return list_kernels<ScaledGroupedGemmArgs>();
}
Kernels<ScaledEinsumArgs> ScaledEinsumArgs::kernels() { return list_kernels<ScaledEinsumArgs>(); }
Kernels<HcPrenormGemmArgs> HcPrenormGemmArgs::kernels() { return list_kernels<HcPrenormGemmArgs>(); }

void run(const GemmArgs& args, const Launch& launch) {
  args.check();
  for (const Kernel<GemmArgs>& kernel : GemmArgs::kernels()) {
    const bool declines = kernel.declines != nullptr && kernel.declines(args) != nullptr;
    if (!declines && workspace_bytes(kernel, args, launch) <= launch.workspace_bytes)
      return kernel.run(args, launch);
  }
}

}  // namespace karat::kernels
