// filter_probs and sample on few long rows. A cluster of blocks shares each, and they read each other's
// counts.
#include "select/sampling.cuh"
#include "sm90/barrier.cuh"

namespace karat::kernels {
namespace {

constexpr int64_t kMostRows = 64, kShortestRow = 1024, kLargestCluster = 8;

struct Cluster {
  static constexpr bool kAreSeveral = true;
  static constexpr int kMostThreads = 768;  // which leaves each enough registers

  __device__ static unsigned rank() { return blockIdx.x; }
  __device__ static unsigned count() { return gridDim.x; }
  __device__ static void synchronize() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
  template <class T>
  __device__ static T read(const T& own, unsigned rank) {
    uint32_t twin = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(twin)
        : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&own))), "r"(rank));
    T value;
    if constexpr (sizeof(T) == 4)
      asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(twin) : "memory");
    if constexpr (sizeof(T) == 8)
      asm volatile("ld.shared::cluster.u64 %0, [%1];" : "=l"(value) : "r"(twin) : "memory");
    return value;
  }
};

}  // namespace

const char* cluster_declines(const Sampling& p) {
  return p.rows >= 1 && p.rows <= kMostRows && p.x.length >= kShortestRow
             ? nullptr
             : "it takes 1 to 64 rows of 1024 tokens or more";
}

void run_cluster(const Sampling& p, const Launch& launch) {
  // Clusters do not fit every SM, so an eighth of them is left over.
  const int64_t sms = usable_sms(launch),
                per_row = std::max<int64_t>(sms * 7 / 8 / p.rows, std::min<int64_t>(sms, 2));
  const auto size = std::bit_floor(
      static_cast<unsigned>(std::min({per_row, 2 * p.x.length / kShortestRow, kLargestCluster})));
  Grid grid = block_per_row(p.rows, p.x.length / size, launch);
  grid.threads.x = std::min<unsigned>(grid.threads.x, Cluster::kMostThreads);
  grid.blocks = {size, std::max(launch.sm_cap > 0 ? grid.blocks.x / size : grid.blocks.x, 1U)};
  sm90::launch_clusters(sampling_kernel<Cluster>, grid, size, launch, p);
}

}  // namespace karat::kernels
