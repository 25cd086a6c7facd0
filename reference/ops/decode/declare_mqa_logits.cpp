// The params, tensors and cases of mqa_logits and paged_mqa_logits.
#include "reference/ops/decode/decode.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

TensorSpecs dense_tensors(const Case& c) {
  const DimExpr m = c.dim("m");
  const auto made = [](TensorSpec spec, void (*make)(Tensor&, const InputContext&)) {
    spec.make = make;
    return spec;
  };
  return {input("q", DType::e4m3, {m, c.dim("heads"), c.dim("head_dim")}),
          input("kv", DType::e4m3, {c.dim("n"), c.dim("head_dim")}),
          made(input("kv_scale", DType::f32, {c.dim("n")}), make_indexer_scales),
          indexer_weights(c, m),
          made(input("k_start", DType::i32, {m}), make_window_starts),
          made(input("k_end", DType::i32, {m}), make_window_ends),
          output("logits", DType::f32, {m, c.dim("max_seqlen_k").or_else(c.dim("n"))})};
}

void check_dense(const Case& c, const Tensors& inputs) {
  for (const char* name : {"kv_scale", "k_start", "k_end"}) {
    const Tensor& tensor = inputs.at(name);
    for (int64_t i = 0; i < tensor.size(); ++i)
      c.require(!(tensor[i] < 0), "{0} must be at least 0, got {0}[{1}] = {2}", name, i, tensor[i]);
  }
  const auto window_of = dense_windows(c, inputs);
  for (int64_t i = 0; i < c["m"] && c["max_seqlen_k"] > 0; ++i) {
    const Span window = window_of(i);
    c.require(window.size() <= c["max_seqlen_k"],
              "no window may be longer than max_seqlen_k={}, got {} to {} in row {}", c["max_seqlen_k"],
              window.begin, window.end, i);
  }
}

TensorSpecs paged_tensors(const Case& c) {
  const DimExpr batch = c.dim("batch");
  const DimExpr next_n = c.dim("next_n");
  TensorSpec cache =
      input("kv_cache", DType::u8, {c.dim("pages"), c.dim("page_size") * (c.dim("head_dim") + 4)});
  cache.dense_only = true;
  cache.make = make_indexer_cache;
  return {
      input("q", DType::e4m3, {batch, next_n, c.dim("heads"), c.dim("head_dim")}),
      paged_lengths(c.flag("per_token_lengths") ? DimExprs{batch, next_n} : DimExprs{batch}, c["max_len"]),
      block_tables(c),
      cache,
      indexer_weights(c, batch * next_n),
      output("logits", DType::f32, {batch * next_n, c.dim("max_len")})};
}

void check_paged(const Case& c, const Tensors& inputs) {
  const Paging paging(c, inputs, c["max_len"]);
  const IndexerCacheLayout layout(c);
  const Tensor& cache = inputs.at("kv_cache");
  for (int64_t place = 0, places = c["pages"] * layout.page_size; place < places; ++place) {
    const double scale = paging.is_used(place) ? layout.scale(cache, place) : 0;
    c.require(
        !(scale < 0),
        "a scale must be at least 0, got {} for slot {} of page {}; a page of kv_cache holds all its values, "
        "then all its scales",
        scale, place % layout.page_size, place / layout.page_size);
  }
}

Param heads_param() {
  return param::dim("heads").trying({1, 2, 3, 8, 16, 24, 32, 32, 33, 64, 64, 72, 128, 130});
}
/// Of a dim that is multiplied by another to make an extent, which then cannot overflow.
constexpr int64_t kLargestFactor = int64_t{1} << 24;

Param head_dim_param() {
  return param::dim("head_dim")
      .at_most(kLargestFactor)
      .trying({1, 7, 16, 16, 32, 32, 48, 64, 100, 128, 128, 136});
}

ValueList widths_around_the_cache(const Case& c) {
  const int64_t room = std::min(c["max_pages"], c["pages"]) * c["page_size"];
  return {room, room, room + 37, std::max<int64_t>(room - 1, 0), room / 2};
}

}  // namespace

Op declare_mqa_logits() {
  return {
      .name = "mqa_logits",
      .summary = "Indexer scores: rectified FP8 dot products with shared keys, summed over heads",
      .params = {param::dim("m"), param::dim("n"), heads_param(), head_dim_param(),
                 param::flag("clean_logits", true),
                 param::integer("max_seqlen_k", 0).trying([](const Case& c) {
                   return ValueList{0, 0, 0, 0, c["n"] / 4 + 1, c["n"] / 2 + 1, c["n"] + 3};
                 })},
      .tensors = dense_tensors,
      .check_inputs = check_dense,
      .reference = mqa_logits_reference,
      .flops =
          [](const Case& c) {
            const int64_t keys = c["max_seqlen_k"] > 0 ? std::min(c["max_seqlen_k"], c["n"]) : c["n"];
            return 2 * static_cast<double>(c["m"]) * static_cast<double>(keys) *
                   static_cast<double>(c["heads"]) * static_cast<double>(c["head_dim"]);
          },
      .value_classes = common_classes_and({kFullValues, kIdleValues, kCausalValues}),
      .golden_cases =
          {"m=2 n=0 heads=2 head_dim=4 max_seqlen_k=3",
           "m=5 n=9 heads=3 head_dim=7 k_start.data=0,2,6,4,9 k_end.data=9,5,3,100,12 values=normal:1",
           "m=3 n=70 heads=32 head_dim=32 k_end.values=causal values=integers:2",
           "m=6 n=40 heads=4 head_dim=16 max_seqlen_k=11 values=outliers:3",
           "m=4 n=21 heads=2 head_dim=5 clean_logits=false kv.strides=1,21 logits.strides=24,1 q.offset=1 "
           "values=tiny:4",
           "m=2 n=5 heads=5 head_dim=136 clean_logits=false max_seqlen_k=4 values=huge:5",
           "m=7 n=30 heads=2 head_dim=3 values=special:6"},
      // Rows enough for the noise test; exact dot products over many tiles of keys.
      .verify_cases = {"m=64 n=96 heads=64 head_dim=128 k_end.values=causal",
                       "m=9 n=2100 heads=32 head_dim=64 values=integers:1"},
      .bench_cases =
          {"m=4096 n=8192 heads=64 head_dim=128 k_end.values=full vs scaled_gemm m=8192 n=8192 k=4096 "
           "a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0"},
      .model_cases =
          {{"DeepSeek-V3.2 indexer, 2048 new tokens of 4096",
            "m=2048 n=4096 heads=64 head_dim=128 k_end.values=causal"},
           {"DeepSeek-V3.2 indexer, windows moved left",
            "m=1024 n=8192 heads=64 head_dim=128 clean_logits=false max_seqlen_k=2048 k_end.values=causal"}},
  };
}

Op declare_paged_mqa_logits() {
  return {
      .name = "paged_mqa_logits",
      .summary = "Indexer scores of each sequence's newest tokens over a paged FP8 cache",
      .params = {param::dim("batch").by_default(1),
                 param::dim("next_n").at_most(kLargestFactor).by_default(1).trying({1, 1, 1, 2, 2, 3, 5}),
                 heads_param(), head_dim_param(), param::dim("pages"),
                 param::dim("page_size").at_least(1).trying({1, 3, 8, 16, 64, 64, 64, 64, 100, 128, 192}),
                 param::dim("max_pages"),
                 param::dim("max_len")
                     .following([](const Case& c) {
                       return min(c.dim("max_pages") * c.dim("page_size"), kLargestDim);
                     })
                     .trying(widths_around_the_cache),
                 param::flag("clean_logits", false), param::flag("per_token_lengths", false)},
      .tensors = paged_tensors,
      .check_inputs = check_paged,
      .reference = paged_mqa_logits_reference,
      .work =
          [](const Case& c) {
            return 2 * most_tokens(c) * static_cast<double>(c["next_n"]) * static_cast<double>(c["heads"]) *
                   static_cast<double>(c["head_dim"] + 32);
          },
      .value_classes = common_classes_and({kFullValues, kIdleValues}),
      .golden_cases =
          {"batch=2 heads=2 head_dim=4 pages=0 page_size=4 max_pages=1 clean_logits=true",
           "batch=4 next_n=2 heads=3 head_dim=7 pages=6 page_size=3 max_pages=4 clean_logits=true "
           "lengths.data=10,0,1,6 values=normal:1",
           "batch=2 heads=32 head_dim=32 pages=3 page_size=64 max_pages=2 max_len=100 lengths.data=99,64 "
           "values=integers:2",
           "batch=2 next_n=3 heads=4 head_dim=16 pages=4 page_size=8 max_pages=3 per_token_lengths=true "
           "clean_logits=true lengths.data=20,3,17,0,9,8 values=outliers:3",
           "batch=2 heads=2 head_dim=5 pages=3 page_size=7 max_pages=2 max_len=15 lengths.data=14,11 "
           "block_tables.data=2,0,2,1 kv_cache.offset=1 logits.strides=1,2 values=tiny:4",
           "batch=3 heads=2 head_dim=3 pages=9 page_size=4 max_pages=3 values=special:5"},
      .verify_cases = {"batch=32 next_n=2 heads=64 head_dim=128 pages=32 page_size=64 max_pages=2",
                       "batch=3 heads=32 head_dim=64 pages=80 page_size=64 max_pages=40 clean_logits=true "
                       "values=integers:1"},
      .bench_cases =
          {"batch=64 heads=64 head_dim=128 pages=32768 page_size=64 max_pages=512 lengths.values=full"},
      .model_cases = {{"DeepSeek-V3.2 indexer, 32 sequences of up to 16384 tokens",
                       "batch=32 heads=64 head_dim=128 pages=4096 page_size=64 max_pages=256 max_len=20000"},
                      {"DeepSeek-V3.2 indexer with a draft token",
                       "batch=16 next_n=2 heads=64 head_dim=128 pages=2048 page_size=64 max_pages=256 "
                       "per_token_lengths=true clean_logits=true"}},
  };
}

}  // namespace karat
