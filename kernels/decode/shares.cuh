// Shares out the tokens of a batch evenly, whatever its lengths, which only the device knows.
//
// The sequences are laid end to end, each after a gap that stands for the time to start it, and that line is
// cut into equal shares. So a share is some whole sequences, and a range of another at either end.
// Each row of q counts as a sequence, of the tokens that it sees.
#pragma once

#include "common/team.cuh"
#include "decode/attention.cuh"

namespace karat::kernels::decode {

/// The line is measured in steps of so many tokens.
inline constexpr unsigned kStep = 16;

/// Row b of q against tokens [first, end) of its sequence.
struct Job {
  unsigned b, first, end;
  int slot;  ///< of its partial result; -1 if it has all that the row sees
  int sequence, first_entry;
  int position;  ///< the query's
};

/// Jobs in the registers of a warp.
struct Jobs {
  Job own;
  unsigned lanes;  ///< a bit for each lane that has one

  [[nodiscard]] __device__ __forceinline__ Job of_lane(int lane) const {
    const auto get = [&](auto field) { return __shfl_sync(kWholeWarp, field, lane); };
    return {get(own.b),        get(own.first),       get(own.end),     get(own.slot),
            get(own.sequence), get(own.first_entry), get(own.position)};
  }
};

struct Sharing {
  bool cuts;  ///< if not, every sequence is a share
  SmallDivisor shares;
  unsigned gap, shortest;  ///< in steps. With few tokens the last shares are empty.

  /// With a multiple of the batch, equal lengths are cut alike, or not at all.
  static SmallDivisor count_shares(int64_t batch, int64_t most) {
    return SmallDivisor(most % batch <= most / 8 ? most - most % batch : most);
  }
  /// The slots for partial results. Share s puts that of sequence b in slot s + b.
  [[nodiscard]] int64_t count_slots(int64_t batch) const { return cuts ? batch + shares.value() - 1 : 0; }
  /// Whether the line can be measured in 31 bits.
  [[nodiscard]] bool can_measure(int64_t batch, int64_t longest) const {
    return batch * (gap + longest / kStep + 1) <= INT32_MAX;
  }
};

class Share {
 public:
  struct Scratch {
    unsigned spans[kWarpSize];  ///< of each warp's sequences
    unsigned b, start;
  };

  /// A whole block of whole warps calls it.
  __device__ __forceinline__ Share(const PagedAttention& problem, unsigned index, const Sharing& sharing,
                                   Scratch& scratch)
      : problem_(problem),
        sharing_(sharing),
        index_(index),
        b_(sharing.cuts ? 0 : index),
        after_(sharing.cuts ? static_cast<unsigned>(problem.rows) : index + 1) {
    if (after_ - b_ > kWarpSize) find_first_sequence(scratch);
  }

  /// Gives a whole warp the jobs of the next 32 sequences, or returns false. One of the warps with this share
  /// has to pass `records` as true, and fills in its part of `problem.ranges`.
  __device__ __forceinline__ bool next(bool records, Jobs& jobs) {
    if (b_ >= after_ || start_ >= end_) return false;
    const unsigned b = b_ + threadIdx.x % kWarpSize;
    const Keys keys = problem_.keys_of(std::min(b, after_ - 1));
    const unsigned span = b < after_ ? span_of(keys) : 0;
    const unsigned finish = start_ + add_lanes(span);
    const unsigned origin = finish - span + sharing_.gap;
    b_ += kWarpSize;
    start_ = __shfl_sync(kWholeWarp, finish, kWarpSize - 1);
    if (sharing_.cuts && after_ <= kWarpSize) cut(start_);

    const unsigned first = std::max(begin_, origin), end = std::min(end_, finish);
    const bool is_whole = first == origin && end == finish;
    const auto token = [&](unsigned step) {
      return keys.first + std::min<unsigned>((step - origin) * kStep, keys.count);
    };
    const unsigned slot = index_ + b;
    jobs = {{b, token(first), token(end), is_whole ? -1 : static_cast<int>(slot), keys.sequence,
             keys.first_entry, keys.first + keys.position},
            __ballot_sync(kWholeWarp, first < end)};
    if (records && sharing_.cuts && first < end) {
      if (first == origin) problem_.ranges[b].first_slot = slot;
      if (end == finish) problem_.ranges[b].end_slot = is_whole ? slot : slot + 1;
    }
    return true;
  }

 private:
  /// An empty sequence has zeros to write.
  [[nodiscard]] __device__ unsigned span_of(const Keys& keys) const {
    return sharing_.gap + std::max(ceil_div<unsigned>(keys.count, kStep), 1U);
  }

  /// Of this lane and those before it.
  __device__ __forceinline__ static unsigned add_lanes(unsigned span) {
#pragma unroll
    for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned lower = __shfl_up_sync(kWholeWarp, span, distance);
      if (threadIdx.x % kWarpSize >= distance) span += lower;
    }
    return span;
  }

  __device__ __forceinline__ void cut(unsigned total) {
    const SmallDivisor& shares = sharing_.shares;
    const auto [each, rest] = shares.into(std::max(total, shares.value() * sharing_.shortest));
    begin_ = each * index_ + shares.into(rest * index_).quotient;
    end_ = each * (index_ + 1) + shares.into(rest * (index_ + 1)).quotient;
  }

  /// Each thread measures a run of sequences.
  __device__ __forceinline__ void find_first_sequence(Scratch& scratch) {
    const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const unsigned run = after_ <= blockDim.x ? 1 : ceil_div(after_, blockDim.x);
    const unsigned first = threadIdx.x * run;
    unsigned span = 0;
#pragma unroll 1
    for (unsigned b = first; b < std::min(first + run, after_); ++b) span += span_of(problem_.keys_of(b));
    const unsigned through = add_lanes(span);
    if (lane == kWarpSize - 1) scratch.spans[warp] = through;
    __syncthreads();
    const unsigned of_warp = lane < blockDim.x / kWarpSize ? scratch.spans[lane] : 0;
    const unsigned total = __reduce_add_sync(kWholeWarp, of_warp);
    const unsigned start = __reduce_add_sync(kWholeWarp, lane < warp ? of_warp : 0) + through - span;
    cut(total);
    if (begin_ - start < span) {
      scratch.b = first;
      scratch.start = start;
    }
    __syncthreads();
    b_ = begin_ < total ? scratch.b : after_;
    start_ = begin_ < total ? scratch.start : total;
  }

  const PagedAttention& problem_;
  const Sharing& sharing_;
  unsigned index_;
  unsigned b_, after_;  ///< the sequences that are left
  unsigned start_ = 0;  ///< of the gap before sequence b_
  unsigned begin_ = 0, end_ = UINT32_MAX;
};

}  // namespace karat::kernels::decode
