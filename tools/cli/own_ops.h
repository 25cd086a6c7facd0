#pragma once

#include <string>

namespace karat {

/// Registers the ops of a library that was built with karat/own_op.h. Throws Error.
void load_own_ops(const std::string& library);

}  // namespace karat
