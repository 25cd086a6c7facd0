// What the default 1000 cases are sure to reach, for every op, with and without a narrow filter.
#include <gmock/gmock.h>

#include <set>

#include "fuzz/sizes.h"
#include "fuzz/steering.h"
#include "reference/check/independence.h"
#include "reference/core/guards.h"
#include "reference/core/inputs.h"
#include "reference/core/placement.h"
#include "reference/ops/catalogue.h"

namespace karat {
namespace {

using enum Schedule::Kind;

constexpr uint64_t kDefaultCases = 1000;

/// The cases of one kind in a run, as `karat fuzz` draws them.
std::vector<Case> cases_of(Schedule::Kind kind, const Op& op, const Filter& filter, uint64_t seed = 0,
                           uint64_t count = kDefaultCases) {
  Steering steering(op, {filter}, seed, {.is_gpu = true});
  std::vector<Case> cases;
  for (uint64_t index = 0; index < count; ++index) {
    const Schedule schedule = schedule_of(op, index, true);
    if (schedule.kind == kind && !schedule.is_free()) cases.push_back(steering.generate(index).c);
  }
  return cases;
}

bool any_has(const std::vector<Case>& cases, const std::string& terms) {
  const Filter filter = Filter::parse(terms);
  return std::any_of(cases.begin(), cases.end(), [&](const Case& c) { return filter.admits(c); });
}

/// The domain of a function that takes no attribute but its dtypes.
Filter default_options(const Op& op, const std::string& domain = "") {
  Filter filter = Filter::parse_domain(domain);
  for (const Param& param : op.params) {
    if (op.name == "mla_attention" && param.name == "scale") continue;  // which every kernel has to take
    if (param.kind != Param::Kind::dim && param.kind != Param::Kind::dtype && !is_guard(param))
      filter.keep_default(param.name);
  }
  return filter;
}

TEST(LongRows, AKernelForThemGetsManyFarAboveItsLowestSize) {
  Steering steering(find_op("rmsnorm_fwd"), {Filter::parse("cols>=4097")}, 0);
  int near = 0;
  int far = 0;
  for (uint64_t index = 0; index < 500; ++index) {
    const int64_t cols = steering.generate(index).c["cols"];
    near += cols < 8192 ? 1 : 0;
    far += cols > 16384 ? 1 : 0;
  }
  EXPECT_GE(near, 100);
  EXPECT_GE(far, 75);
}

TEST(LargeOutput, AFilterThatRulesItOutStillGetsACase) {
  const Filter small = Filter::parse("b<=2 h<=4 sq<=200 skv<=270");
  const std::vector<Case> cases = cases_of(fills_gpu, find_op("attention_bwd"), small);
  ASSERT_FALSE(cases.empty());
  EXPECT_TRUE(small.admits(cases.front()));
}

class Reach : public ::testing::TestWithParam<std::string> {
 protected:
  static const Op& op() { return find_op(GetParam()); }
};

TEST_P(Reach, EveryDimPasses65536InACaseThatIsNotEmpty) {
  for (uint64_t seed = 0; seed < 2; ++seed) {
    const std::vector<Case> cases = cases_of(many_items, op(), {}, seed);
    for (const Param* dim : dims_of(op())) {
      EXPECT_TRUE(any_has(cases, dim->name + ">65536 empty=false values=normal")) << dim->name;
    }
  }
}

TEST_P(Reach, SoDoesEveryDimOfAKernelThatTakesDefaultOptionsAndAlignedRows) {
  // Dense, aligned rows of block scales take 512 columns or more, and then 65536 of anything is too much.
  // A convolution's rows of weights and state are shorter than 16 bytes.
  const bool needs_padding = op().find_param("scale_dtype") != nullptr || op().name == "causal_conv1d";
  const char* domain = needs_padding ? "strides=padded align=16" : "align=16";
  const std::vector<Case> cases = cases_of(many_items, op(), default_options(op(), domain));
  for (const Param* dim : dims_of(op())) {
    if (cases.empty() || !dim->applies(cases.front())) continue;
    EXPECT_TRUE(any_has(cases, dim->name + ">65536")) << dim->name;
  }
}

TEST_P(Reach, EveryTensorThatTakesStridesReachesPast2To31) {
  for (const auto& [where, least_rank] :
       {std::pair{"strides=any", 1}, std::pair{"strides=padded align=16", 2}}) {
    const Filter filter = Filter::parse(where);
    std::set<std::string> far;
    for (const Case& c : cases_of(far_offsets, op(), filter)) {
      for (const TensorSpec& spec : c.tensors()) {
        if (placement_of(c, spec).span() > int64_t{1} << 31) far.insert(spec.name);
      }
    }
    for (uint64_t index = 0; index < 300; ++index) {
      const Case c = generate_ordinary_case(op(), filter, 7, index).value();
      for (const TensorSpec& spec : c.tensors()) {
        const bool has_steps = std::ssize(spec.shape) >= least_rank &&
                               count_elements({spec.shape.begin(), spec.shape.end() - (least_rank - 1)}) > 1;
        ASSERT_TRUE(!has_steps || spec.dense_only || far.contains(spec.name)) << spec.name << " " << where;
      }
    }
  }
}

TEST_P(Reach, ReplayAndRepeatsRunOnCasesThatAreNotEmpty) {
  const std::vector<Case> cases = cases_of(ordinary, op(), default_options(op()));
  EXPECT_TRUE(any_has(cases, "launch.replay=true empty=false values=normal"));
  EXPECT_TRUE(any_has(cases, "launch.repeats=8 empty=false values=normal"));
}

TEST_P(Reach, EveryDimIsAsLargeAsInModelsInACaseOfRealSize) {
  std::vector<Case> cases = cases_of(model_sized, op(), default_options(op()));
  std::erase_if(cases, [](const Case& c) { return count_all_elements(c) < 1 << 17; });
  ASSERT_FALSE(cases.empty());
  for (const NamedCase& named : op().model_cases) {
    const Case model = parse_case(op(), named.line);
    for (const Param* dim : dims_of(op())) {
      const std::string term = fmt::format("{}>={}", dim->name, std::min<int64_t>(model[dim->name], 2304));
      EXPECT_TRUE(!dim->applies(cases.front()) || any_has(cases, term)) << term << " of " << named.name;
    }
  }
}

TEST_P(Reach, AGpuGetsAnOutputWithSeveralTilesForEverySm) {
  const std::vector<Case> cases = cases_of(fills_gpu, op(), {});
  ASSERT_FALSE(cases.empty());
  int64_t largest = 0;
  for (const TensorSpec& spec : cases.front().tensors())
    largest = std::max(largest, spec.is_output() ? count_elements(spec.shape) : 0);
  EXPECT_GE(largest, 1 << 23) << cases.front().line();
  EXPECT_LT(memory_needed(cases.front()), 0x1p32) << cases.front().line();
}

TEST_P(Reach, ALongerRunOnAGpuGetsADenseTensorPast2To31) {
  if (op().name == "sinusoidal_positions") GTEST_SKIP() << "no two of its rows are alike";
  const Case c = cases_of(dense_past_2_31, op(), Filter::parse_domain(""), 0, 2 * kDefaultCases).at(0);
  const std::optional<Copies> copies = Copies::of(c);
  ASSERT_TRUE(copies) << c.line();
  int64_t largest = 0;
  for (const TensorSpec& spec : enlarged(c, *copies).tensors())
    largest = std::max(largest, count_elements(spec.shape));
  EXPECT_GT(largest, int64_t{1} << 31) << c.line();
  EXPECT_LT(memory_needed(c), 1 << 30) << c.line();
  EXPECT_EQ(parse_case(c.line()), c);
}

Names op_names() {
  Names names;
  for (const Op& op : all_ops()) names.push_back(op.name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Of, Reach, ::testing::ValuesIn(op_names()),
                         [](const auto& each) { return each.param; });

TEST(DeepAndWide, AreReachedTogetherUnderNarrowDomains) {
  struct Goal {
    const char *op, *domain, *terms;
  };
  for (const Goal& goal : std::vector<Goal>{
           {"attention_fwd", "dtype=e4m3 out_dtype=bf16", "skv>=2304 sq>=32 d>=64 dvo>=64 values=normal"},
           {"attention_fwd", "dtype=bf16 sq=skv d=128 dvo=128", "skv>=2304 values=normal"},
           {"attention_bwd", "dtype=bf16 d=64,128 dvo=d sq%64=0 skv%64=0", "skv>=2304 values=normal"},
           {"attention_bwd", "dtype=bf16 d=64,128 dvo=d", "h>=128"},
           {"gemm", "dtype=bf16 align=16", "k>=4096 m>=64 n>=64 values=normal"},
           {"gemm", "m%128=0 n%128=0 k%64=0", "k>=16384"},
           {"scaled_gemm", "a_dtype=e4m3 b_dtype=e4m3 k%128=0", "k>=16384 m>=64 n>=64"},
           {"grouped_gemm", "dtype=bf16", "g>=512 n>=32 k>=32"},
           {"scaled_einsum", "k%128=0", "k>=4096 m>=64 n>=64"},
           {"paged_attention", "head_dim=128", "page_size>=512"},
           {"paged_attention", "head_dim=128 page_size=16", "pages>=2304 max_pages>=128"},
           {"mqa_logits", "heads=64 head_dim=128", "n>=2304"},
           {"layernorm_bwd", "dtype=bf16", "cols>=16384 rows>=32"},
           {"layernorm_bwd", "cols=4096", "rows>=2304"}}) {
    const Op& op = find_op(goal.op);
    for (uint64_t seed = 0; seed < 3; ++seed) {
      EXPECT_TRUE(any_has(cases_of(model_sized, op, default_options(op, goal.domain), seed), goal.terms))
          << goal.op << " " << goal.domain << ": " << goal.terms << ", seed " << seed;
    }
  }
}

TEST(ManyItems, ReachTheLimitOfANarrowDomainWhereItIsLower) {
  const Op& op = find_op("attention_fwd");
  const std::vector<Case> cases = cases_of(many_items, op, default_options(op, "d=128 dvo=128 sq<=8192"));
  for (const char* terms : {"b>65536", "h>65536", "hk>65536", "skv>65536", "sq=8192"})
    EXPECT_TRUE(any_has(cases, terms)) << terms;
}

TEST(Schedule, KeepsVerifySmallAndTheLargestCasesForAGpu) {
  for (uint64_t index = 0; index < 6000; ++index) {
    const Schedule::Kind kind = schedule_of(find_op("gemm"), index, false).kind;
    EXPECT_TRUE(kind == ordinary || kind == far_offsets ||
                (index >= 100 && (kind == many_items || kind == model_sized)));
  }
}

TEST(Copies, AreRefusedWhereTheLastNeedNotEqualTheCase) {
  const auto is_independent = [](const char* line) {
    const Case c = parse_case(line);
    return !find_dependence(c, make_inputs(c), Copies::of(c).value());
  };
  EXPECT_TRUE(is_independent("layernorm_bwd rows=3 cols=9 launch.copies=rows:5"));
  EXPECT_TRUE(is_independent("attention_fwd sq=5 d=4 window_left=100 launch.copies=b:5"));
  EXPECT_FALSE(is_independent("layernorm_fwd rows=3 cols=9 launch.copies=cols:5"));
  EXPECT_FALSE(is_independent("softmax_fwd rows=5 cols=9 mask=causal launch.copies=rows:5"));
  EXPECT_FALSE(is_independent("attention_fwd sq=5 d=4 dropout=0.5 launch.copies=b:5"));
  EXPECT_FALSE(is_independent("attention_fwd sq=5 d=4 window_left=100 launch.copies=sq:50"));
  for (const auto& [words, error] : {std::pair{"launch.copies=row:5", "names no dim, got 'row:5'"},
                                     std::pair{"launch.copies=rows:1", "a count from 2 to 2^36"},
                                     std::pair{"launch.copies=rows:68719476736", "rows must be at most"},
                                     std::pair{"launch.copies=rows:5 x.strides=16,1", "but x has strides"}}) {
    EXPECT_THAT([line = std::string("quantize rows=3 cols=9 ") + words] { parse_case(line); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(error)));
  }
}

}  // namespace
}  // namespace karat
