// The params, tensors and cases of paged_attention and mla_attention.
#include "reference/ops/attention/modifiers.h"
#include "reference/ops/decode/decode.h"
#include "reference/ops/decode/paged_case.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

template <class List, class... Others>
List joined(List all, Others... others) {
  (std::ranges::move(others, std::back_inserter(all)), ...);
  return all;
}

TensorSpecs tensors(const Case& c) {
  const PagedLayout layout(c);
  const DType k_dtype = c.dtype(is_latent(c) ? "dtype" : "k_dtype");
  TensorSpecs caches;
  caches.push_back(cache_input(layout.k.front(), k_dtype));
  if (layout.k_scale) caches.push_back(scale_input(*layout.k_scale, k_dtype));
  if (c.is("packing", "separate"))
    caches.push_back(is_latent(c) ? cache_input(layout.k.back(), k_dtype)
                                  : cache_input(layout.v, c.dtype("v_dtype")));
  if (layout.v_scale) caches.push_back(scale_input(*layout.v_scale, c.dtype("v_dtype")));
  return joined(query_inputs(c, layout), table_inputs(c), std::move(caches), modifier_inputs(c, layout),
                paged_outputs(c, layout));
}

ValueList small_divisors_of_heads(const Case& c) {
  ValueList divisors;
  for (const int64_t each : {1, 2, 3, 4, 8}) {
    if (c["heads"] % each == 0) divisors.emplace_back(each);
  }
  return divisors;
}

Param page_dtype(const std::string& name) {
  using enum DType;
  const auto follows_k = [name](const Case& c) { return name == "v_dtype" && c.is("packing", "kv"); };
  return param::dtype(name, {f32, f16, bf16, i8, e4m3, e5m2})
      .by_default([=](const Case& c) { return c.value(follows_k(c) ? "k_dtype" : "dtype"); })
      .one_of([=](const Case& c) {
        return follows_k(c) ? ValueList{c.text("k_dtype")} : ValueList{c.text("dtype"), "i8", "e4m3", "e5m2"};
      })
      .trying([=](const Case& c) {
        if (follows_k(c)) return ValueList{c.text("k_dtype")};
        // V mostly has K's width, as in real caches.
        const Value& usual = c.value(name == "v_dtype" ? "k_dtype" : "dtype");
        return ValueList{usual, usual, usual, usual, c.text("dtype"), "i8", "e4m3", "e5m2"};
      });
}

std::vector<Param> paged_params() {
  using enum DType;
  const std::vector<Param> heads = {
      param::dim("heads").trying({1, 2, 3, 4, 6, 8, 9, 12, 16, 20, 32}),
      param::dim("kv_heads").at_least(1).trying(small_divisors_of_heads),
      param::choice("packing", {"separate", "kv"}).trying(mostly("separate", 3, {"kv"})),
      param::dim("head_dim")
          .trying({1, 3, 8, 16, 20, 32, 40, 64, 64, 65, 80, 96, 127, 128, 128, 128, 192, 256, 264}),
      param::dim("dvo")
          .by_default_as("head_dim")
          .only_with("packing", {"separate"})
          .trying([](const Case& c) { return mostly(c["head_dim"], 20, {1, 8, 23, 64, 128, 200, 256}); })};
  const std::vector<Param> numbers = {
      param::dtype("dtype", {f16, f32, bf16}),
      page_dtype("k_dtype"),
      page_dtype("v_dtype"),
      param::real("scale", 1).trying({1.0, 0.25, 0.125, 0.125, rn_f32(0.088388346), -0.5, 0.0}),
      soft_cap_param(),
      param::integer("k_splits", 16).at_least(1).trying({16, 16, 1, 2, 3, 200}),
      param::choice("kv_layout", {"hpsd", "nhd", "hnd"}),
      param::choice("kv_scale", {"token", "tensor", "head"}).trying([](const Case& c) {
        return has_scales(c, "k") || has_scales(c, "v") ? ValueList{"token", "token", "tensor", "head"}
                                                        : ValueList{"token"};
      })};
  return joined(table_and_batch_params(), heads, cache_size_params(), numbers, paged_option_params());
}

std::vector<Param> mla_params() {
  using enum DType;
  const std::vector<Param> heads = {
      param::dim("h").trying({1, 1, 2, 2, 3, 3, 4, 5, 8, 16, 16, 20, 64, 72, 128}),
      param::dim("dc").at_least(1).by_default(512).trying(
          {512, 512, 1, 8, 8, 16, 21, 24, 40, 64, 64, 128, 264, 520}),
      param::dim("dr").by_default(64).trying({64, 64, 64, 64, 0, 3, 8, 32, 72})};
  const std::vector<Param> numbers = {
      param::dtype("dtype", {bf16, f16, f32}),
      param::real("scale", 0)
          .trying({rn_f32(0.072168784), rn_f32(0.1352338), 0.03125, 0.03125, 0.25, -0.0625}),
      soft_cap_param(), param::choice("packing", {"separate", "joined"})};
  return joined(table_and_batch_params(), heads, cache_size_params(), numbers, paged_option_params());
}

constexpr const char* kLlama = "heads=32 kv_heads=8 head_dim=128 page_size=16 dtype=bf16 scale=0.088388346 ";
constexpr const char* kLaterInputs = "cu_seqlens_q kv_indptr kv_indices last_page_len indices sinks slopes";

}  // namespace

Op declare_paged_attention() {
  const std::string llama = kLlama;
  return {
      .name = "paged_attention",
      .summary = "Grouped-query attention of each sequence's newest tokens over a paged KV cache",
      .params = paged_params(),
      .check_params =
          [](const Case& c) {
            c.require(c["heads"] % c["kv_heads"] == 0, "kv_heads must divide heads={}, got {}", c["heads"],
                      c["kv_heads"]);
            check_paged_params(c);
          },
      .tensors = tensors,
      .check_inputs = check_paged_inputs,
      .reference = paged_attention_reference,
      .flops = paged_flops,
      .work = paged_work,
      .value_classes = common_classes_and({kFullValues, kIdleValues, kSparseValues, kFarScores}),
      .left_out_with = kFarScoresAreHuge,
      .golden_cases =
          {"batch=0 heads=2 kv_heads=1 head_dim=4 pages=1 page_size=2 max_pages=1",
           "batch=4 heads=4 kv_heads=2 head_dim=8 pages=9 page_size=4 max_pages=5 lengths.data=3,0,17,8 "
           "values=normal:1",
           "batch=2 heads=2 kv_heads=1 head_dim=8 pages=19 page_size=16 max_pages=20 dtype=bf16 scale=0.25 "
           "k_splits=3 "
           "lengths.data=290,65 values=sparse:2",
           "batch=3 heads=3 kv_heads=3 head_dim=5 pages=4 page_size=3 max_pages=3 dtype=f32 scale=-0.5 "
           "soft_cap=1.5 "
           "q.offset=1 out.strides=1,3,9 values=outliers:3",
           "batch=2 heads=9 kv_heads=1 head_dim=16 pages=5 page_size=8 max_pages=4 k_dtype=i8 v_dtype=e4m3 "
           "scale=0.25 "
           "soft_cap=30 lengths.data=31,9 values=normal:4",
           "batch=2 heads=2 kv_heads=2 head_dim=6 pages=3 page_size=7 max_pages=2 dtype=bf16 v_dtype=e5m2 "
           "lengths.data=14,11 block_tables.data=2,0,2,1 values=huge:5",
           "heads=1 kv_heads=1 head_dim=128 pages=3 page_size=8 max_pages=3 dtype=bf16 scale=0.125 "
           "lengths.data=19 "
           "values=integers:6",
           "varlen=true batch=4 tq=11 heads=4 kv_heads=2 head_dim=8 dvo=16 pages=9 page_size=2 max_pages=4 "
           "kv_layout=nhd "
           "with_lse=true cu_seqlens_q.data=0,1,1,7,10 lengths.data=7,3,8,2 values=normal:7",
           "table=csr varlen=true batch=3 tq=7 heads=3 kv_heads=1 head_dim=8 pages=20 page_size=1 "
           "max_pages=21 dtype=bf16 "
           "packing=kv kv_layout=hnd scale=0.25 soft_cap=1.5 window_left=3 causal=false slopes_b=3 "
           "with_lse=true "
           "lse_base=2 slopes.present=true sinks.present=true values=normal:8",
           "table=csr batch=3 heads=4 kv_heads=2 head_dim=16 pages=8 page_size=3 max_pages=8 k_dtype=e4m3 "
           "packing=kv "
           "kv_layout=nhd kv_scale=head scale=0.25 chunk=4 slopes.present=true values=normal:9",
           "table=sparse tq=5 heads=2 kv_heads=2 head_dim=5 pages=4 page_size=4 topk=4 index_block=2 "
           "dtype=f32 v_dtype=i8 "
           "kv_scale=tensor with_lse=true sinks.present=true values=normal:10"},
      // Rows enough for the noise test; one lost token among thousands; pages past element 2^31; sums that
      // overflow before a sink joins them.
      .verify_cases =
          {"batch=8 heads=32 kv_heads=2 head_dim=64 pages=64 page_size=16 max_pages=8 dtype=bf16 scale=0.125 "
           "lengths.values=full",
           "batch=2 heads=2 kv_heads=1 head_dim=128 pages=600 page_size=16 max_pages=600 scale=0.015625 "
           "lengths.data=4097,5000 values=sparse:1",
           "batch=2 heads=4 kv_heads=1 head_dim=64 pages=4 page_size=16 max_pages=2 lengths.values=full "
           "k_pages.strides=64,1073741840,64,1 v_pages.strides=64,1073741856,64,1",
           "varlen=true batch=2 tq=41 heads=4 kv_heads=1 head_dim=64 pages=20 page_size=16 max_pages=10 "
           "dtype=bf16 "
           "scale=0.125 kv_layout=nhd cu_seqlens_q.data=0,1,41 lengths.data=160,140 "
           "k_pages.strides=134217792,64,64,1",
           "heads=4 kv_heads=2 head_dim=8 pages=1 page_size=4 max_pages=1 dtype=bf16 sinks.present=true "
           "values=special:64413"},
      .bench_cases = {llama + "batch=32 pages=16384 max_pages=512 lengths.values=full",
                      llama + "pages=8192 max_pages=8192 lengths.values=full",
                      llama + "varlen=true batch=2 tq=4096 pages=256 max_pages=128 kv_layout=nhd values=full "
                              "vs attention_fwd b=2 h=32 hk=8 sq=2048 d=128 dtype=bf16 mask=causal"},
      .model_cases =
          {{"Llama 3 8B, 16 sequences of up to 8192 tokens", llama + "batch=16 pages=4096 max_pages=512"},
           {"Llama 3 70B with an FP8 cache",
            "batch=8 heads=64 kv_heads=8 head_dim=128 pages=2048 page_size=16 max_pages=512 dtype=bf16 "
            "k_dtype=e4m3 v_dtype=e4m3 scale=0.088388346"},
           {"Gemma 2 9B, with its soft cap",
            "batch=8 heads=16 kv_heads=8 head_dim=256 pages=512 page_size=32 max_pages=128 dtype=bf16 "
            "scale=0.0625 soft_cap=50 values=outliers:0"},
           {"Falcon 7B, one KV head, with an i8 cache",
            "batch=32 heads=71 kv_heads=1 head_dim=64 pages=2048 page_size=16 max_pages=128 k_dtype=i8 "
            "v_dtype=i8 scale=0.125"},
           {"Llama 3 8B, a chunk of prefill among decoding sequences",
            llama + "varlen=true batch=8 tq=1031 pages=1024 max_pages=256 kv_layout=nhd packing=kv "
                    "cu_seqlens_q.data=0,1,2,3,4,5,6,7,1031"},
           {"GPT-OSS local layer, with sinks and pages of one token",
            "table=csr varlen=true batch=4 tq=1024 heads=64 kv_heads=8 head_dim=64 pages=4096 page_size=1 "
            "dtype=bf16 "
            "scale=0.125 kv_layout=nhd window_left=127 with_lse=true lse_base=2 sinks.present=true"}},
      .signature = split_words(
          fmt::format("q k_pages v_pages lengths block_tables k_scale v_scale kv_pages {}", kLaterInputs)),
      .measures = paged_measures(),
  };
}

Op declare_mla_attention() {
  const std::string deepseek = "page_size=64 scale=0.1352338 ";
  return {
      .name = "mla_attention",
      .summary = "Multi-head latent attention over a paged cache that all heads share, dense or sparse",
      .params = mla_params(),
      .check_params =
          [](const Case& c) {
            c.require(
                c.real("scale") != 0,
                "scale is required, as models do not use 1 / sqrt(dc + dr), and cannot be 0; add scale=X");
            check_paged_params(c);
          },
      .tensors = tensors,
      .check_inputs = check_paged_inputs,
      .reference = paged_attention_reference,
      .flops = paged_flops,
      .work = paged_work,
      .value_classes = common_classes_and({kFullValues, kIdleValues, kSparseValues, kFarScores}),
      .left_out_with = kFarScoresAreHuge,
      .golden_cases =
          {"batch=0 h=2 dc=4 dr=2 pages=1 page_size=2 max_pages=1 scale=0.5",
           "batch=3 h=3 dc=16 dr=8 pages=7 page_size=4 max_pages=5 scale=0.25 with_lse=true "
           "lengths.data=3,0,17 "
           "values=normal:1",
           "table=csr varlen=true batch=2 tq=5 h=2 dc=8 dr=8 pages=12 page_size=1 max_pages=12 dtype=f16 "
           "packing=joined "
           "scale=0.25 with_lse=true lse_base=2 values=normal:2",
           "table=sparse tq=3 h=2 dc=8 dr=8 pages=3 page_size=4 topk=4 scale=0.25 with_lse=true "
           "indices.data=7,-1,0,2,-1,-1,-1,-1,-1,11,7,5 values=normal:3",
           "varlen=true batch=2 tq=6 h=2 dc=5 dr=3 pages=6 page_size=3 max_pages=3 dtype=f32 scale=-0.5 "
           "soft_cap=1.5 "
           "window_left=4 chunk=5 slopes.present=true sinks.present=true q_pe.offset=1 values=outliers:4"},
      // The usual widths, with a sequence that is cut up; pages past element 2^31.
      .verify_cases =
          {"h=16 pages=9 page_size=64 max_pages=9 scale=0.03125 lengths.data=550 values=sparse:1",
           "table=sparse tq=2 h=2 dc=64 dr=8 pages=4 page_size=16 topk=40 scale=0.125 packing=joined "
           "kv.strides=1073741840,72,1"},
      .bench_cases = {deepseek + "batch=64 h=16 pages=2048 max_pages=32 lengths.values=full vs copy",
                      deepseek +
                          "batch=8 h=16 pages=2048 max_pages=256 packing=joined lengths.values=full vs copy",
                      deepseek +
                          "batch=4 h=16 pages=960 max_pages=512 lengths.data=32768,4096,16384,8192 vs copy"},
      .model_cases =
          {{"DeepSeek-V3 decode, 16 heads", deepseek + "batch=16 h=16 pages=512 max_pages=64"},
           {"DeepSeek-V3 with two speculative tokens",
            deepseek + "varlen=true batch=4 tq=8 h=128 pages=128 max_pages=64 packing=joined with_lse=true "
                       "cu_seqlens_q.values=full"},
           {"DeepSeek-V3.2, 2048 chosen tokens",
            deepseek + "table=sparse tq=16 h=64 pages=256 topk=2048 with_lse=true lse_base=2"}},
      .signature = split_words(fmt::format("q_nope q_pe ckv kpe lengths block_tables q kv {}", kLaterInputs)),
      .measures = paged_measures(),
  };
}

}  // namespace karat
