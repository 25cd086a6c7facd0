// getrf and geqrf: known results, and faults that the residuals and conventions have to catch.
#include "tests/reference/support.h"

namespace karat {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

/// The failure's message once scalar i of the ideal output `name` has become change(its value).
template <class Change>
std::string message_with(const Problem& problem, const std::string& name, int64_t i, const Change& change) {
  Tensors outputs = problem.ideal();
  EXPECT_TRUE(passes(problem.verdict_on(outputs)));
  outputs.at(name).set(i, change(outputs.at(name)[i]));
  return problem.verdict_on(outputs).message;
}

auto becoming(double value) {
  return [=](double /*old*/) { return value; };
}

/// Judges by the op's own check alone.
std::string finding_on(const Problem& problem, const std::map<std::string, std::vector<double>>& values) {
  Tensors outputs = problem.ideal();
  for (const auto& [name, scalars] : values) {
    for (int64_t i = 0; i < std::ssize(scalars); ++i) outputs.at(name).set(i, scalars[i]);
  }
  return problem.c.op->check_outputs(problem.c, problem.inputs, outputs, problem.model).value_or("none");
}

TEST(Getrf, FactorsOneMatrixAlikeInBothLayouts) {
  const Problem by_rows("getrf m=2 n=2 layout=row a.data=1,2,4,4");
  EXPECT_THAT(by_rows.ideal("lu"), ElementsAre(4, 4, 0.25, 1));
  EXPECT_THAT(by_rows.ideal("pivots"), ElementsAre(2, 2));
  EXPECT_THAT(Problem("getrf m=2 n=2 a.data=1,4,2,4").ideal("lu"), ElementsAre(4, 0.25, 4, 1));
}

TEST(Getrf, RunsPastAZeroPivotAndReportsTheFirst) {
  const Problem problem("getrf m=3 n=3 a.data=0,0,0,1,1,2,0,0,0");
  EXPECT_THAT(problem.ideal("info"), ElementsAre(1));
  EXPECT_THAT(problem.ideal("lu"), ElementsAre(0, 0, 0, 1, 2, 0.5, 0, 0, 0));
  EXPECT_THAT(finding_on(problem, {{"info", {3}}}), HasSubstr("info = 3, expected 1"));
  EXPECT_THAT(finding_on(problem, {{"lu", {1e-20}}, {"info", {3}}}), HasSubstr("column 0 of A is zero"));
}

TEST(Getrf, HoldsAKernelToLapacksRankingOfPivots) {
  for (const char* line : {"getrf m=2 n=1 a.data=2,-2", "getrf m=2 n=1 dtype=c64 a.data=3,3,5,0"})
    EXPECT_THAT(message_with(Problem(line), "pivots", 0, becoming(2)), HasSubstr("expected exactly 1"));
}

TEST(Getrf, ModulusPivotsFreesOnlyThePivotsThatTheRankingsDispute) {
  const Model model = allowing("modulus_pivots");
  const Problem disputed("getrf m=2 n=1 dtype=c64 a.data=3,3,5,0", model);
  Tensors by_modulus = disputed.ideal();
  by_modulus.at("pivots").set(0, 2);
  for (int i = 0; const double scalar : {5.0, 0.0, 0.6, 0.6}) by_modulus.at("lu").set(i++, scalar);
  EXPECT_TRUE(passes(disputed.verdict_on(by_modulus)));
  EXPECT_THAT(
      message_with(Problem("getrf m=2 n=1 dtype=c64 a.data=4,4,5,0", model), "pivots", 0, becoming(2)),
      HasSubstr("expected exactly 1"));
}

TEST(Getrf, RejectsAValidFactorizationWithoutPivoting) {
  const Problem problem("getrf m=2 n=2 layout=row a.data=1,2,4,4");
  EXPECT_THAT(finding_on(problem, {{"lu", {1, 2, 4, -4}}, {"pivots", {1, 2}}}), HasSubstr("|L(1,0)| = 4"));
}

TEST(Getrf, KeepsPivotsInRangeBesideANaN) {
  Problem problem("getrf m=2 n=2");
  problem.inputs.at("a").set(0, kNaN);
  EXPECT_EQ(finding_on(problem, {{"pivots", {2, 2}}}), "none");
  EXPECT_THAT(finding_on(problem, {{"pivots", {0, 2}}}), HasSubstr("pivots[0] = 0, expected from 1 to 2"));
}

TEST(Geqrf, FollowsLapacksSignsAndSkipsAClearColumn) {
  const Problem problem("geqrf m=2 n=2 dtype=f64 a.data=3,4,5,0");
  EXPECT_THAT(problem.ideal("qr"), Pointwise(DoubleNear(1e-14), {-5.0, 0.5, -3.0, -4.0}));
  EXPECT_THAT(problem.ideal("tau"), Pointwise(DoubleNear(1e-14), {1.6, 0.0}));
  EXPECT_THAT(Problem("geqrf m=1 n=1 dtype=c64 a.data=3,4").ideal("tau"),
              Pointwise(DoubleNear(1e-7), {1.6, 0.8}));
}

TEST(Geqrf, RejectsValidFactorizationsByOtherConventions) {
  EXPECT_THAT(finding_on(Problem("geqrf m=2 n=1 a.data=3,4"), {{"qr", {5, -2}}, {"tau", {0.4}}}),
              HasSubstr("tau[0] = 0.4"));
  EXPECT_THAT(finding_on(Problem("geqrf m=1 n=1 dtype=c64 a.data=3,4"), {{"qr", {3, 4}}, {"tau", {0, 0}}}),
              HasSubstr("R(0,0) has the imaginary part 4"));
}

TEST(Geqrf, RejectsAConjugatedTauAndAReflectorThatIsNotUnitary) {
  EXPECT_THAT(message_with(Problem("geqrf m=20 n=20 dtype=c64"), "tau", 1, std::negate()),
              HasSubstr("|R - Q^H A|"));
  EXPECT_THAT(finding_on(Problem("geqrf m=2 n=1 a.data=0,0"), {{"tau", {1.5}}}),
              HasSubstr("reflector 0 is not unitary"));
}

TEST(Factorizations, FindOneWrongElementOfTheLastMatrixAtAnyScale) {
  for (const auto& [op, factors] : {std::pair{"getrf", "lu"}, {"geqrf", "qr"}}) {
    for (const char* rest : {"values=normal:1", "values=tiny:1", "dtype=c128 values=huge:1"}) {
      const Problem problem(fmt::format("{} batch=3 m=40 n=40 {}", op, rest));
      const int64_t last = problem.inputs.at("a").size() - 2;
      EXPECT_THAT(message_with(problem, factors, last, [](double x) { return 1.5 * x; }),
                  HasSubstr("1 of 3 matrices wrong; in matrix 2"))
          << problem.c.line();
      EXPECT_THAT(message_with(problem, factors, last, becoming(kNaN)), HasSubstr("in matrix 2"));
    }
  }
}

TEST(Factorizations, AreJudgedOnTheirFactorsAlone) {
  for (const auto& [op, factors] : {std::pair{"getrf", "lu"}, {"geqrf", "qr"}}) {
    for (const char* rest :
         {"m=40 n=30", "m=30 n=40 dtype=c64", "m=40 n=40 dtype=c128 values=rank_deficient:1"}) {
      const Problem problem(fmt::format("{} {}", op, rest));
      Tensors outputs = {{factors, problem.ideal().at(factors)}};
      EXPECT_TRUE(passes(problem.verdict_on(outputs))) << problem.c.line();
      Tensor& tensor = outputs.at(factors);
      const int64_t top_right = tensor.size() - tensor.size() / problem.c["n"];
      tensor.set(top_right, tensor[top_right] + 0.01);
      EXPECT_THAT(problem.verdict_on(outputs).message, HasSubstr("expected at most"));
    }
  }
}

TEST(Factorizations, LeaveOpenOnlyWhatANaNReaches) {
  for (const auto& [op, factors] : {std::pair{"getrf", "lu"}, {"geqrf", "qr"}}) {
    // By the column with the NaN: a column that it reaches, and one that it spares.
    for (const auto& [with_nan, reached, spared] : {std::array{20, 39, 19}, {35, 35, 36}}) {
      Problem problem(fmt::format("{} m=30 n=40", op));
      problem.inputs.at("a").set(30 * with_nan + 7, kNaN);
      problem.expected = compute_expected(problem.c, problem.inputs);
      const auto add_one = [](double x) { return x + 1; };
      EXPECT_EQ(message_with(problem, factors, 30 * reached + 3, add_one), "");
      EXPECT_THAT(message_with(problem, factors, 30 * spared + 3, add_one), HasSubstr("in column"));
    }
  }
}

TEST(Factorizations, MixSingularMatricesIntoOrdinaryBatches) {
  const std::vector<double> info = Problem("getrf batch=40 m=6 n=6 values=singular:1").ideal("info");
  EXPECT_GT(info[0], 0);
  EXPECT_THAT(std::count(info.begin(), info.end(), 0), testing::AllOf(testing::Gt(10), testing::Lt(30)));
}

}  // namespace
}  // namespace karat
