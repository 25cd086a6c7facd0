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
constexpr const char* kWhere = requires(Args args) {
  args.tf32;
} ? "dtype=tf32,f16,bf16 strides=any align=1 alias=true" : "strides=any align=1 alias=true";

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

#ifdef KARAT_HOPPER
template <class Args, pipeline::Tuning kTuning = pipeline::Tuning{}>
constexpr Kernel<Args> hopper(const char* name, const char* where) {
  return {.name = name,
          .run = [](const Args& args,
                    const Launch& launch) { pipeline::run_hopper(lower(args), launch, kTuning); },
          .declines = [](const Args& args) { return pipeline::hopper_declines(lower(args)); },
          .workspace_bytes =
              [](const Args& args, const Launch& launch) {
                return pipeline::hopper_workspace_bytes(lower(args), launch, kTuning);
              },
          .where = where};
}

#define KARAT_TRIALS(Args, where)                                                     \
  hopper<Args, pipeline::Tuning{.tile_n = 256, .splits = 1}>("try_256", where),       \
      hopper<Args, pipeline::Tuning{.tile_n = 192, .splits = 1}>("try_192", where),   \
      hopper<Args, pipeline::Tuning{.cluster_size = 1}>("try_alone", where),          \
      hopper<Args, pipeline::Tuning{.band = 8}>("try_band8", where),                  \
      hopper<Args, pipeline::Tuning{.band = 32}>("try_band32", where),                \
      hopper<Args, pipeline::Tuning{.every_sm = true}>("try_every", where),           \
      hopper<Args, pipeline::Tuning{.variant = 1}>("try_buffers", where),             \
      hopper<Args, pipeline::Tuning{.variant = 2}>("try_registers", where),           \
      hopper<Args, pipeline::Tuning{.tile_n = 128, .splits = 1}>("few_128x1", where), \
      hopper<Args, pipeline::Tuning{.tile_n = 128, .splits = 2}>("few_128x2", where), \
      hopper<Args, pipeline::Tuning{.tile_n = 128, .splits = 4}>("few_128x4", where), \
      hopper<Args, pipeline::Tuning{.tile_n = 192, .splits = 3}>("few_192x3", where), \
      hopper<Args, pipeline::Tuning{.tile_n = 256, .splits = 4}>("few_256x4", where)
#endif

template <class Args>
Kernels<Args> list_kernels() {
  static constexpr Kernel<Args> kKernels[] = {
      kPortable<Args>,
#ifdef KARAT_HOPPER
      hopper<Args>("pipeline", kWhere<Args>),
#endif
  };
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

Kernels<GemmArgs> GemmArgs::kernels() {
  static constexpr Kernel<GemmArgs> kKernels[] = {
#if defined(KARAT_HOPPER) && !defined(KARAT_EMULATOR)
      {.name = "hopper",
       .run = run_hopper_gemm,
       .declines = hopper_gemm_declines,
       .where = "dtype=f16,bf16 strides=any align=1 alias=true empty=false "
                "a.strides=padded a.align=16 b.strides=padded b.align=16"},
#endif
      kPortable<GemmArgs>,
      kF32<GemmArgs>,
#ifdef KARAT_HOPPER
      hopper<GemmArgs>("pipeline", kWhere<GemmArgs>),
      KARAT_TRIALS(GemmArgs, kWhere<GemmArgs>),
#endif
  };
  return kKernels;
}

Kernels<EinsumArgs> EinsumArgs::kernels() {
  static constexpr Kernel<EinsumArgs> kKernels[] = {
      kPortable<EinsumArgs>,
      kF32<EinsumArgs>,
#ifdef KARAT_HOPPER
      hopper<EinsumArgs>("pipeline", kWhere<EinsumArgs>),
#endif
  };
  return kKernels;
}

Kernels<ScaledGemmArgs> ScaledGemmArgs::kernels() {
  static constexpr Kernel<ScaledGemmArgs> kKernels[] = {
      kPortable<ScaledGemmArgs>,
#ifdef KARAT_HOPPER
      hopper<ScaledGemmArgs>("pipeline", kWhere<ScaledGemmArgs>),
      KARAT_TRIALS(ScaledGemmArgs, kWhere<ScaledGemmArgs>),
#endif
  };
  return kKernels;
}

Kernels<GroupedGemmArgs> GroupedGemmArgs::kernels() { return list_kernels<GroupedGemmArgs>(); }
Kernels<ScaledGroupedGemmArgs> ScaledGroupedGemmArgs::kernels() {
  return list_kernels<ScaledGroupedGemmArgs>();
}
Kernels<ScaledEinsumArgs> ScaledEinsumArgs::kernels() { return list_kernels<ScaledEinsumArgs>(); }
Kernels<HcPrenormGemmArgs> HcPrenormGemmArgs::kernels() { return list_kernels<HcPrenormGemmArgs>(); }

}  // namespace karat::kernels
