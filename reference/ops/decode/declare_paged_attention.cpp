// The params, tensors and cases of paged_attention.
#include "reference/ops/decode/decode.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

TensorSpecs tensors(const Case& c) {
  const DimExprs rows = {c.dim("batch"), c.dim("heads"), c.dim("head_dim")};
  TensorSpecs specs = {paged_queries(c), paged_lengths({c.dim("batch")}), block_tables(c)};
  for (const std::string side : {"k", "v"}) {
    specs.push_back(input(side + "_pages", c.dtype(side + "_dtype"),
                          {c.dim("kv_heads"), c.dim("pages"), c.dim("page_size"), c.dim("head_dim")}));
    specs.back().make = side == "k" ? make_key_pages : make_value_pages;
    if (has_token_scales(c, side)) specs.push_back(token_scales(c, side));
  }
  specs.push_back(output("out", c.dtype("dtype"), rows));
  return specs;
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
  return param::dtype(name, {f32, f16, bf16, i8, e4m3, e5m2})
      .by_default_as("dtype")
      .one_of([](const Case& c) { return ValueList{c.text("dtype"), "i8", "e4m3", "e5m2"}; })
      .trying([name](const Case& c) {
        // V mostly has K's width, as in real caches.
        const Value& usual = c.value(name == "v_dtype" ? "k_dtype" : "dtype");
        return ValueList{usual, usual, usual, usual, c.text("dtype"), "i8", "e4m3", "e5m2"};
      });
}

constexpr const char* kLlama = "heads=32 kv_heads=8 head_dim=128 page_size=16 dtype=bf16 scale=0.088388346 ";

}  // namespace

Op declare_paged_attention() {
  using enum DType;
  const std::string llama = kLlama;
  return {
      .name = "paged_attention",
      .summary = "Grouped-query attention of one token per sequence over a paged KV cache",
      .params = {param::dim("batch").by_default(1),
                 param::dim("heads").trying({1, 2, 3, 4, 6, 8, 9, 12, 16, 20, 32}),
                 param::dim("kv_heads").at_least(1).trying(small_divisors_of_heads),
                 param::dim("head_dim")
                     .trying(
                         {1, 3, 8, 16, 20, 32, 40, 64, 64, 65, 80, 96, 127, 128, 128, 128, 192, 256, 264}),
                 param::dim("pages"),
                 param::dim("page_size").at_least(1).trying({1, 2, 3, 7, 8, 16, 16, 24, 32, 64, 100}),
                 param::dim("max_pages"), param::dtype("dtype", {f16, f32, bf16}), page_dtype("k_dtype"),
                 page_dtype("v_dtype"),
                 param::real("scale", 1).trying({1.0, 0.25, 0.125, 0.125, rn_f32(0.088388346), -0.5, 0.0}),
                 param::real("soft_cap", 0).at_least(0).trying({0.0, 0.0, 0.0, 1.5, 30.0}),
                 param::integer("k_splits", 16).at_least(1).trying({16, 16, 1, 2, 3, 200})},
      .check_params =
          [](const Case& c) {
            c.require(c["heads"] % c["kv_heads"] == 0, "kv_heads must divide heads={}, got {}", c["heads"],
                      c["kv_heads"]);
          },
      .tensors = tensors,
      .check_inputs = [](const Case& c, const Tensors& inputs) { const Paging checked(c, inputs); },
      .reference = paged_attention_reference,
      .work =
          [](const Case& c) {
            return 4 * most_tokens(c) * static_cast<double>(c["heads"]) *
                   static_cast<double>(c["head_dim"] + 32);
          },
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
           "values=integers:6"},
      // Rows enough for the noise test; one lost token among thousands; pages past element 2^31.
      .verify_cases =
          {"batch=8 heads=32 kv_heads=2 head_dim=64 pages=64 page_size=16 max_pages=8 dtype=bf16 scale=0.125 "
           "lengths.values=full",
           "batch=2 heads=2 kv_heads=1 head_dim=128 pages=600 page_size=16 max_pages=600 scale=0.015625 "
           "lengths.data=4097,5000 values=sparse:1",
           "batch=2 heads=4 kv_heads=1 head_dim=64 pages=4 page_size=16 max_pages=2 lengths.values=full "
           "k_pages.strides=64,1073741840,64,1 v_pages.strides=64,1073741856,64,1"},
      .bench_cases = {llama + "batch=32 pages=16384 max_pages=512 lengths.values=full",
                      llama + "pages=8192 max_pages=8192 lengths.values=full"},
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
            "v_dtype=i8 scale=0.125"}},
  };
}

}  // namespace karat
