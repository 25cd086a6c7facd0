// Shares out the tokens of a batch evenly, whatever its lengths, which only the device knows.
//
// The sequences are laid end to end, each after a gap that stands for the time to start it, and that line is
// cut into equal shares. So a share is some whole sequences, and a range of another at either end.
// Each row of q counts as a sequence, of the tokens that it sees.
#pragma once

#include "common/team.cuh"
#include "decode/attention.cuh"

namespace karat::kernels::decode {

/// Tokens [first, end) of sequence b.
struct TokenRange {
  unsigned b, first, end;
  int slot;  ///< of its partial result; -1 if it is the whole sequence
};

/// One share, in rounds of kRound tokens.
template <int kRound>
class Share {
 public:
  /// The slots for partial results. Share s puts that of sequence b in slot s + b.
  static int64_t count_slots(int64_t batch, int64_t shares) { return batch + shares - 1; }

  /// An empty one.
  Share() = default;

  /// A whole warp calls it. Few tokens make fewer than `most_shares`, and leave the last ones empty. With 0,
  /// the share is sequence `index`.
  __device__ Share(const PagedAttention& problem, int index, int most_shares) : index_(index) {
    if (most_shares == 0) {
      b_ = index;
      end_ = span_of(problem, index);
      return;
    }
    const auto batch = static_cast<int>(problem.rows);
    for (int first = 0; first < batch; first += kWarpSize)
      total_ += warp_reduce(span_of(problem, first + lane()), Sum{});
    shares_ = static_cast<int>(std::clamp<int64_t>(divide(total_, kShortestShare).quotient,
                                                   std::min(batch, most_shares), most_shares));
    // With a multiple of the batch, equal lengths are cut alike, or not at all.
    if (shares_ % batch <= shares_ / 8) shares_ -= shares_ % batch;
    if (index >= shares_) return;
    begin_ = divide(total_ * index, shares_).quotient;
    end_ = divide(total_ * (index + 1), shares_).quotient;
    find_first_sequence(problem);
  }

  /// Gives the share's next range, or returns false. One of the callers with this share has to pass `records`
  /// as true, and fills in `problem.ranges` for the sequences that start here.
  __device__ bool next(const PagedAttention& problem, bool records, TokenRange& range) {
    while (start_ < end_) {
      const int b = b_++;
      const int64_t length = problem.keys_of(b).count;
      const int64_t origin = start_ + kGap;
      start_ = origin + rounds_of(length);
      const int64_t first = std::max(begin_, origin) - origin;
      const int64_t end = std::min(end_, start_) - origin;
      if (first >= end) continue;
      const bool is_whole = first == 0 && start_ <= end_;
      if (records && first == 0)
        problem.ranges[b] = {index_ + b, is_whole ? 0 : share_at(start_ - 1) - index_ + 1};
      range = {static_cast<unsigned>(b), static_cast<unsigned>(first * kRound),
               static_cast<unsigned>(std::min(end * kRound, length)), is_whole ? -1 : index_ + b};
      return true;
    }
    return false;
  }

 private:
  // In rounds of 64 tokens on an H100, where gaps of 1 to 8 differ little.
  static constexpr int kGap = 4;
  static constexpr int kShortestShare = 2;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  /// An empty sequence has zeros to write.
  __device__ static int rounds_of(int64_t length) {
    return std::max(static_cast<int>(ceil_div(length, kRound)), 1);
  }
  [[nodiscard]] __device__ int span_of(const PagedAttention& problem, int b) const {
    return b < problem.rows ? kGap + rounds_of(problem.keys_of(b).count) : 0;
  }
  [[nodiscard]] __device__ int64_t share_at(int64_t round) const {
    return divide((round + 1) * shares_ - 1, total_).quotient;
  }

  __device__ void find_first_sequence(const PagedAttention& problem) {
    for (;; b_ += kWarpSize) {
      const int span = span_of(problem, b_ + lane());
      int through = span;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int lower = __shfl_up_sync(kWholeWarp, through, distance);
        if (lane() >= distance) through += lower;
      }
      const int passed = warp_reduce(start_ + through <= begin_ ? 1 : 0, Sum{});
      if (passed > 0) start_ += __shfl_sync(kWholeWarp, through, passed - 1);
      if (passed == kWarpSize) continue;
      b_ += passed;
      return;
    }
  }

  int index_ = 0;
  int shares_ = 0;
  int64_t total_ = 0;
  int64_t begin_ = 0, end_ = 0;
  int b_ = 0;
  int64_t start_ = 0;  ///< of the gap before sequence b_
};

}  // namespace karat::kernels::decode
