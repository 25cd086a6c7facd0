// Even shares of a batch's tokens (shares.cuh) as jobs of the Hopper forward, for MLA's decoding.
//
// A block has one tile of heads and one share. A job that is not a whole sequence leaves its o and lse as a
// partial result whose sum is 1, for merge_partials().
#pragma once

#include "attention/forward.cuh"
#include "decode/shares.cuh"

namespace karat::kernels::attention {

/// A job with a slot has that many rows of heads, and one more, added to its `result_head`.
struct SharedResults : ForwardResults {
  ForwardResults partial;

  [[nodiscard]] __device__ const ForwardResults& of_job(const Job& job, const Division& division) const {
    return job.result_head < (job.head + 1) * division.parts ? *this : partial;
  }
};

__device__ __forceinline__ void finish_softmax(const Problem& problem, const Division& division,
                                               const SharedResults& results, const Job& job, int warp,
                                               const RunningSoftmax& softmax, float (&factors)[2],
                                               bool has_lse) {
  finish_softmax(problem, division, results.of_job(job, division), job, warp, softmax, factors, has_lse);
}

template <DType kDType, int kCount>
__device__ __forceinline__ void store_o(const Problem& problem, const Division& division,
                                        const SharedResults& results, const Job& job, int warp,
                                        const float (&sums)[kCount], const float (&factors)[2],
                                        int first_channel) {
  store_o<kDType>(problem, division, results.of_job(job, division), job, warp, sums, factors, first_channel);
}

/// What is left of a block's list of jobs.
struct JobList {
  const decode::Job* next = nullptr;
  int count = 0;
};

struct Shares {
  decode::Sharing sharing;  ///< without cuts, nothing else is set
  int tiles, tile_heads;
  int64_t slots;
  decode::Job* lists;  ///< [tiles, slots]
  decode::PagedAttention problem;

  [[nodiscard]] ForwardResults partial_results() const {
    const int64_t pitch = problem.dvo, before = problem.heads;
    return {.o = {{problem.partials - before * pitch, DType::f32, {0, 0, pitch, 1}}},
            .lse = {&(problem.statistics - before)->largest, DType::f32, {0, 0, 2}},
            .unit = 1};
  }

  /// The whole block calls it. The first warp writes the list, and gets it.
  [[nodiscard]] __device__ __forceinline__ JobList list_jobs(decode::Share::Scratch& scratch) const {
    const unsigned index = blockIdx.x / tiles, tile = blockIdx.x % tiles;
    decode::Share share(problem, index, sharing, scratch);
    decode::Job* of_sequence = lists + tile * slots + index;
    JobList list;
#pragma unroll 1
    for (decode::Jobs jobs; threadIdx.x < kWarpSize && share.next(tile == 0, jobs);) {
      if ((jobs.lanes >> threadIdx.x & 1) != 0) of_sequence[jobs.own.b] = jobs.own;
      if (list.count == 0)
        list.next = of_sequence + jobs.of_lane(max(__ffs(static_cast<int>(jobs.lanes)), 1) - 1).b;
      list.count += __popc(jobs.lanes);
    }
    return list;
  }

  /// Takes the next job off a list, or one without steps. `sequence_of` is that of Schedule::job().
  template <class SequenceOf>
  __device__ __forceinline__ void take_job(Job& job, JobList& list, int columns,
                                           const SequenceOf& sequence_of) const {
    job.steps = 0;
    if (list.count-- <= 0) return;
    const decode::Job& listed = *list.next++;
    const auto head = static_cast<int>(blockIdx.x % tiles) * tile_heads;
    job = {.sequence = listed.sequence,
           .head = head,
           .result_head = (listed.slot + 1) * static_cast<int>(problem.heads) + head,
           .first_column = static_cast<int>(listed.first),
           .steps = max(ceil_div(static_cast<int>(listed.end - listed.first), columns), 1),
           .band = sequence_of(listed.sequence)};
    job.band.kv.length = static_cast<int>(listed.end);
  }

  /// At least `tile_heads` threads call it.
  __device__ void set_sums(const Job& job) const {
    if (job.result_head != job.head && static_cast<int>(threadIdx.x) < tile_heads)
      problem.statistics[job.result_head - problem.heads + threadIdx.x].sum = 1;
  }
};

}  // namespace karat::kernels::attention
