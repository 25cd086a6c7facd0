// The Hopper product for f16 and bf16: persistent blocks, each on 128 x kTileN tiles of d, 64 terms per step.
//
//   warpgroup 0     one thread loads A and B by TMA into a ring of stages
//   warpgroups 1-2  each multiplies 64 rows of the tile with wgmma, then stores them
//
// In a cluster of two, the blocks sit one above the other; each loads half of their common tile of B for
// both. A stage's `full` barrier waits for the producer and the stage's bytes. Its `empty` barrier waits for
// every consumer warp of the cluster, since a load overwrites the stage in both blocks. The ring runs on
// across tiles, so the next tile loads during the epilogue.
//
// Shared memory: 32 KiB of output buffers and as many stages as fit (4 of 48 KiB at kTileN = 256).
#pragma once

#include "gemm/sm90_epilogue.cuh"
#include "gemm/tiling.h"
#include "karat/gemm.h"
#include "sm90/wgmma.cuh"

namespace karat::kernels::sm90 {

inline constexpr int kStepK = 64;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kGemmThreads = 3 * kWarpgroupSize;

/// One operand's part of a stage: kRows of m or n by kStepK terms. It loads in two halves.
template <int kRows, Major kMajor>
struct OperandTile {
  static constexpr int kBoxRows = kMajor == Major::k ? kRows / 2 : kStepK / 2;
  /// 64 of m or n take this many bytes, whichever axis is major.
  static constexpr int kBytesPer64 = 64 * kSwizzleBytes;

  alignas(1024) char bytes[kRows * kSwizzleBytes];

  __device__ void load_half(int half, const CUtensorMap& map, int first_row, int first_term, Barrier& full,
                            bool to_both_blocks) {
    const auto load = [&](int offset, int row, int col) {
      char* target = bytes + offset + half * kBoxRows * kSwizzleBytes;
      if (to_both_blocks) return multicast_box(target, map, {row + half * kBoxRows, col}, full, 0b11);
      load_box(target, map, {row + half * kBoxRows, col}, full);
    };
    if constexpr (kMajor == Major::k) {
      load(0, first_row, first_term);
    } else {
#pragma unroll
      for (int box = 0; box < kRows / 64; ++box) load(box * kBytesPer64, first_term, first_row + box * 64);
    }
  }

  /// From row 64 * `row_group`, for terms [16 * slice, 16 * slice + 16).
  [[nodiscard]] __device__ uint64_t descriptor(int row_group, int slice) const {
    constexpr int kSliceBytes = kMajor == Major::k ? 32 : 16 * kSwizzleBytes;
    return tile_descriptor(shared_address(bytes) + row_group * kBytesPer64, kBytesPer64) +
           slice * kSliceBytes / 16;
  }
};

template <DType kType, int kWidth, Major kA, Major kB>
struct GemmConfig {
  static constexpr DType kDType = kType;
  static constexpr int kTileN = kWidth;
  static constexpr Major kMajorA = kA;
  static constexpr Major kMajorB = kB;
  using TileA = OperandTile<kGemmTileM, kA>;
  using TileB = OperandTile<kWidth, kB>;

  struct Stage {
    TileA a;
    TileB b;
  };
  static constexpr int kOutputBytes = kConsumerWarps * 2 * kChunkBytes;
  static constexpr int kStages = (kSharedMemoryBytes - kOutputBytes - 1024) / sizeof(Stage);

  struct Shared {
    Stage stages[kStages];
    char output[kOutputBytes];
    Barrier full[kStages];
    Barrier empty[kStages];
  };
  static_assert(kStages >= 4, "fewer stages do not hide the latency of a load");
  static_assert(sizeof(Shared) <= kSharedMemoryBytes);
};

struct GemmProblem {
  CUtensorMap a_map, b_map;
  GemmOutput output;
  GemmTiling tiling;
  int steps;

  [[nodiscard]] __device__ int first_job() const {
    return static_cast<int>(blockIdx.x) / tiling.cluster_size;
  }
  [[nodiscard]] __device__ int rank() const { return static_cast<int>(blockIdx.x) % tiling.cluster_size; }
};

template <class Config>
__device__ __forceinline__ void produce(const GemmProblem& problem, typename Config::Shared& shared) {
  RingPosition<Config::kStages> ring;
  const bool has_partner = problem.tiling.cluster_size == 2;
  for (int job = problem.first_job(); job < problem.tiling.jobs(); job += problem.tiling.clusters) {
    const TilePlace tile = problem.tiling.place(job, problem.rank());
    for (int step = 0; step < problem.steps; ++step, ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_expecting(sizeof stage);
      stage.a.load_half(0, problem.a_map, tile.row, step * kStepK, full, false);
      stage.a.load_half(1, problem.a_map, tile.row, step * kStepK, full, false);
      stage.b.load_half(problem.rank(), problem.b_map, tile.col, step * kStepK, full, has_partner);
      if (!has_partner) stage.b.load_half(1, problem.b_map, tile.col, step * kStepK, full, false);
    }
  }
  // The block must not exit while its partner's consumers can still arrive at its barriers.
  for (int stage = 0; stage < Config::kStages; ++stage, ring.advance())
    shared.empty[ring.stage].wait(ring.parity ^ 1);
}

template <class Config>
__device__ __forceinline__ void consume(const GemmProblem& problem, typename Config::Shared& shared,
                                        int warp) {
  const auto release = [&](int stage) {
    const unsigned lane = threadIdx.x % kWarpSize;
    if (lane < static_cast<unsigned>(problem.tiling.cluster_size)) shared.empty[stage].arrive_in_block(lane);
  };
  WarpEpilogue epilogue(problem.output, shared.output + warp * 2 * kChunkBytes);
  RingPosition<Config::kStages> ring;
  float sums[Config::kTileN / 2] = {};
  for (int job = problem.first_job(); job < problem.tiling.jobs(); job += problem.tiling.clusters) {
    int previous_stage = 0;
    pin(sums);
    for (int step = 0; step < problem.steps; ++step, ring.advance()) {
      const auto& stage = shared.stages[ring.stage];
      shared.full[ring.stage].wait(ring.parity);
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < kStepK / 16; ++slice) {
        wgmma<Config::kDType, Config::kMajorA, Config::kMajorB>(sums, stage.a.descriptor(warp / 4, slice),
                                                                stage.b.descriptor(0, slice), step + slice);
      }
      wgmma_commit();
      wgmma_wait<1>();  // this step stays in flight; the one before has read its stage
      if (step > 0) release(previous_stage);
      previous_stage = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous_stage);
    const TilePlace tile = problem.tiling.place(job, problem.rank());
    epilogue.store(sums, tile.row + warp * kChunkRows, tile.col);
  }
  epilogue.finish();
}

template <class Config>
__global__ void __launch_bounds__(kGemmThreads, 1) gemm_kernel(const __grid_constant__ GemmProblem problem) {
  auto& shared = *shared_memory<typename Config::Shared>();
  if (threadIdx.x == 0) {
    prefetch_tensor_map(problem.a_map);
    prefetch_tensor_map(problem.b_map);
    for (Barrier& full : shared.full) full.init(1);
    for (Barrier& empty : shared.empty) empty.init(kConsumerWarps * problem.tiling.cluster_size);
  }
  publish_barriers();

  // The shuffle tells the compiler that the value is the same across the warp, so descriptors stay uniform.
  const int warp = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warp < 4) {
    give_up_registers<40>();
    if (threadIdx.x == 0) produce<Config>(problem, shared);
  } else {
    take_registers<232>();
    consume<Config>(problem, shared, warp - 4);
  }
}

template <class Config>
void launch_gemm(const GemmArgs& args, const GemmTiling& tiling, const Launch& launch) {
  const GemmProblem problem = {.a_map = make_tensor_map(args.a, Config::TileA::kBoxRows),
                               .b_map = make_tensor_map(args.b, Config::TileB::kBoxRows),
                               .output = GemmOutput::of(args.c, args.d),
                               .tiling = tiling,
                               .steps = static_cast<int>(ceil_div(args.k(), kStepK))};
  const Grid grid = {static_cast<unsigned>(tiling.clusters * tiling.cluster_size), kGemmThreads,
                     sizeof(typename Config::Shared)};
  launch_clusters(gemm_kernel<Config>, grid, tiling.cluster_size, launch, problem);
}

}  // namespace karat::kernels::sm90
