// How the lanes of a warp order each other.
#pragma once

#include <cstdint>

namespace karat::emulator {

enum class LaneRules : uint8_t {
  usual,   ///< what kernels may rely on, as a GPU keeps a warp's lanes together
  strict,  ///< no more than PTX promises
};

/// Where lanes come together.
enum class Meeting : uint8_t {
  exchange,  ///< a shuffle, a vote or a matrix instruction. By strict rules it orders no writes.
  barrier,
};

}  // namespace karat::emulator
