// The params, tensors and cases of einsum, scaled_einsum and hc_prenorm_gemm.
#include "reference/ops/gemm/gemm.h"

namespace karat {
namespace {

struct Expression {
  const char* name;
  const char* a_axes;
  const char* b_axes;
  const char* d_axes;
};

constexpr std::array<Expression, 4> kExpressions = {{{"bhr_hdr_bhd", "mgk", "gnk", "mgn"},
                                                     {"bmk_bnk_mn", "gmk", "gnk", "mn"},
                                                     {"bhd_hdr_bhr", "mgk", "gkn", "mgn"},
                                                     {"bhd_bhr_hdr", "kgm", "kgn", "gmn"}}};

/// "bhr,hdr->bhd" is "bhr_hdr_bhd".
std::string respell_expression(std::string_view text) { return join(split(lowercase(text), ",->"), "_"); }

Op declare(std::string name, std::string summary, Form form) {
  Names expressions;
  for (const Expression& each : kExpressions) expressions.emplace_back(each.name);
  return {.name = std::move(name),
          .summary = std::move(summary),
          .params = Params{param::dim("g").by_default(1).trying(
                               {1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 7, 8, 8, 17, 33, 130, 0}),
                           param::dim("m"), param::dim("n"), param::dim("k"),
                           param::choice("expr", expressions).spelled_by(respell_expression)} +
                    operand_params(form, DType::bf16) +
                    Params{param::dtype("out_dtype", kFloatDTypes).by_default(default_out_dtype),
                           param::flag("accumulate", false)},
          .tensors = [](const Case& c) { return einsum_axes(c).tensors(); },
          .reference = einsum_reference,
          .flops = contraction_flops};
}

TensorSpecs prenorm_tensors(const Case& c) {
  TensorSpecs specs = {input("a", DType::bf16, {c.dim("m"), c.dim("k")}),
                       input("b", DType::tf32, {c.dim("n"), c.dim("k")}),
                       output("d", DType::f32, {c.dim("num_splits"), c.dim("m"), c.dim("n")}),
                       output("sqr_sum", DType::f32, {c.dim("num_splits"), c.dim("m")})};
  specs[1].may_hold_f32 = true;
  specs[0].magnitudes = specs[1].magnitudes = product_magnitudes(DType::f32, c["k"]);
  return specs;
}

}  // namespace

Contraction einsum_axes(const Case& c) {
  const Expression& expression =
      *std::find_if(kExpressions.begin(), kExpressions.end(),
                    [&](const Expression& each) { return c.is("expr", each.name); });
  return {c, expression.a_axes, expression.b_axes, expression.d_axes};
}

Op declare_einsum() {
  Op op = declare("einsum", "One of four batched matrix products", Form::plain);
  op.golden_cases = {
      "g=0 m=3 n=4 k=5 expr=bmk_bnk_mn accumulate=true",
      "g=3 m=5 n=8 k=72 values=normal:1",
      "g=5 m=9 n=8 k=24 expr=bmk_bnk_mn out_dtype=f32 accumulate=true d.alias=c values=normal:2",
      "g=2 m=7 n=16 k=40 expr=bhd_hdr_bhr dtype=f16 values=integers:3",
      "g=3 m=5 n=6 k=19 expr=bhd_bhr_hdr dtype=tf32 accumulate=true values=outliers:4",
      "g=2 m=3 n=5 k=7 dtype=f32 a.strides=1,32,4 d.offset=1 values=special:5"};
  op.verify_cases = {"g=4 m=64 n=32 k=1024 values=normal:1",
                     "g=1100 m=8 n=8 k=24 expr=bmk_bnk_mn out_dtype=f32 values=integers:2"};
  op.bench_cases = {
      "g=8 m=4096 n=1024 k=4096 vs gemm m=32768 n=1024 k=4096 dtype=bf16",
      "g=8 m=4096 n=4096 k=1024 expr=bhd_hdr_bhr vs gemm m=32768 n=4096 k=1024 dtype=bf16 layout=nn"};
  op.model_cases = {
      {"DeepSeek-V3 absorbed value projection, decoding 128", "g=128 m=128 n=128 k=512"},
      {"DeepSeek-V3 absorbed query projection, decoding 32", "g=128 m=32 n=512 k=128 expr=bhd_hdr_bhr"},
      {"A weight gradient summed over 129 sequences",
       "g=129 m=128 n=384 k=128 expr=bmk_bnk_mn out_dtype=f32 accumulate=true d.alias=c"}};
  return op;
}

Op declare_scaled_einsum() {
  Op op = declare("scaled_einsum", "One of four batched products of FP8 or FP4 matrices with block scales",
                  Form::scaled);
  op.golden_cases = {
      "g=2 m=3 n=4 k=0",
      "g=3 m=5 n=8 k=272 values=normal:1",
      "g=4 m=6 n=8 k=144 expr=bmk_bnk_mn b_block_n=1 out_dtype=f32 accumulate=true values=normal:2",
      "g=2 m=5 n=11 k=70 expr=bhd_hdr_bhr b_dtype=e2m1 b_block_n=4 b_block_k=32 scale_dtype=e8m0 "
      "values=integers:3",
      "g=3 m=5 n=6 k=130 expr=bhd_bhr_hdr a_dtype=e5m2 b_block_n=1 accumulate=true d.alias=c "
      "values=outliers:4",
      "g=2 m=3 n=5 k=7 a_dtype=e2m1 a_block_m=0 a_block_k=0 out_dtype=f16 b.strides=1,16,2 values=special:5"};
  op.verify_cases = {"g=4 m=64 n=32 k=1024 out_dtype=f32 values=normal:1",
                     "g=1100 m=8 n=8 k=32 expr=bmk_bnk_mn out_dtype=f32 values=integers:2"};
  op.bench_cases = {
      "g=8 m=4096 n=1024 k=4096 vs scaled_gemm m=32768 n=1024 k=4096",
      "g=8 m=4096 n=4096 k=1024 expr=bhd_hdr_bhr vs scaled_gemm m=32768 n=4096 k=1024 layout=nn",
      "g=8 m=1024 n=4096 k=4096 expr=bhd_bhr_hdr b_block_n=1 out_dtype=f32 "
      "vs scaled_gemm m=8192 n=4096 k=4096 layout=tn b_block_n=1 out_dtype=f32"};
  op.model_cases = {{"A grouped output projection, decoding 128", "g=8 m=128 n=1024 k=4096"},
                    {"Its weight gradient, 1024 tokens",
                     "g=8 m=1024 n=4096 k=1024 expr=bhd_bhr_hdr b_block_n=1 out_dtype=f32"}};
  return op;
}

Op declare_hc_prenorm_gemm() {
  return {.name = "hc_prenorm_gemm",
          .summary = "A narrow projection and each row's sum of squares, in splits of k",
          .params = {param::dim("m"), param::dim("n"), param::dim("k"),
                     param::integer("num_splits", 1).at_least(1).trying({1, 1, 1, 2, 3, 16})},
          .tensors = prenorm_tensors,
          .reference = hc_prenorm_gemm_reference,
          .work =
              [](const Case& c) {
                return 2 * static_cast<double>(c["m"]) * static_cast<double>(c["n"]) *
                       static_cast<double>(c["k"]);
              },
          .golden_cases = {"m=3 n=0 k=9", "m=13 n=24 k=128 values=normal:1",
                           "m=5 n=8 k=330 num_splits=4 values=integers:2",
                           "m=4 n=3 k=70 num_splits=3 a.offset=1 b.strides=1,5 values=positive:3",
                           "m=6 n=8 k=16 values=special:4"},
          .verify_cases = {"m=256 n=24 k=2048 values=normal:1",
                           "m=13 n=24 k=28672 num_splits=16 values=integers:2"},
          .bench_cases = {"m=8192 n=24 k=28672"},
          .model_cases = {{"Four residual streams of 7168, 137 tokens", "m=137 n=24 k=28672 num_splits=16"},
                          {"One stream of 7680, 4096 tokens", "m=4096 n=24 k=7680"}}};
}

}  // namespace karat
