// The few CUDA driver calls that the worker makes. They are declared here and found at run time, so that
// karat builds without a toolkit and starts without a driver. Handles and device addresses are pointer-sized.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <string>

#include "tools/harness/worker/device.h"

namespace karat::worker::cuda {

using Handle = void*;

inline constexpr int kOutOfMemory = 2;
inline constexpr int kStubLibrary = 34;
inline constexpr int kNoDevice = 100;
inline constexpr int kNotReady = 600;
inline constexpr int kIllegalAddress = 700;

inline constexpr int kAttributeComputeMode = 20;
inline constexpr int kAttributeL2Bytes = 38;
inline constexpr int kAttributeCapabilityMajor = 75;
inline constexpr int kAttributeCapabilityMinor = 76;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kHostMemoryMapped = 2;
inline constexpr int kCaptureThreadLocal = 1;

struct Location {
  int type = 1;  // a device
  int id;
};

struct AllocationProperties {
  int type = 1;  // pinned
  int handle_types = 0;
  Location location;
  void* windows_metadata = nullptr;
  uint64_t flags = 0;
};

struct Access {
  Location location;
  int flags = 3;  // read and write
};

inline void* find_symbol(const char* name) {
  static void* const kLibrary = dlopen("libcuda.so.1", RTLD_NOW);
  static const std::string kCause = kLibrary == nullptr ? dlerror() : "";
  if (kCause.starts_with("libcuda.so.1: cannot open shared object file"))
    throw NoGpu("no NVIDIA driver is installed (libcuda.so.1)");
  if (kLibrary == nullptr) throw UnfitMachine("the NVIDIA driver does not load: " + kCause);
  void* symbol = dlsym(kLibrary, name);
  if (symbol == nullptr)
    throw UnfitMachine(std::string("the NVIDIA driver is too old, so update it: it lacks ") + name);
  return symbol;
}

template <class... Args>
class Function {
 public:
  explicit Function(const char* name) : function_(reinterpret_cast<int (*)(Args...)>(find_symbol(name))) {}

  [[nodiscard]] int attempt(Args... args) const { return function_(args...); }

  void operator()(Args... args) const { check(attempt(args...)); }

  static void check(int status) {
    if (status == 0) return;
    const char* text = "unknown error";
    (void)Function<int, const char**>("cuGetErrorString").attempt(status, &text);
    using enum protocol::Status;
    throw DeviceError(status == kIllegalAddress ? illegal_address
                      : status == kOutOfMemory  ? out_of_memory
                                                : device_fault,
                      std::string(text != nullptr ? text : "unknown error") + " (CUDA error " +
                          std::to_string(status) + ")");
  }

 private:
  int (*function_)(Args...);
};

struct Driver {
  Function<int*> version{"cuDriverGetVersion"};
  Function<char*, int, int> device_name{"cuDeviceGetName"};
  Function<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Function<Handle*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Function<Handle> set_context{"cuCtxSetCurrent"};
  Function<> synchronize_context{"cuCtxSynchronize"};

  Function<Handle*, unsigned> create_stream{"cuStreamCreate"};
  Function<Handle> query_stream{"cuStreamQuery"};
  Function<Handle> synchronize_stream{"cuStreamSynchronize"};
  Function<Handle*, unsigned> create_event{"cuEventCreate"};
  Function<Handle, Handle> record_event{"cuEventRecord"};
  Function<float*, Handle, Handle> elapsed_milliseconds{"cuEventElapsedTime"};

  Function<Handle, int> begin_capture{"cuStreamBeginCapture_v2"};
  Function<Handle, Handle*> end_capture{"cuStreamEndCapture"};
  Function<Handle*, Handle, unsigned long long> instantiate_graph{"cuGraphInstantiateWithFlags"};
  Function<Handle> destroy_graph{"cuGraphDestroy"};
  Function<Handle> destroy_instance{"cuGraphExecDestroy"};
  Function<Handle, Handle> launch_graph{"cuGraphLaunch"};

  Function<size_t*, const AllocationProperties*, int> granularity{"cuMemGetAllocationGranularity"};
  Function<size_t*, size_t*> memory_info{"cuMemGetInfo_v2"};
  Function<char**, size_t, size_t, char*, uint64_t> reserve_addresses{"cuMemAddressReserve"};
  Function<char*, size_t> free_addresses{"cuMemAddressFree"};
  Function<uint64_t*, size_t, const AllocationProperties*, uint64_t> create_memory{"cuMemCreate"};
  Function<uint64_t> release_memory{"cuMemRelease"};
  Function<char*, size_t, size_t, uint64_t, uint64_t> map{"cuMemMap"};
  Function<char*, size_t> unmap{"cuMemUnmap"};
  Function<char*, size_t, const Access*, size_t> set_access{"cuMemSetAccess"};
  Function<void*, size_t, unsigned> pin_host_memory{"cuMemHostRegister_v2"};
  Function<char**, void*, unsigned> find_host_memory{"cuMemHostGetDevicePointer_v2"};
  Function<void*> unpin_host_memory{"cuMemHostUnregister"};
  Function<void**, size_t, unsigned> allocate_host_memory{"cuMemHostAlloc"};

  Function<char*, const char*, size_t, Handle> upload{"cuMemcpyHtoDAsync_v2"};
  Function<char*, const char*, size_t, Handle> download{"cuMemcpyDtoHAsync_v2"};
  Function<char*, const char*, size_t, Handle> copy{"cuMemcpyDtoDAsync_v2"};
  Function<char*, unsigned char, size_t, Handle> fill{"cuMemsetD8Async"};

  Function<Handle*, const void*> load_module{"cuModuleLoadData"};
  Function<Handle*, Handle, const char*> find_function{"cuModuleGetFunction"};
  Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
           void**>
      launch{"cuLaunchKernel"};
};

}  // namespace karat::worker::cuda
