// The params, tensors and cases of gemm and scaled_gemm, and the params that all products share.
#include <span>

#include "reference/ops/block/scale_order.h"
#include "reference/ops/gemm/epilogue.h"
#include "reference/ops/gemm/gemm.h"
#include "reference/ops/indices.h"

namespace karat {
namespace {

/// The recipes in use come up most often: 1 x 128 by 128 x 128 or 1 x 128, 1 x 32, and one scale per tensor.
Params block_params(const std::function<Value(const Case&)>& default_block_n) {
  const auto a_block_k = [](const Case& c) {
    return c["a_block_m"] == 0 ? ValueList{0, 0, 0, 128}
                               : ValueList{128, 128, 128, 128, 128, 32, 32, 0, 256, 5};
  };
  const auto b_block_n = [](const Case& c) {
    return c["a_block_k"] == 0 ? ValueList{0, 0, 1, 128} : ValueList{128, 128, 128, 128, 1, 1, 1, 0, 64, 7};
  };
  const auto b_block_k = [](const Case& c) {
    ValueList sizes(12, c["a_block_k"]);
    sizes.insert(sizes.end(), {128, 32, 0, 48});
    return sizes;
  };
  Param block_n = param::integer("b_block_n", 128).trying(b_block_n);
  if (default_block_n) block_n.fallback = default_block_n;
  return {param::integer("a_block_m", 1).trying({1, 1, 1, 1, 1, 0, 128, 3}),
          param::integer("a_block_k", 128).trying(a_block_k), block_n,
          param::integer("b_block_k", 128).trying(b_block_k)};
}

bool has_integers(const Case& c) { return c.is("a_dtype", "i8"); }

/// i8 and e4m3 scales bring their own recipes as the default blocks: rows and columns, and NVFP4's 1 x 16.
Params dense_code_params() {
  using enum DType;
  const auto b_dtypes = [](const Case& c) {
    return has_integers(c) ? ValueList{"i8"} : ValueList{"e4m3", "e5m2", "e2m1"};
  };
  const auto scale_dtypes = [](const Case& c) {
    return has_integers(c) ? ValueList{"f32"} : ValueList{"f32", "e8m0", "e4m3"};
  };
  Params blocks = block_params({});
  for (Param& block : std::span(blocks).subspan(1)) {
    const auto own_recipe = [is_along_k = block.name.ends_with('k')](const Case& c) -> std::optional<Value> {
      if (!has_integers(c) && !c.is("scale_dtype", "e4m3")) return std::nullopt;
      return !is_along_k ? 1 : has_integers(c) ? 0 : 16;
    };
    block.fallback = [own_recipe](const Case& c) { return own_recipe(c).value_or(128); };
    block.tried = [own_recipe, usual = block.tried](const Case& c) {
      ValueList sizes = usual(c);
      if (const std::optional<Value> own = own_recipe(c)) sizes.insert(sizes.end(), 4 * sizes.size(), *own);
      return sizes;
    };
  }
  return Params{param::dtype("a_dtype", {e4m3, e5m2, e2m1, i8})
                    .trying({"e4m3", "e4m3", "e4m3", "e5m2", "e2m1", "i8"}),
                param::dtype("b_dtype", {e4m3, e5m2, e2m1, i8})
                    .by_default([=](const Case& c) { return b_dtypes(c)[0]; })
                    .one_of(b_dtypes)
                    .trying([=](const Case& c) {
                      ValueList tried = b_dtypes(c);
                      tried.push_back(tried.front());
                      return tried;
                    }),
                param::dtype("scale_dtype", {f32, e8m0, e4m3}).one_of(scale_dtypes).trying([](const Case& c) {
                  return has_integers(c) ? ValueList{"f32"}
                                         : ValueList{"f32", "f32", "f32", "e8m0", "e8m0", "e4m3"};
                })} +
         blocks +
         Params{scale_layout_param().trying({"plain", "plain", "plain", "plain", "plain", "swizzled"})};
}

Params params(Form form) {
  return Params{param::dim("m"), param::dim("n"), param::dim("k")} +
         (form == Form::plain ? operand_params(form, DType::f32) : dense_code_params()) +
         Params{param::dtype("out_dtype", kFloatDTypes).by_default(default_out_dtype),
                param::choice("layout", {"nt", "nn", "tn", "tt"}), param::flag("accumulate", false)};
}

Params head_params() {
  const auto left = [](const Case& c) {
    ValueList sizes(8, 0);
    for (const int64_t size :
         {c["n"] / 2, c["n"] / 4, std::min<int64_t>(c["n"], 64), std::min<int64_t>(c["n"], 1)})
      sizes.emplace_back(size);
    return sizes;
  };
  const auto mid = [](const Case& c) {
    return c["head_left"] > 0 ? ValueList{64, 8, 3, 0} : ValueList{0, 0, 0, 0, 0, 0, 0, 0, 0, 2};
  };
  const auto right = [](const Case& c) {
    const int64_t n = c["n"];
    if (c["head_left"] + c["head_mid"] == 0) return ValueList{0};
    ValueList sizes;
    for (const int64_t width : Indices{1, 2, 3, 4, 8, 16, 64, 128, 256, n / 3, n / 2, n}) {
      if (width > 0 && width >= c["head_left"] && n % width == 0) sizes.emplace_back(width - c["head_left"]);
    }
    return sizes.empty() ? ValueList{1} : sizes;
  };
  constexpr double kLargestGap = 1 << 24;  // keeps the width of d far from overflow
  return {param::integer("head_left", 0).trying(left).only_with("accumulate", {"false"}),
          param::integer("head_mid", 0).at_most(kLargestGap).trying(mid).only_with("accumulate", {"false"}),
          param::integer("head_right", 0).trying(right).only_with("accumulate", {"false"})};
}

void check_scaled_params(const Case& c) {
  const GappedHeads heads(c);
  c.require(heads.width() > 0 ? c["n"] % heads.width() == 0 : heads.mid == 0,
            "head_left + head_right must divide n={}, got {} + {}", c["n"], heads.left, heads.right);
  c.require(heads.width() == 0 || c.is("kind", "none"), "a gapped output takes no activation, got kind={}",
            c.text("kind"));
  check_epilogue(c);
}

void make_zero_points(Tensor& zeros, const InputContext& context) {
  const int64_t spread = context.values.name == "integers" ? 2 : 128;
  for (int64_t i = 0; i < zeros.size(); ++i)
    set_index(zeros, i, context.random.below(i, 2 * spread) - spread);
}

void check_zero_points(const Case& c, const Tensors& inputs) {
  if (!inputs.contains("a_zero")) return;
  require_indices(c, inputs, "a_zero", "be from -32768 to 32767",
                  [](int64_t zero) { return zero >= INT16_MIN && zero <= INT16_MAX; });
}

TensorSpecs dense_tensors(const Case& c) {
  TensorSpecs specs = gemm_axes(c).tensors();
  add_epilogue_tensors(c, specs);
  return specs;
}

TensorSpecs scaled_tensors(const Case& c) {
  const GappedHeads heads(c);
  TensorSpecs specs = heads.width() > 0 ? gemm_axes(c).tensors() : dense_tensors(c);
  const DimExpr n = c.dim("n");
  if (heads.width() > 0 && heads.mid > 0)
    specs.back().set_axes({c.dim("m"), n + n / heads.width() * heads.mid});
  if (has_integers(c)) {
    specs.insert(std::ranges::find_if(specs, &TensorSpec::is_output),
                 optional(made_by(make_zero_points, input("a_zero", DType::i32, {c.dim("m")}))));
  }
  return specs;
}

/// Six large products, and three with few rows, each followed by `words(m)`.
Names bench_shapes(const std::function<std::string(int64_t)>& words) {
  const std::vector<Shape> shapes = {{4096, 4096, 4096},  {8192, 8192, 8192}, {4096, 7168, 16384},
                                     {4096, 24576, 1536}, {4096, 2112, 7168}, {4096, 7168, 2048},
                                     {128, 7168, 16384},  {128, 4096, 7168},  {16, 7168, 16384}};
  Names lines;
  for (const Shape& shape : shapes)
    lines.push_back(fmt::format("m={} n={} k={} {}", shape[0], shape[1], shape[2], words(shape[0])));
  return lines;
}

Names gemm_bench_cases() {
  Names lines = bench_shapes([](int64_t) { return "dtype=bf16"; });
  for (const char* words :
       {"dtype=bf16 layout=nn", "dtype=bf16 layout=tn", "dtype=bf16 layout=tt", "dtype=tf32", "dtype=f32"})
    lines.push_back(std::string("m=4096 n=4096 k=4096 ") + words);
  // A small square, and the two weight gradients of a LoRA adapter.
  lines.insert(lines.end(), {"m=512 n=512 k=512 dtype=bf16", "m=16 n=4096 k=4096 dtype=bf16 layout=tn",
                             "m=4096 n=32 k=4096 dtype=bf16 layout=tn"});
  for (const auto& [shape, words] : {std::pair{"m=4096 n=6144 k=4096", "bias.present=true"},
                                     {"m=2048 n=8192 k=4096", "bias.present=true kind=gelu"},
                                     {"m=2048 n=8192 k=4096", "kind=gelu epilogue=dact"},
                                     {"m=2048 n=8192 k=4096", "kind=swiglu"},
                                     {"m=16 n=28672 k=4096", "kind=swiglu"}})
    lines.push_back(fmt::format("{0} dtype=bf16 {1} vs gemm {0} dtype=bf16", shape, words));
  return lines;
}

Names scaled_bench_cases() {
  // cuBLASLt reads the scales of `a` with m running fastest, so it is spared a transposition.
  Names lines = bench_shapes([](int64_t m) { return fmt::format("a_scale.strides=1,{}", m); });
  lines.insert(lines.end(), {"m=4096 n=4096 k=7168 kind=swiglu vs scaled_gemm m=4096 n=4096 k=7168",
                             "m=4096 n=6144 k=4096 a_dtype=i8", "m=32 n=4096 k=14336 a_dtype=i8"});
  return lines;
}

}  // namespace

Params operand_params(Form form, DType default_dtype,
                      const std::function<Value(const Case&)>& default_block_n) {
  using enum DType;
  if (form == Form::plain)
    return {param::dtype("dtype", {f32, tf32, f16, bf16}).by_default(Value(name_of(default_dtype)))};
  const auto codes = [](const char* name) -> Param {
    return param::dtype(name, {e4m3, e5m2, e2m1}).trying({"e4m3", "e4m3", "e5m2", "e2m1"});
  };
  return Params{codes("a_dtype"), codes("b_dtype"), param::dtype("scale_dtype", {f32, e8m0})} +
         block_params(default_block_n);
}

Value default_out_dtype(const Case& c) {
  if (c.op->find_param("dtype") == nullptr) return "bf16";
  return c.is("dtype", "tf32") ? "f32" : c.text("dtype");
}

double contraction_flops(const Case& c) {
  double flops = 2;
  for (const char* dim : {"g", "m", "n", "k"})
    flops *= c.params.contains(dim) ? static_cast<double>(c[dim]) : 1;
  return flops;
}

Contraction gemm_axes(const Case& c) {
  const std::string& layout = c.text("layout");
  return {c, layout[0] == 'n' ? "mk" : "km", layout[1] == 't' ? "nk" : "kn", "mn"};
}

Op declare_gemm() {
  return {
      .name = "gemm",
      .summary = "Dense matrix product with an optional addend, bias and activation",
      .params = params(Form::plain) + epilogue_params(),
      .check_params = check_epilogue,
      .tensors = dense_tensors,
      .reference = gemm_reference,
      .flops = contraction_flops,
      .golden_cases =
          {"m=0 n=4 k=3", "m=3 n=5 k=0 accumulate=true values=normal:1", "m=2 n=8 k=0 dtype=bf16",
           "m=1 n=1 k=65 dtype=bf16 values=integers:3", "m=17 n=19 k=131 values=normal:2",
           "m=9 n=33 k=40 dtype=tf32 layout=nn values=outliers:3",
           "m=24 n=40 k=200 dtype=bf16 values=normal:4",
           "m=130 n=8 k=72 dtype=bf16 layout=nn values=integers:5",
           "m=16 n=24 k=77 dtype=f16 out_dtype=f32 layout=tn accumulate=true d.alias=c values=positive:6",
           "m=8 n=13 k=64 dtype=f16 layout=tt accumulate=true values=huge:7",
           "m=7 n=9 k=21 dtype=bf16 out_dtype=f16 layout=tn a.offset=1 b.strides=1,23 d.strides=16,1 "
           "values=tiny:8",
           "m=11 n=16 k=8 dtype=bf16 values=special:9",
           "m=5 n=11 k=19 accumulate=true alpha=-1.7 beta=0.5 bias.present=true values=normal:10",
           "m=3 n=8 k=8 dtype=bf16 accumulate=true beta=0 kind=gelu with_aux=true values=normal:11",
           "m=4 n=16 k=24 dtype=bf16 bias.present=true bias_dtype=f32 kind=swiglu values=normal:12",
           "m=3 n=10 k=40 dtype=f16 kind=swiglu_clamped gate_layout=interleaved values=normal:13",
           "m=4 n=8 k=16 dtype=f16 layout=nn kind=silu epilogue=dact values=normal:14",
           "m=3 n=5 k=9 kind=geglu_erf gate_layout=act_last epilogue=dact values=normal:15"},
      // The first has rows enough for the noise test to be sharp; the others find a lost term deep in k.
      .verify_cases = {"m=256 n=64 k=4096 dtype=bf16 values=normal:1",
                       "m=3 n=5 k=65544 dtype=f16 out_dtype=f32 values=integers:2",
                       "m=8 n=8 k=32768 dtype=bf16 out_dtype=f32 layout=tn values=positive:3"},
      .bench_cases = gemm_bench_cases(),
      .model_cases = {{"Llama 3 8B QKV projection, 2048 tokens", "m=2048 n=6144 k=4096 dtype=bf16"},
                      {"Llama 3 8B MLP down projection, decoding 16",
                       "m=16 n=4096 k=14336 dtype=bf16 values=outliers:0"},
                      {"Llama 3 8B output weight gradient",
                       "m=4096 n=4096 k=2048 dtype=bf16 out_dtype=f32 layout=tn accumulate=true d.alias=c"},
                      {"DeepSeek-V3 Q and KV down projection, 4096 tokens",
                       "m=4096 n=2112 k=7168 dtype=bf16"},
                      {"DeepSeek-V3 router, 4096 tokens", "m=4096 n=256 k=7168 dtype=bf16 out_dtype=f32"},
                      {"DeepSeek-V3 expert input gradient", "m=1000 n=7168 k=2048 dtype=bf16 layout=nn"},
                      {"GPT-2 MLP, 1024 tokens", "m=1024 n=3072 k=768 layout=nn"},
                      {"GPT-2 logits, 512 tokens", "m=512 n=50257 k=768 dtype=f16"},
                      {"GPT-2 MLP with its bias and GELU, 1024 tokens",
                       "m=1024 n=3072 k=768 dtype=f16 bias.present=true kind=gelu with_aux=true"},
                      {"Llama 3.2 1B gate and up projections, 1024 tokens",
                       "m=1024 n=16384 k=2048 dtype=bf16 kind=swiglu"}},
  };
}

Op declare_scaled_gemm() {
  return {
      .name = "scaled_gemm",
      .summary = "Product of FP8, FP4 or i8 matrices with one scale per block",
      .params = params(Form::scaled) + head_params() + epilogue_params(),
      .check_params = check_scaled_params,
      .tensors = scaled_tensors,
      .check_inputs = check_zero_points,
      .reference = scaled_gemm_reference,
      .flops = contraction_flops,
      .golden_cases =
          {"m=3 n=5 k=0 accumulate=true values=normal:1", "m=9 n=16 k=300 values=normal:2",
           "m=2 n=144 k=144 values=integers:3",
           "m=7 n=12 k=256 b_block_n=1 out_dtype=f32 layout=tn accumulate=true d.alias=c values=positive:4",
           "m=5 n=9 k=161 b_dtype=e2m1 b_block_n=1 b_block_k=32 scale_dtype=e8m0 layout=nn values=outliers:5",
           "m=6 n=16 k=48 a_dtype=e5m2 a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0 out_dtype=f16 "
           "values=huge:6",
           "m=7 n=9 k=21 a_dtype=e2m1 b_dtype=e5m2 a_block_m=3 a_block_k=5 b_block_n=4 b_block_k=8 layout=tt "
           "a.offset=2 b.strides=1,11 values=special:7",
           "m=4 n=24 k=32 head_left=8 head_mid=3 head_right=4 values=tiny:8",
           "m=5 n=9 k=150 a_dtype=i8 a_zero.present=true bias.present=true out_dtype=f32 values=outliers:9",
           "m=4 n=6 k=70 a_dtype=i8 a_block_k=32 b_block_k=32 layout=tn values=normal:10",
           "m=5 n=7 k=80 a_dtype=e2m1 b_dtype=e2m1 scale_dtype=e4m3 scale_layout=swizzled alpha=0.0123 "
           "values=normal:11",
           "m=3 n=16 k=144 alpha=0.125 kind=swiglu gate_layout=act_last values=normal:12"},
      // The first has rows enough for the noise test. Fast accumulation fails it in the second, and the bound
      // in the third.
      .verify_cases = {"m=256 n=64 k=1024 out_dtype=f32 values=normal:1",
                       "m=128 n=16 k=16384 a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0 out_dtype=f32",
                       "m=8 n=16 k=16384 a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0 values=positive:2",
                       "m=3 n=5 k=65552 out_dtype=f32 values=integers:3",
                       "m=130 n=512 k=144 head_left=128 head_mid=64 head_right=128 values=integers:4"},
      .bench_cases = scaled_bench_cases(),
      .model_cases = {{"DeepSeek-V3 Q and KV down projection, 4096 tokens", "m=4096 n=2112 k=7168"},
                      {"DeepSeek-V3 output projection, decoding 16", "m=16 n=7168 k=16384 values=outliers:0"},
                      {"DeepSeek-V3 KV up projection around the rotary part, 512 tokens",
                       "m=512 n=32768 k=512 head_left=128 head_mid=64 head_right=128"},
                      {"DeepSeek-V3 weight gradient, 4096 tokens",
                       "m=2112 n=7168 k=4096 b_block_n=1 out_dtype=f32 accumulate=true d.alias=c"},
                      {"Llama 3 8B QKV projection with one scale per tensor",
                       "m=2048 n=6144 k=4096 a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0"},
                      {"MXFP4 weights, 1024 tokens",
                       "m=1024 n=4096 k=7168 b_dtype=e2m1 b_block_n=1 b_block_k=32 scale_dtype=e8m0"},
                      {"Qwen2.5 7B QKV projection in int8, 2048 tokens",
                       "m=2048 n=4608 k=3584 a_dtype=i8 a_zero.present=true bias.present=true"},
                      {"Llama 3 8B output projection in NVFP4, 1024 tokens",
                       "m=1024 n=4096 k=4096 a_dtype=e2m1 b_dtype=e2m1 scale_dtype=e4m3 "
                       "scale_layout=swizzled alpha=0.0123"}},
  };
}

}  // namespace karat
