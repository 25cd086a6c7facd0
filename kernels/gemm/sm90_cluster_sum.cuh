// Adds up one tile's partial sums across the blocks of a cluster, through their shared memory.
//
// Warp w's 16 rows belong to block w % blocks, so all blocks receive at once. The parts land in the ring's
// stages, which are free because such a cluster has only one job, and are added in a fixed order.
#pragma once

#include "gemm/sm90_output.cuh"

namespace karat::kernels::pipeline {

inline constexpr int kConsumerWarps = kTileM / kChunkRows;

class ClusterSum {
 public:
  /// The most room that one block needs, in warps' parts: it owns two warps and hears from six blocks.
  static constexpr int kParts = 12;
  static_assert(kMostSharers == 8);

  __device__ void init(int blocks) {
    stages_free_.init(kConsumerWarps * blocks);
    for (sm90::Barrier& barrier : landed_) barrier.init(1);
  }

  /// Every consumer warp calls this once it has finished with the stages.
  __device__ void leave_stages(int blocks) {
    if (lane() < blocks) stages_free_.arrive_in_block(lane());
  }

  /// Returns whether this warp now holds the whole sums. Its wait also keeps the block alive for the others'
  /// arrivals.
  template <class Sum, int kCount>
  __device__ __forceinline__ bool add(Sum (&sums)[kCount], void* stages, int warp, int rank, int blocks) {
    using Part = float4[kCount / 4][kWarpSize];
    const int owner = warp % blocks;
    Part* parts = static_cast<Part*>(stages) + warp / blocks * (blocks - 1);
    stages_free_.wait(0);
    if (rank != owner) {
      Part& part = parts[rank - (rank > owner ? 1 : 0)];
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        sm90::send_to_block(
            owner, part[i / 4][lane()],
            {bits_of(sums[i]), bits_of(sums[i + 1]), bits_of(sums[i + 2]), bits_of(sums[i + 3])},
            landed_[warp]);
      }
      return false;
    }
    if (lane() == 0) landed_[warp].arrive_expecting((blocks - 1) * sizeof(Part));
    landed_[warp].wait(0);
#pragma unroll 1
    for (int other = 0; other < blocks - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float4 four = parts[other][i / 4][lane()];
        add_bits(sums[i], four.x);
        add_bits(sums[i + 1], four.y);
        add_bits(sums[i + 2], four.z);
        add_bits(sums[i + 3], four.w);
      }
    }
    return true;
  }

 private:
  __device__ static float bits_of(float sum) { return sum; }
  __device__ static float bits_of(int sum) { return __int_as_float(sum); }
  __device__ static void add_bits(float& sum, float part) { sum += part; }
  __device__ static void add_bits(int& sum, float part) {
    sum = static_cast<int>(sum + __float_as_uint(part));
  }

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

  sm90::Barrier stages_free_;
  sm90::Barrier landed_[kConsumerWarps];
};

}  // namespace karat::kernels::pipeline
