// The plans of the products on tensor cores.
#include <gmock/gmock.h>

#include <set>

#include "gemm/mma_plan.h"

namespace karat::kernels::pipeline {
namespace {

using ::testing::StrEq;
using ::testing::ThrowsMessage;

constexpr int kSms = 132;

/// Plans never read a tensor.
TensorView tensor(DType dtype, std::initializer_list<int64_t> shape) {
  alignas(16) static const char kAligned[16] = {};
  return TensorView::dense(kAligned, dtype, shape);
}

Plan dense_plan(int64_t m, int64_t n, int64_t k, int sms = kSms) {
  const GemmArgs args = {
      .a = tensor(DType::bf16, {m, k}), .b = tensor(DType::bf16, {n, k}), .d = tensor(DType::bf16, {m, n})};
  return make_plan(lower(args), {}, sms);
}

/// The rows times columns times steps of all jobs. It fails if two blocks start at the same place.
int64_t count_work(const Schedule& schedule, int n) {
  const int panels = schedule.count_panels();
  const auto fields = [](const Job& job) {
    return std::array{job.row, job.row_end, job.col, job.d_batch, job.batch, job.term, job.steps};
  };
  std::set<std::array<int, 3>> starts;
  int64_t work = 0;
  for (int index = 0; index < schedule.count_jobs(panels); ++index) {
    for (int rank = 0; rank < schedule.blocks_per_cluster(); ++rank) {
      const Job job = schedule.job(index, rank, panels);
      const Job first = schedule.job(index, 0, panels);
      EXPECT_TRUE(!schedule.is_single() || fields(schedule.job<true>(index, rank, panels)) == fields(job));
      EXPECT_TRUE(schedule.cluster_width == 2 || job.col == first.col);
      EXPECT_TRUE(schedule.cluster_height == 2 || job.row == first.row);
      EXPECT_TRUE(schedule.sharers > 1 || (job.term == first.term && job.steps == first.steps));
      if (job.row >= job.row_end || job.col >= n) continue;
      EXPECT_TRUE(starts.insert({job.row, job.col, job.term}).second);
      work += int64_t{job.steps} * std::min(job.row_end - job.row, schedule.tile_m) *
              std::min(n - job.col, schedule.tile_n);
    }
  }
  return work;
}

TEST(Reciprocal, DividesEveryJobNumber) {
  for (const int divisor : {1, 2, 3, 7, 132, 65535, 65537, (1 << 30) + 1, INT32_MAX}) {
    const int last = INT32_MAX / divisor * divisor;
    for (const int x : {0, divisor - 1, divisor, last - 1, last, INT32_MAX})
      EXPECT_EQ(Reciprocal(divisor).times(x), x / divisor) << x << " / " << divisor;
  }
}

TEST(GemmPlan, SumsEveryStepOfEveryTileOnce) {
  for (const int sms : {1, 2, 3, kSms}) {
    for (const int m : {1, 128, 129, 300, 2049, 5000}) {
      for (const int n : {1, 192, 257, 2112}) {
        const Schedule schedule = dense_plan(m, n, 4104, sms).schedule;
        EXPECT_LE(schedule.clusters * schedule.blocks_per_cluster(), sms);
        EXPECT_EQ(count_work(schedule, schedule.is_transposed ? m : n), int64_t{m} * n * 65);
        EXPECT_TRUE(schedule.sharers == 1 ||
                    schedule.count_jobs(schedule.count_panels()) == schedule.clusters)
            << "the sums of a shared tile overwrite the ring, so its cluster has no second job";
      }
    }
  }
}

Plan mma_plan(const GemmArgs& args) { return mma::make_plan(lower(args), {}, kSms, Splitting::allowed); }

TEST(MmaPlan, SumsEveryStepOfEveryTileOnce) {
  std::set<int> heights;
  for (const int m : {1, 33, 64, 129, 300, 5000}) {
    for (const int n : {1, 192, 4096, 14336}) {
      const Schedule schedule = mma_plan({.a = tensor(DType::bf16, {m, 4104}),
                                          .b = tensor(DType::bf16, {n, 4104}),
                                          .d = tensor(DType::bf16, {m, n})})
                                    .schedule;
      heights.insert(schedule.tile_m);
      EXPECT_EQ(count_work(schedule, n), int64_t{m} * n * 65);
    }
  }
  EXPECT_EQ(heights.size(), std::size(mma::kPlainShapes)) << "every instance has its use";
}

TEST(MmaPlan, StagesAnOperandWhoseLinesEndWithinAChunk) {
  TensorView padded = tensor(DType::bf16, {256, 104});
  padded.shape[1] = 100;
  const GemmArgs args = {.a = padded, .b = padded, .d = tensor(DType::bf16, {256, 256})};
  EXPECT_FALSE(make_plan(lower(args), {}, kSms).a.is_staged);
  EXPECT_TRUE(mma_plan(args).a.is_staged);
}

TEST(MmaPlan, GivesAnMMajorOperandWholeBoxes) {
  const Plan plan = mma_plan({.a = tensor(DType::bf16, {4096, 16}),
                              .b = tensor(DType::bf16, {4096, 4096}),
                              .d = tensor(DType::bf16, {16, 4096}),
                              .layout = GemmLayout::tn});
  EXPECT_FALSE(plan.a.is_staged);
  EXPECT_EQ(plan.schedule.tile_m % 64, 0);
}

TEST(GemmPlan, NarrowsTheTileToFillTheLastWave) {
  EXPECT_EQ(dense_plan(4096, 4096, 4096).schedule.tile_n, 256);
  EXPECT_EQ(dense_plan(4096, 2112, 7168).schedule.tile_n, 176);
}

TEST(GemmPlan, TransposesWhereTheRowsJustExceedWholeTiles) {
  const Schedule schedule = dense_plan(272, 16896, 4096).schedule;
  EXPECT_TRUE(schedule.is_transposed);
  EXPECT_EQ(schedule.tile_n, 144);
  EXPECT_FALSE(dense_plan(272, 16900, 4096).schedule.is_transposed) << "TMA cannot store such rows";
}

TEST(GemmPlan, StagesAThinOperandOnlyIfThereIsWorkspace) {
  const Product gradient = lower(GemmArgs{.a = tensor(DType::bf16, {4096, 16}),
                                          .b = tensor(DType::bf16, {4096, 4096}),
                                          .d = tensor(DType::bf16, {16, 4096}),
                                          .layout = GemmLayout::tn});
  EXPECT_TRUE(make_plan(gradient, {}, kSms).a.is_staged);
  EXPECT_EQ(make_plan(gradient, {}, kSms, Splitting::never).workspace_bytes, 0);
}

TEST(GemmPlan, UsesWorkspaceOnlyForFewTilesOrOddPitches) {
  EXPECT_EQ(dense_plan(4096, 4096, 4096).workspace_bytes, 0);
  EXPECT_GT(dense_plan(16, 64, 65536).schedule.splits, 1);
  EXPECT_GT(dense_plan(16, 1024, 4096).schedule.sharers, 1);
  EXPECT_EQ(dense_plan(16, 1024, 4096).workspace_bytes, 0);
  EXPECT_EQ(dense_plan(4096, 4096, 4095).workspace_bytes, size_t{2} * 4096 * 4096 * 2);
}

TEST(GemmPlan, StagesScalesOnlyWhereThatPays) {
  const auto plan_of = [](int64_t side, int64_t block_k, int64_t block_n) {
    const int64_t blocks = block_k == 0 ? 1 : side / block_k;
    const ScaledGemmArgs args = {.a = tensor(DType::e4m3, {side, side}),
                                 .a_scale = tensor(DType::f32, {side, blocks}),
                                 .b = tensor(DType::e4m3, {side, side}),
                                 .b_scale = tensor(DType::f32, {side / block_n, blocks}),
                                 .d = tensor(DType::bf16, {side, side}),
                                 .blocks = {1, block_k, block_n, block_k}};
    return make_plan(lower(args), {}, kSms);
  };
  EXPECT_EQ(plan_of(4096, 128, 128).workspace_bytes, 0);
  EXPECT_TRUE(plan_of(4096, 32, 1).b.scales.is_staged);
  EXPECT_TRUE(plan_of(8192, 128, 128).a.scales.is_staged);
  EXPECT_FALSE(plan_of(8192, 128, 128).b.scales.is_staged);
  EXPECT_TRUE(plan_of(8192, 0, 1).scales_last);
  EXPECT_EQ(plan_of(8192, 0, 1).schedule.tile_n, 256);
}

TEST(GemmPlan, FusesAGateUnlessItsResultsAreF32) {
  GemmArgs args = {.a = tensor(DType::bf16, {4096, 4096}),
                   .b = tensor(DType::bf16, {8192, 4096}),
                   .d = tensor(DType::bf16, {4096, 4096}),
                   .epilogue = {.activation = Activation{.gated = true}}};
  const Plan plan = make_plan(lower(args), {}, kSms);
  EXPECT_TRUE(plan.fuses && plan.schedule.pairs_halves);
  EXPECT_EQ(plan.workspace_bytes, 0);
  args.d.dtype = DType::f32;
  EXPECT_EQ(make_plan(lower(args), {}, kSms).workspace_bytes, sizeof(float) * 4096 * 8192);
}

TEST(GemmPlan, ReadsBf16GroupsAlongKInPlace) {
  const GroupedGemmArgs args = {.a = tensor(DType::bf16, {1000, 256}),
                                .b = tensor(DType::bf16, {1000, 512}),
                                .d = tensor(DType::f32, {3, 256, 512}),
                                .groups = tensor(DType::i32, {3}),
                                .grouping = Grouping::k_contiguous,
                                .layout = GemmLayout::tn};
  EXPECT_EQ(make_plan(lower(args), {}, kSms).schedule.walk, Walk::shifted_groups);
}

TEST(GemmPlan, ClampsGroupSizesThatBreakTheRules) {
  const std::vector<int32_t> sizes = {200, -5, INT32_MAX, 7};
  const GroupedGemmArgs args = {.a = tensor(DType::bf16, {300, 8}),
                                .b = tensor(DType::bf16, {4, 8, 8}),
                                .d = tensor(DType::bf16, {300, 8}),
                                .groups = TensorView::dense(sizes.data(), DType::i32, {4}),
                                .grouping = Grouping::ragged};
  std::vector<int64_t> workspace(make_plan(lower(args), {}, kSms).workspace_bytes / sizeof(int64_t));
  const Launch launch = {.workspace = workspace.data()};
  Plan plan = make_plan(lower(args), launch, kSms);
  plan.schedule.tile_m = kTileM;
  plan.schedule.cluster_height = 1;
  list_groups(plan, launch);
  std::vector<std::array<int, 3>> panels;
  for (int i = 0; i < plan.schedule.count_panels(); ++i) {
    const Panel& panel = plan.schedule.panels[i];
    panels.push_back({panel.group, panel.row, panel.row_end});
  }
  EXPECT_EQ(panels, (std::vector<std::array<int, 3>>{{0, 0, 200}, {0, 128, 200}, {2, 200, 300}}));
}

TEST(GemmArguments, ErrorsNameTheRuleAndTheValue) {
  ScaledGemmArgs scaled = {.a = tensor(DType::e4m3, {2, 130}),
                           .a_scale = tensor(DType::f32, {2, 1}),
                           .b = tensor(DType::e2m1, {6, 130}),
                           .b_scale = tensor(DType::f32, {1, 2}),
                           .d = tensor(DType::bf16, {2, 6})};
  EXPECT_THAT(
      [&] { scaled.check(); },
      ThrowsMessage<Error>(StrEq("scaled_gemm: a_scale must be f32 or e8m0 or e4m3 [2,2], got f32 [2,1]")));
  scaled.blocks.a_k = 0;
  scaled.gaps = {.left = 3, .mid = 1, .right = 1};
  EXPECT_THAT([&] { scaled.check(); },
              ThrowsMessage<Error>(StrEq("scaled_gemm: head_left + head_right must divide n, got 4")));
  const GroupedGemmArgs grouped = {.a = tensor(DType::f16, {5, 8}),
                                   .b = tensor(DType::f16, {2, 3, 8}),
                                   .d = tensor(DType::f16, {5, 3}),
                                   .groups = tensor(DType::i32, {2})};
  EXPECT_THAT([&] { grouped.check(); },
              ThrowsMessage<Error>(StrEq("grouped_gemm: group_ids must be i32 [5], got i32 [2]")));
}

}  // namespace
}  // namespace karat::kernels::pipeline
