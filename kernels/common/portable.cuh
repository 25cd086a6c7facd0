// What a portable kernel includes in place of the CUDA headers. The same source builds with nvcc and, for the
// emulator, as plain C++: so it launches through launch_kernel and takes shared memory through shared_memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <string>
#include <type_traits>

#include "karat/tensor_view.h"

#ifdef KARAT_EMULATOR
#include "emulator/builtins.h"
#endif

#define KARAT_NOINLINE __attribute__((noinline))

namespace karat::kernels {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

template <class T>
__host__ __device__ constexpr T ceil_div(T x, std::type_identity_t<T> y) {
  return (x + y - 1) / y;
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

struct DeviceInfo {
  int sm_count;
  int compute_capability;  ///< 90 for Hopper
};

#ifdef KARAT_EMULATOR

inline DeviceInfo device_info() { return {.sm_count = 4, .compute_capability = 0}; }

template <class... Params, class... Args>
void launch_kernel(void (*kernel)(Params...), const Grid& grid, const Launch& launch, const Args&... args) {
  emulator::run_grid(grid.blocks, grid.threads, grid.shared_bytes, launch.stream, [&] { kernel(args...); });
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

inline float exp2_flushing(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float reciprocal_flushing(float x) { return std::abs(x) > 0x1p126F ? 0 : 1 / x; }

#else

inline void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error(std::string(what) + ": " + cudaGetErrorString(status));
}

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "finding the GPU");
  return device;
}

inline int device_attribute(cudaDeviceAttr which) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, current_device()), "querying the GPU");
  return value;
}

inline DeviceInfo device_info() {
  return {.sm_count = device_attribute(cudaDevAttrMultiProcessorCount),
          .compute_capability = 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
                                device_attribute(cudaDevAttrComputeCapabilityMinor)};
}

/// All threads share a kernel's limit. So it rises once, to all that the GPU has, and no call can lower it
/// under another's launch.
template <class... Params>
void reserve_shared_memory(void (*kernel)(Params...), size_t bytes) {
  if (bytes <= 48 * 1024) return;
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "querying a kernel");
  if (bytes <= static_cast<size_t>(attributes.maxDynamicSharedSizeBytes)) return;
  const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                   static_cast<int>(attributes.sharedSizeBytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
             "reserving shared memory");
}

/// Throws Error if the launch fails. A grid without blocks does nothing.
template <class... Params, class... Args>
void launch_kernel(void (*kernel)(Params...), const Grid& grid, const Launch& launch, const Args&... args) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  reserve_shared_memory(kernel, grid.shared_bytes);
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, static_cast<cudaStream_t>(launch.stream)>>>(args...);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

/// The block's Grid::shared_bytes.
template <class T>
__device__ T* shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

/// 2^x in one instruction; results below the normal range are 0.
__device__ inline float exp2_flushing(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// 1 / x within an ulp, in one instruction; results below the normal range are 0.
__device__ inline float reciprocal_flushing(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#endif

/// The multiprocessors that a call may occupy.
inline int usable_sms(const Launch& launch) {
  const int all = device_info().sm_count;
  return launch.sm_cap > 0 ? std::min(launch.sm_cap, all) : all;
}

/// Blocks for a kernel that walks over `tiles` with a grid stride: one each, unless the SM cap says fewer.
inline unsigned blocks_for(int64_t tiles, const Launch& launch) {
  return static_cast<unsigned>(std::min<int64_t>(tiles, launch.sm_cap > 0 ? launch.sm_cap : INT32_MAX));
}

struct Quotient {
  int64_t quotient;
  int64_t remainder;
};

/// For x >= 0 and y > 0. Skips the slow 64-bit division where it can.
__device__ inline Quotient divide(int64_t x, int64_t y) {
  if (x < y) return {0, x};
  const int64_t quotient = x >> 32 == 0 ? static_cast<uint32_t>(x) / static_cast<uint32_t>(y) : x / y;
  return {quotient, x - quotient * y};
}

/// Calls `body` with the dtype's size as a compile-time constant, which has to be one of kSizes.
template <int... kSizes, class Body>
void dispatch_size(DType dtype, const Body& body) {
  const bool found =
      ((size_of(dtype) == kSizes && (body(std::integral_constant<int, kSizes>{}), true)) || ...);
  if (!found) throw Error("no kernel instance for elements of " + std::to_string(size_of(dtype)) + " bytes");
}

}  // namespace karat::kernels
