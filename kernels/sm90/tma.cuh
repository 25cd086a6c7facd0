// The tensor memory accelerator (TMA): copies of two-dimensional boxes with the 128-byte swizzle.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "sm90/barrier.cuh"

namespace karat::kernels::sm90 {

/// The width of a box, and of a row of a tile in shared memory.
inline constexpr int kSwizzleBytes = 128;

/// Where byte `byte` of row `row` lies in a tile that is aligned to 1024 bytes.
__host__ __device__ constexpr int swizzled_offset(int row, int byte) {
  return row * kSwizzleBytes + (byte ^ row % 8 * 16);
}

/// Whether TMA can address a matrix.
inline bool tma_can_address(const TensorView& view) {
  const int64_t pitch = view.strides[0] * size_of(view.dtype);
  const int64_t longest = INT32_MAX - 1024;  // coordinates are 32-bit, and a tile may start past the edge
  return view.strides[1] == 1 && view.strides[0] >= view.shape[1] && pitch % 16 == 0 &&
         pitch < int64_t{1} << 40 && reinterpret_cast<uintptr_t>(view.data) % 16 == 0 &&
         view.shape[0] <= longest && view.shape[1] <= longest;
}

/// Describes a matrix for boxes of `box_rows` rows of kSwizzleBytes. Loads fill what lies outside it with
/// zeros.
inline CUtensorMap make_tensor_map(const TensorView& view, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "finding cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const int bytes = size_of(view.dtype);
  const CUtensorMapDataType type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(view.shape[1]),
                                static_cast<cuuint64_t>(view.shape[0])};
  const cuuint64_t pitch[] = {static_cast<cuuint64_t>(view.strides[0] * bytes)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kSwizzleBytes / bytes),
                            static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, type, 2, view.data, extents, pitch, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw Error("cuTensorMapEncodeTiled failed with status " + std::to_string(status));
  return map;
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// The whole box counts toward the barrier's bytes, clipped or not.
__device__ inline void load_box(void* target, const CUtensorMap& map, int row, int col, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address())
      : "memory");
}

/// Loads to the same place, and signals the same barrier, in each block whose bit is set in `blocks`.
__device__ inline void multicast_box(void* target, const CUtensorMap& map, int row, int col, Barrier& barrier,
                                     uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address()), "h"(blocks)
      : "memory");
}

__device__ inline void store_box(const void* source, const CUtensorMap& map, int row, int col) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
               "r"(col), "r"(row), "r"(shared_address(source))
               : "memory");
}

/// Closes a group of this thread's stores. A group may be empty.
__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until at most kPending of this thread's groups still read shared memory.
template <int kPending>
__device__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
__device__ inline void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace karat::kernels::sm90
