// The operands as TMA sees them in global memory, and their tiles as wgmma sees them in shared memory.
#pragma once

#include <climits>

#include "gemm/hopper_widths.h"
#include "gemm/plan.h"
#include "sm90/wgmma.cuh"

namespace karat::kernels::pipeline {

using sm90::Major;

static_assert(kStepBytes == sm90::kSwizzleBytes);
/// One wgmma takes a quarter of a step.
inline constexpr int kSlices = 4;
/// 64 of m or n take this many bytes of a tile, whichever axis is major.
inline constexpr int kBytesPer64 = 64 * kStepBytes;

/// From the start of a tile to one quarter of its step.
__host__ __device__ constexpr int slice_offset(Major major, int slice) {
  return slice * (major == Major::k ? kStepBytes / kSlices : 16 * kStepBytes);
}

/// [batch, row, col], or [batch, col, row]. An axis of extent 1 gets a stride that TMA accepts.
inline TensorView view_for_tma(const Stack& stack, int batches, bool transposed) {
  TensorView view = {.data = stack.data,
                     .dtype = stack.dtype,
                     .rank = 3,
                     .shape = {batches, stack.rows, stack.cols},
                     .strides = {stack.batch_stride, stack.row_stride, stack.col_stride}};
  if (transposed) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  for (const int axis : {0, 1}) {
    if (view.shape[axis] == 1) view.strides[axis] = ceil_div(view.shape[2], 16) * 16;
  }
  return view;
}

/// The two blocks of a cluster that share a tile, if any do, and the half that this one loads for both.
struct Partners {
  uint16_t ranks = 0;  ///< a bit for each
  int half = 0;

  /// Of a block whose partner's rank differs in the bit `distance`.
  __device__ static Partners at(int rank, int distance) {
    return {static_cast<uint16_t>(1 << rank | 1 << (rank ^ distance)), (rank & distance) != 0 ? 1 : 0};
  }
};

/// How a block loads an operand's tiles in one job.
struct Share {
  const CUtensorMap* map;
  int rows;  ///< that land in the tile. The rest holds stale bytes, which reach only sums that are not
             ///< stored.
  bool is_k_major = true;
  Partners partners;
  bool is_paired = false;
  int skip = 0;  ///< as in Input

  __device__ void load(void* target, const int (&at)[3], sm90::Barrier& full) const {
    if (partners.ranks != 0) return sm90::multicast_box(target, *map, at, full, partners.ranks);
    sm90::load_box(target, *map, at, full);
  }
};

/// TMA fills a row outside the tensor with zeros several times more slowly than it loads one, which can
/// double the time of a step. So a k-major tile with few rows gets the short box of `edge`.
struct InputMaps {
  CUtensorMap whole, edge;
};

struct Input {
  int tile_rows, edge_rows;
  DType dtype;
  bool is_k_major;
  bool has_batches;
  /// For Schedule::pairs_halves: the rows between a tile's halves. It is negative if they overlap.
  int skip = 0;

  static Input of(const Operand& operand, int tile_rows, int edge_rows) {
    return {.tile_rows = tile_rows,
            .edge_rows = operand.is_k_major && edge_rows < tile_rows ? edge_rows : INT_MIN,
            .dtype = operand.values.dtype,
            .is_k_major = operand.is_k_major,
            .has_batches = operand.batches > 1};
  }

  /// For tiles that `blocks` blocks share. Each loads its part of the rows of a k-major tile, or its part of
  /// the terms of every 64 rows of an mn-major one.
  [[nodiscard]] InputMaps maps_of(const Operand& operand, int blocks) const {
    const int width = kStepBytes / size_of(dtype);
    const TensorView view = view_for_tma(operand.values, operand.batches, !is_k_major);
    const auto map_for = [&](int rows) { return sm90::make_tensor_map(view, {1, rows, width}); };
    const CUtensorMap whole = map_for((is_k_major ? tile_rows : width) / blocks);
    return {whole, edge_rows > 0 ? map_for(edge_rows) : whole};
  }

  [[nodiscard]] __device__ int batch_of(const Job& job) const { return has_batches ? job.batch : 0; }

  /// Of a tile with `rows` rows to the end of the operand, or of its group. The caller repeats is_k_major,
  /// as a constant where it can.
  [[nodiscard]] __device__ Share share_of(const InputMaps& maps, bool known_k_major, int rows, Partners partners) const {
    if (rows <= edge_rows) return {&maps.edge, edge_rows};
    const int loaded = known_k_major ? tile_rows : (max(min(rows, tile_rows), 1) + 63) / 64 * 64;
    return {&maps.whole, loaded, known_k_major, partners};
  }
};

/// One operand's part of a stage: kRows of m or n by one step.
template <int kRows>
struct Tile {
  static constexpr int kHalfRows = kRows / 2;
  static_assert(kHalfRows % 8 == 0, "a box has to start where the swizzle's pattern does");

  alignas(1024) char bytes[kRows * kStepBytes];

  __device__ void load(const Input& input, const Job& job, int first_row, sm90::Barrier& full, Share share) {
    const int batch = input.batch_of(job);
    if (share.is_k_major) {
      const int half = share.partners.half;
      const int row = half * kHalfRows;
      share.load(bytes + row * kStepBytes, {batch, first_row + row + half * share.skip, job.term},
                 full);
      if (share.is_paired && share.partners.ranks == 0)
        share.load(bytes + kHalfRows * kStepBytes, {batch, first_row + kHalfRows + share.skip, job.term},
                   full);
      return;
    }
    const int term = share.partners.half * 32;
#pragma unroll
    for (int box = 0; box < kRows / 64; ++box) {
      if (box * 64 >= share.rows) break;
      share.load(bytes + box * kBytesPer64 + term * kStepBytes,
                 {batch, job.term + term, first_row + box * 64 + (box * 64 >= kHalfRows ? share.skip : 0)},
                 full);
    }
  }
};

}  // namespace karat::kernels::pipeline
