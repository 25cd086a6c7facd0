// Argument checks and kernel choice of paged_attention and mla_attention.
#include "decode/paged_call.h"

#include <algorithm>

#include "karat/call.h"

namespace karat::kernels {
namespace {

using decode::PagedCall;
using Shape = std::vector<int64_t>;

/// The view with these of its axes, where -1 is a new one of extent 1.
TensorView with_axes(const TensorView& view, const std::vector<int>& axes) {
  TensorView result = view;
  result.rank = static_cast<int>(axes.size());
  for (int axis = 0; axis < result.rank; ++axis) {
    result.shape[axis] = axes[axis] < 0 ? 1 : view.shape[axes[axis]];
    result.strides[axis] = axes[axis] < 0 ? 0 : view.strides[axes[axis]];
  }
  return result;
}

TensorView slice(TensorView view, int axis, int64_t first, int64_t count) {
  view.shape[axis] = count;
  if (view.size() > 0)
    view.data = static_cast<char*>(view.data) + first * view.strides[axis] * size_of(view.dtype);
  return view;
}

/// Where a cache has its heads, pages and slots.
std::vector<int> cache_axes(KvLayout layout) {
  return layout == KvLayout::hpsd  ? std::vector{0, 1, 2}
         : layout == KvLayout::nhd ? std::vector{2, 0, 1}
                                   : std::vector{1, 0, 2};
}

/// K or V, in the call's layout.
TensorView unpacked(const PagedAttentionArgs& args, int part) {
  if (!args.kv_pages.present()) return part == 0 ? args.k_pages : args.v_pages;
  const bool has_heads_first = args.kv_layout == KvLayout::hpsd;
  return with_axes(slice(args.kv_pages, has_heads_first ? 2 : 1, part, 1),
                   {0, has_heads_first ? 1 : 2, 3, 4});
}

void check_tables(const Checks& checks, const PagedCall& call) {
  const PagedOptions& options = call.options;
  if (call.is_sparse()) {
    checks.tensor("indices", options.indices, {DType::i32}, {call.rows(), kAny});
    checks.that(options.index_block >= 1 && call.k.shape[2] % options.index_block == 0,
                "index_block must divide page_size", static_cast<double>(options.index_block));
    checks.that(options.window_left == -1, "window_left must be -1 with indices",
                static_cast<double>(options.window_left));
    checks.that(options.chunk == 0, "chunk must be 0 with indices", static_cast<double>(options.chunk));
    checks.that(!call.is_varlen(), "cu_seqlens_q must have no elements with indices",
                static_cast<double>(call.sequences() + 1));
    checks.that(!options.slopes.present(), "slopes must have no elements with indices",
                static_cast<double>(options.slopes.size()));
    return;
  }
  if (call.is_varlen()) {
    checks.tensor("cu_seqlens_q", options.cu_seqlens_q, {DType::i32}, {kAny});
    checks.that(call.sequences() >= 0, "cu_seqlens_q must have at least 1 element", 0);
  }
  if (options.kv_indptr.present()) {
    checks.tensor("kv_indptr", options.kv_indptr, {DType::i32}, {call.sequences() + 1});
    checks.tensor("kv_indices", options.kv_indices, {DType::i32}, {kAny});
    checks.tensor("last_page_len", options.last_page_len, {DType::i32}, {call.sequences()});
  } else {
    checks.tensor("block_tables", call.block_tables, {DType::i32}, {call.sequences(), kAny});
    checks.tensor("lengths", call.lengths, {DType::i32}, {call.sequences()});
  }
}

void check_options(const Checks& checks, const PagedCall& call) {
  check_tables(checks, call);
  checks.that(std::isfinite(call.scale), "scale must be finite", call.scale);
  checks.that(call.options.window_left >= -1, "window_left must be at least -1",
              static_cast<double>(call.options.window_left));
  call.modifiers().check(checks, call.sequences(), call.heads());
  if (call.options.lse.present())
    checks.tensor("lse", call.options.lse, {DType::f32}, {call.rows(), call.heads()});
}

PagedOptions options_from(const Call& call) {
  return {.cu_seqlens_q = call.tensor("cu_seqlens_q"),
          .kv_indptr = call.tensor("kv_indptr"),
          .kv_indices = call.tensor("kv_indices"),
          .last_page_len = call.tensor("last_page_len"),
          .indices = call.tensor("indices"),
          .index_block = call.integer("index_block"),
          .causal = call.flag("causal"),
          .window_left = call.integer("window_left"),
          .chunk = call.integer("chunk"),
          .slopes = call.tensor("slopes"),
          .sinks = call.tensor("sinks"),
          .lse = call.tensor("lse"),
          .lse_base = call.choice<LseBase>("lse_base", {"e", "2"})};
}

#ifdef KARAT_HOPPER

/// Whether MLA's heads, over the queries of a sequence, are too few for a tile of wgmma.
bool has_few_heads(const PagedCall& call) { return call.rows() * call.heads() <= 16 * call.sequences(); }

const char* hopper_latent_declines(const PagedCall& call) {
  return has_few_heads(call) ? hopper_attention_declines(call) : hopper_tiles_decline(call);
}

size_t hopper_latent_workspace(const PagedCall& call, const Launch& launch) {
  return has_few_heads(call) ? hopper_attention_workspace(call, launch)
                             : hopper_tiles_workspace(call, launch);
}

void run_hopper_latent(const PagedCall& call, const Launch& launch) {
  has_few_heads(call) ? run_hopper_attention(call, launch) : run_hopper_tiles(call, launch);
}

#endif

template <class Args, auto kFunction, class... Rest>
auto on_call(const Args& args, const Rest&... rest) {
  return kFunction(PagedCall::of(args), rest...);
}

template <class Args, auto kRun, auto kDeclines, auto kWorkspace>
constexpr Kernel<Args> tuned(const char* name, const char* where) {
  return {.name = name,
          .run = on_call<Args, kRun, Launch>,
          .declines = on_call<Args, kDeclines>,
          .workspace_bytes = on_call<Args, kWorkspace, Launch>,
          .where = where};
}

template <class Args>
constexpr Kernel<Args> kPortable = {
    .name = "portable",
    .run = on_call<Args, decode::run_portable_attention, Launch>,
    .workspace_bytes = on_call<Args, decode::portable_attention_workspace, Launch>};

#define KARAT_ALIGNED(name) #name ".strides=padded " #name ".align=16 "
#define KARAT_PAGES                                                                                          \
  "dtype=f16,bf16 head_dim<=256 dvo<=256 strides=any align=1 " KARAT_ALIGNED(k_pages) KARAT_ALIGNED(v_pages) \
      KARAT_ALIGNED(kv_pages)
#define KARAT_LATENT                                                                          \
  "dtype=f16,bf16 dc<=512 dr<=64 strides=any align=1 q.strides=padded q_nope.strides=padded " \
  "q_pe.strides=padded " KARAT_ALIGNED(ckv) KARAT_ALIGNED(kpe) KARAT_ALIGNED(kv)

}  // namespace

PagedCall PagedCall::of(const PagedAttentionArgs& args) {
  const std::vector<int> slots = cache_axes(args.kv_layout);
  const auto pages = [&](int part) {
    return with_axes(unpacked(args, part), {slots[0], slots[1], slots[2], 3});
  };
  const auto scales = [&](const TensorView& scale, int part) {
    if (size_of(unpacked(args, part).dtype) > 1) return TensorView{};
    return scale.rank == 3 ? with_axes(scale, slots)
                           : with_axes(scale, {scale.shape[0] > 1 ? 0 : -1, -1, -1});
  };
  return {.q = args.q,
          .out = args.out,
          .k = pages(0),
          .v = pages(1),
          .k_scale = scales(args.k_scale, 0),
          .v_scale = scales(args.v_scale, 1),
          .block_tables = args.block_tables,
          .lengths = args.lengths,
          .options = args.options,
          .scale = args.scale,
          .soft_cap = args.soft_cap,
          .k_splits = args.k_splits};
}

PagedCall PagedCall::of(const MlaAttentionArgs& args) {
  const int64_t dc = args.out.shape[2];
  const auto latent = [&](const TensorView& joined, const TensorView& own) {
    return joined.present() ? slice(joined, 2, 0, dc) : own;
  };
  const auto positional = [&](const TensorView& joined, const TensorView& own) {
    return joined.present() ? slice(joined, 2, dc, joined.shape[2] - dc) : own;
  };
  const TensorView ckv = with_axes(latent(args.kv, args.ckv), {-1, 0, 1, 2});
  return {.q = latent(args.q, args.q_nope),
          .out = args.out,
          .k = ckv,
          .v = ckv,
          .q_pe = positional(args.q, args.q_pe),
          .kpe = with_axes(positional(args.kv, args.kpe), {-1, 0, 1, 2}),
          .block_tables = args.block_tables,
          .lengths = args.lengths,
          .options = args.options,
          .scale = args.scale,
          .soft_cap = args.soft_cap,
          .k_splits = PagedAttentionArgs{}.k_splits};
}

int64_t PagedCall::capacity() const {
  const int64_t entries = is_sparse()                   ? options.indices.shape[1]
                          : options.kv_indptr.present() ? options.kv_indices.shape[0]
                                                        : block_tables.shape[1];
  const int64_t each = is_sparse() ? options.index_block : k.shape[2];
  return static_cast<int64_t>(
      std::min<double>(static_cast<double>(entries) * static_cast<double>(each), INT32_MAX));
}

int64_t PagedCall::most_keys() const {
  int64_t most = options.chunk > 0 ? std::min(capacity(), options.chunk) : capacity();
  if (options.window_left >= 0 && (options.causal || !is_varlen()))
    most = std::min(most - 1, options.window_left) + 1;
  return most;
}

void PagedAttentionArgs::check() const {
  const Checks checks("paged_attention");
  checks.tensor("q", q, kFloats, {kAny, kAny, kAny});
  const DTypes page_dtypes = {q.dtype, DType::i8, DType::e4m3, DType::e5m2};
  if (kv_pages.present()) {
    const bool has_heads_first = kv_layout == KvLayout::hpsd;
    checks.tensor("kv_pages", kv_pages, page_dtypes,
                  {kAny, has_heads_first ? kAny : 2, has_heads_first ? 2 : kAny, kAny, q.shape[2]});
  } else {
    checks.tensor("k_pages", k_pages, page_dtypes, {kAny, kAny, kAny, q.shape[2]});
    checks.tensor("v_pages", v_pages, page_dtypes,
                  {k_pages.shape[0], k_pages.shape[1], k_pages.shape[2], kAny});
  }
  const PagedCall call = PagedCall::of(*this);
  checks.tensor("out", out, {q.dtype}, {q.shape[0], q.shape[1], call.v.shape[3]});
  const auto check_scale = [&](const char* name, const TensorView& view, const TensorView& pages) {
    if (pages.dtype == q.dtype) return;
    checks.tensor(name, view, {DType::f32},
                  view.rank == 1 ? Shape{view.shape[0] == 1 ? 1 : call.kv_heads()}
                                 : Shape{pages.shape[0], pages.shape[1], pages.shape[2]});
  };
  check_scale("k_scale", k_scale, unpacked(*this, 0));
  check_scale("v_scale", v_scale, unpacked(*this, 1));
  checks.that(call.kv_heads() > 0 && call.heads() % call.kv_heads() == 0, "kv_heads must divide heads",
              static_cast<double>(call.kv_heads()));
  checks.that(k_splits >= 1, "k_splits must be at least 1", static_cast<double>(k_splits));
  check_options(checks, call);
}

PagedAttentionArgs PagedAttentionArgs::from(const Call& call) {
  return {.q = call.tensor("q"),
          .k_pages = call.tensor("k_pages"),
          .v_pages = call.tensor("v_pages"),
          .k_scale = call.tensor("k_scale"),
          .v_scale = call.tensor("v_scale"),
          .block_tables = call.tensor("block_tables"),
          .lengths = call.tensor("lengths"),
          .out = call.tensor("out"),
          .scale = call.real("scale"),
          .soft_cap = call.real("soft_cap"),
          .k_splits = call.integer("k_splits"),
          .kv_layout = call.choice<KvLayout>("kv_layout", {"hpsd", "nhd", "hnd"}),
          .kv_pages = call.tensor("kv_pages"),
          .options = options_from(call)};
}

Kernels<PagedAttentionArgs> PagedAttentionArgs::kernels() {
  using Args = PagedAttentionArgs;
  using namespace decode;
  static constexpr Kernel<Args> kKernels[] = {
#ifdef KARAT_HOPPER
      tuned<Args, run_hopper_tiles, hopper_tiles_decline, hopper_tiles_workspace>(
          "hopper_prefill", KARAT_PAGES KARAT_ALIGNED(q)
                                KARAT_ALIGNED(out) "table=dense,csr varlen=true "
                                                   "k_dtype=f16,bf16 v_dtype=f16,bf16 head_dim%8=0 dvo%8=0"),
      tuned<Args, run_hopper_attention, hopper_attention_declines, hopper_attention_workspace>(
          "hopper", KARAT_PAGES "q.strides=padded"),
#endif
#ifndef KARAT_EMULATOR
      tuned<Args, run_mma_attention, mma_attention_declines, mma_attention_workspace>(
          "mma", KARAT_PAGES "q.strides=padded"),
#endif
      kPortable<Args>,
  };
  return kKernels;
}

void MlaAttentionArgs::check() const {
  const Checks checks("mla_attention");
  checks.tensor("out", out, kFloats, {kAny, kAny, kAny});
  const int64_t dc = out.shape[2];
  if (q.present() || kv.present()) {
    checks.tensor("q", q, {out.dtype}, {out.shape[0], out.shape[1], kAny});
    checks.that(q.shape[2] >= dc, "q must be at least as wide as out", static_cast<double>(q.shape[2]));
    checks.tensor("kv", kv, {out.dtype}, {kAny, kAny, q.shape[2]});
  } else {
    checks.like("q_nope", q_nope, out);
    checks.tensor("q_pe", q_pe, {out.dtype}, {out.shape[0], out.shape[1], kAny});
    checks.tensor("ckv", ckv, {out.dtype}, {kAny, kAny, dc});
    checks.tensor("kpe", kpe, {out.dtype}, {ckv.shape[0], ckv.shape[1], q_pe.shape[2]});
  }
  checks.that(scale != 0, "scale is required and cannot be 0", scale);
  check_options(checks, PagedCall::of(*this));
}

MlaAttentionArgs MlaAttentionArgs::from(const Call& call) {
  return {.q_nope = call.tensor("q_nope"),
          .q_pe = call.tensor("q_pe"),
          .ckv = call.tensor("ckv"),
          .kpe = call.tensor("kpe"),
          .q = call.tensor("q"),
          .kv = call.tensor("kv"),
          .block_tables = call.tensor("block_tables"),
          .lengths = call.tensor("lengths"),
          .out = call.tensor("out"),
          .scale = call.real("scale"),
          .soft_cap = call.real("soft_cap"),
          .options = options_from(call)};
}

Kernels<MlaAttentionArgs> MlaAttentionArgs::kernels() {
  using Args = MlaAttentionArgs;
  using namespace decode;
  static constexpr Kernel<Args> kKernels[] = {
#ifdef KARAT_HOPPER
      tuned<Args, run_hopper_latent, hopper_latent_declines, hopper_latent_workspace>(
          "hopper", "dtype=f16,bf16 dc<=512 dr<=64 dc%8=0 dr%8=0 strides=any align=1 " KARAT_ALIGNED(q_nope)
                        KARAT_ALIGNED(q_pe) KARAT_ALIGNED(ckv) KARAT_ALIGNED(kpe) KARAT_ALIGNED(q)
                            KARAT_ALIGNED(kv) KARAT_ALIGNED(out)),
#endif
#ifndef KARAT_EMULATOR
      tuned<Args, run_mma_attention, mma_attention_declines, mma_attention_workspace>("mma", KARAT_LATENT),
#endif
      kPortable<Args>,
  };
  return kKernels;
}

}  // namespace karat::kernels
