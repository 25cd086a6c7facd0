// A case whose tensors come from a user's files.
#pragma once

#include "reference/core/op.h"

namespace karat {

struct BoundCase {
  Case c;  ///< complete, with `values=given` if there are input sources
  Tensors inputs;
  Tensors outputs;  ///< those that the output files hold
  Names notes;      ///< what was assumed or left unused, for the user to see
};

/// Takes the dims and dtypes that `partial` leaves out from the files. Each source is FILE, NAME=FILE or
/// NAME=FILE:TENSOR. Without input sources, the inputs are those that the case line generates. Throws an
/// Error that names the cause.
BoundCase bind_files(Case partial, const Names& input_sources, const Names& output_sources,
                     int64_t memory_limit_bytes);

}  // namespace karat
