#include <gmock/gmock.h>

#include <set>

#include "fuzz/generate.h"
#include "fuzz/shrink.h"
#include "reference/core/placement.h"
#include "reference/ops/catalogue.h"
#include "reference/ops/later_options.h"

namespace karat {
namespace {

using ::testing::IsSupersetOf;

std::vector<Case> generate(const std::string& op, const Filter& filter, int count, uint64_t seed = 1) {
  Generator generator(find_op(op), {filter});
  std::vector<Case> cases;
  cases.reserve(count);
  for (int index = 0; index < count; ++index) cases.push_back(generator.generate(seed, index).value());
  return cases;
}

std::set<int64_t> sizes_of(const std::vector<Case>& cases, const std::string& dim) {
  std::set<int64_t> sizes;
  for (const Case& c : cases) sizes.insert(c[dim]);
  return sizes;
}

TEST(Generate, EveryOpGivesLinesThatReadBackAndCoverItsAttributes) {
  for (const Op& op : all_ops()) {
    std::set<std::string> seen;
    for (const Case& c : generate(op.name, {}, 600)) {
      ASSERT_EQ(parse_case(c.line()), c) << c.line();
      ASSERT_LT(memory_needed(c), 0x1p31) << c.line();
      for (const Param& param : op.params) seen.insert(param.name + "=" + param.format(c.value(param.name)));
      seen.insert("values=" + c.values.name);
    }
    for (const Param& param : op.params) {
      for (const std::string& word : param.words)
        EXPECT_TRUE(seen.contains(param.name + "=" + word)) << op.name << " " << word;
    }
    for (const std::string& name : op.value_classes)
      EXPECT_TRUE(seen.contains("values=" + name)) << op.name << " " << name;
  }
}

// With one long dim for both queries and keys, these would take teraflops or gigabytes after a few unlucky
// draws.
TEST(Generate, AnUnluckyCaseIsStillCutToSize) {
  for (const auto& [op, index] : {std::pair{"attention_fwd", 17979}, std::pair{"attention_bwd", 14262}}) {
    const Case c = generate_case(find_op(op), {}, 1, index).value();
    EXPECT_LT(memory_needed(c), 1 << 30) << c.line();
    EXPECT_LE(c.flops(), 0x1p31) << c.line();
  }
}

TEST(Generate, ACaseDependsOnlyOnItsSeedAndNumber) {
  const std::vector<Case> cases = generate("gemm", {}, 50);
  EXPECT_EQ(generate_case(find_op("gemm"), {}, 1, 37), cases[37]);
  EXPECT_NE(generate("gemm", {}, 50, 2), cases);
}

TEST(Generate, ReachesEdgeSizesLongDimsAndEveryPlacement) {
  const std::vector<Case> cases = generate("gemm", {}, 4000);
  EXPECT_THAT(sizes_of(cases, "k"), IsSupersetOf({0, 1, 7, 63, 64, 65, 127, 128, 129}));
  EXPECT_GT(*sizes_of(cases, "k").rbegin(), 30000);
  std::set<std::string> seen;
  for (const Case& c : cases) {
    const TensorOptions& a = c.options_of("a");
    if (a.offset % 2 == 1) seen.insert("odd offset");
    if (!a.strides.empty()) seen.insert(a.strides[1] == 1 ? "padded" : "strided");
    if (placement_of(c, c.tensors()[0]).span() > int64_t{1} << 31) seen.insert("past 2^31");
    if (c.options_of("d").alias == "c") seen.insert("alias");
  }
  EXPECT_THAT(seen, ::testing::UnorderedElementsAre("odd offset", "padded", "strided", "past 2^31", "alias"));
}

TEST(Generate, OftenMisalignsOneTensorAlone) {
  const Op& op = find_op("layernorm_bwd");
  const Filter filter = Filter::parse("cols%8=0 empty=false alias=false");
  std::map<std::string, int> alone;
  for (uint64_t number = 0; number < 600; ++number) {
    Names placed;
    const Case c = generate_ordinary_case(op, filter, 0, number).value();
    for (const auto& [name, options] : c.options) {
      if (options.offset != 0 || !options.strides.empty()) placed.push_back(name);
    }
    if (placed.size() == 1 && c.options_of(placed[0]).offset != 0) ++alone[placed[0]];
  }
  for (const char* tensor : {"x", "dy", "gamma", "dx", "dgamma"}) EXPECT_GE(alone[tensor], 5) << tensor;
}

TEST(Generate, ADomainThatNamesNoLaterOptionGetsNone) {
  for (const Op& op : all_ops()) {
    const Names first = first_options(op);
    if (first.empty()) continue;
    Filter domain = Filter::parse_domain("strides=any align=1");
    keep_to_named_options(domain, op);
    for (uint64_t number = 0; number < 100; ++number) {
      const Case c = generate_ordinary_case(op, domain, 0, number).value();
      for (const TensorSpec& spec : c.tensors()) ASSERT_TRUE(contains(first, spec.name)) << c.line();
      for (const Param& param : op.params) {
        if (param.is_hint() || (param.fallback && c.value(param.name) == param.fallback(c))) continue;
        const std::string word = param.words.empty() ? "" : "=" + param.format(c.value(param.name));
        ASSERT_TRUE(contains(first, param.name + word)) << param.name << " in " << c.line();
      }
    }
  }
}

TEST(Generate, OnlyLongRunsReplayAndRepeatAndAFilterHasTheLastWord) {
  for (const std::string guard : {"launch.replay", "launch.repeats"}) {
    EXPECT_THAT(sizes_of(generate("add", {}, 100), guard), ::testing::ElementsAre(0));
    EXPECT_EQ(sizes_of(generate("add", {}, 200), guard).size(), 2U);
    EXPECT_THAT(sizes_of(generate("add", Filter::parse(guard + "=0"), 200), guard),
                ::testing::ElementsAre(0));
    EXPECT_THAT(sizes_of(generate("add", Filter::parse(guard + "=1"), 200), guard),
                ::testing::ElementsAre(1));
  }
}

TEST(Generate, MeetsNarrowFiltersByConstruction) {
  const std::vector<Case> cases =
      generate("gemm", Filter::parse("dtype=bf16 k%128=0 k>=256 m=n n<=40 values=tiny"), 200);
  for (const Case& c : cases) {
    EXPECT_TRUE(c.is("dtype", "bf16") && c["k"] % 128 == 0 && c["k"] >= 256 && c["m"] == c["n"] &&
                c["n"] <= 40 && c.values.name == "tiny")
        << c.line();
  }
  EXPECT_GT(sizes_of(cases, "k").size(), 4U);
  EXPECT_GT(sizes_of(cases, "m").size(), 10U);
  for (const Case& c : generate(
           "softmax_fwd", Filter::parse("cols=100003 rows<=2 b=1 h=1 scale>7 mask_fill=minus_10000"), 20)) {
    EXPECT_TRUE(c["cols"] == 100003 && c.real("scale") > 7 && c.is("mask", "tensor")) << c.line();
  }
}

TEST(Generate, AlignsDenseRowsThroughTheDim) {
  for (const Case& c : generate("quantize", Filter::parse("strides=dense align=16"), 200)) {
    EXPECT_EQ(c["cols"] % 16, 0) << c.line();
    EXPECT_TRUE(c.options_of("x").strides.empty() && c.options_of("x").offset == 0) << c.line();
  }
}

TEST(Generate, ADefaultDomainGetsPlainTensorsOfAnyWidth) {
  const std::vector<Case> cases = generate("add", Filter::parse_domain(""), 200);
  for (const Case& c : cases) EXPECT_TRUE(c["n"] > 0 && c.options_of("y") == TensorOptions{}) << c.line();
  EXPECT_THAT(sizes_of(cases, "n"), ::testing::Contains(3));
}

TEST(Generate, GivesNothingForAContradiction) {
  EXPECT_EQ(generate_case(find_op("gemm"), Filter::parse("k<10 k>20"), 0, 0), std::nullopt);
}

constexpr const char* kLargeGemm =
    "gemm m=517 n=1290 k=1057 dtype=bf16 layout=tn accumulate=true d.alias=c a.strides=520,1 b.offset=3 "
    "values=outliers:999";

TEST(Shrink, FindsTheSmallestCaseWithATailFault) {
  const auto has_tail = [](const Case& c) {
    return c["k"] > 64 && c["k"] % 64 != 0 && c.is("dtype", "bf16");
  };
  const Shrunk shrunk = shrink_case(parse_case(kLargeGemm), {}, has_tail, 100);
  EXPECT_EQ(shrunk.c.line(), "gemm m=1 n=1 k=65 dtype=bf16 values=integers:0");
  EXPECT_LT(shrunk.runs, 200);
}

TEST(Shrink, KeepsWhatTheFaultNeedsAndStaysInTheFilter) {
  const Filter filter = Filter::parse("n%10=0 m>=5");
  const auto fails = [&](const Case& c) {
    EXPECT_TRUE(filter.admits(parse_case(c.line())));
    return c.options_of("b").offset % 2 == 1;
  };
  EXPECT_EQ(shrink_case(parse_case(kLargeGemm), filter, fails, 100).c.line(),
            "gemm m=5 n=10 k=1 b.offset=1 values=integers:0");
}

TEST(Shrink, MovesDependentAttributesAlong) {
  const Case found = parse_case("softmax_fwd b=9 h=4 rows=30 cols=70 mask=tensor mask_b=9 mask_h=4");
  EXPECT_EQ(shrink_case(
                found, {}, [](const Case& c) { return c["mask_b"] > 1; }, 100)
                .c.line(),
            "softmax_fwd b=2 rows=1 cols=1 mask=tensor mask_b=2 values=integers:0");
}

TEST(Shrink, CutsADimThatIsBeyondItsListAndKeepsItWhileOthersShrink) {
  const Case found = parse_case(
      "paged_attention batch=9 heads=64 kv_heads=8 head_dim=128 pages=70 page_size=512 max_pages=128");
  const Shrunk shrunk = shrink_case(found, {}, [](const Case& c) { return c["page_size"] > 300; }, 100);
  EXPECT_EQ(
      shrunk.c.line(),
      "paged_attention heads=1 kv_heads=1 head_dim=1 pages=1 page_size=301 max_pages=1 values=integers:0");
}

TEST(Shrink, FindsTheLeastDepthAndWidthOfAModelSizedFault) {
  const auto fails = [](const Case& c) { return c["skv"] > 2048 && c["d"] >= 64; };
  const Shrunk shrunk =
      shrink_case(parse_case("attention_fwd b=2 h=8 hk=2 sq=128 skv=17088 d=128"), {}, fails, 100);
  EXPECT_EQ(shrunk.c.line(), "attention_fwd sq=1 skv=2049 d=64 dvo=1 values=integers:0");
  EXPECT_LT(shrunk.runs, 400);
}

TEST(Shrink, StopsWhenItsTimeIsUp) {
  const Shrunk shrunk = shrink_case(parse_case(kLargeGemm), {}, [](const Case&) { return true; }, -1);
  EXPECT_EQ(shrunk.c, parse_case(kLargeGemm));
  EXPECT_EQ(shrunk.runs, 0);
}

}  // namespace
}  // namespace karat
