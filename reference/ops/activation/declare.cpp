// The params, tensors and cases of activation_fwd and activation_bwd.
#include "reference/ops/activation/activation.h"
#include "reference/ops/block/quantized_result.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

std::vector<Param> params() {
  std::vector<Param> params = with_fp8_params(
      {param::dim("rows"), param::dim("cols"), param::choice("kind", activation_kinds()),
       param::dtype("dtype", kFloatDTypes),
       param::dtype("out_dtype", {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2})
           .by_default_as("dtype"),
       relu_nan_param()});
  std::ranges::move(gate_params(), std::back_inserter(params));
  return params;
}

TensorSpecs tensors(const Case& c, bool is_gradient) {
  TensorSpecs specs = activation_inputs(c, is_gradient);
  const DimExpr width = is_gradient ? activation_width(c) : c.dim("cols");
  specs.push_back(output(is_gradient ? "dx" : "y", c.dtype("out_dtype"), {c.dim("rows"), width}));
  return with_fp8_tensors(c, specs,
                          [c](const Tensors& inputs) { return largest_activation_result(c, inputs); });
}

Names golden_cases() {
  return {"rows=0 cols=8 kind=swiglu out_dtype=e4m3 amax_in.present=true",
          "rows=5 cols=67 values=normal:1",
          "rows=3 cols=77 kind=silu dtype=bf16 x.offset=1 values=outliers:2",
          "rows=4 cols=40 kind=qgelu dtype=f16 out_dtype=e4m3 values=normal:3",
          "rows=6 cols=33 kind=relu out_dtype=e5m2 relu_nan=propagate saturate=false values=special:5",
          "rows=3 cols=50 kind=srelu dtype=f16 values=huge:5",
          "rows=4 cols=64 kind=gelu_erf values=structured:6",
          "rows=5 cols=19 kind=geglu dtype=bf16 out_dtype=f32 x.strides=1,5 values=normal:7",
          "rows=4 cols=48 kind=swiglu dtype=bf16 out_dtype=e4m3 amax_in.present=true amax.alias=amax_in "
          "values=normal:8",
          "rows=3 cols=21 kind=qgeglu values=tiny:9",
          "rows=7 cols=17 kind=reglu dtype=bf16 values=special:6",
          "rows=3 cols=24 kind=sreglu out_dtype=e5m2 amax_nan=propagate x.strides=56,1 values=normal:11",
          "rows=2 cols=45 kind=geglu_erf dtype=f16 values=outliers:12",
          "rows=5 cols=40 kind=swiglu_clamped gate_layout=interleaved dtype=bf16 values=normal:13",
          "rows=6 cols=13 kind=swiglu_clamped limit=1.5 slope=1 offset=0 values=special:14",
          "rows=3 cols=19 kind=geglu gate_layout=act_last out_dtype=e4m3 values=normal:15"};
}

/// Every 16-bit input through every function: into f32, which shows the smallest error, and into the narrow
/// dtypes. `others` makes the other factors ordinary.
Names verify_cases(std::string_view others) {
  Names lines = {"rows=2 cols=40 kind=swiglu dtype=bf16 x.strides=2147483656,1"};
  for (const char* dtype : {"f16", "bf16"}) {
    for (const std::string& kind : kPlainKinds) {
      for (const char* form : {"", "out_dtype=f32", "out_dtype=e4m3 scale.data=16"})
        lines.push_back(fmt::format("rows=256 cols=256 kind={} dtype={} {} values=codes:0 {}", kind, dtype,
                                    form, others));
    }
    for (const std::string& kind : kGatedKinds)
      lines.push_back(
          fmt::format("rows=1 cols=65536 kind={} dtype={} values=codes:0 {}", kind, dtype, others));
  }
  return lines;
}

Names bench_cases() {
  Names lines = row_bench_cases({"kind=swiglu dtype=bf16", "dtype=bf16 out_dtype=e4m3"});
  lines.emplace_back("rows=16384 cols=4096 kind=gelu_erf dtype=bf16 out_dtype=e4m3");
  lines.emplace_back("rows=16384 cols=2880 kind=swiglu_clamped gate_layout=interleaved dtype=bf16");
  return lines;
}

std::vector<NamedCase> model_cases() {
  return {{"Llama 3 8B MLP, 1024 tokens", "rows=1024 cols=14336 kind=swiglu dtype=bf16"},
          {"DeepSeek-V3 expert, 4096 tokens",
           "rows=4096 cols=2048 kind=swiglu dtype=bf16 out_dtype=e4m3 values=outliers:0"},
          {"GPT-OSS expert, 4096 tokens",
           "rows=4096 cols=2880 kind=swiglu_clamped gate_layout=interleaved dtype=bf16"},
          {"GPT-2 MLP, 4096 tokens", "rows=4096 cols=3072 dtype=f16"}};
}

Op declare(Op op) {
  op.params = params();
  op.check_inputs = check_fp8_inputs;
  op.value_classes = all_value_classes();
  op.left_out_with = kCodesAreExtreme;
  op.golden_cases = golden_cases();
  op.bench_cases = bench_cases();
  op.model_cases = model_cases();
  return op;
}

}  // namespace

Names activation_kinds() {
  Names kinds = kPlainKinds;
  kinds.insert(kinds.end(), kGatedKinds.begin(), kGatedKinds.end());
  kinds.emplace_back(kClampedKind);
  return kinds;
}

std::vector<Param> gate_params() {
  Names gated = kGatedKinds;
  gated.emplace_back(kClampedKind);
  return {param::choice("gate_layout", {"act_first", "act_last", "interleaved"}).only_with("kind", gated),
          param::real("limit", 7)
              .at_least(0)
              .trying({7.0, 7.0, 10.0, 1.0, 0.375})
              .only_with("kind", {kClampedKind}),
          param::real("slope", 1.702)
              .at_least(0x1p-8)
              .at_most(256)
              .trying({1.702, 1.0, 0.3})
              .only_with("kind", {kClampedKind}),
          param::real("offset", 1).trying({1.0, 0.0, -0.75}).only_with("kind", {kClampedKind})};
}

Param relu_nan_param() { return param::choice("relu_nan", {"zero", "propagate"}); }

DimExpr activation_width(const Case& c) { return is_gated(c) ? 2 * c.dim("cols") : c.dim("cols"); }

Op declare_activation_fwd() {
  Op op = declare({.name = "activation_fwd",
                   .summary = "GELU, SiLU, ReLU and their kin, plain or gated",
                   .tensors = [](const Case& c) { return tensors(c, false); },
                   .reference = activation_fwd_reference,
                   .verify_cases = verify_cases("")});
  op.golden_cases.insert(op.golden_cases.end(),
                         {"rows=3 cols=264 kind=swiglu dtype=bf16 quantize=true values=normal:16",
                          "rows=4 cols=48 kind=swiglu_clamped gate_layout=interleaved dtype=f16 "
                          "quantize=true scale_rule=nvfp4 values=normal:17",
                          "rows=5 cols=21 kind=relu quantize=true scale_rule=pow2_up out_dtype=i8 block_m=2 "
                          "block_n=0 values=special:18"});
  for (const char* form : {"", "block_n=0", "scale_rule=nvfp4 scale_layout=swizzled"})
    op.bench_cases.push_back(
        fmt::format("rows=8192 cols=14336 kind=swiglu dtype=bf16 quantize=true {}", form));
  op.model_cases.push_back({"DeepSeek-V3 expert with block scales, 4096 tokens",
                            "rows=4096 cols=2048 kind=swiglu dtype=bf16 quantize=true"});
  return with_quantized_form(std::move(op), largest_activation_result);
}

Op declare_activation_bwd() {
  return declare({.name = "activation_bwd",
                  .summary = "The gradient of activation_fwd with respect to its input",
                  .tensors = [](const Case& c) { return tensors(c, true); },
                  .reference = activation_bwd_reference,
                  .verify_cases = verify_cases("dy.values=positive:1"),
                  .forward = "activation_fwd"});
}

}  // namespace karat
