// The seven ops' arguments as read from a call, and their kernels.
#include "karat/gemm.h"

#include "gemm/kernels.h"
#include "gemm/product.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

GemmLayout layout_of(const Call& call) { return call.choice<GemmLayout>("layout", {"nt", "nn", "tn", "tt"}); }

EinsumExpr expr_of(const Call& call) {
  return call.choice<EinsumExpr>("expr", {"bmk_bnk_mn", "bhr_hdr_bhd", "bhd_hdr_bhr", "bhd_bhr_hdr"});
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
  if constexpr (requires { args.gaps; })
    args.gaps = {call.integer("head_left"), call.integer("head_mid"), call.integer("head_right")};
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

Kernels<GemmArgs> GemmArgs::kernels() {
  static constexpr Kernel<GemmArgs> kKernels[] = {
#ifdef KARAT_HOPPER
      {.name = "hopper",
       .run = run_hopper_gemm,
       .declines = hopper_gemm_declines,
       .where = "dtype=f16,bf16 strides=any align=1 alias=true empty=false "
                "a.strides=padded a.align=16 b.strides=padded b.align=16"},
#endif
      kPortable<GemmArgs>,
  };
  return kKernels;
}

Kernels<ScaledGemmArgs> ScaledGemmArgs::kernels() { return {&kPortable<ScaledGemmArgs>, 1}; }
Kernels<GroupedGemmArgs> GroupedGemmArgs::kernels() { return {&kPortable<GroupedGemmArgs>, 1}; }
Kernels<ScaledGroupedGemmArgs> ScaledGroupedGemmArgs::kernels() {
  return {&kPortable<ScaledGroupedGemmArgs>, 1};
}
Kernels<EinsumArgs> EinsumArgs::kernels() { return {&kPortable<EinsumArgs>, 1}; }
Kernels<ScaledEinsumArgs> ScaledEinsumArgs::kernels() { return {&kPortable<ScaledEinsumArgs>, 1}; }
Kernels<HcPrenormGemmArgs> HcPrenormGemmArgs::kernels() { return {&kPortable<HcPrenormGemmArgs>, 1}; }

}  // namespace karat::kernels
