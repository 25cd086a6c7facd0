// Diagnosis of outputs that are damaged in a known way. tests/mutants does the same for faulty kernels.
#include "reference/check/diagnose.h"

#include "tests/reference/support.h"

namespace karat {
namespace {

using testing::IsEmpty;

Names diagnosis(const Problem& problem, const Tensors& outputs) {
  const Verdict verdict = problem.verdict_on(outputs);
  EXPECT_TRUE(verdict.failed());
  return diagnose(verdict.kind, problem.c, problem.inputs, problem.expected, outputs, problem.model);
}

/// `damage(right, i)` is the value of element i of the case's only output.
Names diagnosis(const std::string& line, const std::function<double(const Tensor&, int64_t)>& damage) {
  const Problem problem(line);
  Tensors outputs = problem.ideal();
  Tensor& output = outputs.begin()->second;
  const Tensor right = output;
  for (int64_t i = 0; i < right.size(); ++i) output.set(i, damage(right, i));
  return diagnosis(problem, outputs);
}

/// Adds noise wherever `is_wrong(i)`.
Names diagnosis_of_noise(const std::string& line, const std::function<bool(int64_t)>& is_wrong) {
  return diagnosis(line, [&](const Tensor& right, int64_t i) {
    return right[i] + (is_wrong(i) ? 1 + Random(1).uniform(i) : 0);
  });
}

/// The kernel computed the case `computed` on the same inputs.
Names diagnosis_of_other(const std::string& line, const std::string& computed) {
  return diagnosis(Problem(line), Problem(computed).ideal());
}

constexpr const char* kGemm = "gemm m=130 n=100 k=40";

TEST(Diagnose, SaysWhereErrorsLie) {
  EXPECT_THAT(diagnosis_of_noise(kGemm, [](int64_t i) { return i / 100 >= 128; }),
              ElementsAre("the errors in d lie in the last 2 of m (128 to 129, past a multiple of 128)"));
  EXPECT_THAT(diagnosis_of_noise(kGemm, [](int64_t i) { return i % 100 >= 96; }),
              ElementsAre("the errors in d lie in the last 4 of n (96 to 99, past a multiple of 32)"));
  EXPECT_THAT(
      diagnosis_of_noise(kGemm, [](int64_t i) { return i / 100 / 64 == 1 && i % 100 / 32 == 2; }),
      ElementsAre("the errors in d lie in one tile of 64 along m (64 to 127) and one tile of 32 along "
                  "n (64 to 95)"));
  EXPECT_THAT(diagnosis_of_noise(kGemm, [](int64_t i) { return i % 100 % 8 == 7; }),
              ElementsAre("the errors in d lie in n % 8 = 7"));
  EXPECT_THAT(
      diagnosis_of_noise("softmax_fwd b=2 h=4 rows=5 cols=6", [](int64_t i) { return i / 30 % 4 == 2; }),
      ElementsAre("the errors in y lie in index 2 of h"));
}

TEST(Diagnose, NamesAGroup) {
  const auto place = [](const std::string& index, int64_t first, int64_t last) {
    return diagnosis_of_noise("grouped_gemm g=3 m=24 n=9 k=4 out_dtype=f32 " + index,
                              [&](int64_t i) { return i / 9 >= first && i / 9 <= last; });
  };
  const std::string ragged = "grouping=ragged group_sizes.data=5,7,12";
  EXPECT_THAT(place(ragged, 5, 11), ElementsAre("the errors in d lie in group 1 of group_sizes (m 5 to 11)"));
  EXPECT_THAT(place(ragged, 5, 10), ElementsAre("the errors in d lie in index 5 to 10 of m"));
  EXPECT_THAT(place("grouping=m_psum align=8 group_ends.data=5,14,24", 8, 13),
              ElementsAre("the errors in d lie in group 1 of group_ends (m 8 to 13)"));
  EXPECT_THAT(place("align=8 group_ids.data=1,1,1,1,1,1,1,1,2,2,2,-1,-1,-1,-1,-1,0,0,0,0,0,0,0,0", 8, 10),
              ElementsAre("the errors in d lie in group 2 of group_ids (m 8 to 10)"));
  EXPECT_THAT(diagnosis_of_noise("attention_fwd format=thd b=3 h=8 sq=4 d=2 tq=9 cu_seqlens_q.data=0,2,6,9 "
                                 "cu_seqlens_kv.data=0,1,2,3",
                                 [](int64_t i) { return i / 8 >= 2 && i / 8 < 6; }),
              ElementsAre("the errors in lse lie in group 1 of cu_seqlens_q (tq 2 to 5)"));
}

TEST(Diagnose, NamesAnAllowanceOnlyIfTheCaseAsFoundPassesWithIt) {
  const std::string allowance = "passes with --allow tf32";
  EXPECT_THAT(merge_diagnoses({allowance}, {"d is zero"}), ElementsAre("before shrinking, d is zero"));
  EXPECT_THAT(merge_diagnoses({allowance}, {allowance}), ElementsAre(allowance));
}

TEST(Diagnose, FindsAFactor) {
  EXPECT_THAT(diagnosis("gemm m=9 n=7 k=40 dtype=bf16", [](const Tensor& d, int64_t i) { return -d[i] / 2; }),
              ElementsAre("d is -0.5 times the expected result"));
  EXPECT_THAT(diagnosis("softmax_bwd rows=4 cols=9 scale=0.125",
                        [](const Tensor& dx, int64_t i) { return 8 * dx[i]; }),
              ElementsAre("dx is 8 (1 / scale) times the expected result"));
  EXPECT_THAT(diagnosis(kGemm, [](const Tensor& d, int64_t i) { return d[i] * (i / 100 == 5 ? 2 : 1); }),
              ElementsAre("the errors in d lie in index 5 of m",
                          "where it is wrong, d is 2 times the expected result"));
}

TEST(Diagnose, FindsARearrangedResult) {
  EXPECT_THAT(diagnosis(kGemm, [](const Tensor& d, int64_t i) { return d[i % 130 * 100 + i / 130]; }),
              ElementsAre("d matches the result transposed, with m and n swapped"));
  EXPECT_THAT(diagnosis(kGemm, [](const Tensor& d, int64_t i) { return d[(i + 800) % d.size()]; }),
              ElementsAre("d matches the result shifted along m: index i holds what belongs at i + 8"));
}

TEST(Diagnose, FindsWhatWasComputedInstead) {
  // With k as the outer axis of both operands, a smaller k gives the same leading terms.
  EXPECT_THAT(diagnosis_of_other("gemm m=9 n=7 k=77 layout=tn", "gemm m=9 n=7 k=64 layout=tn"),
              ElementsAre("d matches the result with the last 13 of k left out"));
  EXPECT_THAT(diagnosis_of_other("gemm m=1 n=1 k=65", "gemm m=1 n=1 k=64"),
              ElementsAre("d matches the result with the last 1 of k left out"));
  EXPECT_THAT(diagnosis_of_other("gemm m=9 n=7 k=8 accumulate=true", "gemm m=9 n=7 k=8"),
              ElementsAre("d matches the result with accumulate=false"));
  EXPECT_THAT(diagnosis_of_other("softmax_fwd rows=6 cols=7 mask=causal_bottom_right",
                                 "softmax_fwd rows=6 cols=7 mask=causal"),
              ElementsAre("y matches the result with mask=causal"));
  EXPECT_THAT(diagnosis_of_other("add n=3 a.data=1,2,3 b.data=1,1,1", "add n=3 a.data=0,0,0 b.data=0,0,0"),
              ElementsAre("every wrong element of y is zero"));

  const Problem problem("layernorm_fwd rows=3 cols=8");
  Tensors without_beta = problem.inputs;
  without_beta["beta"] = Tensor(DType::f32, {8});
  EXPECT_THAT(diagnosis(problem, ideal_outputs(compute_expected(problem.c, without_beta))),
              ElementsAre("y matches the result with beta taken as zero"));
}

TEST(Diagnose, FindsTruncation) {
  const Problem problem("gemm m=16 n=16 k=8 dtype=bf16");
  Tensors outputs = problem.ideal();
  for (int64_t i = 0; i < 256; ++i)
    outputs["d"].set_code(i, encode(DType::f32, problem.expected.at("d").value[i]) >> 16);
  EXPECT_THAT(diagnosis(problem, outputs),
              testing::Contains("d matches the result truncated toward zero, not rounded to nearest"));
}

TEST(Diagnose, SaysNothingOfScatteredNoise) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Random random(seed);
    const int64_t size = (1 + random.below(0, 40)) * 12;
    const std::string line =
        fmt::format("gemm m={} n=12 k=20 dtype={} values={}:{}", size / 12, seed % 2 == 0 ? "f32" : "bf16",
                    seed % 3 == 0 ? "integers" : "normal", seed);
    const int64_t one_in = int64_t{1} << random.below(1, 7);
    const auto is_wrong = [&](int64_t i) {
      return i == random.below(2, size) || random.below(3 + i, one_in) == 0;
    };
    EXPECT_THAT(diagnosis_of_noise(line, is_wrong), testing::Each(testing::StartsWith("passes with --allow")))
        << line;
  }
}

TEST(Diagnose, NeedsAGuessToFitEveryElement) {
  EXPECT_THAT(diagnosis(kGemm, [](const Tensor& d, int64_t i) { return d[i] * (i == 777 ? 3 : 2); }),
              IsEmpty());
  EXPECT_THAT(diagnosis("gemm m=1 n=1 k=8", [](const Tensor& d, int64_t i) { return 2 * d[i]; }), IsEmpty());
}

}  // namespace
}  // namespace karat
