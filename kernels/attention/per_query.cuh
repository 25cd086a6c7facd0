// The backward's workspace with an entry per query, and the small kernels before and after its passes.
#pragma once

#include "attention/dsinks.cuh"
#include "attention/schedule.cuh"
#include "attention/staging.cuh"
#include "attention/warp_rows.cuh"

namespace karat::kernels::attention {

/// An entry per query head and query. Each sequence starts a tile, and fills its last one.
struct PerQuery {
  Tiling tiling;
  float* minus_lse;  ///< in base 2; minus infinity where the query sees nothing, or does not exist
  float* minus_d;    ///< -dout . o; times early_scale()
  float* dq_sums;    ///< `channels` per entry, as DqParts; null unless one pass makes every gradient
  /// A DqPart goes one register at a time, which keeps scalar atomics, all that sm_80 has, coalesced.
  bool adds_singly;
  Strided deltas;  ///< with sinks, for find_dsinks

  [[nodiscard]] __host__ __device__ int64_t first_of_tile(int head, int64_t tile) const {
    return (head * tiling.count + tile) * tiling.rows;
  }
  [[nodiscard]] __device__ int64_t first_of(const Problem& problem, int sequence, int head) const {
    return first_of_tile(head, tiling.first_tile(problem.queries, sequence));
  }
};

/// A warp's part of a tile of dq_sums: 16 queries by 64 channels, in the order of its registers, four at a
/// time. A tile is 128 queries by 64 channels, or 64 by 128.
struct DqPart {
  static constexpr int kBox = 64;  ///< queries or channels
  static constexpr int kFloats = kWarpRows * kBox;
  static constexpr int kPerTile = 8;

  int query_box, channel_box;

  __device__ DqPart(int warp, int channels)
      : query_box(channels == kBox ? warp / 4 : 0), channel_box(channels == kBox ? 0 : warp / 4) {}
};

inline Strided take_deltas(const AttentionBwdArgs& args, Workspace& workspace) {
  if (!args.attention.sinks.present()) return {};
  return deltas_in(workspace.take<float>(args.lse.size()), canonical_lse(args.lse, args.attention.format));
}

/// Queues the filling of `per_query`. The views are canonical, and `dout` has aligned rows.
void prepare_queries(const Problem& problem, const PerQuery& per_query, const AttentionInput& o,
                     const TensorView& dout, const TensorView& lse, float d_factor, const Launch& launch);

/// Queues the rounding of dq_sums into `dq`, which has aligned rows.
void deliver_dq(const Problem& problem, const PerQuery& per_query, const TensorView& dq,
                const Launch& launch);

}  // namespace karat::kernels::attention
