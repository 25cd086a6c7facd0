// The decode references: worked examples, the rules on inputs, and the faults that their bounds have to
// catch.
#include "reference/check/state_map.h"
#include "tests/reference/support.h"

namespace karat {
namespace {

/// What a kernel gives that solves `line` exactly, but reads `inputs`.
Tensors solved(const std::string& line, const Tensors& inputs) {
  return ideal_outputs(compute_expected(parse_case(line), inputs));
}

/// What a kernel gives that sees element i of one input as `misread(input, i)`.
template <class Misread>
Tensors misreading(const Problem& problem, const std::string& name, const Misread& misread) {
  Tensors inputs = problem.inputs;
  Tensor& tensor = inputs.at(name);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, misread(problem.inputs.at(name), i));
  return solved(problem.c.line(), inputs);
}

auto plus(double offset) {
  return [offset](const Tensor& tensor, int64_t i) { return tensor[i] + offset; };
}

double from_neighbour(const Tensor& tensor, int64_t i) { return tensor[i ^ 1]; }

TEST(PagedAttention, FollowsTheTableAndGivesZerosForLengthZero) {
  const Problem problem(
      "paged_attention batch=2 heads=1 kv_heads=1 head_dim=1 pages=2 page_size=2 max_pages=2 dtype=f32 "
      "v_dtype=i8 q.data=0,0 lengths.data=3,0 block_tables.data=1,0,-1,99 k_pages.data=1,nan,1,1 "
      "v_pages.data=1,100,2,3 v_scale.data=4,nan,1,2");
  EXPECT_THAT(problem.ideal("out"), ElementsAre((2 * 1 + 3 * 2 + 1 * 4) / 3, 0));
}

TEST(PagedAttention, CatchesALostLastTokenAtLength4096) {
  const Problem problem(
      "paged_attention heads=2 kv_heads=1 head_dim=128 pages=256 page_size=16 max_pages=256 dtype=bf16 "
      "scale=0.015625 lengths.data=4096 values=sparse:1");
  EXPECT_TRUE(passes(problem.verdict_on(problem.ideal())));
  EXPECT_FALSE(passes(problem.verdict_on(misreading(problem, "lengths", plus(-1)))));
}

TEST(PagedAttention, CatchesTheFaultsThatItInvites) {
  const std::string shape =
      "paged_attention batch=2 heads=4 kv_heads=2 head_dim=32 pages=8 page_size=16 max_pages=4 dtype=bf16 "
      "k_dtype=e4m3 v_dtype=i8 lengths.data=64,60 ";
  const Problem problem(shape + "scale=0.25 soft_cap=3");
  const auto fails = [&](const Tensors& outputs) { return problem.verdict_on(outputs).failed(); };
  EXPECT_FALSE(fails(problem.ideal()));
  EXPECT_TRUE(fails(solved(shape + "scale=0.25", problem.inputs))) << "no soft cap";
  EXPECT_TRUE(fails(solved(shape + "scale=0.1767767 soft_cap=3", problem.inputs))) << "1 / sqrt(head_dim)";
  EXPECT_TRUE(fails(misreading(problem, "lengths", [](const Tensor&, int64_t) { return 64; })))
      << "whole pages";
  EXPECT_TRUE(fails(misreading(problem, "block_tables", [](const Tensor&, int64_t i) { return i; })))
      << "no table";
  for (const char* name : {"k_scale", "v_scale"})
    EXPECT_TRUE(fails(misreading(problem, name, from_neighbour))) << "the next token's " << name;
}

TEST(PagedAttention, NamesABadLengthOrPage) {
  const auto error = [](const std::string& words) {
    return error_of(
        [&] { Problem("paged_attention heads=2 head_dim=1 pages=2 page_size=4 max_pages=2 " + words); });
  };
  EXPECT_THAT(error("kv_heads=3"), HasSubstr("kv_heads must divide heads=2, got 3"));
  EXPECT_THAT(error("kv_heads=1 lengths.data=9"),
              HasSubstr("lengths must be from 0 to 8, got lengths[0] = 9"));
  EXPECT_THAT(error("kv_heads=1 lengths.data=5 block_tables.data=0,2"), HasSubstr("block_tables[0,1] = 2"));
  EXPECT_EQ(error("kv_heads=1 lengths.data=4 block_tables.data=0,2"), "(no error)");
}

TEST(PagedAttention, NamesABadTableOfAnyKind) {
  const auto error = [](const std::string& words) {
    return error_of(
        [&] { Problem("paged_attention heads=1 kv_heads=1 head_dim=1 pages=2 page_size=4 " + words); });
  };
  const std::string csr = "table=csr max_pages=2 kv_indptr.data=";
  EXPECT_THAT(error(csr + "0,3"), HasSubstr("kv_indptr must rise from 0 to at most 2, got kv_indptr[1] = 3"));
  EXPECT_THAT(error(csr + "0,1 last_page_len.data=0"), HasSubstr("got last_page_len[0] = 0"));
  EXPECT_THAT(error(csr + "0,2 kv_indices.data=1,2"), HasSubstr("below pages=2, got kv_indices[1] = 2"));
  EXPECT_THAT(error("varlen=true batch=2 tq=3 cu_seqlens_q.data=0,2,1"),
              HasSubstr("got cu_seqlens_q[2] = 1"));
  EXPECT_THAT(error("table=sparse topk=3 indices.data=-1,8,0"), HasSubstr("below 8, got indices[0,1] = 8"));
  EXPECT_THAT(error("table=sparse topk=3 indices.data=5,-1,5"),
              HasSubstr("indices must not repeat within a row, got indices[0,2] = 5 again"));
  EXPECT_THAT(error("table=sparse index_block=3"), HasSubstr("index_block must divide page_size=4, got 3"));
}

TEST(PagedAttention, TheQueriesAreTheLastTokens) {
  const auto means = [](const std::string& words) {
    return Problem(
               "paged_attention varlen=true tq=3 heads=1 kv_heads=1 head_dim=1 pages=2 page_size=2 "
               "max_pages=2 "
               "dtype=f32 q.data=0,0,0 block_tables.data=1,0 v_pages.data=18,27,3,9 cu_seqlens_q.data=0,3 " +
               words)
        .ideal("out");
  };
  EXPECT_THAT(means("lengths.data=4"), ElementsAre(6, 10, 14.25));
  EXPECT_THAT(means("lengths.data=2"), ElementsAre(0, 3, 6));
  EXPECT_THAT(means("lengths.data=4 window_left=1"), ElementsAre(6, 13.5, 22.5));
  EXPECT_THAT(means("lengths.data=4 chunk=2 causal=false"), ElementsAre(6, 22.5, 22.5));
}

TEST(PagedAttention, LayoutsAndPackingsChangeNoValue) {
  const std::string line =
      "paged_attention batch=3 heads=4 kv_heads=2 head_dim=3 pages=6 page_size=2 k_dtype=e4m3 v_dtype=e4m3 ";
  for (const char* words : {"kv_layout=nhd", "kv_layout=hnd packing=kv", "packing=kv"})
    EXPECT_EQ(Problem(line + words).ideal("out"), Problem(line).ideal("out")) << words;
}

TEST(PagedAttention, ASampledPrefillAgreesWithTheWhole) {
  const std::string line =
      "paged_attention varlen=true batch=2 tq=90 heads=4 kv_heads=2 head_dim=8 pages=16 page_size=8 "
      "with_lse=true cu_seqlens_q.data=0,1,88 lengths.data=30,100";
  const Problem whole(line);
  const Problem sampled(line, {.sampling_threshold = 2e5});
  const Verdict verdict = sampled.verdict_on(whole.ideal());
  EXPECT_TRUE(passes(verdict));
  EXPECT_TRUE(verdict.sampled);
  EXPECT_TRUE(sampled.verdict_on(misreading(whole, "lengths", plus(-1))).failed());
}

TEST(MlaAttention, CatchesTheFaultsThatItInvites) {
  const std::string shape =
      "mla_attention table=sparse tq=2 h=4 pages=2 page_size=8 topk=5 with_lse=true "
      "indices.data=3,-1,9,0,15,-1,7,0,-1,2 ";
  const Problem problem(shape + "scale=0.072168784");
  const auto fails = [&](const Tensors& outputs) { return problem.verdict_on(outputs).failed(); };
  EXPECT_FALSE(fails(problem.ideal()));
  EXPECT_TRUE(fails(solved(shape + "scale=0.041666668", problem.inputs))) << "1 / sqrt(576)";
  EXPECT_TRUE(fails(solved(shape + "scale=0.072168784 lse_base=2", problem.inputs)));
  EXPECT_TRUE(fails(misreading(problem, "q_pe", [](const Tensor&, int64_t) { return 0; })))
      << "no positional part";
  const auto up_to_a_gap = [](const Tensor& indices, int64_t i) { return i == 0 ? indices[i] : -1; };
  EXPECT_TRUE(fails(misreading(problem, "indices", up_to_a_gap))) << "-1 ends the row";
  EXPECT_THAT(error_of([&] { parse_case(shape); }), HasSubstr("scale is required"));
}

TEST(MqaLogits, RectifiesBeforeWeightingAndMovesWindowsLeft) {
  const std::string line =
      "mqa_logits m=1 n=3 heads=2 head_dim=1 q.data=1,-2 kv.data=5,3,-1 kv_scale.data=1,2,0.5 "
      "weights.data=-1,10 k_start.data=1 k_end.data=7 ";
  EXPECT_THAT(Problem(line).ideal("logits"), ElementsAre(-kInfinity, -6, 10));
  EXPECT_THAT(Problem(line + "max_seqlen_k=3").ideal("logits"), ElementsAre(-6, 10, -kInfinity));
  EXPECT_THAT(error_of([&] { Problem(line + "max_seqlen_k=1"); }), HasSubstr("got 1 to 3 in row 0"));
}

TEST(MqaLogits, CatchesTheFaultsThatItInvites) {
  const Problem problem("mqa_logits m=4 n=40 heads=64 head_dim=128 k_end.values=causal values=integers:1");
  const auto fails = [&](const Tensors& outputs) { return problem.verdict_on(outputs).failed(); };
  EXPECT_FALSE(fails(problem.ideal()));
  EXPECT_TRUE(fails(misreading(problem, "k_end", plus(1))));
  EXPECT_TRUE(fails(misreading(problem, "k_start", plus(1))));
  EXPECT_TRUE(fails(misreading(problem, "kv_scale", from_neighbour)));
  EXPECT_TRUE(fails(misreading(problem, "weights", from_neighbour)));
  const auto without_one_term = [](const Tensor& q, int64_t i) { return i % 8192 == 8191 ? 0 : q[i]; };
  EXPECT_TRUE(fails(misreading(problem, "q", without_one_term))) << "the last head's last term";
}

TEST(MqaLogits, FindsWeightsRoundedToFp8) {
  const Problem problem("mqa_logits m=32 n=16 heads=64 head_dim=128 k_end.values=full");
  const auto rounded = [](const Tensor& weights, int64_t i) { return round_to(DType::e4m3, weights[i]); };
  EXPECT_TRUE(problem.verdict_on(misreading(problem, "weights", rounded)).failed());
}

TEST(MqaLogits, ASampleAgreesWithTheWholeAndDemandsNothingUnspecified) {
  const std::string line = "mqa_logits m=60 n=20 heads=2 head_dim=4 clean_logits=false values=normal:1";
  const Problem whole(line);
  const Problem sampled(line, {.sampling_threshold = 500});
  const Verdict verdict = sampled.verdict_on(whole.ideal());
  EXPECT_TRUE(passes(verdict));
  EXPECT_TRUE(verdict.sampled);
  EXPECT_GT(verdict.compared, 50);
  const StateMap states(sampled.expected.at("logits"));
  for (int64_t i = 0; i < whole.expected.at("logits").size(); ++i)
    ASSERT_TRUE(!states.must_be_written(i) || whole.expected.at("logits").state[i] == State::checked) << i;
}

TEST(PagedMqaLogits, ReadsValuesThenScalesAndLetsEachTokenSeeItself) {
  // The e4m3 values 1 and 2, then the f32 scales 2 and 8.
  const Problem problem(
      "paged_mqa_logits next_n=2 heads=1 head_dim=1 pages=1 page_size=2 max_pages=1 clean_logits=true "
      "q.data=1,3 weights.data=1,1 lengths.data=2 kv_cache.data=56,64,0,0,0,64,0,0,0,65");
  EXPECT_THAT(problem.ideal("logits"), ElementsAre(2, -kInfinity, 6, 48));
}

TEST(PagedMqaLogits, CatchesTheFaultsThatItInvites) {
  const Problem problem(
      "paged_mqa_logits batch=2 next_n=2 heads=8 head_dim=32 pages=4 page_size=16 max_pages=2 "
      "lengths.data=32,20 "
      "block_tables.data=2,0,3,1 values=integers:2");
  const auto fails = [&](const Tensors& outputs) { return problem.verdict_on(outputs).failed(); };
  EXPECT_FALSE(fails(problem.ideal()));
  EXPECT_TRUE(fails(misreading(problem, "lengths", plus(-1))));
  EXPECT_TRUE(fails(misreading(problem, "block_tables", from_neighbour)));
  const auto of_other_token = [](const Tensor& weights, int64_t i) { return weights[i ^ 8]; };
  EXPECT_TRUE(fails(misreading(problem, "weights", of_other_token)));
}

}  // namespace
}  // namespace karat
