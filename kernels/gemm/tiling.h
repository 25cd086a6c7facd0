// How the Hopper product cuts d into tiles and in which order it visits them. Plain C++, so tests can run it.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

namespace karat::kernels {

inline constexpr int kGemmTileM = 128;

struct TilePlace {
  int row;
  int col;
};

/// A cluster works on `cluster_size` tiles, one above the other, which share their tile of B.
struct GemmTiling {
  int tile_n;
  int cluster_size;
  int clusters;  ///< in the grid; cluster c takes jobs c, c + clusters, ...
  int jobs_down;
  int jobs_across;

  [[nodiscard]] __host__ __device__ int64_t jobs() const { return int64_t{jobs_down} * jobs_across; }

  /// Jobs sweep bands of 2048 rows column by column, so that those in flight form a square and share L2. The
  /// lower tile of a job may lie past the last row; it is computed from zeros and not stored.
  [[nodiscard]] __host__ __device__ TilePlace place(int job, int rank) const {
    const int band_height = 16 / cluster_size;
    const int band = job / jobs_across / band_height;
    const int within = job - band * band_height * jobs_across;
    const int remaining = jobs_down - band * band_height;
    const int height = remaining < band_height ? remaining : band_height;
    return {((band * band_height + within % height) * cluster_size + rank) * kGemmTileM,
            within / height * tile_n};
  }
};

/// Picks the width whose waves over `sms` multiprocessors take the least time. m and n are below 2^31.
inline GemmTiling choose_gemm_tiling(int64_t m, int64_t n, int sms) {
  constexpr int kFixedCost = 32;  // in columns: a narrower tile reloads A more often
  const int cluster_size = m > kGemmTileM && sms > 1 ? 2 : 1;
  const int job_rows = kGemmTileM * cluster_size;
  GemmTiling best{};
  int64_t best_cost = INT64_MAX;
  for (const int tile_n : {256, 192, 128}) {
    GemmTiling tiling = {.tile_n = tile_n,
                         .cluster_size = cluster_size,
                         .jobs_down = static_cast<int>((m + job_rows - 1) / job_rows),
                         .jobs_across = static_cast<int>((n + tile_n - 1) / tile_n)};
    tiling.clusters = static_cast<int>(std::min<int64_t>(sms / cluster_size, tiling.jobs()));
    const int64_t cost = (tiling.jobs() + tiling.clusters - 1) / tiling.clusters * (tile_n + kFixedCost);
    if (cost < best_cost) {
      best = tiling;
      best_cost = cost;
    }
  }
  return best;
}

}  // namespace karat::kernels
