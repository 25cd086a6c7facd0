// The params, tensors and cases of transpose and cast_transpose.
#include "reference/ops/activation/activation.h"
#include "reference/ops/cast/cast.h"
#include "reference/ops/op_classes.h"
#include "reference/ops/transpose/transpose.h"

namespace karat {
namespace {

TensorSpecs cast_transpose_tensors(const Case& c) {
  const DimExpr rows = c.dim("rows");
  const DimExpr width = activation_width(c);
  TensorSpecs specs = has_activation(c) ? activation_inputs(c, true)
                                        : TensorSpecs{input(source_name(c), c.dtype("dtype"), {rows, width})};
  if (c.is("fusion", "dbias")) specs[0].magnitudes.huge_exponent = 100;  // leaves room for the sum
  specs.push_back(output("y", c.dtype("out_dtype"), {rows, width}));
  specs.push_back(output("y_t", c.dtype("out_dtype"), {width, rows}));
  if (has_dbias(c)) specs.push_back(output("dbias", c.dtype("dtype"), {c.dim("cols")}));
  return with_fp8_tensors(c, specs, [c](const Tensors& inputs) {
    return has_activation(c) ? largest_activation_result(c, inputs)
                             : inputs.at(source_name(c)).largest_finite();
  });
}

std::vector<Param> cast_transpose_params() {
  const auto kinds = [](const Case& c) {
    const Names& names = c.is("fusion", "dgated") ? kGatedKinds : kPlainKinds;
    return ValueList(names.begin(), names.end());
  };
  Names all_kinds = activation_kinds();
  std::erase(all_kinds, kClampedKind);
  const Names activating = {"dact_dbias", "dgated"};
  return with_fp8_params(
      {param::dim("rows"), param::dim("cols"),
       param::choice("fusion", {"none", "dbias", "dact_dbias", "dgated"}),
       param::choice("kind", all_kinds)
           .by_default([kinds](const Case& c) { return kinds(c).front(); })
           .one_of(kinds)
           .only_with("fusion", activating),
       param::dtype("dtype", kFloatDTypes),
       param::dtype("out_dtype", {DType::e4m3, DType::e5m2, DType::f32, DType::f16, DType::bf16}),
       relu_nan_param().only_with("fusion", activating)});
}

Names bench_cases(const Names& further) {
  Names lines = row_bench_cases({"dtype=bf16"});
  for (const std::string& variant : further) lines.push_back("rows=16384 cols=4096 dtype=bf16 " + variant);
  return lines;
}

}  // namespace

Op declare_transpose() {
  using enum DType;
  return {
      .name = "transpose",
      .summary = "Swap the two axes of a matrix, bit for bit",
      .params = {param::dim("rows"), param::dim("cols"),
                 param::dtype("dtype", {f32, f64, f16, bf16, e4m3, e5m2, u8, i32, i64})},
      .tensors =
          [](const Case& c) {
            return TensorSpecs{input("x", c.dtype("dtype"), {c.dim("rows"), c.dim("cols")}),
                               output("y", c.dtype("dtype"), {c.dim("cols"), c.dim("rows")})};
          },
      .reference = transpose_reference,
      .value_classes = all_value_classes(),
      .golden_cases = {"rows=0 cols=3", "rows=67 cols=5 values=special:1",
                       "rows=3 cols=70 dtype=f64 values=normal:2",
                       "rows=9 cols=131 dtype=bf16 x.offset=1 values=codes:32600",
                       "rows=16 cols=24 dtype=f16 y.strides=24,1 values=codes:31700",
                       "rows=130 cols=7 dtype=e4m3 y.offset=3 values=codes:0",
                       "rows=1 cols=33 dtype=u8 values=huge:3",
                       "rows=6 cols=11 dtype=i64 x.strides=1,8 values=huge:4"},
      .verify_cases = {"rows=256 cols=256 dtype=bf16 values=codes:0",
                       "rows=256 cols=256 dtype=f16 values=codes:0", "rows=2203 cols=259 dtype=e5m2",
                       "rows=1100 cols=130 dtype=i32 values=huge:1",
                       "rows=2 cols=40 dtype=u8 x.strides=4294967304,1",
                       "rows=40 cols=2 dtype=u8 y.strides=4294967304,1"},
      .bench_cases = bench_cases({}),
      .model_cases = {{"Llama 3 8B MLP weight", "rows=14336 cols=4096 dtype=bf16"},
                      {"DeepSeek-V3 expert weight", "rows=2048 cols=7168 dtype=e4m3"},
                      {"GPT-2 embedding", "rows=50257 cols=768"}},
  };
}

Op declare_cast_transpose() {
  return {
      .name = "cast_transpose",
      .summary = "One cast in both orientations, optionally of an activation's gradient and with column sums",
      .params = cast_transpose_params(),
      .tensors = cast_transpose_tensors,
      .check_inputs = check_fp8_inputs,
      .reference = cast_transpose_reference,
      .check_outputs = check_orientations,
      .value_classes = all_value_classes(),
      .left_out_with = kCodesAreExtreme,
      .golden_cases =
          {"rows=0 cols=5 fusion=dbias amax_in.present=true", "rows=9 cols=131 dtype=bf16 values=outliers:1",
           "rows=7 cols=13 out_dtype=e5m2 saturate=false amax_nan=propagate values=special:5",
           "rows=5 cols=9 out_dtype=f16 y_t.offset=1 values=normal:3",
           "rows=133 cols=6 fusion=dbias dtype=f16 values=integers:4",
           "rows=11 cols=16 fusion=dbias out_dtype=bf16 dy.strides=24,1 values=normal:5",
           "rows=66 cols=5 fusion=dact_dbias out_dtype=f32 values=normal:6",
           "rows=8 cols=17 fusion=dact_dbias kind=srelu dtype=bf16 out_dtype=e5m2 values=normal:7",
           "rows=6 cols=11 fusion=dgated kind=swiglu dtype=bf16 values=normal:8",
           "rows=5 cols=8 fusion=dgated kind=reglu relu_nan=propagate out_dtype=bf16 values=special:6"},
      .verify_cases =
          {"rows=256 cols=256 dtype=bf16 scale.data=1 values=codes:0",
           "rows=256 cols=256 dtype=f16 out_dtype=e5m2 saturate=false scale.data=1 values=codes:0",
           "rows=256 cols=256 fusion=dact_dbias dtype=f16 scale.data=16 x.values=codes:0",
           "rows=2203 cols=131 fusion=dbias values=integers:1",
           "rows=40001 cols=3 fusion=dbias values=integers:2",
           "rows=259 cols=261 fusion=dgated kind=swiglu dtype=bf16",
           "rows=2 cols=40 fusion=dgated dtype=bf16 y.strides=4294967304,1",
           "rows=40 cols=2 dtype=bf16 y_t.strides=4294967304,1"},
      .bench_cases = bench_cases({"fusion=dbias", "fusion=dact_dbias", "fusion=dgated kind=swiglu"}),
      .model_cases = {{"Llama 3 8B MLP input, 4096 tokens",
                       "rows=4096 cols=4096 dtype=bf16 values=outliers:0"},
                      {"DeepSeek-V3 expert gradient, 2048 tokens",
                       "rows=2048 cols=2048 fusion=dgated kind=swiglu dtype=bf16 out_dtype=e5m2"},
                      {"GPT-2 MLP gradient, 4096 tokens",
                       "rows=4096 cols=3072 fusion=dact_dbias dtype=f16 out_dtype=e5m2"}},
  };
}

}  // namespace karat
