// Follows what a warp has loaded from global memory in a race, and reports the race once the value has an
// effect. Kernels do load what they never use: where a Triton tile is smaller than the block, surplus threads
// load it again and store nothing, while its owners may be overwriting it in place.
//
// A volatile load from shared memory is followed too. If the warp compares its value, that is a flag, which
// is meant to race. If it stores a result of it first, that is data.
#pragma once

#include <unordered_map>

#include "tools/emulator/machine/step.h"
#include "tools/emulator/races/access.h"

namespace karat::emulator {

class RacyValues {
 public:
  enum class Load : uint8_t { global, volatile_shared };

  [[nodiscard]] bool empty() const { return registers_.empty() && choice_.lanes == 0; }
  void clear() { *this = {}; }

  /// For the load that is running.
  void add(Warp& warp, const Step& step, const Access& access, int lane, const Conflict& conflict, Load load);
  /// Before each step, unless empty. `active` are the lanes that test its guard, and `lanes` those that pass.
  void follow(const Warp& warp, const Step& step, LaneMask active, LaneMask lanes);

 private:
  /// The lanes of a register that depend on a race, and one such race.
  struct Taint {
    LaneMask lanes = 0;
    Access access;
    int lane = 0;
    Conflict conflict;
    Load load = Load::global;

    void join(const Taint& other, LaneMask among);
    [[noreturn]] void report(const Warp& warp) const;
  };

  std::unordered_map<Slot, Taint> registers_;
  /// Lanes that have branched on such a value. All that they compute up to the end depends on it.
  Taint choice_;
  const Step* end_of_choice_ = nullptr;
};

}  // namespace karat::emulator
