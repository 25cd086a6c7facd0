// An own op may have the name of an op that joined the catalogue after the first release, since it may be the
// older of the two. It then takes that op's place, and only karat's own kernels still refer to the other.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// The catalogue's op that had this name, or null if no own op has displaced one.
const Op* find_displaced_op(std::string_view name);
/// Whether the op joined the catalogue after the first release, or is an own op.
bool is_later_op(const Op& op);

}  // namespace karat
