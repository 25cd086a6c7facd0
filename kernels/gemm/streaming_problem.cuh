// The streaming 4-bit product: its plan, its tiles and its rings of stages.
#pragma once

#include "common/held.cuh"
#include "common/pack.cuh"
#include "common/small_divisor.cuh"
#include "gemm/weight_only.h"
#include "sm80/tile.cuh"
#include "sm90/tma.cuh"

namespace karat::kernels::streaming {

inline constexpr int kTileRows = 16, kWarpCols = 32;
inline constexpr int kStepTerms = 32, kChunkSteps = 4, kChunkTerms = kStepTerms * kChunkSteps;
inline constexpr int kMostWarps = 16, kLoadingWarps = 4, kMostStrips = 8, kMostStages = 3;
/// Each further tile of rows reads the codes again, from L2.
inline constexpr int kMostRows = 128;

/// A stage has a box of codes for each strip, two boxes of `a`, and each strip's runs. Boxes are swizzled.
inline constexpr int kBoxAlignment = 1024;
inline constexpr int kCodeBoxBytes = kChunkTerms / kCodesPerWord * sm90::kSwizzleBytes;

/// A run of terms is a chunk or a step, and lies in one group.
struct alignas(128) Run {
  uint2 scales[kWarpCols / 4];
  uint32_t zeros[kWarpCols / 4];
};

struct WarpSums {
  float4 rows[kTileRows][kWarpCols / 4 + 1];  // the padding spreads the rows over the banks
};

/// How the work is cut, and a block's shared memory: the teams' rings, which later hold the warps' sums; what
/// the cluster sends; and the barriers of that and of each stage.
struct Plan {
  int strips, teams;  ///< in a block
  int blocks;         ///< in a cluster
  int halves;         ///< of 8 rows, in a tile
  int stages, stage_bytes;
  int runs_offset;                ///< in a stage
  int inbox_offset, inbox_fours;  ///< from each block
  int barrier_offset;

  [[nodiscard]] int shared_bytes() const {
    return barrier_offset + (1 + 2 * kMostWarps * kMostStages) * int{sizeof(sm90::Barrier)};
  }
};

struct Problem {
  CUtensorMap code_map, a_map;
  bool has_maps;
  bool stores_fours;  ///< whether d is 16-bit, in whole and aligned fours
  Plan plan;
  SmallDivisor runs_per_group, row_tiles, strips;
  unsigned tiles;
  int64_t code_pitch, scale_pitch, zero_pitch;  ///< in bytes
  Matrix a, d;
  Weights w;
};

/// A block's place in d and among the terms. Its teams take neighbouring chunks in each round.
struct Tile {
  int first_row, rows, first_col;
  int first_term, round_terms;

  __device__ Tile(const Problem& p, unsigned index, int rank) {
    const auto [across, down] = p.row_tiles.into(index);
    first_row = static_cast<int>(down * kTileRows);
    rows = min(static_cast<int>(p.a.rows) - first_row, kTileRows);
    first_col = static_cast<int>(across) * p.plan.strips * kWarpCols;
    first_term = rank * kChunkTerms;
    round_terms = p.plan.teams * p.plan.blocks * kChunkTerms;
  }
};

/// What follows from it stays where it is, since registers are too few to hold it from one tile to the next.
__device__ inline int lane() { return static_cast<int>(held(threadIdx.x) % kWarpSize); }

template <class T>
__device__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory<char>() + offset);
}

__device__ inline int a_boxes(const Plan& plan) { return plan.strips * kCodeBoxBytes; }

/// `full` waits for each lane of a loading warp, and for its boxes; `empty` for each warp of the team.
struct StageBarriers {
  sm90::Barrier full, empty;
};

/// Stage s of team t is number s * teams + t.
__device__ inline StageBarriers& barriers_of(const Plan& plan, int stage) {
  return shared_at<StageBarriers>(plan.barrier_offset + int{sizeof(sm90::Barrier)})[stage];
}

__device__ __forceinline__ void wait(sm90::Barrier& barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  barrier.wait(parity);
#else
  while (!barrier.test(parity)) continue;
#endif
}

/// A place in the rings, which all teams go through alike.
struct Lap {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(const Plan& plan) {
    const bool wraps = stage + 1 == plan.stages;
    stage = wraps ? 0 : stage + 1;
    parity ^= wraps ? 1 : 0;
  }
};

/// Team t has chunk t * blocks + rank of each round.
__device__ inline int first_term_of(const Plan& plan, const Tile& tile, int team) {
  return tile.first_term + team * plan.blocks * kChunkTerms;
}

}  // namespace karat::kernels::streaming
