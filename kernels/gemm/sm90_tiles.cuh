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

/// Keeps a value in a register. The compiler would otherwise work it out again in each step of a loop.
__device__ inline int held(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// What is known of a Share when a loop is compiled.
enum class Loading : uint8_t {
  alone,       ///< k-major, without a partner
  shared_out,  ///< k-major, with one
  boxes,       ///< mn-major, without one
  any,
};

/// How a block loads an operand's tiles in one job: all of each, or one half for itself and a partner.
struct Share {
  const CUtensorMap* map;
  int batch, first_row;
  int rows;  ///< that land in the tile. The rest holds stale bytes, which reach only sums that are not
             ///< stored.
  bool is_k_major;
  bool is_edge;
  bool has_partner = false;
  int half = 0;
  bool is_paired = false;
  int skip = 0;  ///< as in Input

  /// Each block loads a short box for itself.
  __device__ void share_out(int rank) {
    has_partner = !is_edge;
    half = has_partner ? rank : 0;
  }

  template <Loading kLoading>
  __device__ void load(void* target, const int (&at)[3], sm90::Barrier& full) const {
    if (kLoading == Loading::any ? has_partner : kLoading == Loading::shared_out)
      return sm90::multicast_box(target, *map, at, full, 0b11);
    sm90::load_box(target, *map, at, full);
  }
};

/// TMA fills a row outside the tensor with zeros several times more slowly than it loads one, which can
/// double the time of a step. So a k-major tile with few rows gets the short box of `edge`.
struct InputMaps {
  CUtensorMap whole, edge;
};

struct OperandMaps {
  InputMaps a, b;

  /// Comes before the use of maps that a kernel has written.
  __device__ void acquire() const {
    for (const CUtensorMap* map : {&a.whole, &a.edge, &b.whole, &b.edge})
      asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
  }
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

  /// Of a tile with `rows` rows to the end of the operand, or of its group.
  [[nodiscard]] __device__ Share share_of(const InputMaps& maps, const Job& job, int first_row,
                                          int rows) const {
    const bool is_edge = rows <= edge_rows;
    const int boxes = (max(min(rows, tile_rows), 1) + 63) & -64;
    return {is_edge ? &maps.edge : &maps.whole,
            held(batch_of(job)),
            held(first_row),
            held(is_edge      ? edge_rows
                 : is_k_major ? tile_rows
                              : boxes),
            is_k_major,
            is_edge};
  }
};

/// One operand's part of a stage: kRows of m or n by one step.
template <int kRows>
struct Tile {
  static constexpr int kHalfRows = kRows / 2;
  static_assert(kHalfRows % 8 == 0, "a box has to start where the swizzle's pattern does");

  alignas(1024) char bytes[kRows * kStepBytes];

  template <Loading kLoading>
  __device__ __forceinline__ void load(const Share& share, int term, sm90::Barrier& full) {
    if (kLoading == Loading::any ? share.is_k_major : kLoading != Loading::boxes) {
      const int half = kLoading == Loading::alone ? 0 : share.half;
      share.load<kLoading>(bytes + half * kHalfRows * kStepBytes,
                           {share.batch, share.first_row + half * (kHalfRows + share.skip), term}, full);
      if (share.is_paired && !share.has_partner)
        share.load<Loading::alone>(bytes + kHalfRows * kStepBytes,
                                   {share.batch, share.first_row + kHalfRows + share.skip, term}, full);
      return;
    }
    const int own_term = kLoading == Loading::any ? share.half * 32 : 0;
#pragma unroll
    for (int box = 0; box < kRows / 64; ++box) {
      if (box > 0 && box * 64 >= share.rows) break;
      share.load<kLoading>(bytes + box * kBytesPer64 + own_term * kStepBytes,
                           {share.batch, term + own_term,
                            share.first_row + box * 64 + (box * 64 >= kHalfRows ? share.skip : 0)},
                           full);
    }
  }
};

}  // namespace karat::kernels::pipeline
