#include "reference/core/probe.h"
#include "reference/infer/infer.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

using Solution = DimExpr::Solution;

DimExpr::Lookup knowing(std::map<std::string, int64_t> values) {
  return [values = std::move(values)](const std::string& key) {
    return values.contains(key) ? std::optional(values.at(key)) : std::nullopt;
  };
}

const DimExpr kM("m", 5);
const DimExpr kN("n", 7);

TEST(DimExpr, IsSolvedOnlyWhereOneValueFits) {
  EXPECT_EQ((2 * kM + 1).solve(9, knowing({})), Solution("m", 4));
  EXPECT_EQ((2 * kM + 1).solve(8, knowing({})), std::nullopt);
  const DimExpr page = kM * (kN + 4);
  EXPECT_EQ(page.solve(36, knowing({{"n", 8}})), Solution("m", 3));
  EXPECT_EQ(page.solve(36, knowing({{"m", 2}})), Solution("n", 14));
  EXPECT_EQ(page.solve(36, knowing({})), std::nullopt);
  EXPECT_EQ(page.solve(0, knowing({{"m", 0}})), std::nullopt);
  EXPECT_EQ(ceil_div(kM, 1).solve(3, knowing({})), Solution("m", 3));
  EXPECT_EQ(ceil_div(kM, 2).solve(3, knowing({})), std::nullopt);
  EXPECT_EQ(min(kM, kN).solve(3, knowing({{"n", 3}})), std::nullopt);
  EXPECT_EQ(kM.or_else(kN).solve(3, knowing({{"n", 4}})), Solution("m", 3));
  EXPECT_EQ(kM.or_else(kN).solve(4, knowing({{"n", 4}})), std::nullopt);
}

TEST(DimExpr, IsLinearOnlyIfItIsSoAtEverySize) {
  EXPECT_THAT((kM * (kN + 4)).in_terms_of("n"), testing::Optional(testing::FieldsAre("n", 5, 20)));
  EXPECT_FALSE(min(kM, kN).in_terms_of("m"));
  EXPECT_FALSE((kM * kM).in_terms_of("m"));
  EXPECT_FALSE(round_up(kM, 5).in_terms_of("m"));
}

TEST(DimExpr, AProductThatWouldOverflowIsRefused) {
  EXPECT_GT((DimExpr("m", kLargestDim) * kLargestDim).value(), int64_t{1} << 56);
}

TEST(DimExpr, EveryOpOfTheCatalogueStatesItsAxes) {
  for (const Op& op : all_ops()) {
    if (op.is_own) continue;
    std::vector<Case> cases = cases_with_every_tensor(op);
    Names found;
    for (const Case& c : cases) {
      for (const TensorSpec& spec : op.tensors(c)) found.push_back(spec.name);
    }
    for (const std::string& line : op.golden_cases) cases.push_back(parse_case(op, line));
    for (const Case& c : cases) {
      for (const TensorSpec& spec : op.tensors(c))
        EXPECT_TRUE(spec.has_axes() && contains(found, spec.name)) << spec.name << " of " << c.line();
    }
  }
}

GivenTensor shaped(std::string name, Shape shape) {
  return {.name = std::move(name), .shape = std::move(shape)};
}

TEST(DimExpr, PlainShapesStillGiveAwayTheirDims) {
  const Op op = {
      .name = "plain",
      .params = {param::dim("pairs"), param::dim("heads"), param::dim("rows"), param::integer("copies", 1)},
      .tensors =
          [](const Case& c) {
            TensorSpecs specs = {input("gain", DType::f32, {c["copies"], 2 * c["pairs"]}),
                                 input("ends", DType::i32, {c["rows"] + 1}),
                                 input("x", DType::f32, {c.dim("rows")})};
            specs[2].shape = {c["pairs"] * c["heads"]};
            return specs;
          },
      .is_own = true};
  const Case c = infer_dims({.op = &op}, {shaped("gain", {3, 8}), shaped("ends", {6}), shaped("x", {8})});
  EXPECT_EQ(c.line(), "plain pairs=4 heads=2 rows=5 copies=3 values=normal:0");
}

TEST(Inference, ALastAxisMayBeGivenAsItsFactors) {
  const auto infer = [](const char* line, const GivenTensors& given) {
    return infer_dims(parse_partial_case(line), given);
  };
  EXPECT_EQ(infer("activation_fwd kind=swiglu cols=8", {shaped("x", {3, 2, 8})})["rows"], 3);
  EXPECT_EQ(infer("activation_fwd kind=swiglu", {shaped("x", {3, 2, 8})})["rows"], 6);
  for (const Shape& cache : {Shape{5, 64, 1, 36}, Shape{5, 64, 36}, Shape{5, 2304}}) {
    const Case c =
        infer("paged_mqa_logits max_pages=2", {shaped("q", {1, 1, 4, 32}), shaped("kv_cache", cache)});
    EXPECT_THAT((Shape{c["pages"], c["page_size"]}), ElementsAre(5, 64));
  }
}

TEST(Inference, LogitsAsWideAsTheKeysAreNotMovedLeft) {
  const Case partial = parse_partial_case("mqa_logits m=2 n=9 heads=1 head_dim=4");
  EXPECT_EQ(infer_dims(partial, {shaped("logits", {2, 9})})["max_seqlen_k"], 0);
  EXPECT_EQ(infer_dims(partial, {shaped("logits", {2, 5})})["max_seqlen_k"], 5);
}

}  // namespace
}  // namespace karat
