// Launches, and questions about kernels.
#include <algorithm>
#include <tuple>
#include <utility>

#include "tools/emulator/machine/gpu.h"
#include "tools/emulator/machine/limits.h"
#include "tools/emulator/observer.h"
#include "tools/emulator/runtime/runtime.h"

using namespace karat::emulator;

[[gnu::weak]] bool karat::emulator::has_strict_lanes() { return false; }

namespace {

constexpr uint32_t kPortableClusterBlocks = 8;

/// Those of `<<<>>>` whose arguments are being evaluated.
thread_local std::vector<cudaLaunchConfig_t> configurations;

Launch launch_of(const cudaLaunchConfig_t& config) {
  Launch launch = {.grid = {config.gridDim.x, config.gridDim.y, config.gridDim.z},
                   .block = {config.blockDim.x, config.blockDim.y, config.blockDim.z},
                   .shared_bytes = config.dynamicSmemBytes,
                   .lane_rules = has_strict_lanes() ? LaneRules::strict : LaneRules::usual};
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    const cudaLaunchAttributeValue& value = attribute.val;
    if (attribute.id == cudaLaunchAttributeClusterDimension)
      launch.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization)
      launch.overlaps = value.programmaticStreamSerializationAllowed != 0;
    if (attribute.id == cudaLaunchAttributeCooperative) launch.is_cooperative = value.cooperative != 0;
  }
  return launch;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return guarded([&] {
    const Kernel& kernel = find_kernel(function);
    Launch launch = launch_of(*config);
    launch.arguments = arguments;
    if (std::cmp_greater(launch.shared_bytes, kernel.most_dynamic_shared_bytes())) {
      return set_error(cudaErrorInvalidValue,
                       "a launch asks for " + std::to_string(launch.shared_bytes) +
                           " bytes of dynamic shared memory, and cudaFuncSetAttribute has allowed " +
                           std::to_string(kernel.most_dynamic_shared_bytes()));
    }
    if (volume(launch.cluster) > kPortableClusterBlocks && !kernel.allows_large_clusters)
      return set_error(cudaErrorInvalidValue,
                       "a cluster of more than 8 blocks needs cudaFuncSetAttribute to allow it");
    wait_for_inputs(config->stream);
    run_observed(kernel.program(), launch);
    return cudaSuccess;
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const cudaLaunchConfig_t config = {grid, block, shared_bytes, stream};
  return cudaLaunchKernelExC(&config, function, arguments);
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};
  const cudaLaunchConfig_t config = {grid, block, shared_bytes, stream, &attribute, 1};
  return cudaLaunchKernelExC(&config, function, arguments);
}

extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  if (configurations.empty()) return set_error(cudaErrorInvalidValue, "a kernel was called without <<<>>>");
  const cudaLaunchConfig_t config = configurations.back();
  configurations.pop_back();
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(config.gridDim, config.blockDim, config.dynamicSmemBytes, config.stream);
  return cudaSuccess;
}

/// A kernel's handle is the address of its host function.
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  *attributes = {};
  return guarded([&] {
    const Kernel& kernel = find_kernel(function);
    const Program& program = kernel.program();
    attributes->sharedSizeBytes = program.static_shared_bytes;
    attributes->maxThreadsPerBlock = static_cast<int>(most_threads(program));
    attributes->numRegs = 32;
    attributes->ptxVersion = program.module->target;
    attributes->binaryVersion = emulated_gpu().capability;
    attributes->maxDynamicSharedSizeBytes = static_cast<int>(kernel.most_dynamic_shared_bytes());
    return cudaSuccess;
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return guarded([&] {
    Kernel& kernel = find_kernel(function);
    if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed)
      kernel.allows_large_clusters = value != 0;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    const int64_t most = int64_t{emulated_gpu().shared_bytes} - kernel.program().static_shared_bytes;
    if (value < 0 || value > most)
      return set_error(cudaErrorInvalidValue, "the kernel can have " + std::to_string(most) +
                                                  " bytes of dynamic shared memory, got " +
                                                  std::to_string(value));
    kernel.chosen_shared_bytes = value;
    return cudaSuccess;
  });
}

cudaError_t cudaFuncSetCacheConfig(const void* /*function*/, cudaFuncCache /*preference*/) {
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function, int threads,
                                                          size_t shared_bytes) {
  *blocks = 1;
  return guarded([&] {
    *blocks =
        static_cast<int>(blocks_in_multiprocessor(find_kernel(function).program(), threads, shared_bytes));
    return cudaSuccess;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned /*flags*/) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* function,
                                           const cudaLaunchConfig_t* config) {
  const Launch launch = launch_of(*config);
  const cudaError_t status = cudaOccupancyMaxActiveBlocksPerMultiprocessor(
      clusters, function, static_cast<int>(volume(launch.block)), launch.shared_bytes);
  const auto blocks = static_cast<int>(std::max<uint64_t>(volume(launch.cluster), 1));
  *clusters = (*clusters * emulated_gpu().multiprocessors + blocks - 1) / blocks;
  return status;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
