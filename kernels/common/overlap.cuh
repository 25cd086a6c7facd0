// Lets a kernel start while the one before it still runs, which hides its launch.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels {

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

/// launch_kernel for a kernel that calls wait_for_previous_kernel(). A `cluster_size` needs a Hopper.
template <class Params>
void launch_overlapped(void (*kernel)(Params), const Grid& grid, const Launch& launch, const Params& params,
                       [[maybe_unused]] unsigned cluster_size = 0) {
#ifdef KARAT_EMULATOR
  launch_kernel(kernel, grid, launch, params);
#else
  // Code for an older architecture does not wait, whichever GPU runs it.
  cudaFuncAttributes compiled;
  check_cuda(cudaFuncGetAttributes(&compiled, kernel), "querying a kernel");
  if (compiled.ptxVersion < 90 || grid.blocks.x == 0) return launch_kernel(kernel, grid, launch, params);
  reserve_shared_memory(kernel, grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {cluster_size, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = grid.blocks,
                                     .blockDim = grid.threads,
                                     .dynamicSmemBytes = grid.shared_bytes,
                                     .stream = static_cast<cudaStream_t>(launch.stream),
                                     .attrs = attributes,
                                     .numAttrs = cluster_size > 0 ? 2U : 1U};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
#endif
}

}  // namespace karat::kernels
