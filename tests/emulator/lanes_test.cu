// Races between the lanes of a warp under both sets of rules, and races on volatile shared memory.
#include <cuda/ptx>
#include <numeric>

#include "sm90/transfers.cuh"
#include "tests/emulator/observed.h"

namespace karat::emulator {
namespace {

bool is_strict = false;

}  // namespace

bool has_strict_lanes() { return is_strict; }

namespace {

using namespace kernels;

class LaneRaces : public ::testing::Test {
 protected:
  using Launch = std::function<void(bool syncs)>;

  LaneRaces() { std::iota(std::begin(in), std::end(in), 1); }
  ~LaneRaces() override { is_strict = false; }

  /// Without its synchronisation the kernel races by strict rules, and by the usual ones if `usually`.
  static void expect_race(bool usually, const std::string& pattern, const Launch& launch) {
    for (const bool strict : {false, true}) {
      SCOPED_TRACE(strict ? "strict" : "usual");
      is_strict = strict;
      expect_clean([&] { launch(true); });
      strict || usually ? expect_fault(KARAT_PTX_RACE, pattern, [&] { launch(false); })
                        : expect_clean([&] { launch(false); });
    }
  }
  static void expect_race(const std::string& pattern, const Launch& launch) {
    expect_race(true, pattern, launch);
  }
  static void expect_strict_race(const std::string& pattern, const Launch& launch) {
    expect_race(false, pattern, launch);
  }

  alignas(128) int in[256];
  alignas(128) int out[256] = {};
};

__global__ void write_then_shuffle(const int* in, int* out, bool syncs) {
  __shared__ int tile[32];
  tile[threadIdx.x] = in[threadIdx.x];
  const int first = __shfl_sync(~0U, in[threadIdx.x], 0);
  if (syncs) __syncwarp();
  const int sum = __reduce_add_sync(~0U, tile[31 - threadIdx.x]);
  asm volatile("" ::: "memory");
  tile[threadIdx.x] = sum;  // the reduction has waited for every read
  asm volatile("" ::: "memory");
  out[threadIdx.x] = first + tile[threadIdx.x];
}

TEST_F(LaneRaces, AShuffleOrdersOnlyReads) {
  expect_strict_race("writes it.*reads it.*no __syncwarp",
                     [&](bool syncs) { write_then_shuffle<<<1, 32>>>(in, out, syncs); });
}

__global__ void elect_to_hand_over(int* out, bool syncs) {
  __shared__ int tile[32];
  __shared__ sm90::Barrier full;
  if (threadIdx.x == 0) full.init(1);
  __syncthreads();
  if (threadIdx.x >= 32) {
    full.wait(0);
    out[threadIdx.x] = tile[threadIdx.x - 32];
    return;
  }
  tile[threadIdx.x] = threadIdx.x;
  if (syncs) __syncwarp();
  if (sm90::is_elected()) full.arrive();
}

TEST_F(LaneRaces, AnElectionPassesOnNoWrites) {
  expect_strict_race("thread 1 of block 0 writes.*no __syncwarp",
                     [&](bool syncs) { elect_to_hand_over<<<1, 64>>>(out, syncs); });
}

__global__ void one_lane_waits(const int* in, int* out, bool syncs) {
  __shared__ alignas(16) int tile[32];
  __shared__ sm90::Barrier full;
  if (threadIdx.x == 0) {
    full.init(1);
    full.arrive_expecting(sizeof tile);
    sm90::load_bytes(tile, in, sizeof tile, full);
    full.wait(0);
  }
  if (syncs) __syncwarp();
  out[threadIdx.x] = tile[threadIdx.x];
}

TEST_F(LaneRaces, ALaneWaitsOnlyForItself) {
  expect_race("a bulk copy of thread 0 .* writes.*thread 1 .* reads.*no __syncwarp",
              [&](bool syncs) { one_lane_waits<<<1, 32>>>(in, out, syncs); });
}

/// Lane 0 stores the tile, `waiters` wait for that, and all fill it again.
__global__ void refill(int* out, unsigned waiters, bool syncs) {
  __shared__ alignas(16) int tile[32];
  tile[threadIdx.x] = 1;
  sm90::fence_for_async_reads();
  __syncwarp();
  if (threadIdx.x == 0) {
    cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, out, tile, sizeof tile);
    sm90::commit_stores();
  }
  if ((waiters >> threadIdx.x & 1) != 0) sm90::wait_for_store_reads<0>();
  if (syncs) __syncwarp();
  tile[threadIdx.x] = 2;
  asm volatile("" ::: "memory");
}

TEST_F(LaneRaces, EachLaneHasItsOwnGroupsOfBulkStores) {
  expect_race("a bulk copy.*no __syncwarp", [&](bool syncs) { refill<<<1, 32>>>(out, 1, syncs); });
  expect_strict_race("a bulk copy.*no __syncwarp", [&](bool syncs) { refill<<<1, 32>>>(out, ~0U, syncs); });
  expect_strict_race("a bulk copy.*no wait",
                     [&](bool is_right) { refill<<<1, 32>>>(out, is_right ? 1 : 2, true); });
}

__global__ void copy_for_neighbour(const int* in, int* out, bool syncs) {
  __shared__ int tile[32];
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" ::"r"(
                   sm90::shared_address(&tile[threadIdx.x])),
               "l"(in + threadIdx.x)
               : "memory");
  out[threadIdx.x] = tile[threadIdx.x];
  if (syncs) __syncwarp();
  out[32 + threadIdx.x] = tile[threadIdx.x ^ 1];
}

TEST_F(LaneRaces, EachLaneHasItsOwnCopies) {
  expect_strict_race("a copy of thread 1 .*thread 0 .*no __syncwarp",
                     [&](bool syncs) { copy_for_neighbour<<<1, 32>>>(in, out, syncs); });
}

/// A lane that fell behind lane 0 would find the barrier a phase further, and wait for ever.
__global__ void run_through_phases(bool syncs) {
  __shared__ sm90::Barrier barrier;
  if (threadIdx.x == 0) barrier.init(1);
  __syncwarp();
  for (int phase = 0; phase < 3; ++phase) {
    barrier.wait(phase % 2 ^ 1);
    if (syncs) __syncwarp();
    if (threadIdx.x == 0) barrier.arrive();
  }
}

TEST_F(LaneRaces, APhaseWaitsForThoseWhoWaitForTheLast) {
  expect_strict_race("an mbarrier's phase: thread 1 .*no __syncwarp",
                     [&](bool syncs) { run_through_phases<<<1, 32>>>(syncs); });
}

__global__ void __cluster_dims__(2) publish_barriers_and_data(int* out, bool syncs) {
  __shared__ int value;
  __shared__ sm90::Barrier barrier;
  if (threadIdx.x == 0) {
    barrier.init(64);
    value = blockIdx.x + 1;
  }
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
  if (syncs) __syncthreads();
  out[blockIdx.x * 64 + threadIdx.x] = value;
  barrier.arrive_in_block(blockIdx.x ^ 1);
  barrier.wait(0);
}

TEST_F(LaneRaces, TheFenceForMbarriersPassesOnNoData) {
  expect_strict_race("shared memory: thread 0 .* writes",
                     [&](bool syncs) { publish_barriers_and_data<<<2, 64>>>(out, syncs); });
}

__global__ void share_by_volatile(const int* in, int* out, bool syncs) {
  __shared__ volatile int slot;
  for (int round = 0; round < 8; ++round) {
    if (threadIdx.x == 0) slot = in[round];
    __syncthreads();
    out[threadIdx.x] += 3 * slot;
    if (syncs) __syncthreads();
  }
}

TEST_F(LaneRaces, VolatileDataRaces) {
  expect_race("volatile shared memory: thread 0 .* writes.*reads.*no barrier",
              [&](bool syncs) { share_by_volatile<<<1, 128>>>(in, out, syncs); });
}

__global__ void hand_over_by_flag(const int* in, int* out) {
  __shared__ volatile int ready, data;
  if (threadIdx.x == 0) ready = 0;
  __syncthreads();
  if (threadIdx.x == 0) {
    data = in[4];
    ready = 7;
  } else if (threadIdx.x >= 32) {
    int seen = 0;
    while (seen == 0) seen = ready;
    out[threadIdx.x] = data + seen;
  }
}

TEST_F(LaneRaces, AVolatileFlagDoesNot) {
  for (const bool strict : {false, true}) {
    is_strict = strict;
    expect_clean([&] { hand_over_by_flag<<<1, 128>>>(in, out); });
    EXPECT_EQ(out[127], 12);
  }
}

__global__ void sum_in_lockstep(const int* in, int* out, bool syncs) {
  __shared__ volatile int sums[32];
  sums[threadIdx.x] = in[threadIdx.x];
  for (int distance = 16; distance > 0; distance /= 2) {
    if (syncs) __syncwarp();
    if (threadIdx.x < distance) sums[threadIdx.x] = sums[threadIdx.x] + sums[threadIdx.x + distance];
  }
  if (threadIdx.x == 0) *out = sums[0];
}

TEST_F(LaneRaces, VolatileDataBetweenLanes) {
  expect_strict_race("volatile shared memory.*no __syncwarp",
                     [&](bool syncs) { sum_in_lockstep<<<1, 32>>>(in, out, syncs); });
}

}  // namespace
}  // namespace karat::emulator
