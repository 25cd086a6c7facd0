#include "reference/ops/norm/norm.h"

namespace karat {
namespace {

/// Even the cube of rsigma then stays within f32.
constexpr int kLargestExponent = 30;
/// From about 2^16, the error that an f32 mean may have exceeds a unit spread, and any result would pass.
constexpr int kLargestOffsetExponent = 14;

void make_x(Tensor& x, const Making& making) {
  const int huge = making.values.name == "offset" ? kLargestOffsetExponent : kLargestExponent;
  fill_norm_rows(x, making, {.tiny_exponent = -kLargestExponent, .huge_exponent = huge});
}

std::vector<NamedCase> with_extreme_shapes(std::vector<NamedCase> cases) {
  cases.push_back({"Rows of a million elements", "rows=5 cols=1048583 values=outliers:0"});
  cases.push_back({"Millions of short rows", "rows=3000001 cols=6 dtype=bf16 values=structured:1"});
  return cases;
}

}  // namespace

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

void fill_norm_rows(Tensor& matrix, const Making& making, const Magnitudes& magnitudes) {
  fill_from_class(matrix, making, magnitudes);
  if (making.values.name != "special") return;
  const int64_t cols = matrix.shape()[1];
  parallel_for(matrix.size(), [&](int64_t i) {
    if ((i / cols + making.values.seed) % 2 == 0) matrix.set(i, making.random.normal(i));
  });
}

TensorSpec norm_x(const Case& c) {
  TensorSpec x = input("x", c.dtype("dtype"), {c["rows"], c["cols"]});
  x.make = make_x;
  return x;
}

TensorSpec norm_weight(const Case& c, std::string name) {
  TensorSpec weight = input(std::move(name), c.dtype("weight_dtype"), {c["cols"]});
  // One infinite weight spoils every row's gradient, and the amax of an FP8 output.
  weight.make = [](Tensor& tensor, const Making& making) {
    Making finite = making;
    if (making.values.name == "special") finite.values.name = "outliers";
    fill_from_class(tensor, finite, {.tiny_exponent = -10, .huge_exponent = 6});
  };
  return weight;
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

std::vector<Estimate> norm_gains(const Case& c, const Tensor& gamma, const NormRounding& rounding) {
  const bool adds_one = c.flag("zero_centered_gamma");
  const bool is_rounded = c.flag("round_gamma");
  std::vector<Estimate> gains(gamma.size());
  for (int64_t j = 0; j < gamma.size(); ++j) {
    // A kernel may also multiply by 1 and by gamma, and add the products.
    gains[j] =
        adds_one ? Estimate{1 + gamma[j], rounding.step * (1 + std::abs(gamma[j]))} : Estimate{gamma[j]};
    if (is_rounded) gains[j] = {round_to(gamma.dtype(), gains[j].value)};
  }
  return gains;
}

RowMoments::RowMoments(const Tensor& x, int64_t row) {
  const int64_t cols = x.shape()[1];
  for (int64_t i = row * cols; i < (row + 1) * cols; ++i) {
    mean += x[i];
    mean_magnitude += std::abs(x[i]);
    mean_square += x[i] * x[i];
  }
  const auto count = static_cast<double>(cols);
  mean /= count;
  mean_magnitude /= count;
  mean_square /= count;
  for (int64_t i = row * cols; i < (row + 1) * cols; ++i) variance += (x[i] - mean) * (x[i] - mean);
  variance /= count;
}

}  // namespace karat
