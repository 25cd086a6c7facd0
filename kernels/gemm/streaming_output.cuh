// The end of a tile of the streaming 4-bit product: the teams' and the cluster's sums, and their stores.
#pragma once

#include "common/convert.cuh"
#include "gemm/streaming_problem.cuh"

namespace karat::kernels::streaming {

/// A multiplying warp's part in the end of a tile.
struct Place {
  int strip, team;
  int first_row, rows, first_col;
};

__device__ __forceinline__ float4 add_up(const float4* first, int count, int stride) {
  float4 sums = {};
#pragma unroll 4
  for (int i = 0; i < count; ++i, first += stride) {
    const float4 part = *first;
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  return sums;
}

// At the end a lane has four columns of its strip, in each row that this calls `body` with.
template <class Body>
__device__ __forceinline__ void for_own_rows(const Plan& plan, const Place& place, const Body& body) {
#pragma unroll 1
  for (int row = 4 * place.team + lane() / 8; row < place.rows; row += 4 * plan.teams) body(row);
}

__device__ __forceinline__ float4 add_teams(const Plan& plan, int strip, int row) {
  return add_up(&shared_memory<WarpSums>()[strip].rows[row][lane() % 8], plan.teams,
                plan.strips * int{sizeof(WarpSums) / sizeof(float4)});
}

__device__ __forceinline__ void store(const Problem& p, const Place& place, int row, float4 sums) {
  const int first = place.first_col + lane() % 8 * 4;
  char* target = p.d.row(place.first_row + row).start;
  if (p.stores_fours && first < p.d.cols) {
    reinterpret_cast<uint2*>(target)[first / 4] = {narrow_pair(sums.x, sums.y, p.d.dtype),
                                                   narrow_pair(sums.z, sums.w, p.d.dtype)};
    return;
  }
#pragma unroll 1
  for (int col = first; col < first + 4 && col < p.d.cols; ++col) {
    store_float(target, col * p.d.step, p.d.dtype, sums.x);
    sums = {sums.y, sums.z, sums.w, 0};
  }
}

#if __CUDA_ARCH__ >= 900

/// The blocks of a cluster finish the strips' rows in turn, for which all send their sums. A block's wait
/// keeps it alive until they have.
class ClusterSum {
 public:
  __device__ ClusterSum(const Plan& plan, int rank)
      : plan_(plan), rank_(rank), landed_(*shared_at<sm90::Barrier>(plan.barrier_offset)) {
    if (plan.blocks == 1) return;
    if (threadIdx.x == 0) landed_.init(1);
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ __forceinline__ void finish(const Problem& p, const Place& place) {
    const int shift = __ffs(plan_.blocks) - 1;
    const auto line = [&](int row) { return place.strip * place.rows + row; };
    const auto owner = [&](int row) { return line(row) & (plan_.blocks - 1); };
    const auto inbox = [&](int row) {
      return shared_at<float4>(plan_.inbox_offset) + (line(row) >> shift) * 8 + lane() % 8;
    };
    asm volatile("barrier.cluster.wait;" ::: "memory");
    const int own_lines = (plan_.strips * place.rows + plan_.blocks - 1 - rank_) >> shift;
    if ((place.strip | place.team | lane()) == 0)
      landed_.arrive_expecting(plan_.blocks * own_lines * 8 * sizeof(float4));
    for_own_rows(p.plan, place, [&](int row) {
      sm90::send_to_block(owner(row), inbox(row)[rank_ * plan_.inbox_fours],
                          add_teams(plan_, place.strip, row), landed_);
    });
    for_own_rows(p.plan, place, [&](int row) {
      if (owner(row) != rank_) return;
      landed_.wait(0);
      store(p, place, row, add_up(inbox(row), plan_.blocks, plan_.inbox_fours));
    });
  }

 private:
  const Plan& plan_;
  int rank_;
  sm90::Barrier& landed_;
};

#endif

}  // namespace karat::kernels::streaming
