// The params, tensors and cases of softmax_fwd and softmax_bwd.
#include "reference/ops/op_classes.h"
#include "reference/ops/softmax/softmax.h"

namespace karat {
namespace {

std::vector<Param> softmax_params() {
  return {param::dim("b").by_default(1),
          param::dim("h").by_default(1),
          param::dim("rows"),
          param::dim("cols"),
          param::dtype("dtype", kFloatDTypes),
          param::real("scale", 1).trying({1.0, 1.0, 0.125, 0.08838834764831845, 3.0, 0.0, -1.5}),
          param::integer("axis", -1)
              .at_least(-4)
              .at_most(3)
              .trying({-1, -1, -1, -1, -1, -1, -1, 3, -2, -3, -4, 2, 1, 0}),
          param::choice("mask", {"none", "tensor", "causal", "causal_bottom_right"})};
}

DimExprs axes(const Case& c) { return {c.dim("b"), c.dim("h"), c.dim("rows"), c.dim("cols")}; }

TensorSpecs forward_tensors(const Case& c) {
  TensorSpecs specs = {input("x", c.dtype("dtype"), axes(c))};
  specs[0].make = make_softmax_x;
  if (c.is("mask", "tensor")) {
    specs.push_back(
        input("mask_tensor", DType::u8, {c.dim("mask_b"), c.dim("mask_h"), c.dim("rows"), c.dim("cols")}));
    specs.back().make = make_softmax_mask;
  }
  specs.push_back(output("y", c.dtype("dtype"), axes(c)));
  return specs;
}

/// Kernels disagree on what another byte means. A case line may spell one out, and its line is then left
/// open.
void check_mask(const Case& c, const Tensors& inputs) {
  if (!inputs.contains("mask_tensor") || c.options_of("mask_tensor").data) return;
  const Tensor& mask = inputs.at("mask_tensor");
  for (int64_t i = 0; i < mask.size(); ++i) {
    if (mask.code(i) <= 1) continue;
    c.reject(
        fmt::format("mask_tensor must hold 0 or 1, got mask_tensor{} = {}; if any other byte hides, pass "
                    "mask_tensor != 0",
                    format_shape(unravel(i, mask.shape())), mask.code(i)));
  }
}

std::vector<Param> forward_params() {
  const auto one_or = [](const char* dim) { return [dim](const Case& c) { return ValueList{1, c[dim]}; }; };
  std::vector<Param> list = softmax_params();
  list.push_back(param::integer("mask_b", 1).one_of(one_or("b")).only_with("mask", {"tensor"}));
  list.push_back(param::integer("mask_h", 1).one_of(one_or("h")).only_with("mask", {"tensor"}));
  list.push_back(param::choice("mask_fill", {"exclude", "minus_10000"}).only_with("mask", {"tensor"}));
  list.push_back(param::choice("empty_row", {"zero", "uniform", "unspecified"}));
  return list;
}

TensorSpecs backward_tensors(const Case& c) {
  TensorSpecs specs = {input("dy", c.dtype("dtype"), axes(c)), input("y", c.dtype("dtype"), axes(c)),
                       output("dx", c.dtype("dtype"), axes(c))};
  specs[0].magnitudes = {.tiny_exponent = -100, .huge_exponent = 100};
  specs[1].make = make_softmax_y;
  return specs;
}

}  // namespace

Op declare_softmax_fwd() {
  return {
      .name = "softmax_fwd",
      .summary = "Scaled, masked softmax along one axis",
      .params = forward_params(),
      .tensors = forward_tensors,
      .check_inputs = check_mask,
      .reference = softmax_fwd_reference,
      .check_outputs = check_softmax_sums,
      .value_classes = common_classes_and({kFarScores}),
      .left_out_with = kFarScoresAreHuge,
      .golden_cases =
          {"rows=0 cols=5", "rows=3 cols=1 values=normal:1", "rows=4 cols=517 values=outliers:2",
           "rows=5 cols=130 dtype=bf16 scale=0.125 x.strides=680,680,136,1 y.offset=1 values=normal:3",
           "rows=1 cols=2049 dtype=f16 values=structured:4", "rows=6 cols=40 values=offset:5",
           "rows=8 cols=33 dtype=bf16 scale=-1.5 values=special:6",
           "b=2 h=3 rows=5 cols=7 axis=1 scale=3 values=normal:7",
           "b=4 h=2 rows=3 cols=5 axis=-4 mask=causal values=normal:8",
           "h=2 rows=17 cols=17 dtype=f16 mask=causal values=normal:9",
           "rows=12 cols=7 mask=causal_bottom_right empty_row=uniform values=normal:10",
           "rows=9 cols=4 axis=-2 mask=causal_bottom_right empty_row=unspecified values=huge:11",
           "b=2 h=2 rows=9 cols=21 dtype=bf16 mask=tensor mask_b=2 values=normal:12",
           "b=2 h=3 rows=8 cols=6 mask=tensor mask_h=3 mask_fill=minus_10000 values=huge:13",
           "rows=2 cols=3 mask=tensor mask_fill=minus_10000 "
           "x.data=-9999,5,-10002,-10000,-10001,7 mask_tensor.data=0,1,0,0,0,1"},
      .verify_cases = {"rows=3 cols=32768 dtype=bf16 values=normal:1",
                       "rows=2 cols=131075 mask=tensor values=outliers:2",
                       "rows=70001 cols=3 dtype=f16 values=normal:3"},
      .bench_cases = row_bench_cases({"dtype=bf16"}),
      .model_cases = {{"Llama 3 8B attention scores, 1024 tokens",
                       "h=32 rows=1024 cols=1024 dtype=bf16 scale=0.08838835 mask=causal"},
                      {"Llama 3 sampling, 64 sequences", "rows=64 cols=128256 values=outliers:0"},
                      {"DeepSeek-V3 decode scores, 8192 keys",
                       "b=4 h=128 rows=2 cols=8192 dtype=bf16 scale=0.07216878 mask=causal_bottom_right"},
                      {"GPT-2 padded attention scores",
                       "b=4 h=12 rows=512 cols=512 dtype=f16 scale=0.125 mask=tensor mask_b=4"},
                      {"GPT-2 sampling, 256 positions", "rows=256 cols=50257 values=outliers:0"}},
  };
}

Op declare_softmax_bwd() {
  return {
      .name = "softmax_bwd",
      .summary = "Gradient of softmax_fwd, from its saved output",
      .params = softmax_params(),
      .tensors = backward_tensors,
      .reference = softmax_bwd_reference,
      .golden_cases = {"rows=0 cols=5", "rows=3 cols=2 values=normal:1", "rows=3 cols=517 values=outliers:2",
                       "rows=5 cols=130 dtype=bf16 scale=0.125 dy.strides=680,680,136,1 y.offset=3 "
                       "dx.offset=1 values=normal:3",
                       "rows=1 cols=1025 dtype=f16 values=structured:4", "rows=6 cols=40 values=offset:5",
                       "rows=12 cols=17 dtype=bf16 scale=-1.5 mask=causal values=special:6",
                       "b=2 h=3 rows=5 cols=7 axis=1 scale=3 values=normal:7",
                       "b=4 h=2 rows=3 cols=5 axis=-4 mask=causal values=normal:8",
                       "rows=12 cols=7 mask=causal_bottom_right values=tiny:9",
                       "rows=9 cols=4 axis=-2 mask=causal_bottom_right values=huge:10",
                       "b=2 h=2 rows=9 cols=21 dtype=f16 mask=tensor values=normal:11"},
      .verify_cases = {"rows=3 cols=32768 dtype=bf16 values=normal:1",
                       "rows=2 cols=131075 mask=causal_bottom_right values=outliers:2",
                       "rows=70001 cols=3 dtype=f16 values=normal:3",
                       "b=3 rows=1 cols=40 dtype=bf16 dy.strides=1073745920,40,40,1 "
                       "dx.strides=1073745920,40,40,1 values=normal:4"},
      .bench_cases = row_bench_cases({"dtype=bf16"}, "dy"),
      .model_cases = {{"Llama 3 8B attention scores, 1024 tokens",
                       "h=32 rows=1024 cols=1024 dtype=bf16 scale=0.08838835 mask=causal"},
                      {"GPT-2 padded attention scores",
                       "b=4 h=12 rows=512 cols=512 dtype=f16 scale=0.125 mask=tensor"},
                      {"GPT-2 token probabilities, 256 positions", "rows=256 cols=50257 values=outliers:0"},
                      {"Rows of a million elements", "rows=5 cols=1048583"},
                      {"Millions of short rows", "rows=3000001 cols=6 dtype=bf16"}},
      .forward = "softmax_fwd",
  };
}

}  // namespace karat
