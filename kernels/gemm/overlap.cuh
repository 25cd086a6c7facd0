// Lets a kernel of the pipeline's chain start while the one before it still runs, which hides its launch.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels::pipeline {

__device__ inline void let_next_kernel_start() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A kernel that may start early calls this before it touches what the one before it reads or writes.
__device__ inline void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct Overlap {
  bool starts_early = true;
  unsigned cluster_size = 0;  ///< 0 for a grid without clusters
};

/// launch_kernel for Hopper and the emulator.
template <class Params>
void launch_overlapped(void (*kernel)(Params), const Grid& grid, [[maybe_unused]] const Overlap& overlap,
                       const Launch& launch, const Params& params) {
#ifdef KARAT_EMULATOR
  launch_kernel(kernel, grid, launch, params);
#else
  reserve_shared_memory(kernel, grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = overlap.starts_early ? 1 : 0;
  attributes[1].val.clusterDim = {overlap.cluster_size, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = grid.blocks,
                                     .blockDim = grid.threads,
                                     .dynamicSmemBytes = grid.shared_bytes,
                                     .stream = static_cast<cudaStream_t>(launch.stream),
                                     .attrs = attributes,
                                     .numAttrs = overlap.cluster_size > 0 ? 2U : 1U};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
#endif
}

}  // namespace karat::kernels::pipeline
