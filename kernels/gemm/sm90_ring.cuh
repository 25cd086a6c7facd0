// The shared memory of the Hopper pipeline, and a consumer's way through its ring of stages.
//
// It holds output buffers and as many stages as fit: 32 KiB, and 4 of 48 KiB, for tiles 256 wide. A stage's
// `full` barrier waits for the producers and the stage's bytes. Its `empty` barrier also waits for the
// consumers of a partner, since a load overwrites the stage in both blocks.
#pragma once

#include "gemm/sm90_cluster_sum.cuh"

namespace karat::kernels::pipeline {

template <class Multiplier>
struct Shared {
  struct Stage {
    Tile<kTileM> a;
    typename Multiplier::TileB b;
  };
  /// Padded, since a wide load of one job would touch the next.
  struct alignas(16) Slot {
    Job job;
  };
  using Scales = typename Multiplier::Scales;
  static constexpr bool kHasScales = !std::is_empty_v<Scales>;
  /// A warp takes about 0.3 us to load a step's scales on an H100, longer than a narrow tile's step takes.
  /// Beside a wide tile, or short runs with their many scales, more warps only take cycles from the
  /// consumers: 1 to 2%.
  static constexpr int kScaleWarps = Multiplier::kTileN >= 192 || sizeof(Scales) > 2048 ? 1 : 3;
  static constexpr int kStageBytes = sizeof(Stage) + (kHasScales ? sizeof(Scales) : 0);
  /// Per warp: a whole 16-bit tile, unless that would cost the fourth stage. An activation needs two.
  static constexpr int kBuffers = Multiplier::kTileN > 192 || (Multiplier::kTileN == 64 && !kHasScales)
                                      ? 2
                                      : ceil_div(Multiplier::kTileN, 64);
  static constexpr int kOutputBytes = kConsumerWarps * kBuffers * kChunkBytes;
  static constexpr int kStages = (sm90::kSharedMemoryBytes - kOutputBytes - 640) / kStageBytes;
  static_assert(kStages >= 4, "fewer stages do not hide the latency of a load");
  /// The ring can hold a job per stage while the consumers store one more.
  static constexpr int kJobs = kStages + 1;

  Stage stages[kStages];
  char output[kOutputBytes];
  Scales scales[kStages];
  Slot first, later[kJobs];
  sm90::Barrier full[kStages];
  sm90::Barrier empty[kStages];
  ClusterSum cluster_sum;
  static_assert(sizeof stages >= ClusterSum::kParts * kChunkRows * Multiplier::kTileN * sizeof(float));
};

/// The shuffle tells the compiler that the value is the same across the warp, so descriptors stay uniform.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

struct Descriptors {
  uint64_t a, b;
};

/// A consumer warp's place in the ring.
template <class Multiplier>
struct Feed {
  Shared<Multiplier>& shared;
  int warp;
  int partner;  ///< the other block that loads this block's stages, if this lane tells it; else -1
  bool loads_scales;
  sm90::RingPosition<Shared<Multiplier>::kStages> ring;
  uint64_t first_a = sm90::tile_descriptor(
      uniform(sm90::shared_address(&shared.stages[0].a) + warp / 4 * kBytesPer64), kBytesPer64);
  uint64_t first_b = sm90::tile_descriptor(uniform(sm90::shared_address(&shared.stages[0].b)), kBytesPer64);

  /// Of the warpgroup's rows of this stage.
  [[nodiscard]] __device__ Descriptors descriptors() const {
    const int bytes = ring.stage * static_cast<int>(sizeof shared.stages[0]);
    return {sm90::moved(first_a, bytes), sm90::moved(first_b, bytes)};
  }
  __device__ void wait() const { shared.full[ring.stage].wait(ring.parity); }
  [[nodiscard]] __device__ bool is_full() const { return shared.full[ring.stage].test(ring.parity); }
  [[nodiscard]] __device__ const auto& tiles() const { return shared.stages[ring.stage]; }
  [[nodiscard]] __device__ const auto& scales() const { return shared.scales[ring.stage]; }
  /// Every lane arrives in its own block, as racecheck does not see that one speaks for the others' reads of
  /// jobs and scales.
  __device__ void release(int stage) const {
    shared.empty[stage].arrive();
    if (partner >= 0) shared.empty[stage].arrive_in_block(partner);
  }
  /// For a warpgroup without rows, whose wgmmas would only slow the other's.
  __device__ void skip(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, ring.advance()) {
      wait();
      release(ring.stage);
    }
  }
  __device__ void release_previous() const {
    release((ring.stage > 0 ? ring.stage : Shared<Multiplier>::kStages) - 1);
  }
};

}  // namespace karat::kernels::pipeline
