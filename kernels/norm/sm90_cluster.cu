// The norms on rows too wide for one block. A cluster's blocks take a segment each and exchange their row
// sums through distributed shared memory, so memory is still read once.
#include "norm/backward.cuh"
#include "norm/forward.cuh"
#include "norm/kernels.h"
#include "sm90/barrier.cuh"

namespace karat::kernels::norm {
namespace {

constexpr int kLargestCluster = 8;

/// Adds one or two numbers over a cluster whose blocks are one team each. Every warp sends its sums to every
/// block.
///
/// Two mailboxes alternate. A warp that sends to one again has heard from every warp in the round between,
/// and those had read it by then. A block waits for all that is sent to it, so none leaves too early.
class ClusterSums {
  struct alignas(16) Mailbox {
    float2 sums[kLargestCluster * kBlockWarps];
    sm90::Barrier full;
  };

 public:
  static constexpr size_t kScratchBytes = 2 * sizeof(Mailbox);

  __device__ ClusterSums() {
    if (threadIdx.x < 2) shared_memory<Mailbox>()[threadIdx.x].full.init(1);
    __syncwarp();
    sm90::publish_barriers();
  }

  template <int kCount>
  __device__ __forceinline__ float2 add(float2 values) {
    Mailbox& box = shared_memory<Mailbox>()[round_ % 2];
    const unsigned warps = blockDim.x / kWarpSize;
    const unsigned senders = gridDim.x * warps;
    const unsigned lane = threadIdx.x % kWarpSize;
    if (threadIdx.x == 0) box.full.arrive_expecting(senders * sizeof(float2));
    values = warp_sums<kCount>(values);
    if (lane < gridDim.x)
      sm90::send_to_block(lane, box.sums[blockIdx.x * warps + threadIdx.x / kWarpSize], values, box.full);
    box.full.wait(round_++ / 2 % 2);
    float2 total = {0, 0};
#pragma unroll
    for (unsigned first = 0; first < kLargestCluster * kBlockWarps; first += kWarpSize) {
      const float2 sent = first + lane < senders ? box.sums[first + lane] : float2{0, 0};
      total = {total.x + sent.x, total.y + sent.y};
    }
    return warp_sums<kCount>(total);
  }

  __device__ static bool any_team(bool wanted) { return wanted; }

  template <class Problem>
  static Grid grid(void (*kernel)(Problem), const Tiling& tiling) {
    const Grid single = tiling.grid(kScratchBytes, 1);
    if (tiling.rows == 0) return single;
    return tiling.grid(kScratchBytes, sm90::resident_clusters(kernel, single, single.blocks.x));
  }

  template <class Problem>
  static void launch(void (*kernel)(Problem), const Grid& grid, const Launch& launch,
                     const Problem& problem) {
    if (grid.blocks.y > 0) sm90::launch_clusters(kernel, grid, grid.blocks.x, launch, problem);
  }

 private:
  unsigned round_ = 0;
};

const char* declines(const Tiling& tiling) {
  if (device_info().compute_capability != 90) return "the GPU is not a Hopper";
  if (tiling.segments == 1) return "a row fits in one block";
  return tiling.segments <= kLargestCluster ? nullptr : "a row does not fit in a cluster of 8 blocks";
}

}  // namespace

const char* cluster_declines(const NormFwdArgs& args) { return declines(tiling_of(args, {})); }
const char* cluster_declines(const NormBwdArgs& args) { return declines(tiling_of(args, {})); }
void run_cluster(const NormFwdArgs& args, const Launch& launch) { launch_forward<ClusterSums>(args, launch); }
void run_cluster(const NormBwdArgs& args, const Launch& launch) {
  launch_backward<ClusterSums>(args, launch);
}

}  // namespace karat::kernels::norm
