// The params, tensors and cases of block_quantize, block_dequantize and scale_layout.
#include "reference/ops/block/block.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

const std::vector<DType> kCodeDTypes = {DType::e4m3, DType::e5m2, DType::e2m1, DType::i8};
const std::vector<DType> kScaleDTypes = {DType::f32, DType::e8m0, DType::e4m3, DType::f16};

/// A block of 0 is the whole extent.
DimExprs scale_axes(const Case& c, const DimExprs& matrix) {
  const auto blocks = [](const DimExpr& extent, int64_t block) {
    return block > 0 ? ceil_div(extent, block) : DimExpr(extent.value() > 0 ? 1 : 0);
  };
  return {blocks(matrix[0], c["block_m"]), blocks(matrix[1], c["block_n"])};
}

TensorSpecs quantize_tensors(const Case& c) {
  const DimExprs shape = {c.dim("m"), c.dim("n")};
  TensorSpecs specs =
      quantized_tensors(c, shape, [](const Tensors& inputs) { return inputs.at("x").largest_finite(); });
  specs.insert(specs.begin(), input("x", c.dtype("dtype"), shape));
  return specs;
}

TensorSpecs dequantize_tensors(const Case& c) {
  const DimExprs shape = {c.dim("m"), c.dim("n")};
  TensorSpec scale = input("scale", c.dtype("scale_dtype"), scale_axes(c, shape));
  scale.make = make_block_scales;
  TensorSpecs specs = {input("q", c.dtype("dtype"), shape), in_scale_layout(c, scale)};
  if (c.is("scale_dtype", "e4m3"))
    specs.emplace_back(global_scale_input([](const Tensors&) { return 4.7; })).optional = true;
  specs.push_back(output("x", c.dtype("out_dtype"), shape));
  return specs;
}

const ValueList kBlockHeights = {1, 1, 1, 1, 128, 128, 0, 3, 8, 32, 200};
const ValueList kBlockWidths = {128, 128, 128, 32, 32, 1, 1, 0, 0, 3, 8, 16, 16, 20, 256, 512};

std::vector<Param> quantize_params() {
  std::vector<Param> params = {param::dim("m"), param::dim("n"),
                               param::dtype("dtype", {DType::bf16, DType::f32, DType::f16}),
                               scale_rule_param(), code_dtype_param()};
  std::ranges::move(block_params(kScaleDTypes), std::back_inserter(params));
  return params;
}

/// Every 16-bit input, under every rule and into every format. A high floor fixes the scale, so that the
/// inputs sweep the output's subnormals too.
Names quantize_verify_cases() {
  Names lines = {
      "m=3 n=300 x.strides=1073741832,1 q.strides=1073741840,1 values=normal:1",
      "m=300 n=1031 block_m=128 x.offset=1 values=outliers:2",
      "m=300 n=1024 block_m=128 block_n=1 values=structured:3",
      "m=256 n=256 out_dtype=i8 block_n=0 values=codes:0",
      "m=256 n=256 dtype=f16 out_dtype=i8 scale_rule=pow2_up amax_floor=100 tie=away values=codes:0",
      "m=256 n=256 dtype=f16 scale_rule=nvfp4 scale_layout=swizzled global_scale.data=3 values=codes:0"};
  for (const char* dtype : {"f16", "bf16"}) {
    for (const char* out_dtype : {"e4m3", "e5m2", "e2m1"}) {
      for (const char* form :
           {"", "scale_rule=pow2_up amax_floor=400", "scale_rule=pow2_up amax_floor=5 tie=zero",
            "block_n=32 scale_rule=mx scale_dtype=e8m0"}) {
        lines.push_back(
            fmt::format("m=256 n=256 dtype={} out_dtype={} {} values=codes:0", dtype, out_dtype, form));
      }
    }
  }
  return lines;
}

/// Every code under every e8m0 scale, into every dtype.
Names dequantize_verify_cases() {
  Names lines = {"m=3 n=300 q.strides=1073741832,1 x.strides=1073741840,1 values=normal:1"};
  lines.emplace_back("m=256 n=256 dtype=i8 block_n=0 scale_dtype=e4m3 values=codes:0");
  for (const DType dtype : {DType::e4m3, DType::e5m2, DType::e2m1}) {
    for (const DType out_dtype : kFloatDTypes) {
      lines.push_back(
          fmt::format("m=256 n=256 dtype={} out_dtype={} block_n=0 scale_dtype=e8m0 values=codes:0",
                      name_of(dtype), name_of(out_dtype)));
    }
  }
  return lines;
}

/// The default blocks at three shapes and an odd width, then the other common blocks.
Names bench_cases(std::string_view common, const Names& formats) {
  Names lines;
  for (const char* line : {"m=16384 n=4096", "m=2048 n=32768", "m=262144 n=256", "m=16384 n=4095",
                           "m=16384 n=4096 block_m=128", "m=16384 n=4096 block_m=128 block_n=1"}) {
    lines.push_back(fmt::format("{} {}", line, common));
  }
  for (const std::string& format : formats)
    lines.push_back(fmt::format("m=16384 n=4096 {} {}", common, format));
  return lines;
}

void check_layout_params(const Case& c) {
  if (!is_k_grouped(c)) return;
  c.require(c["k"] <= INT32_MAX, "group sizes are i32, so k must be at most {}, got {}", INT32_MAX, c["k"]);
  for (const GroupRows& rows : {kScaleRows, kOutRows}) {
    c.require(c[rows.key] >= rows.fewest(c), "{} must be at least {} for k={}, got {}", rows.key,
              rows.fewest(c), c["k"], c[rows.key]);
  }
}

TensorSpecs layout_tensors(const Case& c) {
  const DimExpr kb = ceil_div(c.dim("k"), c["block_k"]);
  const DimExpr mn4 = round_up(c.dim("mn"), 4);
  TensorSpec scale = input("scale", DType::f32, {c.dim("g"), ceil_div(c.dim("mn"), c["block_mn"]), kb});
  if (!has_packed_scales(c)) return {scale, output("out", DType::f32, {c.dim("g"), kb, mn4})};
  scale.make = make_powers_of_two;
  if (!is_k_grouped(c))
    return {scale, output("out", DType::i32, {c.dim("g"), ceil_div(kb, kScalesPerWord), mn4})};
  scale.set_axes({c.dim("scale_rows"), c.dim("mn")});
  TensorSpec group_sizes = input("group_sizes", DType::i32, {c.dim("g")});
  group_sizes.make = make_k_group_sizes;
  return {scale, group_sizes, output("out", DType::i32, {c.dim("out_rows"), mn4})};
}

/// The rows that the groups take.
int64_t used_rows(const Case& c, const Tensor& sizes, const GroupRows& rows) {
  const int64_t k_per_row = rows.k_per_row(c);
  int64_t used = 0;
  for (int64_t e = 0; e < sizes.size(); ++e) used += ceil_div(static_cast<int64_t>(sizes[e]), k_per_row);
  return used;
}

void check_group_sizes(const Case& c, const Tensor& sizes) {
  int64_t total = 0;
  for (int64_t e = 0; e < sizes.size(); ++e) {
    c.require(sizes[e] >= 0, "group sizes must be at least 0, got group_sizes[{}] = {}", e, sizes[e]);
    total += static_cast<int64_t>(sizes[e]);
  }
  c.require(total == c["k"], "group_sizes must sum to k={}, got {}", c["k"], total);
  for (const GroupRows& rows : {kScaleRows, kOutRows}) {
    const int64_t used = used_rows(c, sizes, rows);
    c.require(c[rows.key] >= used, "{} must be at least {} for these groups, got {}", rows.key, used,
              c[rows.key]);
  }
}

void check_layout_inputs(const Case& c, const Tensors& inputs) {
  if (!has_packed_scales(c)) return;
  const Tensor& scale = inputs.at("scale");
  int64_t used = scale.size();
  if (is_k_grouped(c)) {
    check_group_sizes(c, inputs.at("group_sizes"));
    used = used_rows(c, inputs.at("group_sizes"), kScaleRows) * c["mn"];
  }
  for (int64_t i = 0; i < used; ++i) {
    const double value = scale[i];
    if (value >= 0x1p-126 && value <= 0x1p127 && value == power_of_two(exponent_of(value))) continue;
    c.require(false, "packed scales must be positive normal powers of two, got scale{} = {}",
              format_shape(unravel(i, scale.shape())), value);
  }
}

}  // namespace

Param scale_rule_param() { return param::choice("scale_rule", {"amax", "pow2_up", "mx", "nvfp4"}); }

Param code_dtype_param() {
  const auto dtypes = [](const Case& c) {
    if (is_nvfp4(c)) return ValueList{"e2m1"};
    return c.is("scale_rule", "mx") ? ValueList{"e4m3", "e5m2", "e2m1"}
                                    : ValueList{"e4m3", "e5m2", "e2m1", "i8"};
  };
  return param::dtype("out_dtype", kCodeDTypes).one_of(dtypes).by_default([dtypes](const Case& c) {
    return dtypes(c).front();
  });
}

std::vector<Param> block_params(const std::vector<DType>& scale_dtypes) {
  const auto fitting = [has_f16 = std::ranges::count(scale_dtypes, DType::f16) > 0](const Case& c) {
    if (is_nvfp4(c)) return ValueList{"e4m3"};
    if (!c.is("scale_rule", "amax")) return ValueList{"f32", "e8m0"};
    return has_f16 ? ValueList{"f32", "f32", "f16"} : ValueList{"f32"};
  };
  return {param::integer("block_m", 1).trying([](const Case& c) {
            return is_nvfp4(c) ? ValueList{1, 1, 1, 1, 16, 16, 3, 0} : kBlockHeights;
          }),
          param::integer("block_n", 128)
              .by_default([](const Case& c) { return Value(is_nvfp4(c) ? 16 : 128); })
              .trying([](const Case& c) {
                return is_nvfp4(c) ? ValueList{16, 16, 16, 16, 32, 20, 0} : kBlockWidths;
              }),
          param::dtype("scale_dtype", scale_dtypes).one_of(fitting).by_default([fitting](const Case& c) {
            return fitting(c).front();
          }),
          param::real("amax_floor", 1e-4).at_least(0x1p-100).trying({1e-4, 1e-4, 0x1p-100, 1e-12, 1.5}),
          param::choice("tie", {"even", "zero", "away"}).one_of([](const Case& c) {
            return is_nvfp4(c) ? ValueList{"even"} : ValueList{"even", "zero", "away"};
          }),
          scale_layout_param()};
}

TensorSpecs quantized_tensors(const Case& c, const DimExprs& axes, const LargestResult& largest_result) {
  TensorSpecs specs = {output("q", c.dtype("out_dtype"), axes),
                       in_scale_layout(c, output("scale", c.dtype("scale_dtype"), scale_axes(c, axes)))};
  if (is_nvfp4(c)) specs.insert(specs.begin(), global_scale_input(largest_result));
  return specs;
}

void check_global_scale(const Case& c, const Tensors& inputs) {
  if (!inputs.contains("global_scale")) return;
  const double value = inputs.at("global_scale")[0];
  c.require(value >= 0x1p-100 && value <= 0x1p100, "global_scale must be from 2^-100 to 2^100, got {}",
            value);
}

Op declare_block_quantize() {
  return {
      .name = "block_quantize",
      .summary = "Narrow to FP8, FP4 or int8 with one scale per block",
      .params = quantize_params(),
      .tensors = quantize_tensors,
      .check_inputs = check_global_scale,
      .reference = block_quantize_reference,
      .check_outputs = check_nvfp4,
      .value_classes = all_value_classes(),
      .golden_cases =
          {"m=0 n=8 block_m=0", "m=5 n=300 values=normal:1",
           "m=130 n=17 block_m=128 scale_rule=pow2_up x.strides=24,1 q.offset=3 values=outliers:2",
           "m=131 n=10 dtype=f16 out_dtype=e5m2 block_m=128 block_n=1 values=huge:3",
           "m=9 n=160 dtype=f32 block_n=32 scale_rule=mx scale_dtype=e8m0 values=tiny:4",
           "m=12 n=97 out_dtype=e2m1 block_n=32 scale_rule=mx scale_dtype=e8m0 values=normal:5",
           "m=8 n=128 out_dtype=e2m1 block_n=32 scale_rule=pow2_up tie=zero q.offset=2 values=normal:6",
           "m=31 n=41 dtype=f32 out_dtype=e2m1 block_m=2 block_n=3 x.strides=1,31 values=special:7",
           "m=6 n=70 block_m=0 block_n=0 scale_rule=pow2_up scale_dtype=e8m0 tie=zero values=normal:8",
           "m=24 n=50 dtype=f16 block_n=8 amax_floor=1.5 values=structured:9",
           "m=4 n=2 dtype=f32 block_n=0 scale_rule=pow2_up x.data=448,17,448.00003,-19,500,-0,0,0",
           "m=5 n=72 scale_rule=nvfp4 values=outliers:10",
           "m=35 n=20 dtype=f32 scale_rule=nvfp4 block_m=16 scale_layout=swizzled values=structured:11",
           "m=34 n=40 block_n=32 scale_rule=mx scale_dtype=e8m0 scale_layout=swizzled tie=away "
           "values=normal:12",
           "m=6 n=96 out_dtype=i8 block_n=0 amax_floor=1e-10 tie=away values=normal:13",
           "m=3 n=70 dtype=f32 out_dtype=i8 block_n=32 scale_dtype=f16 tie=away values=special:14",
           "m=2 n=4 out_dtype=i8 block_n=0 x.data=127,0.5,-1.5,2.5,-254,1,3,-5"},
      .verify_cases = quantize_verify_cases(),
      .bench_cases = bench_cases(
          "dtype=bf16",
          {"block_n=32 scale_rule=mx scale_dtype=e8m0", "scale_rule=nvfp4 scale_layout=swizzled",
           "out_dtype=i8 block_n=0 tie=away", "out_dtype=i8 block_n=32 scale_dtype=f16 tie=away"}),
      .model_cases = {{"DeepSeek-V3 activation, 4096 tokens", "m=4096 n=7168 values=outliers:0"},
                      {"DeepSeek-V3 expert weight", "m=2048 n=7168 block_m=128"},
                      {"DeepSeek-V3 activation for the weight gradient",
                       "m=4096 n=2048 block_m=128 block_n=1"},
                      {"Llama 3 8B attention weight in MXFP4",
                       "m=6144 n=4096 out_dtype=e2m1 block_n=32 scale_rule=mx scale_dtype=e8m0"},
                      {"Llama 3 8B activation in NVFP4, 2048 tokens",
                       "m=2048 n=4096 scale_rule=nvfp4 scale_layout=swizzled"},
                      {"Llama 3 8B activation in int8, 2048 tokens",
                       "m=2048 n=4096 out_dtype=i8 block_n=0 amax_floor=1e-10 tie=away"},
                      {"GPT-2 activation, one scale per token", "m=1024 n=768 dtype=f32 block_n=0"}},
  };
}

Op declare_block_dequantize() {
  return {
      .name = "block_dequantize",
      .summary = "Widen FP8, FP4 or int8 and apply one scale per block",
      .params = {param::dim("m"), param::dim("n"), param::dtype("dtype", kCodeDTypes),
                 param::dtype("out_dtype", kFloatDTypes), param::integer("block_m", 1).trying(kBlockHeights),
                 param::integer("block_n", 128).trying(kBlockWidths),
                 param::dtype("scale_dtype", kScaleDTypes), scale_layout_param()},
      .tensors = dequantize_tensors,
      .check_inputs = check_global_scale,
      .reference = block_dequantize_reference,
      .value_classes = all_value_classes(),
      .golden_cases = {"m=4 n=0", "m=5 n=300 values=normal:1",
                       "m=130 n=17 out_dtype=bf16 block_m=128 q.offset=1 x.strides=24,1 values=outliers:2",
                       "m=131 n=10 dtype=e5m2 out_dtype=f16 block_m=128 block_n=1 values=huge:3",
                       "m=256 n=16 dtype=e2m1 block_n=32 scale_dtype=e8m0 values=codes:0",
                       "m=7 n=97 dtype=e2m1 out_dtype=bf16 block_n=32 x.offset=3 values=tiny:5",
                       "m=16 n=16 block_m=0 block_n=0 scale.data=0.3 values=codes:0",
                       "m=11 n=23 dtype=e5m2 block_m=2 block_n=3 scale.strides=1,6 values=special:7",
                       "m=33 n=40 dtype=e2m1 out_dtype=bf16 block_n=16 scale_dtype=e4m3 "
                       "scale_layout=swizzled global_scale.present=true values=normal:8",
                       "m=3 n=70 dtype=i8 block_n=32 scale_dtype=f16 values=normal:9"},
      .verify_cases = dequantize_verify_cases(),
      .bench_cases = bench_cases(
          "out_dtype=bf16",
          {"block_n=32 scale_dtype=e8m0",
           "dtype=e2m1 block_n=16 scale_dtype=e4m3 scale_layout=swizzled global_scale.present=true",
           "dtype=i8 block_n=0"}),
      .model_cases = {{"DeepSeek-V3 expert weight", "m=2048 n=7168 out_dtype=bf16 block_m=128"},
                      {"DeepSeek-V3 activation, 4096 tokens", "m=4096 n=7168 out_dtype=bf16"},
                      {"Llama 3 8B attention weight in MXFP4",
                       "m=6144 n=4096 dtype=e2m1 out_dtype=bf16 block_n=32 scale_dtype=e8m0"},
                      {"Llama 3 8B attention weight in NVFP4",
                       "m=6144 n=4096 dtype=e2m1 out_dtype=bf16 block_n=16 scale_dtype=e4m3 "
                       "scale_layout=swizzled global_scale.present=true"}},
  };
}

Op declare_scale_layout() {
  return {
      .name = "scale_layout",
      .summary = "Rearrange block scales into the order that a TMA-fed kernel reads",
      .params = {param::dim("g").at_least(1).by_default(1), param::dim("mn"), param::dim("k"),
                 param::choice("format", {"mn_major", "packed_ue8m0", kGroupedFormat}),
                 param::integer("block_mn", 1)
                     .at_least(1)
                     .trying({1, 1, 3, 128})
                     .only_with("format", {"mn_major", "packed_ue8m0"}),
                 param::integer("block_k", 128).at_least(1).trying({128, 32, 1, 5}), kScaleRows.declare(),
                 kOutRows.declare()},
      .check_params = check_layout_params,
      .tensors = layout_tensors,
      .check_inputs = check_layout_inputs,
      .reference = scale_layout_reference,
      .value_classes = {"normal", "special", "codes", kBalanced, kIdleValues},
      .golden_cases = {"mn=5 k=0", "g=2 mn=37 k=1200 values=normal:1",
                       "mn=130 k=300 block_mn=128 block_k=32 scale.strides=20,1,2 values=special:2",
                       "g=3 mn=33 k=1100 format=packed_ue8m0 values=normal:3",
                       "mn=20 k=520 format=packed_ue8m0 block_mn=8 block_k=32 out.offset=1 values=normal:4",
                       "g=4 mn=10 k=1410 format=packed_ue8m0_k_grouped group_sizes.data=640,0,1,769",
                       "g=5 mn=40 k=300 format=packed_ue8m0_k_grouped block_k=8 scale_rows=38 out_rows=10"},
      .verify_cases = {"g=2 mn=4097 k=7296 values=normal:1",
                       "mn=4097 k=7296 format=packed_ue8m0 values=normal:2",
                       "g=72 mn=512 k=27648 format=packed_ue8m0_k_grouped values=normal:3",
                       "g=3 mn=9 k=700 scale.strides=1073741832,6,1 out.strides=1073741840,12,1"},
      .bench_cases = {"g=32 mn=8192 k=7168"},
      .model_cases = {{"DeepSeek-V3 activation scales, 4096 tokens", "mn=4096 k=7168"},
                      {"DeepSeek-V3 weight scales of 8 experts",
                       "g=8 mn=4096 k=7168 format=packed_ue8m0 block_mn=128"},
                      {"DeepSeek-V3 gradient scales of 16 experts",
                       "g=16 mn=7168 k=32768 format=packed_ue8m0_k_grouped"}},
  };
}

}  // namespace karat
