// What has to hold for every op, without naming any.
#include "reference/core/placement.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

Names op_names(const Names& globs) {
  Names names;
  for (const Op* op : select_ops(globs)) names.push_back(op->name);
  return names;
}

class EveryOp : public testing::TestWithParam<std::string> {
 protected:
  static const Op& op() { return find_op(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(Catalogue, EveryOp, testing::ValuesIn(op_names({})),
                         [](const auto& each) { return each.param; });

TEST_P(EveryOp, DeclaresCasesThatParseAndFitInMemory) {
  EXPECT_FALSE(op().summary.empty());
  EXPECT_FALSE(op().golden_cases.empty());
  Names model_lines;
  for (const NamedCase& named : op().model_cases) model_lines.push_back(named.line);
  for (const Names& lines : {op().golden_cases, op().verify_cases, op().bench_cases, model_lines}) {
    for (const std::string& line : lines) {
      const auto check = [&] {
        const size_t vs = line.find(" vs ");  // a benchmark may name its peer, or the peer's case
        if (vs != std::string::npos && line.find('=', vs) != std::string::npos)
          check_memory(parse_case(line.substr(vs + 4)), kDefaultMemoryLimit);
        const Case c = parse_case(op(), line.substr(0, vs));
        check_memory(c, kDefaultMemoryLimit);
        EXPECT_EQ(parse_case(c.line()).line(), c.line());
      };
      EXPECT_EQ(error_of(check), "(no error)") << line;
    }
  }
}

TEST_P(EveryOp, PassesAnIdealKernelOnItsGoldenCasesUnderAnyAllowance) {
  Names allowances = {""};
  for (const AllowanceInfo& info : kAllowances) allowances.emplace_back(info.name);
  for (const std::string& line : op().golden_cases) {
    const Tensors ideal = Problem(op().name + " " + line).ideal();
    for (const std::string& allowance : allowances) {
      const Problem problem(op().name + " " + line, allowing(allowance));
      validate_inputs(problem.c, problem.inputs);
      EXPECT_TRUE(passes(problem.verdict_on(ideal))) << line << " --allow " << allowance;
    }
  }
}

TEST_P(EveryOp, ComparesMostElementsAndRejectsZerosInEveryValueClass) {
  for (const std::string& name : op().value_classes) {
    if (name == "idle") continue;  // it is there to leave a kernel nothing to do
    int64_t compared = 0;
    int64_t elements = 0;
    int64_t weak = 0;
    for (const std::string& line : op().golden_cases) {
      Case c = parse_case(op(), line);
      c.values.name = name;
      const Tensors inputs = make_inputs(c);
      const Expected expected = compute_expected(c, inputs);
      const Verdict verdict = judge(c, inputs, expected, ideal_outputs(expected));
      EXPECT_TRUE(passes(verdict)) << c.line();
      compared += verdict.compared;
      elements += verdict.elements;
      weak += verdict.elements > 0 && std::ranges::all_of(verdict.outputs, &OutputSummary::weak) ? 1 : 0;
    }
    // `special` is there to spoil some results and see that the others survive.
    EXPECT_GT(compared, elements / (Values{name}.is_special() ? 10 : 2)) << name;
    // In tensors as small as the goldens', these often make zero the right result, or leave none.
    if (name == "codes" || name == "constant" || name == "special_runs") continue;
    EXPECT_LE(weak, std::ssize(op().golden_cases) / 3) << name;
  }
}

TEST(Catalogue, SelectsByGlobInItsOwnOrder) {
  EXPECT_THAT(op_names({"GEMM", "a?d", "add"}), ElementsAre("add", "gemm"));
  EXPECT_THAT(op_names({"*quantize"}), testing::IsSupersetOf({"quantize", "dequantize"}));
  EXPECT_THAT(error_of([] { select_ops({"add", "sofmax_fwd"}); }),
              HasSubstr("no op matches 'sofmax_fwd'; did you mean 'softmax_fwd'?"));
}

TEST(Catalogue, RefusesAMalformedOwnOp) {
  const auto refusal = [](const std::string& name, const std::vector<Param>& params = {}) {
    Op op = find_op("add");
    op.name = name;
    op.params = params;
    return error_of([&] { register_op(op); });
  };
  for (const std::string& name : Names{"", "RoPE", "2d", "my op", "../up", std::string(65, 'a')})
    EXPECT_THAT(refusal(name), HasSubstr("starting with a letter, got '" + name + "'"));
  EXPECT_THAT(refusal("gemm"), HasSubstr("already an op named 'gemm'"));
  EXPECT_THAT(refusal("mine", {param::dim("x.y")}), HasSubstr("got 'x.y'"));
  EXPECT_THAT(refusal("mine", {param::dim("values")}), HasSubstr("'values' of a dim or attribute is taken"));
  EXPECT_THAT(refusal("mine", {param::dim("n"), param::dim("n")}),
              HasSubstr("'n' of a dim or attribute is taken"));
  EXPECT_THAT(error_of([] { register_op({.name = "mine"}); }), HasSubstr("needs both"));
}

}  // namespace
}  // namespace karat
