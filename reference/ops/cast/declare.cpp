// The params, tensors and cases of add, quantize and dequantize.
#include "reference/ops/cast/cast.h"

namespace karat {
namespace {

TensorSpecs add_tensors(const Case& c) {
  const DType dtype = c.dtype("dtype");
  return {input("a", dtype, {c.dim("n")}), input("b", dtype, {c.dim("n")}),
          output("y", dtype, {c.dim("n")}, {"a", "b"})};
}

TensorSpecs quantize_tensors(const Case& c) {
  const DimExprs shape = {c.dim("rows"), c.dim("cols")};
  return with_fp8_tensors(c, {input("x", c.dtype("dtype"), shape), output("y", c.dtype("out_dtype"), shape)},
                          [](const Tensors& inputs) { return inputs.at("x").largest_finite(); });
}

TensorSpecs dequantize_tensors(const Case& c) {
  const DimExprs shape = {c.dim("rows"), c.dim("cols")};
  TensorSpec scale_inv = input("scale_inv", DType::f32, kOneElement);
  scale_inv.make = make_scale_inv;
  return {input("x", c.dtype("dtype"), shape), scale_inv, output("y", c.dtype("out_dtype"), shape)};
}

/// Every 16-bit input into both FP8 formats, with and without saturation.
Names every_code_cases() {
  Names lines;
  for (const char* dtype : {"f16", "bf16", "f32"}) {
    for (const char* form : {"scale.data=1", "out_dtype=e5m2 scale.data=1", "saturate=false scale.data=1",
                             "out_dtype=e5m2 saturate=false amax_nan=propagate scale.data=0.7"}) {
      lines.push_back(fmt::format("rows=256 cols=256 dtype={} {} values=codes:0", dtype, form));
    }
  }
  return lines;
}

}  // namespace

std::vector<Param> with_fp8_params(std::vector<Param> params) {
  const Names fp8 = {"e4m3", "e5m2"};
  params.push_back(param::flag("saturate", true).only_with("out_dtype", fp8));
  params.push_back(param::choice("amax_nan", {"ignore", "propagate"}).only_with("out_dtype", fp8));
  return params;
}

TensorSpecs with_fp8_tensors(const Case& c, TensorSpecs specs, const LargestResult& largest_result) {
  if (!has_fp8_output(c)) return specs;
  const auto first_output =
      std::find_if(specs.begin(), specs.end(), [](const auto& spec) { return spec.is_output(); });
  specs.insert(first_output, {fp8_scale_input(largest_result), fp8_amax_input(largest_result)});
  specs.push_back(output("amax", DType::f32, kOneElement, {"amax_in"}));
  specs.push_back(output("scale_inv", DType::f32, kOneElement));
  return specs;
}

void check_fp8_inputs(const Case& c, const Tensors& inputs) {
  if (!has_fp8_output(c)) return;
  const double scale = inputs.at("scale")[0];
  c.require(std::isfinite(scale) && scale > 0, "scale must be finite and above 0, got {}", scale);
  if (!inputs.contains("amax_in")) return;
  const double amax_in = inputs.at("amax_in")[0];
  c.require(amax_in >= 0, "amax_in must be at least 0, got {}", amax_in);
}

Op declare_add() {
  using enum DType;
  return {
      .name = "add",
      .summary = "Element-wise sum of two tensors of one shape",
      .params = {param::dim("n"), param::dtype("dtype", {f32, f64, f16, bf16, i32, i64})},
      .tensors = add_tensors,
      .reference = add_reference,
      .value_classes = all_value_classes(),
      .golden_cases = {"n=0", "n=1 values=normal:1", "n=257 values=special:2",
                       "n=131 dtype=f64 values=huge:3", "n=515 dtype=f16 values=huge:4",
                       "n=300 dtype=f16 values=tiny:5", "n=263 dtype=bf16 y.alias=a values=outliers:6",
                       "n=100 dtype=bf16 a.offset=1 b.strides=3 y.offset=5 values=special:7",
                       "n=67 dtype=i32 values=huge:8", "n=33 dtype=i64 y.alias=b values=huge:9"},
      .verify_cases = {"n=65536 dtype=f16 a.values=codes:0 values=outliers:1",
                       "n=65536 dtype=bf16 a.values=codes:0 b.values=codes:77"},
      .bench_cases = {"n=67108864 dtype=bf16"},
      .model_cases = {{"Llama 3 8B residual, 4096 tokens", "n=16777216 dtype=bf16 y.alias=a"},
                      {"DeepSeek-V3 residual, 2048 tokens", "n=14680064 dtype=bf16"},
                      {"GPT-2 residual, 1024 tokens", "n=786432"}},
  };
}

Op declare_quantize() {
  return {
      .name = "quantize",
      .summary = "Scale and narrow to FP8, tracking the largest magnitude",
      .params = with_fp8_params({param::dim("rows"), param::dim("cols"), param::dtype("dtype", kFloatDTypes),
                                 param::dtype("out_dtype", kFp8DTypes)}),
      .tensors = quantize_tensors,
      .check_inputs = check_fp8_inputs,
      .reference = quantize_reference,
      .value_classes = all_value_classes(),
      .golden_cases = {"rows=0 cols=8 amax_in.present=true amax_in.data=2.5",
                       "rows=7 cols=33 values=normal:1",
                       "rows=16 cols=64 dtype=bf16 amax_in.present=true amax.alias=amax_in values=outliers:2",
                       "rows=5 cols=77 dtype=f16 out_dtype=e5m2 x.strides=80,1 y.offset=3 values=huge:3",
                       "rows=9 cols=31 saturate=false amax_nan=propagate values=special:5",
                       "rows=9 cols=31 dtype=bf16 out_dtype=e5m2 saturate=false values=special:6",
                       "rows=3 cols=50 dtype=bf16 x.strides=1,3 values=tiny:7",
                       "rows=1 cols=10 x.data=448,464,465,-480,17,19,0.0009765625,0.001,-0,-1e-9 "
                       "scale.data=1 saturate=false"},
      .verify_cases = every_code_cases(),
      .bench_cases = row_bench_cases({"dtype=bf16"}),
      .model_cases = {{"Llama 3 8B MLP activation, 2048 tokens",
                       "rows=2048 cols=14336 dtype=bf16 values=outliers:0"},
                      {"DeepSeek-V3 gradient, 2048 tokens",
                       "rows=2048 cols=7168 dtype=bf16 out_dtype=e5m2 amax_in.present=true"},
                      {"GPT-2 MLP weight", "rows=768 cols=3072"}},
  };
}

Op declare_dequantize() {
  return {
      .name = "dequantize",
      .summary = "Widen FP8 and undo the scale",
      .params = {param::dim("rows"), param::dim("cols"), param::dtype("dtype", kFp8DTypes),
                 param::dtype("out_dtype", kFloatDTypes)},
      .tensors = dequantize_tensors,
      .reference = dequantize_reference,
      .value_classes = all_value_classes(),
      .golden_cases = {"rows=4 cols=0", "rows=16 cols=16 values=codes:0",
                       "rows=16 cols=16 out_dtype=bf16 values=codes:1",
                       "rows=16 cols=16 dtype=e5m2 out_dtype=f16 values=codes:2",
                       "rows=7 cols=45 out_dtype=f16 values=huge:3",
                       "rows=5 cols=19 dtype=e5m2 x.offset=1 y.strides=24,1 values=tiny:4",
                       "rows=6 cols=11 dtype=e5m2 out_dtype=bf16 x.strides=1,8 values=special:5"},
      .bench_cases = row_bench_cases({"out_dtype=bf16"}),
      .model_cases = {{"Llama 3 8B attention weight", "rows=6144 cols=4096 out_dtype=bf16"},
                      {"DeepSeek-V3 expert weight", "rows=2048 cols=7168 out_dtype=bf16"},
                      {"GPT-2 MLP weight", "rows=768 cols=3072 out_dtype=f16"}},
  };
}

}  // namespace karat
