// The scaled, grouped and batched products: what they mean, what their bounds admit, and what they reject.
#include "reference/check/state_map.h"
#include "reference/core/filter.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

/// Hopper's FP8 tensor core as published: the total and 32 products are aligned to the largest of them and
/// cut to 13 fraction bits.
double tensor_core_step(double total, std::vector<double> terms) {
  terms.push_back(total);
  double largest = 0;
  for (const double term : terms) largest = std::max(largest, std::abs(term));
  const auto cut = [](double x, double beside) {
    if (!std::isfinite(beside) || beside == 0) return x;
    const double step = power_of_two(exponent_of(beside) - 13);
    return std::trunc(x / step) * step;
  };
  double sum = 0;
  for (const double term : terms) sum += cut(term, largest);
  return cut(sum, sum);
}

/// scaled_gemm in the `nt` layout, with `run` terms summed in the tensor core before they are scaled.
Tensors fp8_kernel(const Problem& problem, int64_t run) {
  const Case& c = problem.c;
  const int64_t n = c["n"];
  const int64_t k = c["k"];
  const Tensor& a = problem.inputs.at("a");
  const Tensor& b = problem.inputs.at("b");
  const auto scale = [&](const char* name, int64_t block_rows, int64_t block_k, int64_t i, int64_t p) {
    const Tensor& scales = problem.inputs.at(name);
    return static_cast<float>(
        scales[(block_rows > 0 ? i / block_rows : 0) * scales.shape()[1] + (block_k > 0 ? p / block_k : 0)]);
  };
  Tensor d(c.dtype("out_dtype"), {c["m"], n});
  for (int64_t at = 0; at < d.size(); ++at) {
    float total = 0;
    for (int64_t first = 0; first < k; first += run) {
      double partial = 0;
      for (int64_t step = first; step < std::min(first + run, k); step += 32) {
        std::vector<double> terms;
        for (int64_t p = step; p < std::min(step + 32, k); ++p)
          terms.push_back(a[at / n * k + p] * b[at % n * k + p]);
        partial = tensor_core_step(partial, terms);
      }
      total += scale("a_scale", c["a_block_m"], c["a_block_k"], at / n, first) *
               scale("b_scale", c["b_block_n"], c["b_block_k"], at % n, first) * static_cast<float>(partial);
    }
    d.set(at, total);
  }
  return {{"d", d}};
}

/// The verdict on a kernel that is right for the inputs after `change`.
Verdict verdict_after(const std::string& line, const std::function<void(Tensors&)>& change) {
  const Problem problem(line);
  Tensors inputs = problem.inputs;
  change(inputs);
  return problem.verdict_on(ideal_outputs(compute_expected(problem.c, inputs)));
}

void replace(Tensor& tensor, const std::function<double(const Tensor&, int64_t)>& value_at) {
  const Tensor before = tensor;
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, value_at(before, i));
}

std::string states_of(const Expectation& expected) {
  const StateMap states(expected);
  std::string letters;
  for (int64_t i = 0; i < count_elements(expected.shape); ++i) letters += "x?_w"[static_cast<int>(states[i])];
  return letters;
}

TEST(ScaledProduct, AdmitsHoppersAccumulatorInEveryValueClass) {
  for (const char* words : {"k=260 out_dtype=f32", "k=40 a_dtype=e5m2 b_block_n=1 out_dtype=f16",
                            "k=130 a_dtype=e2m1 b_dtype=e5m2 scale_dtype=e8m0"}) {
    for (const std::string& name : common_value_classes()) {
      for (int seed = 0; seed < 4; ++seed) {
        const Problem problem(fmt::format("scaled_gemm m=9 n=3 {} values={}:{}", words, name, seed));
        EXPECT_TRUE(passes(problem.verdict_on(fp8_kernel(problem, 128)))) << problem.c.line();
      }
    }
  }
}

TEST(ScaledProduct, ANaNUnderAScaleOfZeroNeedNotBeRead) {
  const auto state = [](const std::string& scale) {
    return Problem("scaled_gemm m=1 n=1 k=2 a.data=nan,1 b.data=1,1 a_scale.data=" + scale)
        .expected.at("d")
        .state[0];
  };
  EXPECT_EQ(state("0"), State::unspecified);
  EXPECT_EQ(state("2"), State::checked);
}

TEST(ScaledProduct, RejectsFastAccumulationUnlessItIsAllowed) {
  for (const char* words : {"m=32 n=1 k=16384 values=normal", "m=1 n=2 k=8192 values=positive"}) {
    const Problem problem(
        fmt::format("scaled_gemm a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0 out_dtype=f32 {}", words));
    EXPECT_TRUE(passes(problem.verdict_on(fp8_kernel(problem, 128)))) << words;
    const Tensors fast = fp8_kernel(problem, problem.c["k"]);
    EXPECT_TRUE(problem.verdict_on(fast).failed()) << words;
    EXPECT_THAT(suggest_allowance(problem.c, problem.inputs, fast, problem.model).value_or(""),
                testing::StartsWith("passes with --allow fp8_fast_accum"));
  }
}

TEST(ScaledProduct, FindsOneDroppedTermAtAnyDepthOfAnIntegerSum) {
  const Verdict verdict =
      verdict_after("scaled_gemm m=1 n=8 k=65537 out_dtype=f32 values=integers:1",
                    [](Tensors& inputs) { inputs.at("a").set(65536, inputs.at("a")[65536] + 1); });
  EXPECT_THAT(verdict.message, HasSubstr("expected exactly"));
}

TEST(ScaledProduct, RejectsMisreadScalesAndCodes) {
  const char* line = "scaled_gemm m=32 n=130 k=300 b_dtype=e2m1";
  const auto changing = [&](const char* name, const std::function<double(const Tensor&, int64_t)>& value_at) {
    return verdict_after(line, [&](Tensors& inputs) { replace(inputs.at(name), value_at); });
  };
  EXPECT_TRUE(passes(changing("a", [](const Tensor& a, int64_t i) { return a[i]; })));
  // The partial block along k, and the one along n, take the scale before theirs.
  EXPECT_TRUE(
      changing("a_scale", [](const Tensor& s, int64_t i) { return s[i % 3 == 2 ? i - 1 : i]; }).failed());
  EXPECT_TRUE(changing("b_scale", [](const Tensor& s, int64_t i) { return s[i % 3]; }).failed());
  // Scales cut to their exponent; the two codes of a byte swapped.
  EXPECT_TRUE(changing("a_scale", [](const Tensor& s, int64_t i) {
                return power_of_two(exponent_of(s[i]));
              }).failed());
  EXPECT_TRUE(changing("b", [](const Tensor& b, int64_t i) { return b[i ^ 1]; }).failed());
}

TEST(ScaledProduct, LeavesTheGapOfEachHeadUntouched) {
  const Problem problem(
      "scaled_gemm m=1 n=6 k=1 head_left=2 head_mid=2 head_right=1 a.data=1 b.data=1,2,3,4,5,6 "
      "a_scale.data=1 "
      "b_scale.data=2");
  EXPECT_EQ(states_of(problem.expected.at("d")), "xx__xxx__x");
  EXPECT_THAT(problem.ideal("d"), ElementsAre(2, 4, 0, 0, 6, 8, 10, 0, 0, 12));
}

TEST(GroupedProduct, EachGroupingAssignsItsOwnRows) {
  const std::vector<std::tuple<const char*, const char*, std::vector<double>>> table = {
      {"m=6 align=2 group_ids.data=2,-1,-1,-1,0,0", "x???xx", {7, 0, 0, 0, 3, 3}},
      {"m=6 align=2 grouping=m_psum group_ends.data=1,2,5", "x?xxx?", {3, 0, 7, 7, 7, 0}},
      {"m=6 grouping=ragged group_sizes.data=1,2,2", "xxxxx?", {3, 5, 5, 7, 7, 0}},
      {"m=2 grouping=m_masked group_sizes.data=1,0,2", "x???xx", {3, 0, 0, 0, 7, 7}}};
  for (const auto& [words, states, results] : table) {
    const std::string line = fmt::format("grouped_gemm g=3 n=1 k=1 {} b.data=3,5,7", words);
    const Problem problem(line + " a.data=1,1,1,1,1,1");
    EXPECT_EQ(states_of(problem.expected.at("d")), states) << words;
    EXPECT_EQ(problem.ideal("d"), results) << words;
    std::string spoiled;
    for (const double x : values_in(Problem(line).inputs.at("a"))) spoiled += std::isnan(x) ? '?' : 'x';
    EXPECT_EQ(spoiled, states) << "NaN belongs in the rows of no group: " << words;
  }
}

TEST(GroupedProduct, BlocksRestartAtEachGroupAlongK) {
  const Problem problem(
      "scaled_grouped_gemm g=3 m=1 n=1 k=5 grouping=k_contiguous a_block_k=2 b_block_k=0 "
      "group_sizes.data=3,0,2 "
      "a.data=1,1,1,1,1 b.data=1,1,1,1,1 a_scale.data=1,10,100,nan b_scale.data=1,2,nan");
  EXPECT_THAT(problem.ideal("d"), ElementsAre(12, 0, 400));
  Tensors outputs = problem.ideal();
  outputs.at("d").set(1, 0x1p-100);
  EXPECT_THAT(problem.verdict_on(outputs).message, HasSubstr("expected exactly 0"));
}

TEST(GroupedProduct, RejectsMisplacedGroups) {
  // One id read per 128 rows, where `align` allows more.
  EXPECT_TRUE(verdict_after("grouped_gemm g=4 m=200 n=8 k=16 align=16 group_ids.values=balanced",
                            [](Tensors& inputs) {
                              replace(inputs.at("group_ids"),
                                      [](const Tensor& ids, int64_t i) { return ids[i / 128 * 128]; });
                            })
                  .failed());
  // A border that is off by one term.
  EXPECT_TRUE(
      verdict_after("scaled_grouped_gemm g=2 m=4 n=4 k=4000 grouping=k_contiguous group_sizes.data=2001,1999 "
                    "values=integers",
                    [](Tensors& inputs) { inputs.at("group_sizes") = tensor_of(DType::i32, {2000, 2000}); })
          .failed());
}

TEST(GroupedProduct, NamesTheRuleThatAnIndexInputBreaks) {
  const std::vector<std::pair<const char*, const char*>> table = {
      {"group_ids.data=0,0,0,2", "from -1 to 1, got group_ids[3] = 2"},
      {"align=2 group_ids.data=0,0,-1,1", "one id and then only -1, got group_ids[3] = 1 after -1"},
      {"grouping=m_psum align=2 group_ends.data=1,1", "its start, 2 here, and m=4, got group_ends[1] = 1"},
      {"grouping=m_masked group_sizes.data=5,0", "from 0 to m=4, got group_sizes[0] = 5"},
      {"grouping=ragged group_sizes.data=3,2", "at most m=4, got 5"},
      {"grouping=k_contiguous group_sizes.data=3,2", "sum to k=6, got 5"},
      {"grouping=k_contiguous a_kb=1 group_sizes.data=3,3",
       "a_kb must be at least 2 for these groups, got 1"},
      {"grouping=k_contiguous layout=nn", "layout must be nt or tn here, got nn"},
      {"accumulate=true", "applies only with grouping=k_contiguous"}};
  for (const auto& [words, message] : table) {
    const std::string line = fmt::format("scaled_grouped_gemm g=2 m=4 n=1 k=6 {}", words);
    EXPECT_THAT(error_of([&] { make_inputs(parse_case(line)); }), HasSubstr(message));
  }
}

TEST(GroupedProduct, FiltersTellTheAttributeAlignFromBytes) {
  const Case c = parse_case("grouped_gemm m=8 n=8 k=8 align=64");
  for (const char* where : {"align=16", "attr.align=64", "align%32=0", "align=64,128", "align<128"})
    EXPECT_TRUE(Filter::parse(where).admits(c)) << where;
  for (const char* where : {"align=64", "attr.align=16", "align%128=0", "align=default"})
    EXPECT_FALSE(Filter::parse(where).admits(c)) << where;
  EXPECT_THAT(error_of([] { Filter::parse("align>=16").check_keys({&find_op("gemm")}); }),
              HasSubstr("bytes are written as align=16; got 'align>=16'"));
}

TEST(Einsum, ReadsBothSpellingsOfAnExpression) {
  EXPECT_EQ(parse_case("einsum m=1 n=1 k=1 expr=bhd,bhr->hdr"),
            parse_case("einsum m=1 n=1 k=1 expr=bhd_bhr_hdr"));
  EXPECT_THAT(error_of([] { parse_case("einsum m=1 n=1 k=1 expr=ik,jk->ij"); }),
              HasSubstr("expr cannot be 'ik,jk->ij'"));
}

TEST(PrenormProduct, DealsRunsOf64ToTheFirstSplits) {
  Problem problem("hc_prenorm_gemm m=1 n=1 k=260 num_splits=3");
  for (const char* name : {"a", "b"})
    replace(problem.inputs.at(name), [](const Tensor&, int64_t) { return 2; });
  problem.expected = compute_expected(problem.c, problem.inputs);
  EXPECT_THAT(problem.ideal("d"), ElementsAre(4 * 128, 4 * 128, 4 * 4));
  EXPECT_EQ(problem.ideal("sqr_sum"), problem.ideal("d"));
}

TEST(PrenormProduct, RejectsWeightsCutToBf16) {
  EXPECT_TRUE(verdict_after("hc_prenorm_gemm m=16 n=24 k=512", [](Tensors& inputs) {
                replace(inputs.at("b"),
                        [](const Tensor& b, int64_t i) { return round_to(DType::bf16, b[i]); });
              }).failed());
}

TEST(ProductSampling, AgreesWithTheWholeOnValuesAndStates) {
  for (const char* line :
       {"grouped_gemm g=3 m=400 n=90 k=8 align=64 values=normal:2",
        "scaled_grouped_gemm g=3 m=150 n=90 k=8 grouping=m_masked group_sizes.data=70,0,149",
        "grouped_gemm g=2 m=100 n=90 k=16 grouping=k_contiguous layout=nt accumulate=true",
        "scaled_gemm m=200 n=120 k=8 head_left=40 head_mid=9 head_right=20",
        "scaled_einsum g=3 m=100 n=90 k=8", "hc_prenorm_gemm m=300 n=60 k=65 num_splits=2"}) {
    const Problem whole(line);
    const Problem sampled(line, {.sampling_threshold = 4000});
    const Expectation& all = whole.expected.at("d");
    const Expectation& sample = sampled.expected.at("d");
    EXPECT_LT(sample.size(), all.size() / 3) << line;
    EXPECT_TRUE(states_of(sample) == states_of(all)) << line;
    for (int64_t i = 0; i < sample.size(); ++i) {
      ASSERT_NEAR(sample.value[i], all.value[sample.position(i)], 1e-12) << line;
      ASSERT_NEAR(sample.bound[i], all.bound[sample.position(i)], 1e-12) << line;
    }
    Tensors outputs = whole.ideal();
    for (int64_t i = 0; i < all.size(); ++i) {
      if (all.state[i] != State::checked) outputs.at("d").set(i, kNaN);
    }
    EXPECT_TRUE(passes(sampled.verdict_on(outputs))) << line;
  }
}

TEST(ProductSampling, KeepsBothColumnsOfAGateAndWholeTokensOfALayer) {
  for (const char* line :
       {"gemm m=200 n=180 k=8 kind=swiglu", "gemm m=200 n=180 k=8 kind=reglu gate_layout=act_last",
        "gemm m=200 n=180 k=8 kind=geglu gate_layout=interleaved bias.present=true",
        "gemm m=200 n=90 k=8 kind=swiglu epilogue=dact gate_layout=interleaved",
        "gemm m=200 n=90 k=8 kind=geglu epilogue=dact gate_layout=act_last",
        "fused_moe t=200 k=2 e=3 n=8 f=4"}) {
    const Problem whole(line);
    const Problem sampled(line, {.sampling_threshold = 4000});
    const Expectation& all = whole.expected.begin()->second;
    const Expectation& sample = sampled.expected.begin()->second;
    EXPECT_LT(sample.size(), all.size() / 3) << line;
    for (int64_t i = 0; i < sample.size(); ++i)
      ASSERT_NEAR(sample.value[i], all.value[sample.position(i)], 1e-9) << line;
    EXPECT_TRUE(passes(sampled.verdict_on(whole.ideal()))) << line;
  }
}

TEST(ProductSampling, ProjectionsFollowAlphaBetaAndTheBias) {
  const char* line = "gemm m=200 n=180 k=8 accumulate=true alpha=-1.7 beta=0.5 bias.present=true";
  const Problem sampled(line, {.sampling_threshold = 4000});
  const Indices& rows = sampled.expected.at("d").sampled_rows;
  Tensors outputs = Problem(line).ideal();
  EXPECT_TRUE(passes(sampled.verdict_on(outputs)));
  int64_t row = 0;
  while (std::ranges::binary_search(rows, row)) ++row;
  outputs.at("d").set(row * 180, outputs.at("d")[row * 180] + 0.01);
  EXPECT_FALSE(passes(sampled.verdict_on(outputs)));
}

}  // namespace
}  // namespace karat
