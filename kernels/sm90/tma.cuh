// The tensor memory accelerator (TMA): copies of boxes between global and shared memory.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cuda/ptx>

#include "sm90/barrier.cuh"

namespace karat::kernels::sm90 {

/// The width of a box, and of a row of a tile in shared memory.
inline constexpr int kSwizzleBytes = 128;

/// Where byte `byte` of row `row` lies in a tile that is aligned to 1024 bytes.
__host__ __device__ constexpr int swizzled_offset(int row, int byte) {
  return row * kSwizzleBytes + (byte ^ row % 8 * 16);
}

/// Whether TMA can address a tensor of up to five axes.
inline bool tma_can_address(const TensorView& view) {
  const int64_t longest = INT32_MAX - 1024;  // coordinates are 32-bit, and a tile may start past the edge
  const int last = view.rank - 1;
  for (int axis = 0; axis < last; ++axis) {
    const int64_t pitch = view.strides[axis] * size_of(view.dtype);
    if (view.strides[axis] < view.shape[last] || pitch % 16 != 0 || pitch >= int64_t{1} << 40) return false;
    if (view.shape[axis] > longest) return false;
  }
  return view.strides[last] == 1 && view.shape[last] <= longest &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  return reinterpret_cast<Function>(function);
}

/// A new thread has no context. The runtime gives it one at its first launch, but the driver's functions fail
/// before that.
inline void ensure_context() {
  static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  get_context(&context);
  if (context == nullptr) check_cuda(cudaSetDevice(current_device()), "giving the thread a context");
}

/// Describes a tensor for boxes of the extents `box`, which are in the order of its axes. A box whose rows
/// are kSwizzleBytes long is swizzled, unless `swizzle` is false. Loads fill what lies outside with zeros.
inline CUtensorMap make_tensor_map(const TensorView& view, std::initializer_list<int> box,
                                   bool swizzle = true) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  ensure_context();
  const int bytes = size_of(view.dtype);
  const CUtensorMapDataType type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  cuuint64_t extents[5];
  cuuint64_t pitches[5];
  cuuint32_t sides[5];
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  for (int inner = 0; inner < view.rank; ++inner) {
    const int axis = view.rank - 1 - inner;
    extents[inner] = view.shape[axis];
    pitches[inner] = view.strides[axis] * bytes;
    sides[inner] = box.begin()[axis];
  }
  const bool is_swizzled = swizzle && sides[0] * bytes == kSwizzleBytes;
  CUtensorMap map;
  const CUresult status = encode(&map, type, view.rank, view.data, extents, pitches + 1, sides, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw Error("cuTensorMapEncodeTiled failed with status " + std::to_string(status));
  return map;
}

/// Describes a matrix for boxes of `box_rows` rows of kSwizzleBytes.
inline CUtensorMap make_tensor_map(const TensorView& view, int box_rows) {
  return make_tensor_map(view, {box_rows, kSwizzleBytes / size_of(view.dtype)});
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// A box's first element, in the order that the instructions want.
template <int kRank>
struct Corner {
  int32_t innermost_first[kRank];

  /// From coordinates in the order of the tensor's axes.
  __device__ explicit Corner(const int (&at)[kRank]) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) innermost_first[axis] = at[kRank - 1 - axis];
  }
};

/// `at` is in the order of the tensor's axes. The whole box counts toward the barrier's bytes, clipped or
/// not.
template <int kRank>
__device__ void load_box(void* target, const CUtensorMap& map, const int (&at)[kRank], Barrier& barrier) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target, &map,
                                  Corner(at).innermost_first, barrier.state());
}

/// Loads to the same place, and signals the same barrier, in each block whose bit is set in `blocks`.
template <int kRank>
__device__ void multicast_box(void* target, const CUtensorMap& map, const int (&at)[kRank], Barrier& barrier,
                              uint16_t blocks) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target, &map,
                                  Corner(at).innermost_first, barrier.state(), blocks);
}

template <int kRank>
__device__ void store_box(const void* source, const CUtensorMap& map, const int (&at)[kRank]) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map,
                                  Corner(at).innermost_first, source);
}

/// Loads contiguous bytes. Both addresses and the size are multiples of 16.
__device__ inline void load_bytes(void* target, const void* source, uint32_t bytes, Barrier& barrier) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, target, source, bytes,
                           barrier.state());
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
