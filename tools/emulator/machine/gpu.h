// The GPU that the emulator stands in for.
#pragma once

#include <cstdint>
#include <optional>

#include "tools/emulator/races/meeting.h"

namespace karat::emulator {

struct Gpu {
  int capability;         ///< 90 for Hopper
  uint32_t shared_bytes;  ///< the most that a block can have
  /// Few, so that small cases take a persistent kernel round its loop.
  int multiprocessors = 4;
  std::optional<LaneRules> lane_rules;  ///< unset: each launch has its own
};

inline constexpr uint32_t kMostThreadsInBlock = 1024;
inline constexpr uint32_t kMostThreadsInMultiprocessor = 2048;
inline constexpr uint32_t kMostBlocksInMultiprocessor = 32;
inline constexpr uint32_t kMostBlocksInCluster = 16;
/// A block has more only if its kernel asks.
inline constexpr uint32_t kDefaultSharedBytes = 48 * 1024;

/// A Hopper, unless the variables KARAT_EMULATED_* say otherwise. Throws a `refused` Fault if they
/// are wrong.
const Gpu& emulated_gpu();

}  // namespace karat::emulator
