// A stand-in for the CUDA runtime, which nvcc's host code is linked to. Device memory is the host's, and all
// work is done by the time that its call returns.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <span>

#include "tools/emulator/decode/module.h"

namespace karat::emulator {

/// Makes `status` the thread's last error, unless it is none. cudaGetErrorString will give `detail`.
cudaError_t set_error(cudaError_t status, const std::string& detail = "");

/// Turns a Fault into an error. One that the worker hears of is kept from the host code, which might exit on
/// it.
cudaError_t guarded(const std::function<cudaError_t()>& action);

/// Before a launch. Does something only on the stream of the worker's call.
void wait_for_inputs(cudaStream_t stream);
/// Before any other work on a stream.
void join(cudaStream_t stream);

/// Whether this library's kernels keep to LaneRules::strict. One whose kernels do defines it anew.
bool has_strict_lanes();

struct Source;

struct Kernel {
  [[nodiscard]] const Program& program() const;
  [[nodiscard]] int64_t most_dynamic_shared_bytes() const;

  Source* source;
  const char* name;
  std::atomic<int> chosen_shared_bytes = -1;
  std::atomic<bool> allows_large_clusters = false;
};

/// By the address of its host function. These two throw a `refused` Fault if nvcc has registered none.
Kernel& find_kernel(const void* function);
std::span<std::byte> find_variable(const void* symbol);

}  // namespace karat::emulator
