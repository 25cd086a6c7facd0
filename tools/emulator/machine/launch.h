// Runs a grid to its end.
//
// One cluster is resident at a time, and more only while the resident ones spin on global memory. In each
// round every warp runs as far as it can, in an order that follows the seed.
#pragma once

#include <functional>

#include "tools/emulator/decode/program.h"
#include "tools/emulator/races/meeting.h"

namespace karat::emulator {

using Extents = std::array<uint32_t, 3>;

constexpr uint64_t volume(const Extents& extents) { return uint64_t{extents[0]} * extents[1] * extents[2]; }

struct Launch {
  Extents grid{};  ///< in blocks
  Extents block{};
  Extents cluster{};  ///< zeros: as the kernel says, or none
  uint64_t shared_bytes = 0;
  void* const* arguments = nullptr;
  bool is_cooperative = false;
  /// It may start before the kernel before it has ended, which it then has to wait for.
  bool overlaps = false;

  /// KARAT_EMULATED_LANES overrides it.
  LaneRules lane_rules = LaneRules::usual;
  uint64_t seed = 0;
  /// Called whenever a block ends or the kernel writes where it has not before.
  std::function<void()> on_progress;
  /// So many steps of warps without progress are a hang.
  int64_t patience = int64_t{1} << 30;
};

/// What a launch has written.
struct Trace;

/// `previous` is the trace of the kernel before, if that is known and its module still lives. Throws Fault.
std::shared_ptr<Trace> run(const Program& program, Launch launch,
                           const std::shared_ptr<Trace>& previous = nullptr);

}  // namespace karat::emulator
