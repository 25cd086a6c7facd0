// Runs any op from its argument struct: `run(GemmArgs{.a = a, .b = b, .d = d}, {.stream = stream})`.
//
// An argument struct has three members besides its fields:
//   void check() const;                              throws Error for arguments that break the op's rules
//   static std::span<const Kernel<Args>> kernels();  the fastest first; the last takes every valid call
//   static Args from(const Call&);                   for calls that arrive through backend.h
#pragma once

#include <span>
#include <string>

#include "karat/tensor_view.h"

namespace karat::kernels {

class Call;

/// The `where` of a kernel that takes every case.
inline constexpr const char* kAnyCase = "strides=any align=1 empty=true alias=true";

template <class Args>
struct Kernel {
  const char* name;
  void (*run)(const Args&, const Launch&);
  /// Why the kernel cannot take these arguments, or null if it can. Unset: it takes all.
  const char* (*declines)(const Args&) = nullptr;
  size_t (*workspace_bytes)(const Args&, const Launch&) = nullptr;
  /// Steers fuzzing toward the cases that `declines` lets through.
  const char* where = kAnyCase;
  const char* allow = "";
  bool repeatable = true;
};

template <class Args>
using Kernels = std::span<const Kernel<Args>>;

/// The kernel that `run` picks.
template <class Args>
const Kernel<Args>& choose(const Args& args) {
  args.check();
  const char* reason = "there is no kernel";
  for (const Kernel<Args>& kernel : Args::kernels()) {
    reason = kernel.declines != nullptr ? kernel.declines(args) : nullptr;
    if (reason == nullptr) return kernel;
  }
  throw Error(reason);
}

template <class Args>
size_t workspace_bytes(const Kernel<Args>& kernel, const Args& args, const Launch& launch) {
  return kernel.workspace_bytes != nullptr ? kernel.workspace_bytes(args, launch) : 0;
}

template <class Args>
size_t workspace_bytes(const Args& args, const Launch& launch = {}) {
  return workspace_bytes(choose(args), args, launch);
}

/// Queues the op on `launch.stream`. Throws Error.
template <class Args>
void run(const Args& args, const Launch& launch = {}) {
  const Kernel<Args>& kernel = choose(args);
  if (const size_t needed = workspace_bytes(kernel, args, launch); launch.workspace_bytes < needed) {
    throw Error(std::string(kernel.name) + " needs a workspace of " + std::to_string(needed) +
                " bytes, got " + std::to_string(launch.workspace_bytes));
  }
  kernel.run(args, launch);
}

}  // namespace karat::kernels
