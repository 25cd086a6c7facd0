// The params, tensors and cases of the four norm ops.
#include "reference/ops/block/quantized_result.h"
#include "reference/ops/norm/norm.h"

namespace karat {
namespace {

std::vector<NamedCase> with_extreme_shapes(std::vector<NamedCase> cases) {
  cases.push_back({"Rows of a million elements", "rows=5 cols=1048583 values=outliers:0"});
  cases.push_back({"Millions of short rows", "rows=3000001 cols=6 dtype=bf16 values=structured:1"});
  return cases;
}

std::vector<Param> norm_params(const std::vector<DType>& out_dtypes) {
  return {param::dim("rows"),
          param::dim("cols").at_least(1),
          param::dtype("dtype", kFloatDTypes),
          param::dtype("weight_dtype", kFloatDTypes).by_default_as("dtype"),
          param::dtype("out_dtype", out_dtypes).by_default_as("dtype"),
          param::flag("zero_centered_gamma", false),
          param::flag("round_gamma", false).only_with("zero_centered_gamma", {"true"}),
          param::integer("sm_margin", 0).at_least(0).trying({0, 0, 0, 0, 1, 8, 1000})};
}

Names norm_golden_cases() {
  return {
      "rows=0 cols=5",
      "rows=3 cols=1 values=normal:1",
      "rows=3 cols=257 values=positive:2",
      "rows=12 cols=6 values=offset:3",
      "rows=9 cols=7 dtype=bf16 values=offset:4",
      "rows=4 cols=72 dtype=bf16 weight_dtype=f32 x.strides=80,1 x.offset=3 values=outliers:5",
      "rows=5 cols=33 weight_dtype=f16 out_dtype=f16 zero_centered_gamma=true sm_margin=2 values=integers:6",
      "rows=3 cols=40 dtype=bf16 out_dtype=f32 zero_centered_gamma=true round_gamma=true values=tiny:7",
      "rows=8 cols=19 dtype=f16 x.strides=1,8 values=structured:8",
      "rows=12 cols=11 values=special:9",
      "rows=4 cols=24 dtype=bf16 values=huge:10"};
}

Names norm_verify_cases() {
  return {"rows=19 cols=4096 dtype=bf16 values=normal:1",
          "rows=70 cols=2051 dtype=f16 values=structured:2",
          "rows=7 cols=32768 dtype=bf16 sm_margin=1000 values=outliers:3",
          "rows=5 cols=20001 sm_margin=1000 values=positive:4",
          "rows=2 cols=131075 dtype=bf16 x.offset=1 values=normal:5",
          "rows=70001 cols=3 dtype=f16 values=integers:6",
          "rows=1500 cols=16 values=offset:7",
          "rows=3 cols=40 dtype=bf16 x.strides=1073745920,1 values=normal:8"};
}

std::vector<NamedCase> layernorm_model_cases() {
  return with_extreme_shapes(
      {{"GPT-2, 8192 tokens", "rows=8192 cols=768 values=outliers:0"},
       {"GPT-3 175B, 1024 tokens", "rows=1024 cols=12288 dtype=f16"},
       {"Nemotron-4 340B, 512 tokens", "rows=512 cols=18432 dtype=bf16 zero_centered_gamma=true"}});
}

std::vector<NamedCase> rmsnorm_model_cases() {
  return with_extreme_shapes(
      {{"Llama 3 8B, 4096 tokens", "rows=4096 cols=4096 dtype=bf16 values=outliers:0"},
       {"DeepSeek-V3, 2048 tokens", "rows=2048 cols=7168 dtype=bf16 weight_dtype=f32"},
       {"Gemma 2 9B, 2048 tokens", "rows=2048 cols=3584 dtype=bf16 zero_centered_gamma=true"},
       {"Qwen3 8B query heads, 2048 tokens", "rows=65536 cols=128 dtype=bf16"}});
}

TensorSpecs forward_tensors(const Case& c) {
  TensorSpecs specs = {norm_x(c), norm_weight(c, "gamma")};
  if (is_layernorm(c)) specs.push_back(norm_weight(c, "beta"));
  std::ranges::move(norm_fusion_inputs(c), std::back_inserter(specs));
  const DimExprs shape = {c.dim("rows"), c.dim("cols")};
  specs.push_back(
      output("y", c.dtype("out_dtype"), shape, c.is("out_dtype", c.text("dtype")) ? Names{"x"} : Names{}));
  if (is_layernorm(c)) specs.push_back(output("mu", DType::f32, {c.dim("rows")}));
  specs.push_back(output("rsigma", DType::f32, {c.dim("rows")}));
  specs.emplace_back(output("residual_out", c.dtype("residual_dtype"), shape, {"residual"})).optional = true;
  if (!has_fp8_output(c)) return specs;
  return with_fp8_tensors(c, specs, [c](const Tensors& inputs) { return largest_norm_result(c, inputs); });
}

std::vector<Param> forward_params() {
  std::vector<Param> params = norm_params({DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2});
  params.push_back(
      param::real("epsilon", kDefaultEpsilon).at_least(0).trying({1e-6, 1e-6, 1e-5, 1e-12, 0.25, 0.0}));
  params = with_fp8_params(params);
  params.insert(
      params.end(),
      {param::dtype("residual_dtype", kFloatDTypes).by_default_as("dtype").one_of([](const Case& c) {
         return ValueList{c.text("dtype"), "f32"};
       }),
       param::choice("norm_input", {"exact", "rounded"}), param::flag("round_before_gain", false),
       param::choice("gate_at", {"after", "before"}), param::choice("gate_kind", {"silu", "sigmoid"}),
       param::integer("rows_per_mod", 1).at_least(1).trying({1, 1, 2, 3, 16, 77, 4096})});
  return params;
}

Names joined(Names lines, const Names& more) {
  lines.insert(lines.end(), more.begin(), more.end());
  return lines;
}

constexpr const char* kInPlace = "residual.present=true y.alias=x residual_out.alias=residual";

Names forward_golden_cases() {
  return joined(
      norm_golden_cases(),
      {"rows=3 cols=4 epsilon=0 x.data=1,2,3,4,0,0,0,0,5,5,5,5",
       "rows=4 cols=45 dtype=bf16 out_dtype=e4m3 amax_in.present=true amax.alias=amax_in values=normal:11",
       "rows=3 cols=32 out_dtype=e5m2 epsilon=0.25 saturate=false amax_nan=propagate y.offset=1 "
       "values=outliers:12",
       fmt::format("rows=3 cols=72 dtype=bf16 round_before_gain=true {} values=normal:13", kInPlace),
       "rows=4 cols=21 dtype=f16 out_dtype=e4m3 norm_input=rounded residual.present=true gate.present=true "
       "values=normal:14",
       "rows=6 cols=16 dtype=bf16 residual_dtype=f32 gate_at=before gate_kind=sigmoid residual.present=true "
       "gate.present=true values=special:15",
       "rows=5 cols=24 rows_per_mod=2 mod_scale.present=true mod_shift.present=true values=normal:16",
       "rows=3 cols=136 dtype=bf16 quantize=true residual.present=true values=outliers:17",
       "rows=4 cols=33 dtype=f16 quantize=true out_dtype=i8 block_n=0 tie=away values=normal:18",
       "rows=2 cols=64 dtype=bf16 quantize=true scale_rule=mx block_n=32 scale_dtype=e8m0 "
       "scale_layout=swizzled values=normal:19"});
}

Names forward_bench_cases() {
  Names lines = row_bench_cases({"dtype=bf16", "dtype=bf16 out_dtype=e4m3"});
  for (const char* form :
       {kInPlace, "gate.present=true", "rows_per_mod=1024 mod_scale.present=true mod_shift.present=true",
        "quantize=true", "quantize=true block_n=0 residual.present=true"})
    lines.push_back(fmt::format("rows=16384 cols=4096 dtype=bf16 {}", form));
  return lines;
}

Op declare_forward(std::string name, std::string summary, std::vector<NamedCase> model_cases) {
  model_cases.push_back(
      {"FP8 training, 2048 tokens", "rows=2048 cols=8192 dtype=bf16 out_dtype=e4m3 amax_in.present=true"});
  if (name == "layernorm_fwd") {
    model_cases.push_back(
        {"DiT-XL modulation, 8 images",
         "rows=8192 cols=1152 dtype=bf16 rows_per_mod=1024 mod_scale.present=true mod_shift.present=true"});
  } else {
    model_cases.insert(
        model_cases.end(),
        {{"Llama 3 8B residual in place, 2048 tokens",
          fmt::format("rows=2048 cols=4096 dtype=bf16 round_before_gain=true {}", kInPlace)},
         {"DeepSeek-V3 residual with block scales, 1024 tokens",
          "rows=1024 cols=7168 dtype=bf16 quantize=true residual.present=true"},
         {"Qwen3-Next gated heads, 2048 tokens", "rows=65536 cols=128 dtype=bf16 gate.present=true"}});
  }
  Op op = {
      .name = std::move(name),
      .summary = std::move(summary),
      .params = forward_params(),
      .tensors = forward_tensors,
      .check_inputs = check_fp8_inputs,
      .reference = norm_fwd_reference,
      .golden_cases = forward_golden_cases(),
      .verify_cases = joined(norm_verify_cases(),
                             {"rows=5 cols=32768 dtype=bf16 out_dtype=e4m3 sm_margin=1000 values=normal:9",
                              "rows=3 cols=40 dtype=bf16 y.strides=1073745920,1 values=normal:10",
                              fmt::format("rows=5 cols=7168 dtype=bf16 {} values=normal:11", kInPlace),
                              "rows=3 cols=4096 dtype=bf16 quantize=true block_n=0 residual.present=true "
                              "residual.strides=1073745920,1 values=outliers:12"}),
      .bench_cases = forward_bench_cases(),
      .model_cases = std::move(model_cases),
  };
  return with_quantized_form(std::move(op), largest_norm_result);
}

TensorSpecs backward_tensors(const Case& c) {
  const bool centered = is_layernorm(c);
  const DimExprs shape = {c.dim("rows"), c.dim("cols")};
  TensorSpecs specs = {input("dy", c.dtype("out_dtype"), shape), norm_x(c)};
  specs[0].make = make_norm_dy;
  if (centered) specs.emplace_back(input("mu", DType::f32, {c.dim("rows")})).make = make_mu;
  specs.emplace_back(input("rsigma", DType::f32, {c.dim("rows")})).make = make_rsigma;
  specs.push_back(norm_weight(c, "gamma"));
  TensorSpec& dresidual_out = specs.emplace_back(input("dresidual_out", c.dtype("dtype"), shape));
  dresidual_out.optional = true;
  dresidual_out.make = make_norm_dy;
  specs.push_back(output("dx", c.dtype("dtype"), shape));
  specs.push_back(output("dgamma", c.dtype("weight_dtype"), {c.dim("cols")}));
  if (centered) specs.push_back(output("dbeta", c.dtype("weight_dtype"), {c.dim("cols")}));
  return specs;
}

void check_rsigma(const Case& c, const Tensors& inputs) {
  const Tensor& rsigma = inputs.at("rsigma");
  for (int64_t row = 0; row < rsigma.size(); ++row) {
    if (rsigma[row] < 0)
      c.reject(fmt::format("rsigma is a reciprocal root and cannot be negative, got rsigma[{}] = {}", row,
                           rsigma[row]));
  }
}

Op declare_backward(const std::string& norm, std::string summary, std::vector<NamedCase> model_cases) {
  model_cases.push_back(
      {"A residual stream, 2048 tokens", "rows=2048 cols=4096 dtype=bf16 dresidual_out.present=true"});
  Names verify_cases = norm_verify_cases();
  verify_cases.emplace_back(
      "rows=3 cols=40 dtype=bf16 dy.strides=1073745920,1 dx.strides=1073745920,1 values=normal:9");
  return {
      .name = norm + "_bwd",
      .summary = std::move(summary),
      .params = norm_params(kFloatDTypes),
      .tensors = backward_tensors,
      .check_inputs = check_rsigma,
      .reference = norm_bwd_reference,
      .golden_cases = joined(norm_golden_cases(),
                             {"rows=5 cols=40 dtype=bf16 dresidual_out.present=true values=normal:11",
                              "rows=4 cols=19 out_dtype=bf16 dresidual_out.present=true "
                              "dresidual_out.offset=1 values=special:12"}),
      .verify_cases = verify_cases,
      .bench_cases = joined(row_bench_cases({"dtype=bf16"}),
                            {"rows=16384 cols=4096 dtype=bf16 dresidual_out.present=true"}),
      .model_cases = std::move(model_cases),
      .forward = norm + "_fwd",
  };
}

}  // namespace

Op declare_layernorm_fwd() {
  return declare_forward("layernorm_fwd", "Centre and scale each row, then apply a gain and an offset",
                         layernorm_model_cases());
}

Op declare_rmsnorm_fwd() {
  return declare_forward("rmsnorm_fwd", "Divide each row by its root mean square, then apply a gain",
                         rmsnorm_model_cases());
}

Op declare_layernorm_bwd() {
  return declare_backward("layernorm", "Gradients of layernorm_fwd, from its saved statistics",
                          layernorm_model_cases());
}

Op declare_rmsnorm_bwd() {
  return declare_backward("rmsnorm", "Gradients of rmsnorm_fwd, from its saved statistic",
                          rmsnorm_model_cases());
}

}  // namespace karat
