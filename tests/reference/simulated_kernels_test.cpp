// The pass rule against kernels written here in f32: correct ones, ones that need an allowance, and faulty
// ones.
#include <omp.h>

#include "tests/reference/support.h"

namespace karat {
namespace {

using enum DType;
using Step = float (*)(float);
using Kernel = std::function<Tensors(const Problem&)>;

float unchanged(float x) { return x; }
float flushed(float x) { return is_f32_subnormal(x) ? std::copysign(0.0F, x) : x; }
template <DType Narrow>
float rounded(float x) {
  return static_cast<float>(round_to(Narrow, x));
}
template <int LowBits>
float truncated(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) >> LowBits << LowBits);
}

std::vector<float> floats(const Tensor& tensor, Step load = unchanged) {
  std::vector<float> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = load(static_cast<float>(tensor[i]));
  return values;
}

/// The `nt` layout.
struct Gemm {
  Step load = unchanged;
  int64_t dropped_terms = 0;
  int64_t slices = 1;
  Step after_slice = unchanged;  ///< applied to each slice's sum, and to the running total
  Step before_store = unchanged;

  Tensors operator()(const Problem& problem) const {
    const int64_t n = problem.c["n"];
    const int64_t k = problem.c["k"];
    const std::vector<float> a = floats(problem.inputs.at("a"), load);
    const std::vector<float> b = floats(problem.inputs.at("b"), load);
    Tensor d(problem.c.dtype("out_dtype"), {problem.c["m"], n});
    for (int64_t i = 0; i < d.size(); ++i) {
      const float total = dot(a.data() + i / n * k, b.data() + i % n * k, k - dropped_terms);
      const auto addend = static_cast<float>(problem.c.flag("accumulate") ? problem.inputs.at("c")[i] : 0);
      d.set(i, before_store(total + addend));
    }
    return {{"d", d}};
  }

  [[nodiscard]] float dot(const float* a, const float* b, int64_t terms) const {
    float total = 0;
    for (int64_t slice = 0; slice < slices; ++slice) {
      float sum = 0;
      const int64_t end = terms * (slice + 1) / slices;
      for (int64_t p = terms * slice / slices; p < end; ++p) sum += a[p] * b[p];
      total = after_slice(total + after_slice(sum));
    }
    return total;
  }
};

/// An online softmax over the last axis, without a mask.
struct Softmax {
  Step step = unchanged;  ///< applied to the result of each step of the formula
  int64_t left_out_of_sum = 0;

  Tensors operator()(const Problem& problem) const {
    const int64_t cols = problem.c["cols"];
    std::vector<float> z = floats(problem.inputs.at("x"));
    for (float& score : z) score = step(score * static_cast<float>(problem.c.real("scale")));
    Tensor y(problem.c.dtype("dtype"), problem.inputs.at("x").shape());
    for (int64_t start = 0; start < y.size(); start += cols) {
      float max = std::numeric_limits<float>::lowest();
      float sum = 0;
      for (int64_t i = start; i < start + cols - left_out_of_sum; ++i) {
        const float new_max = std::max(max, z[i]);
        sum = sum * std::exp(max - new_max) + step(std::exp(step(z[i] - new_max)));
        max = new_max;
      }
      for (int64_t i = start; i < start + cols; ++i)
        y.set(i, step(step(std::exp(step(z[i] - max))) / step(sum)));
    }
    return {{"y", y}};
  }
};

/// y = operation(first, second) on hardware that flushes; `second` may be a scalar.
Kernel flushing(const char* first, const char* second, float (*operation)(float, float)) {
  return [=](const Problem& problem) {
    const std::vector<float> left = floats(problem.inputs.at(first), flushed);
    const std::vector<float> right = floats(problem.inputs.at(second), flushed);
    const Expectation& form = problem.expected.at("y");
    Tensor y(form.dtype, form.shape);
    for (int64_t i = 0; i < y.size(); ++i)
      y.set(i, flushed(operation(left[i], right[i % right.size()])), form.overflow);
    return Tensors{{"y", y}};
  };
}

Verdict run(const Kernel& kernel, const std::string& line, const Model& model = {}) {
  const Problem problem(line, model);
  return problem.verdict_on(kernel(problem));
}

void expect_passes_every_class(const Kernel& kernel, const std::string& line, const char* allowances = "") {
  for (const std::string& name : common_value_classes()) {
    for (int seed = 0; seed < 16; ++seed) {
      const std::string whole = fmt::format("{} values={}:{}", line, name, seed);
      EXPECT_TRUE(passes(run(kernel, whole, allowing(allowances)))) << whole;
    }
  }
}

void expect_needs(const char* allowance, const Kernel& kernel, const std::string& line) {
  const Problem problem(line);
  const Tensors outputs = kernel(problem);
  EXPECT_TRUE(problem.verdict_on(outputs).failed()) << line;
  EXPECT_TRUE(passes(run(kernel, line, allowing(allowance)))) << line;
  EXPECT_THAT(suggest_allowance(problem.c, problem.inputs, outputs, problem.model).value_or(""),
              testing::StartsWith(fmt::format("passes with --allow {}:", allowance)));
}

TEST(CorrectKernel, GemmPassesEveryValueClass) {
  for (const char* words :
       {"k=1", "k=70 accumulate=true", "k=33 dtype=tf32", "k=300 dtype=bf16",
        "k=40 dtype=f16 accumulate=true", "k=9 dtype=bf16 out_dtype=f16", "k=200 dtype=f16 out_dtype=f32"}) {
    expect_passes_every_class(Gemm{}, std::string("gemm m=33 n=5 ") + words);
  }
}

TEST(CorrectKernel, SoftmaxPassesEveryValueClass) {
  for (const char* words : {"cols=1", "cols=3 scale=3", "cols=500 scale=0.08838835",
                            "cols=77 dtype=f16 scale=-1.5", "cols=130 dtype=bf16"}) {
    expect_passes_every_class(Softmax{}, std::string("softmax_fwd rows=6 ") + words);
  }
}

TEST(Allowance, Tf32) {
  for (const Step load : {truncated<13>, rounded<tf32>}) {
    expect_needs("tf32", Gemm{.load = load}, "gemm m=64 n=16 k=64");
    expect_passes_every_class(Gemm{.load = load}, "gemm m=33 n=5 k=9", "tf32");
  }
}

TEST(Allowance, ExtremeOperandsMayBecomeInfiniteOrZero) {
  EXPECT_TRUE(passes(run(Gemm{.load = rounded<tf32>}, "gemm m=1 n=1 k=1 a.data=3.4028234e38 b.data=0.25",
                         allowing("tf32"))));
  const char* line = "gemm m=1 n=1 k=1 a.data=inf b.data=1e-45";
  EXPECT_TRUE(passes(run(Gemm{.load = truncated<13>}, line, allowing("tf32"))));
  EXPECT_TRUE(passes(run(Gemm{.load = flushed}, line, allowing("flush_subnormals"))));
  EXPECT_TRUE(run(Gemm{.load = flushed}, line).failed());
}

TEST(Allowance, NarrowPartialSums) {
  const Gemm split{.slices = 4, .after_slice = rounded<bf16>};
  expect_needs("narrow_partial_sums", split, "gemm m=64 n=16 k=256 dtype=bf16");
  expect_passes_every_class(split, "gemm m=33 n=5 k=64 dtype=bf16", "narrow_partial_sums");
  expect_passes_every_class(Gemm{.slices = 16, .after_slice = rounded<f16>}, "gemm m=33 n=2 k=256 dtype=f16",
                            "narrow_partial_sums");
}

TEST(Allowance, NarrowIntermediates) {
  const Gemm unfused{.after_slice = rounded<bf16>};
  expect_needs("narrow_intermediates", unfused, "gemm m=64 n=16 k=32 dtype=bf16 accumulate=true");
  expect_passes_every_class(unfused, "gemm m=33 n=5 k=32 dtype=bf16 accumulate=true", "narrow_intermediates");
  expect_needs("narrow_intermediates", Softmax{.step = rounded<bf16>},
               "softmax_fwd rows=4 cols=100 dtype=bf16");
  expect_passes_every_class(Softmax{.step = rounded<bf16>}, "softmax_fwd rows=6 cols=77 dtype=bf16 scale=0.3",
                            "narrow_intermediates");
  expect_passes_every_class(Softmax{.step = rounded<f16>}, "softmax_fwd rows=6 cols=77 dtype=f16 scale=3",
                            "narrow_intermediates");
}

TEST(Allowance, FlushSubnormals) {
  const auto times = [](float a, float b) { return a * b; };
  const std::vector<std::tuple<Kernel, std::string, const char*>> table = {
      {flushing("a", "b", [](float a, float b) { return a + b; }), "add n=200", " values=tiny"},
      {flushing("x", "scale", times), "quantize rows=2 cols=100", " values=tiny"},
      {flushing("x", "scale_inv", times), "dequantize rows=2 cols=100", " values=tiny"},
      {Softmax{.step = flushed}, "softmax_fwd rows=1 cols=2", " x.data=0,-90"},
      {Gemm{.load = flushed, .before_store = flushed}, "gemm m=8 n=8 k=8", " a.values=tiny b.values=tiny"}};
  for (const auto& [kernel, line, subnormal_values] : table) {
    expect_needs("flush_subnormals", kernel, line + subnormal_values);
    expect_passes_every_class(kernel, line, "flush_subnormals");
    expect_passes_every_class(kernel, line, "fast_math");
  }
}

TEST(Allowance, FastMath) {
  const auto off_by = [](const char* name, uint64_t ulps) {
    return [=](const Problem& problem) {
      Tensors outputs = problem.ideal();
      outputs.at(name).set_code(0, outputs.at(name).code(0) + ulps);
      return outputs;
    };
  };
  expect_needs("fast_math", off_by("scale_inv", 2), "quantize rows=2 cols=8 scale.data=3");
  expect_needs("fast_math", off_by("y", 32), "softmax_fwd rows=1 cols=1 x.data=0");
}

constexpr const char* kDeepProduct = "gemm m=256 n=8 k=4096 dtype=bf16 values=normal:1";

TEST(PlantedFault, NoneInADeepProduct) {
  const Verdict verdict = run(Gemm{}, kDeepProduct);
  EXPECT_TRUE(passes(verdict));
  EXPECT_LT(verdict.noise_use, 0.5);
}

TEST(PlantedFault, DroppedTerm) {
  const Verdict verdict = run(Gemm{.dropped_terms = 1}, kDeepProduct);
  EXPECT_TRUE(verdict.failed());
  EXPECT_EQ(verdict.kind, FailureKind::wrong_value);
}

TEST(PlantedFault, DroppedTermAtAnyDepthOfAnIntegerSum) {
  const Problem problem("gemm m=4 n=4 k=65537 dtype=bf16 out_dtype=f32 values=integers:1");
  const Tensors outputs = Gemm{.dropped_terms = 1}(problem);
  EXPECT_THAT(problem.verdict_on(outputs).message, HasSubstr("expected exactly"));
}

TEST(PlantedFault, TruncatedOutputOfAUsersTensors) {
  Problem problem(kDeepProduct);
  problem.c.values.name = kGivenValues;
  EXPECT_TRUE(problem.verdict_on(Gemm{.before_store = truncated<16>}(problem)).failed());
}

TEST(PlantedFault, ASlightBiasIsFoundByNoiseAloneAndOnlyWarnsOnAUsersTensors) {
  Problem problem("gemm m=256 n=8 k=4096 values=normal:1");
  const Tensors outputs = Gemm{.before_store = [](float x) { return x * (1 - 1e-4F); }}(problem);
  const Verdict verdict = problem.verdict_on(outputs);
  EXPECT_TRUE(verdict.kind == FailureKind::imprecise && verdict.noise_only);
  EXPECT_THAT(verdict.message, HasSubstr("bias -"));

  problem.c.values.name = kGivenValues;
  EXPECT_TRUE(passes(problem.verdict_on(outputs)));
  EXPECT_THAT(problem.verdict_on(outputs).message,
              testing::StartsWith("warning: d is within its limits but noisier"));
}

TEST(PlantedFault, Bf16PartialSums) {
  EXPECT_TRUE(run(Gemm{.slices = 4, .after_slice = rounded<bf16>}, kDeepProduct).failed());
}

TEST(PlantedFault, ScaleOffByHalfAPercent) {
  EXPECT_TRUE(run(Gemm{.before_store = [](float x) { return x * 1.005F; }}, kDeepProduct).failed());
}

TEST(PlantedFault, NoAllowanceExcusesAGrossError) {
  const Problem problem("gemm m=8 n=8 k=16 dtype=bf16");
  EXPECT_EQ(suggest_allowance(problem.c, problem.inputs, Gemm{.dropped_terms = 1}(problem), problem.model),
            std::nullopt);
}

TEST(PlantedFault, AllZeroSoftmaxPassesOnlyAPlainTolerance) {
  const char* line = "softmax_fwd rows=4 cols=32768 dtype=bf16";
  const auto zeros = [](const Problem& problem) {
    return Tensors{{"y", Tensor(bf16, problem.inputs.at("x").shape())}};
  };
  EXPECT_THAT(run(zeros, line).message, HasSubstr("131072 of 131072 elements wrong"));
  Model plain;
  plain.tolerances.override_row("bf16:atol=1e-2,rtol=1e-2");
  const Verdict verdict = run(zeros, line, plain);
  EXPECT_TRUE(passes(verdict));
  EXPECT_TRUE(verdict.weak);
}

TEST(PlantedFault, TailLeftOutOfASoftmaxSum) {
  EXPECT_TRUE(run(Softmax{.left_out_of_sum = 64}, "softmax_fwd rows=4 cols=8192 dtype=bf16").failed());
}

constexpr const char* kWideProduct = "gemm m=300 n=200 k=16 dtype=bf16 accumulate=true";
Model sampling() { return {.sampling_threshold = 16 * 400}; }

TEST(Sampling, KeepsEveryEdgeAndAgreesWithTheWhole) {
  const Expectation whole = Problem(kWideProduct).expected.at("d");
  const Expectation sample = Problem(kWideProduct, sampling()).expected.at("d");
  EXPECT_LT(sample.size(), whole.size() / 20);
  EXPECT_THAT(sample.sampled_rows, testing::IsSupersetOf({0, 1, 298, 299}));
  EXPECT_THAT(sample.sampled_cols, testing::IsSupersetOf({0, 1, 198, 199}));
  for (int64_t i = 0; i < sample.size(); ++i) {
    ASSERT_NEAR(sample.value[i], whole.value[sample.position(i)], 1e-12);
    ASSERT_NEAR(sample.bound[i], whole.bound[sample.position(i)], 1e-12);
  }
}

TEST(Sampling, JudgesTheSampleAndScansTheRest) {
  const Problem problem(kWideProduct, sampling());
  const Expectation& sample = problem.expected.at("d");
  const Tensors correct = Gemm{}(problem);
  const auto with = [&](int64_t position, double value) {
    Tensors outputs = correct;
    outputs.at("d").set(position, value);
    return problem.verdict_on(outputs);
  };
  EXPECT_TRUE(passes(problem.verdict_on(correct)));
  EXPECT_TRUE(problem.verdict_on(correct).sampled);
  EXPECT_THAT(with(300 * 200 - 1, 99).message, HasSubstr("sampled elements wrong; d[299,199] = 99"));
  int64_t skipped_row = 0;
  while (sample.sampled_rows[skipped_row] == skipped_row) ++skipped_row;
  for (const double value : {kNaN, -kInfinity}) {
    EXPECT_THAT(with(skipped_row * 200, value).message, HasSubstr("1 of 60000 elements are not finite"));
  }
}

TEST(Sampling, IsNotUsedWhereResultsMayBeNonFinite) {
  EXPECT_FALSE(
      Problem("gemm m=300 n=200 k=16 a.values=codes:30000", sampling()).expected.at("d").is_sampled());
}

TEST(Reference, DoesNotDependOnTheThreadCount) {
  const int threads = omp_get_max_threads();
  for (const auto& [line, name] :
       {std::pair("gemm m=300 n=300 k=300", "d"), std::pair("softmax_fwd rows=300 cols=1000", "y")}) {
    omp_set_num_threads(1);
    const Expectation serial = Problem(line).expected.at(name);
    omp_set_num_threads(3);
    const Expectation parallel = Problem(line).expected.at(name);
    EXPECT_TRUE(serial.value == parallel.value && serial.bound == parallel.bound) << line;
  }
  omp_set_num_threads(threads);
}

}  // namespace
}  // namespace karat
