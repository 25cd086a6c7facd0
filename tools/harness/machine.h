// Tells the machine's faults from the kernel's.
#pragma once

#include <optional>
#include <string>

#include "reference/core/error.h"

namespace karat {

/// The driver, the GPU or the way they are set up keeps kernels from running. It says nothing about them.
class MachineError : public Error {
 public:
  /// `cause` is in the driver's or the worker's words. The message adds the remedy, if one is known.
  explicit MachineError(const std::string& cause);
};

/// Whether an error that a kernel or the driver has reported is one that no kernel's code can cause.
bool is_machine_fault(const std::string& message);

}  // namespace karat
