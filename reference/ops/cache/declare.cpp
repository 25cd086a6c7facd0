// The params, tensors and cases of kv_append and merge_attention.
#include "reference/ops/cache/cache.h"
#include "reference/ops/in_place.h"

namespace karat {
namespace {

std::vector<Param> append_params() {
  using enum DType;
  return {
      param::dim("t"),
      param::dim("hk").by_default(1),
      param::dim("d"),
      param::choice("packing", {"none", "kv", "joined"}),
      param::dim("dv")
          .following([](const Case& c) { return c.dim("d"); })
          .only_with("packing", {"none", "joined"}),
      param::dim("pages").at_least(1),
      param::dim("page_size").at_least(1).trying({1, 1, 2, 3, 7, 16, 16, 32, 64}),
      param::choice("kv_layout", {"hpsd", "nhd", "hnd"}),
      param::dtype("dtype", kFloatDTypes),
      param::dtype("cache_dtype", {f32, f16, bf16, e4m3, e5m2})
          .by_default_as("dtype")
          .one_of([](const Case& c) { return ValueList{c.text("dtype"), c.text("dtype"), "e4m3", "e5m2"}; }),
      param::choice("kv_scale", {"tensor", "head", "token"}).only_with("cache_dtype", {"e4m3", "e5m2"}),
      param::choice("address", {"slot", "position"}),
      index_dtype_param().only_with("address", {"slot"}),
      param::dim("batch").at_least(1).by_default(1).only_with("address", {"position"}),
      param::choice("table", {"dense", "csr"}).only_with("address", {"position"}),
      param::dim("max_pages").at_least(1).by_default(16).only_with("address", {"position"})};
}

DimExprs row_axes(const Case& c) {
  const DimExpr pages = c.dim("pages"), page_size = c.dim("page_size"), heads = c.dim("hk");
  return c.is("kv_layout", "hpsd")  ? DimExprs{heads, pages, page_size}
         : c.is("kv_layout", "nhd") ? DimExprs{pages, page_size, heads}
                                    : DimExprs{pages, heads, page_size};
}

DimExprs cache_axes(const Case& c, const DimExpr& width) {
  DimExprs axes = row_axes(c);
  if (c.is("packing", "kv")) axes.insert(axes.begin() + (c.is("kv_layout", "hpsd") ? 2 : 1), 2);
  axes.push_back(width);
  return axes;
}

void make_indptr(Tensor& indptr, const InputContext& context) {
  fill_running_totals(indptr, context.c["max_pages"], context.random);
}

/// Mostly no power of two, so that a quotient differs from a product with the reciprocal.
void make_scale(Tensor& scale, const InputContext& context) {
  const Random& random = context.random;
  for (int64_t i = 0; i < scale.size(); ++i) {
    const double fraction =
        random.below(3 * i, 4) == 0 ? 1 : 1 + static_cast<double>(random.below(3 * i + 1, 64)) / 64;
    scale.set(i, fraction * power_of_two(static_cast<int>(random.below(3 * i + 2, 9)) - 7));
  }
}

TensorSpecs address_tensors(const Case& c) {
  using enum DType;
  if (c.is("address", "slot"))
    return {made_by(make_slots, input("slots", c.dtype("index_dtype"), {c.dim("t")}))};
  TensorSpecs specs = {
      made_by(make_page_table, input("block_tables", i32, {c.dim("batch"), c.dim("max_pages")}))};
  if (c.is("table", "csr")) {
    specs = {made_by(make_indptr, input("kv_indptr", i32, {c.dim("batch") + 1})),
             made_by(make_page_table, input("kv_indices", i32, {c.dim("max_pages")}))};
  }
  specs.push_back(made_by(make_batch_index, input("batch_index", i32, {c.dim("t")})));
  specs.push_back(made_by(make_position, input("position", i32, {c.dim("t")})));
  return specs;
}

TensorSpecs append_tensors(const Case& c) {
  const DType cache_dtype = c.dtype("cache_dtype");
  const DimExpr dv = c.dim(c.is("packing", "kv") ? "d" : "dv");
  TensorSpecs specs = {input("k", c.dtype("dtype"), {c.dim("t"), c.dim("hk"), c.dim("d")}),
                       input("v", c.dtype("dtype"), {c.dim("t"), c.dim("hk"), dv})};
  const DimExpr width = c.is("packing", "joined") ? c.dim("d") + dv : c.dim("d");
  TensorSpecs caches = {input(cache_of(c, "k"), cache_dtype, cache_axes(c, width))};
  if (c.is("packing", "none")) caches.push_back(input("v_cache", cache_dtype, cache_axes(c, dv)));
  specs.insert(specs.end(), caches.begin(), caches.end());
  for (const TensorSpec& spec : address_tensors(c)) specs.push_back(spec);
  if (is_fp8(cache_dtype)) {
    specs[0].magnitudes = specs[1].magnitudes = {-12, 8};
    const DimExprs axes = c.is("kv_scale", "token")  ? row_axes(c)
                          : c.is("kv_scale", "head") ? DimExprs{c.dim("hk")}
                                                     : kOneElement;
    for (const char* name : {"k_scale", "v_scale"})
      specs.push_back(made_by(make_scale, input(name, DType::f32, axes)));
  }
  for (const TensorSpec& cache : caches) specs.push_back(updated(cache));
  return specs;
}

void check_append_inputs(const Case& c, const Tensors& inputs) {
  const Indices places = places_of_tokens(c, inputs);
  if (!inputs.contains("k_scale")) return;
  const auto index = scale_index(c);
  const int64_t heads = c["hk"];
  for (const char* name : {"k_scale", "v_scale"}) {
    const Tensor& scales = inputs.at(name);
    for (int64_t row = 0; row < std::ssize(places) * heads; ++row) {
      if (places[row / heads] < 0) continue;
      const int64_t i = index(places[row / heads], row % heads);
      if (scales[i] > 0 && scales[i] < kInfinity) continue;
      c.reject(fmt::format("{0} must be positive and finite, got {0}{1} = {2}", name,
                           format_shape(unravel(i, scales.shape())), scales[i]));
    }
  }
}

/// Some parts are empty, and for a few queries all are.
void make_lse_parts(Tensor& lse, const InputContext& context) {
  fill_from_class(lse, context, {.huge_exponent = 12});
  const int64_t queries = context.c["t"] * context.c["h"];
  const bool takes_any = context.c.is("empty", "any_inf");
  const Random empty = context.random.fork("empty"), all_empty = context.random.fork("all");
  parallel_for(lse.size(), [&](int64_t i) {
    if (empty.below(2 * i, 8) == 0 || all_empty.below(i % queries, 16) == 0)
      lse.set(i, takes_any && empty.below(2 * i + 1, 2) == 0 ? kInfinity : -kInfinity);
  });
}

void make_o_parts(Tensor& o, const InputContext& context) {
  fill_from_class(o, context, {.tiny_exponent = -100, .huge_exponent = 100});
  if (!context.c.is("empty_values", "garbage")) return;
  const Tensor& lse = context.earlier.at("lse_parts");
  const int64_t d = context.c["d"];
  parallel_for(o.size(), [&](int64_t i) {
    if (std::isinf(lse[i / d])) o.set(i, kNaN);
  });
}

TensorSpecs merge_tensors(const Case& c) {
  const DimExpr n = c.dim("n"), t = c.dim("t"), h = c.dim("h"), d = c.dim("d");
  return {made_by(make_lse_parts, input("lse_parts", DType::f32, {n, t, h})),
          made_by(make_o_parts, input("o_parts", c.dtype("dtype"), {n, t, h, d})),
          output("o", c.dtype("dtype"), {t, h, d}), output("lse", DType::f32, {t, h})};
}

}  // namespace

Op declare_kv_append() {
  const std::string in_place = " k_cache_out.alias=k_cache v_cache_out.alias=v_cache";
  const std::string llama = "hk=8 d=128 page_size=16 kv_layout=nhd dtype=bf16" + in_place;
  return {
      .name = "kv_append",
      .summary = "Write new keys and values into a paged cache, optionally as FP8",
      .params = append_params(),
      .tensors = append_tensors,
      .check_inputs = check_append_inputs,
      .reference = kv_append_reference,
      .golden_cases =
          {"t=0 d=4 pages=1 page_size=2",
           "t=3 hk=2 d=8 pages=3 page_size=2 slots.data=5,-1,0 values=normal:1",
           "t=9 hk=3 d=5 dv=11 pages=4 page_size=3 kv_layout=nhd dtype=bf16 k.offset=1 values=special:2" +
               in_place,
           "t=7 hk=2 d=16 pages=5 page_size=2 kv_layout=hnd packing=kv dtype=f16 index_dtype=i32 "
           "values=normal:3",
           "t=6 hk=2 d=24 pages=3 page_size=3 dtype=bf16 cache_dtype=e4m3 kv_scale=head values=outliers:4",
           "t=5 hk=2 d=9 pages=2 page_size=4 packing=kv cache_dtype=e5m2 values=special:5",
           "t=8 d=6 pages=7 page_size=2 address=position batch=3 max_pages=2 values=normal:6",
           "t=8 hk=2 d=4 pages=6 page_size=3 kv_layout=nhd packing=kv address=position batch=3 table=csr "
           "max_pages=5 kv_cache_out.alias=kv_cache values=normal:7",
           "t=5 hk=2 d=12 dv=3 pages=3 page_size=2 kv_layout=hnd packing=joined cache_dtype=e4m3 "
           "kv_scale=token "
           "values=normal:8"},
      .verify_cases = {"t=8 hk=2 d=64 pages=3 page_size=4 kv_layout=nhd dtype=bf16 "
                       "k_cache.strides=1073741840,128,64,1" +
                       in_place},
      .bench_cases = {"t=16384 pages=1024 " + llama + " vs copy",
                      "t=16384 pages=1024 cache_dtype=e4m3 " + llama + " vs copy",
                      "t=256 pages=64 cache_dtype=e4m3 " + llama + " vs copy",
                      "t=16384 d=512 dv=64 pages=256 page_size=64 dtype=bf16 packing=joined "
                      "joined_cache_out.alias=joined_cache vs copy"},
      .model_cases = {{"Llama 3 8B prefill", "t=2048 pages=256 " + llama},
                      {"Llama 3 70B decode, FP8 cache", "t=256 pages=512 cache_dtype=e4m3 " + llama},
                      {"DeepSeek-V3 latent cache",
                       "t=1024 d=512 dv=64 pages=64 page_size=64 dtype=bf16 packing=joined "
                       "joined_cache_out.alias=joined_cache"}},
      .signature = {"k", "v", "k_cache", "v_cache", "slots", "k_scale", "v_scale", "kv_cache", "batch_index",
                    "position", "block_tables", "kv_indptr", "kv_indices", "joined_cache"},
  };
}

Op declare_merge_attention() {
  return {
      .name = "merge_attention",
      .summary = "Combine attention results over separate parts of the keys",
      .params = {param::dim("n").at_least(1).by_default(2), param::dim("t"), param::dim("h").by_default(1),
                 param::dim("d"), param::dtype("dtype", kFloatDTypes), param::choice("lse_base", {"e", "2"}),
                 param::choice("empty", {"minus_inf", "any_inf"}),
                 param::choice("empty_values", {"finite", "garbage"})},
      .tensors = merge_tensors,
      .reference = merge_attention_reference,
      .golden_cases = {"t=0 d=4", "t=9 h=2 d=16 values=normal:1",
                       "n=5 t=7 h=3 d=5 dtype=bf16 lse_base=2 o_parts.offset=1 values=outliers:2",
                       "n=3 t=11 d=8 dtype=f16 empty=any_inf empty_values=garbage values=normal:3",
                       "n=1 t=6 d=3 values=offset:4",
                       "n=19 t=2 h=2 d=9 lse_parts.strides=1,38,19 values=normal:5",
                       "t=3 d=2 lse_parts.data=-inf,0,1,-inf,-inf,1 empty_values=garbage"},
      .verify_cases = {"n=3 t=2 h=2 d=64 dtype=bf16 o_parts.strides=1073741840,128,64,1"},
      .bench_cases = {"t=4096 h=32 d=128 dtype=bf16 vs copy",
                      "n=16 t=512 h=32 d=128 dtype=bf16 lse_base=2 vs copy",
                      "n=8 t=16 h=128 d=512 dtype=bf16 vs copy", "n=64 t=4 h=32 d=128 dtype=bf16 vs copy"},
      .model_cases = {{"Llama 3 8B, a shared prefix and a suffix", "t=1024 h=32 d=128 dtype=bf16"},
                      {"DeepSeek-V3 decode in 8 splits", "n=8 t=16 h=128 d=512 dtype=bf16 lse_base=2"}},
      .signature = {"o_parts", "lse_parts"},
  };
}

}  // namespace karat
