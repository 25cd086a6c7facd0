// The operands as TMA sees them in global memory, and their tiles as wgmma sees them in shared memory.
#pragma once

#include "gemm/plan.h"
#include "sm90/wgmma.cuh"

namespace karat::kernels::pipeline {

using sm90::Major;

static_assert(kStepBytes == sm90::kSwizzleBytes);
/// One wgmma takes a quarter of a step.
inline constexpr int kSlices = 4;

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

struct Input {
  CUtensorMap map;
  ScaleSource scales;
  DType dtype;
  bool is_k_major;
  bool has_batches;

  /// For tiles of `tile_rows` rows that `blocks` blocks share. Each loads its part of the rows of a k-major
  /// tile, or its part of the terms of every 64 rows of an mn-major one.
  static Input of(const Operand& operand, int tile_rows, int blocks) {
    const int width = kStepBytes / size_of(operand.values.dtype);
    const TensorView view = view_for_tma(operand.values, operand.batches, !operand.is_k_major);
    return {sm90::make_tensor_map(view, {1, (operand.is_k_major ? tile_rows : width) / blocks, width}),
            operand.scales, operand.values.dtype, operand.is_k_major, operand.batches > 1};
  }

  [[nodiscard]] __device__ int batch_of(const Job& job) const { return has_batches ? job.batch : 0; }

  __device__ void load(void* target, const int (&at)[3], sm90::Barrier& full, bool to_both_blocks) const {
    if (to_both_blocks) return sm90::multicast_box(target, map, at, full, 0b11);
    sm90::load_box(target, map, at, full);
  }
};

/// Which half of a tile a block loads for its cluster, if it has a partner.
struct Share {
  bool has_partner = false;
  int half = 0;
};

/// One operand's part of a stage: kRows of m or n by one step.
template <int kRows>
struct Tile {
  static constexpr int kHalfRows = kRows / 2;
  /// 64 of m or n take this many bytes, whichever axis is major.
  static constexpr int kBytesPer64 = 64 * kStepBytes;
  static_assert(kHalfRows % 8 == 0, "a box has to start where the swizzle's pattern does");

  alignas(1024) char bytes[kRows * kStepBytes];

  __device__ void load(const Input& input, const Job& job, int first_row, sm90::Barrier& full, Share share) {
    const int batch = input.batch_of(job);
    if (input.is_k_major) {
      const int row = share.half * kHalfRows;
      input.load(bytes + row * kStepBytes, {batch, first_row + row, job.term}, full, share.has_partner);
      return;
    }
    const int term = share.half * 32;
#pragma unroll
    for (int box = 0; box < kRows / 64; ++box) {
      input.load(bytes + box * kBytesPer64 + term * kStepBytes,
                 {batch, job.term + term, first_row + box * 64}, full, share.has_partner);
    }
  }

  /// From row 64 * `row_group`, for one quarter of the step.
  template <Major kMajor = Major::k>
  [[nodiscard]] __device__ uint64_t descriptor(int row_group, int slice) const {
    constexpr int kSliceBytes = kMajor == Major::k ? 32 : 16 * kStepBytes;
    return sm90::tile_descriptor(sm90::shared_address(bytes) + row_group * kBytesPer64, kBytesPer64) +
           slice * kSliceBytes / 16;
  }
};

}  // namespace karat::kernels::pipeline
