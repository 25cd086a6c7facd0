// The params, tensors and cases of attention_fwd and attention_bwd.
#include "reference/ops/attention/attention.h"
#include "reference/ops/attention/modifiers.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

/// Lengths and offsets are i32, and kernels add two of them.
constexpr int64_t kMostTokens = int64_t{1} << 30;

/// Part of both signatures.
constexpr const char* kOptionalInputs =
    "seqlens_q seqlens_kv qkv kv cu_seqlens_q offsets_q cu_seqlens_kv offsets_kv bias segment_ids_q "
    "segment_ids_kv q_scale_inv k_scale_inv v_scale_inv keep_mask p_scale";

bool has_dropout(const Case& c) { return c.real("dropout") > 0; }

ValueList divisors_of_h(const Case& c) {
  const int64_t h = c["h"];
  if (c.is("packing", "qkv")) return {h};
  ValueList divisors;
  for (int64_t low = 1; low * low <= h; ++low) {
    if (h % low == 0) divisors.insert(divisors.end(), {low, h / low});
  }
  std::sort(divisors.begin(), divisors.end());
  return divisors;
}

/// Every size up to 256 and a few beyond, with the small and the usual ones most often.
ValueList head_sizes() {
  ValueList sizes = {257, 320, 576};
  for (int64_t size = 1; size <= 256; ++size) sizes.emplace_back(size);
  for (int times = 0; times < 24; ++times)
    sizes.insert(sizes.end(), {1, 3, 8, 16, 32, 40, 64, 64, 64, 80, 96, 128, 128, 256});
  return sizes;
}

Param slots(std::string name, const char* length) {
  return param::dim(std::move(name))
      .at_most(kMostTokens)
      .only_with("format", {"thd"})
      .following([length](const Case& c) {
        if (std::string_view(length) == "skv" && c.is("packing", "qkv")) return c.dim("tq");
        return min(c.dim("b") * c.dim(length), kMostTokens);
      });
}

std::vector<Param> shape_params() {
  const auto size = [](const char* name) { return param::dim(name).at_most(kMostTokens); };
  return {
      param::choice("format", {"bshd", "sbhd", "thd", "bhsd"}),
      param::choice("packing", {"separate", "kv", "qkv"}).trying(mostly("separate", 4, {"kv", "qkv"})),
      size("b").by_default(1),
      size("h").at_least(1).by_default(1),
      size("hk").at_least(1).by_default_as("h").one_of(divisors_of_h),
      size("sq"),
      size("skv").by_default_as("sq").only_with("packing", {"separate", "kv"}),
      size("d").at_least(1).trying(head_sizes()),
      size("dvo").at_least(1).by_default_as("d").only_with("packing", {"separate"}).trying([](const Case& c) {
        return mostly(c["d"], 20, {1, 8, 23, 64, 128, 200, 256, 300});
      }),
      slots("tq", "sq"),
      slots("tkv", "skv")};
}

std::vector<Param> dtype_params(bool is_backward) {
  using enum DType;
  const std::vector<DType> all = {f16, bf16, f32, e4m3, e5m2};
  const auto following = [&](const char* name, const std::function<Value(const Case&)>& usual) {
    return param::dtype(name, all).by_default(usual).trying(
        [usual](const Case& c) { return mostly(usual(c), 15, {"f16", "bf16", "f32", "e4m3", "e5m2"}); });
  };
  std::vector<Param> list = {
      param::dtype("dtype", all)
          .trying({"f16", "f16", "f16", "bf16", "bf16", "bf16", "f32", "f32", "e4m3", "e5m2"}),
      following("out_dtype", [](const Case& c) { return c.value("dtype"); })};
  if (is_backward) {
    list.push_back(following("grad_dtype", [](const Case& c) -> Value {
      return is_fp8(c.dtype("dtype")) ? "e5m2" : c.text("dtype");
    }));
  }
  return list;
}

std::vector<Param> score_params() {
  const auto default_scale = [](const Case& c) -> Value {
    return rn_f32(1 / std::sqrt(static_cast<double>(c["d"])));
  };
  const auto window = [](const char* name, int times) {
    return param::integer(name, -1).at_least(-1).trying(mostly(-1, times, {0, 1, 7, 31, 64, 100, 128, 500}));
  };
  const auto one_or = [](const char* dim) { return [dim](const Case& c) { return ValueList{1, c[dim]}; }; };
  const Names biases = {"pre_scale", "post_scale"};
  return {param::real("scale", 1).by_default(default_scale).trying([=](const Case& c) {
            return mostly(default_scale(c), 25, {1.0, 0.25, 0.25, rn_f32(0.03), rn_f32(-0.1), 0.0});
          }),
          param::choice("mask", {"none", "padding", "causal", "padding_causal", "causal_bottom_right",
                                 "padding_causal_bottom_right"}),
          window("window_left", 20),
          window("window_right", 40),
          param::choice("window_align", {"top_left", "bottom_right"}).only_with("mask", {"none", "padding"}),
          param::choice("bias_type", {"none", "pre_scale", "post_scale"})
              .trying(mostly("none", 6, {"pre_scale", "post_scale"})),
          param::integer("bias_b", 1).one_of(one_or("b")).only_with("bias_type", biases),
          param::integer("bias_h", 1).by_default_as("h").one_of(one_or("h")).only_with("bias_type", biases),
          param::flag("segments", false).trying(mostly(0, 5, {1}))};
}

std::vector<Param> dropout_params() {
  const auto with_dropout = [](const ValueList& values) {
    return [values](const Case& c) { return has_dropout(c) ? values : ValueList{values.front()}; };
  };
  return {
      param::real("dropout", 0)
          .at_least(0)
          .at_most(1 - 0x1p-24)
          .trying(mostly(0.0, 12, {0.1, 0.1, 0.5, 0.9})),
      param::choice("keep_source", {"philox", "tensor"}).trying(with_dropout({"philox", "philox", "tensor"})),
      // A seed of 2^63 or more is kept as the negative number with the same bits.
      param::integer("seed", 0).at_least(-0x1p63).at_most(0x1p63).trying(
          with_dropout({0, 42, 0x123456789ABCDEF, -7})),
      param::integer("offset", 0).at_most(UINT32_MAX).trying(with_dropout({0, 7, int64_t{UINT32_MAX}}))};
}

std::vector<Param> attention_params(bool is_backward) {
  std::vector<Param> list;
  for (const auto& some : {shape_params(), dtype_params(is_backward), score_params(), dropout_params()})
    list.insert(list.end(), some.begin(), some.end());
  list.push_back(param::choice("lse_base", {"e", "2"}).trying({"e", "e", "e", "2"}));
  list.push_back(
      param::choice("empty_row", {"zero", "unspecified"}).trying(mostly("zero", 7, {"unspecified"})));
  if (is_backward) list.push_back(param::flag("deterministic", false));
  list.insert(list.end(), {soft_cap_param(), chunk_param(), slopes_b_param("b")});
  return list;
}

void check_attention_params(const Case& c) {
  c.require(!c.is("packing", "qkv") || c["tkv"] == c["tq"], "packing=qkv needs tkv = tq = {}, got {}",
            c["tq"], c["tkv"]);
}

void check_attention_inputs(const Case& c, const Tensors& inputs) {
  const AttentionCase lengths_and_offsets(c, inputs);
  check_slopes_and_sinks(c, inputs);
  for (const auto& [name, tensor] : inputs) {
    if (name.find("_scale") == std::string::npos) continue;
    c.require(std::isfinite(tensor[0]) && tensor[0] > 0, "{} must be finite and above 0, got {}", name,
              tensor[0]);
  }
  if (!inputs.contains("keep_mask")) return;
  const Tensor& mask = inputs.at("keep_mask");
  const uint8_t* wrong =
      std::find_if(mask.data(), mask.data() + mask.size(), [](uint8_t keep) { return keep > 1; });
  if (const int64_t at = wrong - mask.data(); at < mask.size())
    c.require(false, "keep_mask must hold 0 or 1, got {} at {}", mask[at],
              format_shape(unravel(at, mask.shape())));
}

TensorSpecs forward_tensors(const Case& c) {
  TensorSpecs specs = attention_inputs(c);
  const DType out_dtype = c.dtype("out_dtype");
  if (is_fp8(out_dtype)) specs.push_back(o_scale_input());
  specs.push_back(output("o", out_dtype, RowMap::of(c, Part::o).axes));
  specs.push_back(output("lse", DType::f32, RowMap::of_lse(c).axes));
  if (is_fp8(out_dtype)) specs.push_back(output("o_amax", DType::f32, kOneElement));
  if (is_fp8(c.dtype("dtype"))) specs.push_back(output("p_amax", DType::f32, kOneElement));
  return specs;
}

TensorSpecs backward_tensors(const Case& c) {
  TensorSpecs specs = attention_inputs(c);
  for (TensorSpec& saved : saved_attention_inputs(c)) specs.push_back(std::move(saved));
  TensorSpecs outputs;
  const DType grad_dtype = c.dtype("grad_dtype");
  for (const Part part : {Part::q, Part::k, Part::v}) {
    const RowMap map = RowMap::of(c, part);
    const std::string name = "d" + map.tensor;
    if (std::any_of(outputs.begin(), outputs.end(),
                    [&](const TensorSpec& spec) { return spec.name == name; }))
      continue;
    outputs.push_back(output(name, grad_dtype, map.axes));
    if (!is_fp8(grad_dtype)) continue;
    outputs.push_back(output(name + "_amax", DType::f32, kOneElement));
    specs.push_back(gradient_scale_input(name));
  }
  const auto bias =
      std::find_if(specs.begin(), specs.end(), [](const TensorSpec& spec) { return spec.name == "bias"; });
  if (bias != specs.end()) outputs.push_back(output("dbias", bias->dtype, bias->axes));
  if (is_fp8(c.dtype("dtype"))) {
    specs.push_back(ds_scale_input());
    outputs.push_back(output("ds_amax", DType::f32, kOneElement));
  }
  if (c.options_of("sinks").present) outputs.push_back(output("dsinks", DType::f32, DimExprs{c.dim("h")}));
  specs.insert(specs.end(), outputs.begin(), outputs.end());
  return specs;
}

/// Narrow heads save little, since every pair takes an exponential and every head a tile. For a very wide
/// one, a kernel computes the scores again for each part of a result.
double work(const Case& c) {
  const double heads = static_cast<double>(c["b"]) * static_cast<double>(c["h"]);
  const auto result_width = static_cast<double>(c["dvo"] + (c.params.contains("grad_dtype") ? c["d"] : 0));
  return std::max(
      {c.flops(), 256 * visible_pairs(c), heads * (0x1p13 + static_cast<double>(c["d"]) * result_width)});
}

Names value_classes() { return common_classes_and({kFarScores, kSparseValues, kFullValues, kIdleValues}); }

Names attention_golden_cases() {
  return {
      "sq=0 skv=3 d=2",
      "sq=2 skv=0 d=3 dtype=bf16",
      "sq=9 skv=11 d=5 dvo=3 dtype=f32 scale=-0.5 values=outliers:1",
      "b=2 h=4 hk=2 sq=3 skv=4 d=4 dtype=bf16 mask=causal q.offset=1 k.strides=64,16,8,1 values=normal:2",
      "sq=3 skv=131 d=1 dvo=2 mask=causal_bottom_right lse_base=2 values=structured:3",
      "sq=2 skv=3 d=64 dtype=bf16 format=bhsd values=integers:4",
      "b=3 h=2 sq=4 d=2 format=sbhd packing=qkv mask=padding_causal values=special:5",
      "b=3 sq=7 skv=5 d=3 format=bhsd packing=kv mask=padding_causal_bottom_right window_left=1 "
      "empty_row=unspecified values=huge:6",
      "b=3 h=2 hk=1 sq=5 skv=4 d=3 format=thd offsets_q.present=true offsets_kv.present=true window_left=2 "
      "window_right=0 window_align=bottom_right bias_type=pre_scale bias_b=3 bias_h=1 values=normal:7",
      "b=2 h=2 sq=5 skv=7 d=2 dtype=bf16 out_dtype=f32 mask=padding bias_type=post_scale segments=true "
      "values=normal:9",
      "b=2 h=2 sq=4 skv=9 d=2 dropout=0.25 seed=-42 offset=7 values=positive:10",
      "h=2 sq=4 skv=6 d=4 dtype=e4m3 dropout=0.5 keep_source=tensor bias_type=post_scale values=normal:11",
      "b=2 sq=4 d=4 dtype=e5m2 out_dtype=bf16 format=thd packing=qkv mask=causal values=tiny:13",
      "b=2 h=4 hk=2 sq=7 skv=4 d=3 dtype=bf16 mask=causal_bottom_right soft_cap=1.5 chunk=3 slopes_b=2 "
      "slopes.present=true sinks.present=true values=normal:14",
      "b=2 h=2 sq=4 skv=7 d=2 dtype=f32 format=thd window_align=bottom_right bias_type=pre_scale "
      "soft_cap=0.5 "
      "lse_base=2 slopes.present=true values=normal:15",
      "h=3 hk=1 sq=5 d=8 mask=causal window_left=2 sinks.present=true sinks.data=-inf,0,2.5 "
      "values=normal:16"};
}

Names attention_bench_cases(std::string_view op) {
  Names lines;
  for (const std::string shape :
       {"b=4 h=32 sq=4096 d=64", "b=4 h=16 sq=4096 d=128", "h=16 sq=16384 d=128", "b=4 h=8 sq=4096 d=256"}) {
    lines.push_back(shape + " dtype=bf16");
    lines.push_back(shape + " dtype=bf16 mask=causal");
  }
  for (const std::string option : {" soft_cap=50", " slopes.present=true"}) {
    const std::string plain = "b=2 h=16 sq=2048 d=128 dtype=bf16 mask=causal";
    lines.push_back(fmt::format("{}{} vs {} {}", plain, option, op, plain));
  }
  return lines;
}

std::vector<NamedCase> attention_model_cases() {
  return {{"Llama 3 8B, 8192 tokens", "h=32 hk=8 sq=8192 d=128 dtype=bf16 mask=causal"},
          {"Llama 3.1 8B, one head at 128k tokens", "sq=131072 d=128 dtype=bf16 mask=causal"},
          {"Llama 3 8B, packed documents",
           "b=8 h=32 hk=8 sq=2048 tq=8192 tkv=8192 d=128 dtype=bf16 format=thd mask=padding_causal "
           "values=normal:1"},
          {"Llama 3 8B in FP8, 2048 tokens", "h=32 hk=8 sq=2048 d=128 dtype=e4m3 mask=causal"},
          {"DeepSeek-V3, 16 heads at 4096 tokens", "h=16 sq=4096 d=192 dvo=128 dtype=bf16 mask=causal"},
          {"Gemma 3 4B local layer", "h=8 hk=4 sq=2048 d=256 dtype=bf16 mask=causal window_left=1023"},
          {"Gemma 2 9B, with its soft cap", "h=16 hk=8 sq=2048 d=256 dtype=bf16 mask=causal soft_cap=50"},
          {"GPT-OSS local layer, with sinks",
           "h=64 hk=8 sq=2048 d=64 dtype=bf16 mask=causal window_left=127 sinks.present=true"},
          {"MPT 7B, 8 heads with ALiBi", "h=8 sq=2048 d=128 dtype=bf16 mask=causal slopes.present=true"},
          {"Llama 4, one head in chunks", "sq=10240 d=128 dtype=bf16 mask=causal chunk=8192"},
          {"GPT-2 with dropout", "b=2 h=12 sq=1024 d=64 packing=qkv mask=causal dropout=0.1 seed=1"},
          {"T5 base encoder",
           "b=4 h=12 sq=512 d=64 dtype=bf16 mask=padding bias_type=post_scale values=normal:1"}};
}

}  // namespace

Op declare_attention_fwd() {
  return {
      .name = "attention_fwd",
      .summary = "Softmax-weighted sums of values, with masks, bias, dropout and grouped heads",
      .params = attention_params(false),
      .check_params = check_attention_params,
      .tensors = forward_tensors,
      .check_inputs = check_attention_inputs,
      .reference = attention_fwd_reference,
      .flops = [](const Case& c) { return 2 * visible_pairs(c) * static_cast<double>(c["d"] + c["dvo"]); },
      .work = work,
      .value_classes = value_classes(),
      .golden_cases = attention_golden_cases(),
      // The first has rows enough for the noise test to be sharp; the others have one long side.
      .verify_cases = {"sq=256 skv=1024 d=64 dtype=bf16 values=normal:2",
                       "h=2 hk=1 sq=3 skv=4099 d=128 mask=causal_bottom_right values=outliers:3",
                       "sq=4099 skv=5 d=64 dtype=bf16 mask=padding values=normal:5",
                       // Dropout removes the weight of a hidden NaN, and the sum of the weights keeps it.
                       "b=2 h=4 hk=1 sq=2 d=2 dvo=1 tq=3 tkv=2 format=thd bias_type=pre_scale bias_h=1 "
                       "dropout=0.9 values=special_runs:95799"},
      .bench_cases = attention_bench_cases("attention_fwd"),
      .model_cases = attention_model_cases(),
      .signature = split_words(
          fmt::format("q k v {} o_scale qkv_scale_inv kv_scale_inv sinks slopes", kOptionalInputs)),
      .measures = attention_measures(),
  };
}

Op declare_attention_bwd() {
  Names golden_cases = attention_golden_cases();
  golden_cases.emplace_back(
      "sq=5 skv=6 d=4 dtype=bf16 grad_dtype=e4m3 packing=kv deterministic=true values=normal:20");
  return {
      .name = "attention_bwd",
      .summary = "Gradients of attention_fwd, from its saved o and lse",
      .params = attention_params(true),
      .check_params = check_attention_params,
      .tensors = backward_tensors,
      .check_inputs = check_attention_inputs,
      .reference = attention_bwd_reference,
      .flops =
          [](const Case& c) { return 2 * visible_pairs(c) * static_cast<double>(3 * c["d"] + 2 * c["dvo"]); },
      .work = work,
      .value_classes = value_classes(),
      .left_out_with = kFarScoresAreHuge,
      .golden_cases = golden_cases,
      // The first has rows enough for the noise test to be sharp; the others have one long side.
      .verify_cases = {"sq=256 skv=384 d=64 dtype=bf16 values=normal:2",
                       "h=2 hk=1 sq=3 skv=2051 d=128 mask=causal_bottom_right values=outliers:3",
                       "sq=4099 skv=5 d=64 dtype=bf16 mask=padding values=normal:5"},
      .bench_cases = attention_bench_cases("attention_bwd"),
      .model_cases = attention_model_cases(),
      .forward = "attention_fwd",
      .signature =
          split_words(fmt::format("q k v o lse dout {} o_scale_inv dout_scale_inv dq_scale dk_scale dv_scale "
                                  "ds_scale qkv_scale_inv dqkv_scale dkv_scale kv_scale_inv sinks slopes",
                                  kOptionalInputs)),
      .measures = attention_measures(),
  };
}

}  // namespace karat
