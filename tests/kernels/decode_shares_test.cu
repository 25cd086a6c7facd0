// How the decoding kernels share out a batch's tokens, on the emulator.
#include <gtest/gtest.h>

#include <random>
#include <span>
#include <utility>

#include "decode/shares.cuh"

namespace karat::kernels::decode {
namespace {

/// `found` has room for a job of each sequence.
__global__ void walk(PagedAttention problem, unsigned index, Sharing sharing, Job* found, int* count) {
  Share share(problem, index, sharing, *shared_memory<Share::Scratch>());
  for (Jobs jobs; threadIdx.x < kWarpSize && share.next(true, jobs);) {
    if ((jobs.lanes >> threadIdx.x & 1) != 0) found[atomicAdd(count, 1)] = jobs.own;
  }
}

struct Outcome {
  Sharing sharing;
  std::vector<Ranges> recorded;
  std::vector<std::vector<Job>> of_sequence;
  std::vector<int64_t> tokens_of_share;

  Outcome(std::vector<int> lengths, int shares)
      : sharing{true, Sharing::count_shares(std::ssize(lengths), shares), 4, 8},
        recorded(lengths.size(), {-1, -1}),
        of_sequence(lengths.size()),
        tokens_of_share(shares) {
    const PagedAttention problem = {
        .table = {.lengths = {lengths.data(), DType::i32, {1}}, .capacity = INT32_MAX},
        .rows = std::ssize(lengths),
        .reach_left = INT32_MAX,
        .ranges = recorded.data()};
    std::vector<Job> found(lengths.size());
    for (unsigned index = 0; index < sharing.shares.value(); ++index) {
      int count = 0;
      launch_kernel(walk, {1, 2 * kWarpSize, sizeof(Share::Scratch)}, {}, problem, index, sharing,
                    found.data(), &count);
      for (const Job& job : std::span(found).first(count)) {
        of_sequence[job.b].push_back(job);
        tokens_of_share[index] += job.end - job.first;
      }
    }
  }
};

TEST(DecodeShares, DivideExactlyUpTo31Bits) {
  for (const int64_t value : {1L, 3L, 7L, 16L, 132L, 65537L, (1L << 30) + 1, (1L << 31) - 1, 1L << 40}) {
    const int64_t last = INT32_MAX / value * value;
    for (const int64_t x : {0L, value - 1, value, last - 1, last, int64_t{INT32_MAX}}) {
      if (x < 0 || x > INT32_MAX) continue;
      const auto [quotient, remainder] = SmallDivisor(value).into(static_cast<unsigned>(x));
      EXPECT_EQ(quotient, x / value) << x << " / " << value;
      EXPECT_EQ(remainder, x % value) << x << " % " << value;
    }
  }
}

TEST(DecodeShares, CoverEachTokenOnceInTheRecordedSlots) {
  for (unsigned trial = 1; trial <= 100; ++trial) {
    SCOPED_TRACE(trial);
    std::minstd_rand random(trial * 7919UL);
    std::vector<int> lengths(1 + random() % (trial % 2 == 0 ? 5 : 100));
    for (int& length : lengths) length = static_cast<int>(random() % (1U << random() % 16));
    const auto shares = static_cast<int>(1 + random() % 40);
    const Outcome outcome(lengths, shares);
    int last_slot = -1;
    for (size_t b = 0; b < lengths.size(); ++b) {
      const auto& ranges = outcome.of_sequence[b];
      ASSERT_FALSE(ranges.empty());
      ASSERT_EQ(outcome.recorded[b].end_slot - outcome.recorded[b].first_slot,
                ranges.size() > 1 ? ranges.size() : 0);
      unsigned end = 0;
      for (size_t i = 0; i < ranges.size(); ++i) {
        ASSERT_EQ(ranges[i].first, std::exchange(end, ranges[i].end));
        ASSERT_EQ(ranges[i].slot,
                  ranges.size() > 1 ? outcome.recorded[b].first_slot + static_cast<int>(i) : -1);
        if (ranges.size() > 1) {
          ASSERT_LT(std::exchange(last_slot, ranges[i].slot), ranges[i].slot);
        }
      }
      ASSERT_EQ(end, lengths[b]);
    }
    ASSERT_LT(last_slot, outcome.sharing.count_slots(std::ssize(lengths)));
  }
}

TEST(DecodeShares, SpreadOneLongSequenceAmongShortOnes) {
  std::vector<int> lengths(16, 500);
  lengths[3] = 32768;
  const Outcome outcome(lengths, 32);
  EXPECT_LT(*std::max_element(outcome.tokens_of_share.begin(), outcome.tokens_of_share.end()), 1500);
}

TEST(DecodeShares, LeaveEqualSequencesWholeWhenTheyFillTheGpu) {
  for (const Ranges& ranges : Outcome(std::vector(32, 8192), 33).recorded)
    EXPECT_EQ(ranges.end_slot, ranges.first_slot);
}

}  // namespace
}  // namespace karat::kernels::decode
