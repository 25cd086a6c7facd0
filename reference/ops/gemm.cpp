// gemm: d[i,j] = c[i,j] + sum over p of A(i,p) * B(p,j), summed in f32 and rounded once.
//
// `layout` has one letter per operand: n stores A as [m,k] or B as [k,n], and t stores the transpose.
#include "reference/check/noise.h"
#include "reference/ops/common.h"
#include "reference/ops/product.h"

namespace karat {
namespace {

bool a_has_k_last(const Case& c) { return c.text("layout")[0] == 'n'; }
bool b_has_k_last(const Case& c) { return c.text("layout")[1] == 't'; }

TensorSpecs tensors(const Case& c) {
  const int64_t m = c["m"];
  const int64_t n = c["n"];
  const int64_t k = c["k"];
  const DType out_dtype = c.dtype("out_dtype");
  TensorSpecs specs = {input("a", c.dtype("dtype"), a_has_k_last(c) ? Shape{m, k} : Shape{k, m}),
                       input("b", c.dtype("dtype"), b_has_k_last(c) ? Shape{n, k} : Shape{k, n})};
  specs[0].magnitudes = specs[1].magnitudes = product_magnitudes(out_dtype, k);
  if (c.flag("accumulate")) {
    specs.push_back(input("c", out_dtype, {m, n}));
    specs.back().magnitudes.huge_exponent = 122;
  }
  specs.push_back(output("d", out_dtype, {m, n}, c.flag("accumulate") ? Names{"c"} : Names{}));
  return specs;
}

void reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const int64_t k = c["k"];
  const auto operand = [&](const char* name, int64_t rows, bool has_k_last) {
    return Operand{.tensor = inputs.at(name),
                   .rows = rows,
                   .row_step = has_k_last ? k : 1,
                   .term_step = has_k_last ? 1 : rows};
  };
  expect_product({.a = operand("a", c["m"], a_has_k_last(c)),
                  .b = operand("b", c["n"], b_has_k_last(c)),
                  .terms = k,
                  .addend = c.flag("accumulate") ? &inputs.at("c") : nullptr,
                  .wants_noise_model = noise_policy(c) != NoisePolicy::off},
                 model, expected.at("d"));
}

double flops(const Case& c) {
  return 2 * static_cast<double>(c["m"]) * static_cast<double>(c["n"]) * static_cast<double>(c["k"]);
}

Value default_out_dtype(const Case& c) { return c.is("dtype", "tf32") ? "f32" : c.text("dtype"); }

}  // namespace

Op declare_gemm() {
  using enum DType;
  return {
      .name = "gemm",
      .summary = "Dense matrix product with an optional addend",
      .params = {param::dim("m"), param::dim("n"), param::dim("k"),
                 param::dtype("dtype", {f32, tf32, f16, bf16}),
                 param::dtype("out_dtype", kFloatDTypes).by_default(default_out_dtype),
                 param::choice("layout", {"nt", "nn", "tn", "tt"}), param::flag("accumulate", false)},
      .tensors = tensors,
      .reference = reference,
      .flops = flops,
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
           "m=11 n=16 k=8 dtype=bf16 values=special:9"},
      // The first has rows enough for the noise test to be sharp; the others find a lost term deep in k.
      .verify_cases = {"m=256 n=64 k=4096 dtype=bf16 values=normal:1",
                       "m=3 n=5 k=65544 dtype=f16 out_dtype=f32 values=integers:2",
                       "m=8 n=8 k=32768 dtype=bf16 out_dtype=f32 layout=tn values=positive:3"},
      .bench_cases = {"m=4096 n=4096 k=4096 dtype=bf16", "m=8192 n=8192 k=8192 dtype=bf16",
                      "m=4096 n=7168 k=16384 dtype=bf16", "m=4096 n=24576 k=1536 dtype=bf16",
                      "m=4096 n=2112 k=7168 dtype=bf16", "m=4096 n=7168 k=2048 dtype=bf16",
                      "m=4096 n=4096 k=4096 dtype=bf16 layout=nn",
                      "m=4096 n=4096 k=4096 dtype=bf16 layout=tn",
                      "m=4096 n=4096 k=4096 dtype=bf16 layout=tt"},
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
                      {"GPT-2 logits, 512 tokens", "m=512 n=50257 k=768 dtype=f16"}},
  };
}

}  // namespace karat
