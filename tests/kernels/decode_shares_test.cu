// How the Hopper paged attention shares out a batch's tokens, on the emulator.
#include <gtest/gtest.h>

#include <random>
#include <span>
#include <utility>

#include "decode/shares.cuh"

namespace karat::kernels::decode {
namespace {

constexpr int kRound = 64;

/// `ranges` has room for one of each sequence.
__global__ void walk(PagedAttention problem, int index, int shares, TokenRange* ranges, int* count) {
  Share<kRound> share(problem, index, shares);
  for (TokenRange range = {}; threadIdx.x == 0 && share.next(problem, true, range);)
    ranges[(*count)++] = range;
}

struct Sharing {
  std::vector<Ranges> recorded;
  std::vector<std::vector<TokenRange>> of_sequence;
  std::vector<int64_t> tokens_of_share;

  Sharing(std::vector<int> lengths, int shares)
      : recorded(lengths.size(), {-1, -1}), of_sequence(lengths.size()), tokens_of_share(shares) {
    const PagedAttention problem = {
        .table = {.lengths = {lengths.data(), DType::i32, {1}}, .capacity = INT32_MAX},
        .rows = std::ssize(lengths),
        .reach_left = INT32_MAX,
        .ranges = recorded.data()};
    std::vector<TokenRange> ranges(lengths.size());
    for (int index = 0; index < shares; ++index) {
      int count = 0;
      launch_kernel(walk, {1, kWarpSize}, {}, problem, index, shares, ranges.data(), &count);
      for (const TokenRange& range : std::span(ranges).first(count)) {
        of_sequence[range.b].push_back(range);
        tokens_of_share[index] += range.end - range.first;
      }
    }
  }
};

TEST(DecodeShares, CoverEachTokenOnceInTheRecordedSlots) {
  for (unsigned trial = 1; trial <= 100; ++trial) {
    SCOPED_TRACE(trial);
    std::minstd_rand random(trial * 7919UL);
    std::vector<int> lengths(1 + random() % (trial % 2 == 0 ? 5 : 100));
    for (int& length : lengths) length = static_cast<int>(random() % (1U << random() % 16));
    const auto shares = static_cast<int>(1 + random() % 40);
    const Sharing sharing(lengths, shares);
    int last_slot = -1;
    for (size_t b = 0; b < lengths.size(); ++b) {
      const auto& ranges = sharing.of_sequence[b];
      ASSERT_FALSE(ranges.empty());
      ASSERT_EQ(sharing.recorded[b].count, ranges.size() > 1 ? ranges.size() : 0);
      unsigned end = 0;
      for (size_t i = 0; i < ranges.size(); ++i) {
        ASSERT_EQ(ranges[i].first, std::exchange(end, ranges[i].end));
        ASSERT_EQ(ranges[i].slot,
                  ranges.size() > 1 ? sharing.recorded[b].first_slot + static_cast<int>(i) : -1);
        if (ranges.size() > 1) {
          ASSERT_LT(std::exchange(last_slot, ranges[i].slot), ranges[i].slot);
        }
      }
      ASSERT_EQ(end, lengths[b]);
    }
    ASSERT_LT(last_slot, Share<kRound>::count_slots(std::ssize(lengths), shares));
  }
}

TEST(DecodeShares, SpreadOneLongSequenceAmongShortOnes) {
  std::vector<int> lengths(16, 500);
  lengths[3] = 32768;
  const Sharing sharing(lengths, 32);
  EXPECT_LT(*std::max_element(sharing.tokens_of_share.begin(), sharing.tokens_of_share.end()), 1500);
}

TEST(DecodeShares, LeaveEqualSequencesWholeWhenTheyFillTheGpu) {
  for (const Ranges& ranges : Sharing(std::vector(32, 8192), 33).recorded) EXPECT_EQ(ranges.count, 0);
}

}  // namespace
}  // namespace karat::kernels::decode
