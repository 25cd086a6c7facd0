// quantize:   y = rn_fp8(rn_f32(x * scale)), with amax and scale_inv (fp8_output.h)
// dequantize: y = rn_out(rn_f32(x * scale_inv))
// The f32 rounding is part of both definitions, which makes them bit-exact.
#include "reference/ops/cast/fp8_output.h"
#include "reference/ops/common.h"

namespace karat {
namespace {

TensorSpecs quantize_tensors(const Case& c) {
  const Shape shape = {c["rows"], c["cols"]};
  return with_fp8_tensors(c, {input("x", c.dtype("dtype"), shape), output("y", c.dtype("out_dtype"), shape)},
                          [](const Tensors& inputs) { return inputs.at("x").largest_finite(); });
}

void quantize_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  cast_exact(c, inputs, model, inputs.at("x"), "y", expected);
}

/// Mostly moderate; the tiny and huge classes push the product past the ends of the output dtype.
void make_scale_inv(Tensor& tensor, const Making& making) {
  const Format& in = format_of(making.c.dtype("dtype"));
  const Format& out = format_of(making.c.dtype("out_dtype"));
  int exponent = static_cast<int>(making.random.below(0, 13)) - 6;
  if (making.values.name == "tiny") exponent = out.min_exponent - in.min_exponent - 3;
  if (making.values.name == "huge") exponent = exponent_of(out.largest) - exponent_of(in.largest);
  tensor.set(0, power_of_two(exponent) * (making.random.below(1, 4) == 0 ? 1 : 1 + making.random.uniform(2)));
}

TensorSpecs dequantize_tensors(const Case& c) {
  const Shape shape = {c["rows"], c["cols"]};
  TensorSpec scale_inv = input("scale_inv", DType::f32, {1});
  scale_inv.make = make_scale_inv;
  return {input("x", c.dtype("dtype"), shape), scale_inv, output("y", c.dtype("out_dtype"), shape)};
}

void dequantize_reference(const Case& /*c*/, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& x = inputs.at("x");
  const double scale_inv = inputs.at("scale_inv")[0];
  Tensor& y = expected.at("y").make_exact();
  parallel_for(y.size(), [&](int64_t i) { y.set(i, rn_f32(x[i] * scale_inv)); });
  excuse_flushed(expected.at("y"), model, [&](int64_t i) {
    return is_f32_subnormal(scale_inv) || is_f32_subnormal(x[i] * scale_inv);
  });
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
