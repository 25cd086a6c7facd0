// Argument checks and kernel choice of attention.
#include "karat/attention.h"

#include <cmath>

#include "attention/f32.h"
#include "attention/kernels.h"
#include "attention/layout.h"
#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

using attention::Backward;
using attention::Dims;
using attention::Family;
using attention::Forward;
using attention::is_fp8;
using Shape = std::vector<int64_t>;

/// Kernels count tokens, heads and sequences in 32 bits, and add two such counts.
constexpr int64_t kLargestDim = int64_t{1} << 30;

/// The shape in `format` of a tensor with these canonical extents. More than one part makes it packed.
Shape shape_in(AttentionFormat format, const std::array<int64_t, 4>& extents, int parts = 1) {
  const std::array<int, 4> axes = attention::axes_of(format);
  Shape shape(format == AttentionFormat::thd ? 3 : 4);
  for (int axis = 0; axis < 4; ++axis) {
    if (axes[axis] >= 0) shape[axes[axis]] = extents[axis];
  }
  if (parts > 1) shape.insert(shape.begin() + axes[attention::kHead], parts);
  return shape;
}

void check_scalar(const Checks& checks, const std::string& name, const TensorView& view) {
  checks.tensor(name.c_str(), view, {DType::f32}, {1});
}

void check_tensor(const Checks& checks, const std::string& name, const AttentionInput& tensor,
                  const DTypes& dtypes, const Shape& shape) {
  checks.tensor(name.c_str(), tensor.values, dtypes, shape);
  if (is_fp8(tensor.values.dtype)) check_scalar(checks, name + "_scale_inv", tensor.scale_inv);
}

void check_tensor(const Checks& checks, const std::string& name, const AttentionOutput& tensor,
                  const DTypes& dtypes, const Shape& shape) {
  checks.tensor(name.c_str(), tensor.values, dtypes, shape);
  if (!is_fp8(tensor.values.dtype)) return;
  check_scalar(checks, name + "_scale", tensor.scale);
  check_scalar(checks, name + "_amax", tensor.amax);
}

template <class Tensor>
void check_qkv(const Checks& checks, const std::string& prefix, const Qkv<Tensor>& all,
               const Attention& attention, const Dims& dims, const DTypes& dtypes) {
  const auto check = [&](const char* name, const Tensor& tensor, const std::array<int64_t, 4>& extents,
                         int parts) {
    check_tensor(checks, prefix + name, tensor, dtypes, shape_in(attention.format, extents, parts));
  };
  const std::array<int64_t, 4> queries = {dims.b, dims.q_slots, dims.h, dims.d};
  const std::array<int64_t, 4> keys = {dims.b, dims.kv_slots, dims.hk, dims.d};
  if (attention.packing == AttentionPacking::qkv) return check("qkv", all.qkv, queries, 3);
  check("q", all.q, queries, 1);
  if (attention.packing == AttentionPacking::kv) return check("kv", all.kv, keys, 2);
  check("k", all.k, keys, 1);
  check("v", all.v, {dims.b, dims.kv_slots, dims.hk, dims.dvo}, 1);
}

void check_dims(const Checks& checks, const Attention& attention, const Dims& dims) {
  const auto check = [&](const std::string& name, int64_t value, int64_t least) {
    if (value >= least && value <= kLargestDim) return;
    checks.that(false, (name + " must be from " + std::to_string(least) + " to 2^30").c_str(), value);
  };
  check("b", dims.b, 0);
  check("h", dims.h, 1);
  check("hk", dims.hk, 1);
  check("sq", dims.sq, 0);
  check("skv", dims.skv, 0);
  check("tq", dims.q_slots, 0);
  check("tkv", dims.kv_slots, 0);
  check("d", dims.d, 1);
  check("dvo", dims.dvo, 1);
  checks.that(dims.h % dims.hk == 0, "hk must divide h", dims.hk);
  checks.that(attention.packing != AttentionPacking::qkv || dims.sq == dims.skv,
              "skv must equal sq with packing=qkv", dims.skv);
}

void check_lengths(const Checks& checks, const Attention& attention, int64_t b) {
  if (attention.format == AttentionFormat::thd) {
    checks.like("cu_seqlens_kv", attention.cu_seqlens_kv, attention.cu_seqlens_q);
    if (attention.offsets_q.present()) checks.like("offsets_q", attention.offsets_q, attention.cu_seqlens_q);
    if (attention.offsets_kv.present())
      checks.like("offsets_kv", attention.offsets_kv, attention.cu_seqlens_q);
  } else if (attention::has_padding_mask(attention)) {
    checks.tensor("seqlens_q", attention.seqlens_q, {DType::i32}, {b});
    checks.tensor("seqlens_kv", attention.seqlens_kv, {DType::i32}, {b});
  }
}

void check_options(const Checks& checks, const Attention& attention, const Dims& dims) {
  checks.that(std::isfinite(attention.scale.value_or(1)), "scale must be finite",
              attention.scale.value_or(1));
  checks.that(attention.window_left >= -1, "window_left must be at least -1", attention.window_left);
  checks.that(attention.window_right >= -1, "window_right must be at least -1", attention.window_right);
  checks.that(attention.dropout >= 0 && attention.dropout < 1, "dropout must be in [0, 1)",
              attention.dropout);
  if (attention.bias_type != AttentionBias::none) {
    const TensorView& bias = attention.bias;
    checks.tensor("bias", bias, {is_fp8(dims.dtype) ? DType::f32 : dims.dtype},
                  {bias.shape[0] == 1 ? 1 : dims.b, bias.shape[1] == 1 ? 1 : dims.h, dims.sq, dims.skv});
  }
  if (attention.segment_ids_q.present() || attention.segment_ids_kv.present()) {
    checks.tensor("segment_ids_q", attention.segment_ids_q, {DType::i32}, {dims.b, dims.sq});
    checks.tensor("segment_ids_kv", attention.segment_ids_kv, {DType::i32}, {dims.b, dims.skv});
  }
  if (attention.keep_mask.present())
    checks.tensor("keep_mask", attention.keep_mask, {DType::u8}, {dims.b, dims.h, dims.sq, dims.skv});
  if (is_fp8(dims.dtype)) check_scalar(checks, "p_scale", attention.p_scale);
  attention::modifiers_of(attention).check(checks, dims.b, dims.h);
}

/// Checks what both passes have in common.
Dims checked_dims(const Checks& checks, const Attention& attention, const TensorView& lse) {
  // The dims are read from the inputs, so their ranks come first.
  const Dims any = {kAny, kAny, kAny, kAny, kAny, kAny, kAny, kAny, kAny, {}};
  check_qkv(checks, "", attention.inputs, attention, any, kFloatsAndFp8s);
  const bool thd = attention.format == AttentionFormat::thd;
  if (thd) checks.tensor("cu_seqlens_q", attention.cu_seqlens_q, {DType::i32}, {kAny});

  const Dims dims = Dims::of(attention);
  check_dims(checks, attention, dims);
  check_qkv(checks, "", attention.inputs, attention, dims, {dims.dtype});
  check_lengths(checks, attention, dims.b);
  check_options(checks, attention, dims);
  checks.tensor("lse", lse, {DType::f32}, thd ? Shape{dims.q_slots, dims.h} : Shape{dims.b, dims.h, dims.sq});
  return dims;
}

Shape output_shape(const Attention& attention, const Dims& dims) {
  return shape_in(attention.format, {dims.b, dims.q_slots, dims.h, dims.dvo});
}

AttentionInput input_from(const Call& call, const std::string& name) {
  return {.values = call.tensor(name.c_str()), .scale_inv = call.tensor((name + "_scale_inv").c_str())};
}

AttentionOutput output_from(const Call& call, const std::string& name) {
  return {.values = call.tensor(name.c_str()),
          .scale = call.tensor((name + "_scale").c_str()),
          .amax = call.tensor((name + "_amax").c_str())};
}

Attention attention_from(const Call& call) {
  return {.inputs = {input_from(call, "q"), input_from(call, "k"), input_from(call, "v"),
                     input_from(call, "kv"), input_from(call, "qkv")},
          .scale = call.real("scale"),
          .format = call.choice<AttentionFormat>("format", {"bshd", "sbhd", "thd", "bhsd"}),
          .packing = call.choice<AttentionPacking>("packing", {"separate", "kv", "qkv"}),
          .mask = call.choice<AttentionMask>("mask", {"none", "padding", "causal", "padding_causal",
                                                      "causal_bottom_right", "padding_causal_bottom_right"}),
          .window_left = call.integer("window_left"),
          .window_right = call.integer("window_right"),
          .window_align = call.choice<WindowAlign>("window_align", {"top_left", "bottom_right"}),
          .seqlens_q = call.tensor("seqlens_q"),
          .seqlens_kv = call.tensor("seqlens_kv"),
          .cu_seqlens_q = call.tensor("cu_seqlens_q"),
          .cu_seqlens_kv = call.tensor("cu_seqlens_kv"),
          .offsets_q = call.tensor("offsets_q"),
          .offsets_kv = call.tensor("offsets_kv"),
          .sq = call.integer("sq"),
          .skv = call.integer("skv"),
          .bias_type = call.choice<AttentionBias>("bias_type", {"none", "pre_scale", "post_scale"}),
          .bias = call.tensor("bias"),
          .segment_ids_q = call.tensor("segment_ids_q"),
          .segment_ids_kv = call.tensor("segment_ids_kv"),
          .dropout = call.real("dropout"),
          .seed = static_cast<uint64_t>(call.integer("seed")),
          .offset = static_cast<uint32_t>(call.integer("offset")),
          .keep_mask = call.tensor("keep_mask"),
          .lse_base = call.choice<LseBase>("lse_base", {"e", "2"}),
          .p_scale = call.tensor("p_scale"),
          .soft_cap = call.real("soft_cap"),
          .chunk = call.integer("chunk"),
          .slopes = call.tensor("slopes"),
          .sinks = call.tensor("sinks")};
}

// The `where` of the kernels on tensor cores. A plain one takes no extras, and copies nothing.
#define KARAT_ANY_HEADS "d<=256 dvo<=256 strides=any align=1 alias=true empty=false "
#define KARAT_NO_EXTRAS "bias_type=none segments=false dropout=0 soft_cap=0 chunk=0 slopes.present=false "
#define KARAT_ALIGNED(name) #name ".strides=padded " #name ".align=16 "
#define KARAT_PLAIN                                                                                   \
  KARAT_ANY_HEADS                                                                                     \
  "dtype=f16,bf16 out_dtype=default d%8=0 dvo%8=0 " KARAT_NO_EXTRAS KARAT_ALIGNED(q) KARAT_ALIGNED(k) \
      KARAT_ALIGNED(v) KARAT_ALIGNED(kv) KARAT_ALIGNED(qkv) KARAT_ALIGNED(o)
#define KARAT_PLAIN_BWD                                                                     \
  KARAT_PLAIN "grad_dtype=default " KARAT_ALIGNED(dout) KARAT_ALIGNED(dq) KARAT_ALIGNED(dk) \
      KARAT_ALIGNED(dv) KARAT_ALIGNED(dkv) KARAT_ALIGNED(dqkv)
#define KARAT_F32                                                              \
  "dtype=f32 out_dtype=default d<=128 dvo<=128 d%4=0 dvo%4=0 " KARAT_NO_EXTRAS \
  "strides=padded align=16 alias=true empty=false "
#define KARAT_GENERAL_BWD KARAT_ANY_HEADS "dtype=f16,bf16 grad_dtype=default "

#ifdef KARAT_HOPPER
constexpr Family kHopper = {true, attention::hopper_forward, attention::hopper_backward,
                            attention::hopper_fp8_forward};
#endif
#ifndef KARAT_EMULATOR
constexpr Family kMma = {false, attention::mma_forward, attention::mma_backward};
#endif

template <const Family& kFamily, Forward kKind>
constexpr Kernel<AttentionFwdArgs> forward(const char* name) {
  using Args = AttentionFwdArgs;
  return {.name = name,
          .run = [](const Args& args, const Launch& launch) { run_forward(kFamily, args, launch); },
          .declines = [](const Args& args) { return forward_declines(kFamily, kKind, args); },
          .workspace_bytes = [](const Args& args,
                                const Launch& launch) { return forward_workspace(kFamily, args, launch); },
          .where = kKind == Forward::plain ? KARAT_PLAIN : KARAT_ANY_HEADS "dtype!=f32"};
}

template <const Family& kFamily, Backward kKind>
constexpr Kernel<AttentionBwdArgs> backward(const char* name) {
  using Args = AttentionBwdArgs;
  constexpr std::array kWhere = {KARAT_PLAIN_BWD "d<=128 dvo<=128 deterministic=false", KARAT_PLAIN_BWD,
                                 KARAT_GENERAL_BWD, KARAT_GENERAL_BWD "bias_type!=none deterministic=false",
                                 KARAT_GENERAL_BWD "d<=128 dvo<=128 deterministic=false"};
  // Atomic additions of f32 in global memory flush subnormals.
  constexpr bool kUsesAtomics = uses_atomics(kKind);
  return {.name = name,
          .run = [](const Args& args, const Launch& launch) { run_backward(kFamily, kKind, args, launch); },
          .declines = [](const Args& args) { return backward_declines(kFamily, kKind, args); },
          .workspace_bytes =
              [](const Args& args, const Launch& launch) {
                return backward_workspace(kFamily, kKind, args, launch);
              },
          .where = kWhere[static_cast<size_t>(kKind)],
          .allow = kUsesAtomics ? "flush_subnormals" : "",
          .repeatable = !kUsesAtomics};
}

}  // namespace

void AttentionFwdArgs::check() const {
  const Checks checks("attention_fwd");
  const Dims dims = checked_dims(checks, attention, lse);
  check_tensor(checks, "o", o, kFloatsAndFp8s, output_shape(attention, dims));
  if (is_fp8(dims.dtype)) check_scalar(checks, "p_amax", p_amax);
}

AttentionFwdArgs AttentionFwdArgs::from(const Call& call) {
  return {.attention = attention_from(call),
          .o = output_from(call, "o"),
          .lse = call.tensor("lse"),
          .p_amax = call.tensor("p_amax")};
}

Kernels<AttentionFwdArgs> AttentionFwdArgs::kernels() {
  static constexpr Kernel<AttentionFwdArgs> kKernels[] = {
#ifdef KARAT_HOPPER
      forward<kHopper, Forward::plain>("hopper"),
      forward<kHopper, Forward::general>("hopper_general"),
#endif
#ifndef KARAT_EMULATOR
      forward<kMma, Forward::plain>("mma"),
      forward<kMma, Forward::general>("mma_general"),
      {.name = "mma_f32",
       .run = attention::run_f32,
       .declines = attention::f32_declines,
       .where = KARAT_F32,
       .allow = "flush_subnormals"},
#endif
      {.name = "portable",
       .run = run_portable_attention_fwd,
       .workspace_bytes = portable_attention_fwd_workspace},
  };
  return kKernels;
}

void AttentionBwdArgs::check() const {
  const Checks checks("attention_bwd");
  const Dims dims = checked_dims(checks, attention, lse);
  check_tensor(checks, "o", o, kFloatsAndFp8s, output_shape(attention, dims));
  check_tensor(checks, "dout", dout, kFloatsAndFp8s, output_shape(attention, dims));
  check_qkv(checks, "d", gradients, attention, dims, {dout.values.dtype});
  if (attention.bias_type != AttentionBias::none) checks.like("dbias", dbias, attention.bias);
  if (attention.sinks.present()) checks.like("dsinks", dsinks, attention.sinks);
  if (!is_fp8(dims.dtype)) return;
  check_scalar(checks, "ds_scale", ds_scale);
  check_scalar(checks, "ds_amax", ds_amax);
}

AttentionBwdArgs AttentionBwdArgs::from(const Call& call) {
  return {.attention = attention_from(call),
          .o = input_from(call, "o"),
          .dout = input_from(call, "dout"),
          .lse = call.tensor("lse"),
          .gradients = {output_from(call, "dq"), output_from(call, "dk"), output_from(call, "dv"),
                        output_from(call, "dkv"), output_from(call, "dqkv")},
          .dbias = call.tensor("dbias"),
          .ds_scale = call.tensor("ds_scale"),
          .ds_amax = call.tensor("ds_amax"),
          .deterministic = call.flag("deterministic"),
          .dsinks = call.tensor("dsinks")};
}

Kernels<AttentionBwdArgs> AttentionBwdArgs::kernels() {
  static constexpr Kernel<AttentionBwdArgs> kKernels[] = {
#ifdef KARAT_HOPPER
      backward<kHopper, Backward::one_pass>("hopper"),
      backward<kHopper, Backward::ordered>("hopper_ordered"),
      backward<kHopper, Backward::general_one_pass>("hopper_general_one_pass"),
      backward<kHopper, Backward::general>("hopper_general"),
      backward<kHopper, Backward::shared_bias>("hopper_shared_bias"),
#endif
#ifndef KARAT_EMULATOR
      backward<kMma, Backward::one_pass>("mma"),
      backward<kMma, Backward::ordered>("mma_ordered"),
      backward<kMma, Backward::general>("mma_general"),
      backward<kMma, Backward::shared_bias>("mma_shared_bias"),
      {.name = "mma_f32",
       .run = attention::run_f32,
       .declines = attention::f32_declines,
       .workspace_bytes = attention::f32_workspace,
       .where = KARAT_F32 "grad_dtype=default",
       .allow = "flush_subnormals"},
#endif
      {.name = "portable",
       .run = run_portable_attention_bwd,
       .workspace_bytes = portable_attention_bwd_workspace},
  };
  return kKernels;
}

}  // namespace karat::kernels
