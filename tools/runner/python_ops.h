// Ops declared with karat.op. A Python process that runs no kernel of a backend computes their references.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// Registers the ops that each Python file declares, and those of the Python process that started this
/// program, if one did. A file is imported as it would be for --device `device`. Throws Error.
void register_python_ops(const Names& files, const std::string& device);

}  // namespace karat
