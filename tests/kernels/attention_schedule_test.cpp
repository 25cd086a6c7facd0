// The parts of the tuned attention kernels that are plain C++: visible ranges, and the jobs that cover them.
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "attention/schedule.cuh"

namespace karat::kernels::attention {
namespace {

using ::testing::StrEq;
using ::testing::ThrowsMessage;

constexpr int kHeads = 4;
constexpr int kKvHeads = 2;
constexpr int kLongest = 40;

/// Lengths of one side, and slots with gaps for thd.
struct Lengths {
  std::vector<int> each, totals = {0}, offsets;

  Lengths(int sequences, std::minstd_rand& random) : offsets{static_cast<int>(random() % 20)} {
    for (int n = 0; n < sequences; ++n) {
      each.push_back(random() % 4 == 0 ? 0 : static_cast<int>(random() % (kLongest + 1)));
      totals.push_back(totals.back() + each.back());
      offsets.push_back(offsets.back() + each.back() + static_cast<int>(random() % 3 * 9));
    }
  }
};

TensorView view_of(const std::vector<int>& values) {
  return TensorView::dense(values.data(), DType::i32, {std::ssize(values)});
}

struct RandomProblem {
  std::minstd_rand random;
  int b = static_cast<int>(1 + random() % 5);
  Lengths q{b, random}, kv{b, random};
  Attention attention;

  explicit RandomProblem(unsigned seed) : random(seed * 7919UL) {
    const bool thd = random() % 2 == 0;
    const auto tensor = [&](const Lengths& lengths, int heads) {
      return AttentionInput{
          thd ? TensorView::dense(nullptr, DType::f16, {lengths.offsets.back() + 1, heads, 8})
              : TensorView::dense(nullptr, DType::f16, {b, kLongest, heads, 8})};
    };
    const auto window = [&] { return random() % 2 == 0 ? -1 : static_cast<int64_t>(random() % 20); };
    attention = {.inputs = {tensor(q, kHeads), tensor(kv, kKvHeads), tensor(kv, kKvHeads)},
                 .format = thd ? AttentionFormat::thd : AttentionFormat::bshd,
                 .mask = static_cast<AttentionMask>(1 + random() % 3 * 2),  // the three with padding
                 .window_left = window(),
                 .window_right = window(),
                 .window_align = static_cast<WindowAlign>(random() % 2),
                 .seqlens_q = view_of(q.each),
                 .seqlens_kv = view_of(kv.each),
                 .cu_seqlens_q = view_of(q.totals),
                 .cu_seqlens_kv = view_of(kv.totals),
                 .offsets_q = view_of(q.offsets),
                 .offsets_kv = view_of(kv.offsets),
                 .sq = kLongest,
                 .skv = kLongest};
  }

  [[nodiscard]] bool sees(int n, int i, int j) const {
    const bool causal = attention.mask != AttentionMask::padding;
    const bool bottom_right = causal ? attention.mask == AttentionMask::padding_causal_bottom_right
                                     : attention.window_align == WindowAlign::bottom_right;
    const int diagonal = i + (bottom_right ? kv.each[n] - q.each[n] : 0);
    return i < q.each[n] && j < kv.each[n] && (!causal || j <= diagonal) &&
           (attention.window_left < 0 || j >= diagonal - attention.window_left) &&
           (attention.window_right < 0 || j <= diagonal + attention.window_right);
  }
};

TEST(AttentionProblem, RangesHoldExactlyTheVisiblePairs) {
  for (unsigned seed = 1; seed <= 60; ++seed) {
    const RandomProblem made(seed);
    const Problem problem = Problem::of(made.attention);
    for (int pair = 0; pair < made.b * kLongest * kLongest; ++pair) {
      const int n = pair / kLongest / kLongest, i = pair / kLongest % kLongest, j = pair % kLongest;
      const Sequence sequence = problem.sequence(n);
      ASSERT_EQ(sequence.keys_of(i).holds(j), made.sees(n, i, j)) << "seed " << seed << ", pair " << pair;
      ASSERT_EQ(sequence.queries_of(j).holds(i), made.sees(n, i, j)) << "seed " << seed << ", pair " << pair;
    }
  }
}

/// How often the jobs meet each visible pair, by sequence, query head, query and key.
std::map<std::array<int, 4>, int> count_pairs(const Problem& problem, const Schedule& schedule) {
  const auto [parts, packing] = schedule.division;
  const int members = schedule.rows_are_keys ? problem.group / parts : packing.heads;
  std::map<std::array<int, 4>, int> counts;
  for (int index = 0; index < schedule.jobs; ++index) {
    const Job job = schedule.job(problem, index);
    const int first_head = schedule.rows_are_keys ? job.result_head * members : job.head;
    for (int row = job.first_row; row < job.first_row + schedule.tiling.rows; ++row) {
      for (int column = job.first_column; column < job.first_column + job.steps * schedule.columns.value;
           ++column) {
        if (!job.band.keys_of(row).holds(column)) continue;
        for (int head = first_head; head < first_head + members; ++head)
          ++counts[schedule.rows_are_keys ? std::array{job.sequence, head, column, row}
                                          : std::array{job.sequence, head, row, column}];
      }
    }
  }
  return counts;
}

/// The rows of results that the jobs write, each as often as it is written.
int count_results(const Problem& problem, const Schedule& schedule) {
  int rows = 0;
  for (int index = 0; index < schedule.jobs; ++index) {
    const Job job = schedule.job(problem, index);
    if (job.steps > 0) rows += std::min(schedule.tiling.rows, job.band.q.length - job.first_row);
  }
  return rows * schedule.division.packing.heads;
}

TEST(AttentionSchedule, MeetsEachVisiblePairOnceAndWritesEveryRow) {
  for (unsigned seed = 1; seed <= 120; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem made(seed);
    const Problem problem = Problem::of(made.attention);
    const bool rows_are_keys = seed % 2 == 0;
    const Division division = {static_cast<int>(1 + seed / 2 % (rows_are_keys ? 2 : 3)),
                               Packing::of(seed % 8 == 1 ? 2 : 1)};
    Schedule schedule = Schedule::of(problem, rows_are_keys, 16, 12, division);
    schedule.cut(1 + seed % 5, seed % 7);
    schedule.by_head = !problem.queries.thd && seed % 3 == 0;

    std::map<std::array<int, 4>, int> visible;
    for (int pair = 0; pair < made.b * kLongest * kLongest; ++pair) {
      const int n = pair / kLongest / kLongest, i = pair / kLongest % kLongest, j = pair % kLongest;
      for (int head = 0; head < kHeads && made.sees(n, i, j); ++head) visible[{n, head, i, j}] = 1;
    }
    ASSERT_TRUE(count_pairs(problem, schedule) == visible);
    EXPECT_EQ(
        count_results(problem, schedule),
        (rows_are_keys ? made.kv.totals.back() * kKvHeads : made.q.totals.back() * kHeads) * division.parts);
  }
}

TEST(AttentionSchedule, DividesExactly) {
  for (const int divisor : {1, 2, 3, 7, 176, 65537, 1 << 30, INT32_MAX}) {
    for (const int x : {0, 1, divisor - 1, divisor, INT32_MAX / divisor * divisor - 1, INT32_MAX}) {
      const auto [quotient, remainder] = SmallDivisor(divisor).into(x);
      ASSERT_EQ(quotient, x / divisor);
      ASSERT_EQ(remainder, x % divisor);
    }
  }
}

TEST(AttentionSchedule, PacksRowsExactly) {
  for (int heads = 1; heads <= 256; ++heads) {
    for (int row = 0; row < 256; ++row) ASSERT_EQ(Packing::of(heads).query_of(row), row / heads);
  }
}

TEST(AttentionSchedule, DividesOnlyWhatLeavesTheGpuIdle) {
  const auto llama = [](int64_t b, int64_t sq, int64_t skv) {
    const AttentionInput kv = {TensorView::dense(nullptr, DType::bf16, {b, skv, 8, 128})};
    return Problem::of({.inputs = {{TensorView::dense(nullptr, DType::bf16, {b, sq, 32, 128})}, kv, kv}});
  };
  EXPECT_EQ(divide_backward(llama(1, 512, 512), 128, 128, 132).parts, 4);
  EXPECT_EQ(divide_backward(llama(8, 4096, 4096), 128, 128, 132).parts, 1);
  const Division decoding = divide_forward(llama(1, 4, 32768), 128, 128, true, 132);
  EXPECT_EQ(decoding.packing.heads, 4);
  EXPECT_EQ(decoding.parts, 16);
  EXPECT_EQ(divide_forward(llama(1, 4096, 4096), 128, 128, true, 132).parts, 1);
}

TEST(AttentionProblem, PhiloxGivesThePublishedWords) {
  const uint4 words = philox4x32_10({0, 0, 0, 0}, PhiloxKey::of(0));
  EXPECT_THAT((std::array{words.x, words.y, words.z, words.w}),
              ::testing::ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
}

TEST(AttentionArguments, ErrorsNameTheRuleAndTheValue) {
  const float data = 0;
  const auto heads = [&](int64_t count) { return TensorView::dense(&data, DType::f16, {1, 5, count, 8}); };
  AttentionFwdArgs args = {.attention = {.inputs = {{heads(4)}, {heads(3)}, {heads(3)}}},
                           .o = {heads(4)},
                           .lse = TensorView::dense(&data, DType::f32, {1, 4, 5})};
  EXPECT_THAT([&] { args.check(); }, ThrowsMessage<Error>(StrEq("attention_fwd: hk must divide h, got 3")));
  args.attention.inputs.k.values = heads(2);
  EXPECT_THAT([&] { args.check(); },
              ThrowsMessage<Error>(StrEq("attention_fwd: v must be f16 [1,5,2,8], got f16 [1,5,3,8]")));
  args.attention.inputs.v.values = heads(2);
  args.attention.mask = AttentionMask::padding;
  EXPECT_THAT([&] { args.check(); },
              ThrowsMessage<Error>(StrEq("attention_fwd: seqlens_q must be i32 [1], got nothing")));
}

}  // namespace
}  // namespace karat::kernels::attention
