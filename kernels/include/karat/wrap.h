// Makes your CUDA kernels a backend. Define one Wrap per kernel, in any source files of a shared library:
//
//   const Wrap mine({.op = "add", .name = "mine", .where = "dtype=f32", .run = [](const Call& call) {
//     my_add(call.data<float>("a"), call.data<float>("b"), call.data<float>("y"), call.integer("n"),
//     call.stream());
//   }});
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <vector>

#include "karat/call.h"

namespace karat::kernels {

/// Its first six fields mean what they do in karat_kernel. The functions may throw.
struct Wrapping {
  const char* op = nullptr;
  const char* name = nullptr;
  const char* where = "";
  const char* allow = "";
  const char* overwrites = "";
  bool repeatable = false;
  /// For limits that `where` cannot state: why the kernel cannot take the call, or null if it can.
  const char* (*declines)(const Call&) = nullptr;
  size_t (*workspace_bytes)(const Call&) = nullptr;
  /// Queues the work on the call's stream.
  void (*run)(const Call&) = nullptr;
};

/// Lists a kernel in the library's backend. It has to live as long as the library: define it at namespace
/// scope.
class Wrap {
 public:
  explicit Wrap(const Wrapping& wrapping) : wrapping_(wrapping) {
    kernels().push_back({.op = wrapping.op,
                         .name = wrapping.name,
                         .where = wrapping.where,
                         .run = wrapping.run != nullptr ? run : nullptr,
                         .plan = plan,
                         .allow = wrapping.allow,
                         .overwrites = wrapping.overwrites,
                         .repeatable = wrapping.repeatable ? 1 : 0,
                         .context = &wrapping_});
  }
  Wrap(const Wrap&) = delete;
  Wrap& operator=(const Wrap&) = delete;

 private:
  friend const karat_backend* ::karat_get_backend();

  static std::vector<karat_kernel>& kernels() {
    static std::vector<karat_kernel> list;
    return list;
  }

  static karat_status plan(const karat_kernel* self, const karat_call* raw, karat_plan* result,
                           karat_message* message) {
    return report_errors(message, [&] {
      const auto& kernel = *static_cast<const Wrapping*>(self->context);
      const Call call(*raw);
      if (const char* reason = kernel.declines != nullptr ? kernel.declines(call) : nullptr)
        return karat_say(message, KARAT_UNSUPPORTED, reason);
      if (kernel.workspace_bytes != nullptr) result->workspace_bytes = kernel.workspace_bytes(call);
      return KARAT_OK;
    });
  }

  static karat_status run(const karat_kernel* self, const karat_call* raw, karat_message* message) {
    return report_errors(message, [&] {
      static_cast<const Wrapping*>(self->context)->run(Call(*raw));
#ifndef KARAT_EMULATOR
      // A launch that CUDA refuses does nothing, and would only show as an unwritten output.
      if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess)
        throw Error(std::string("a CUDA call failed: ") + cudaGetErrorString(status));
#endif
      return KARAT_OK;
    });
  }

  Wrapping wrapping_;
};

}  // namespace karat::kernels

__attribute__((used)) inline const karat_backend* karat_get_backend() {
  static karat_backend backend = {};
  backend.abi_version = KARAT_ABI_VERSION;
#ifdef KARAT_EMULATOR
  backend.device = KARAT_DEVICE_EMULATED;
  backend.note = "the kernels ran in the emulator, on the CPU";
#else
  backend.device = KARAT_DEVICE_CUDA;
#endif
  backend.kernels = karat::kernels::Wrap::kernels().data();
  backend.num_kernels = static_cast<int32_t>(karat::kernels::Wrap::kernels().size());
  return &backend;
}
