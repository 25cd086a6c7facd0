// A warp's registers.
#pragma once

#include "tools/emulator/machine/step.h"

namespace karat::emulator {

/// A register of up to 32 bits has 32 for each lane. Whoever reads a narrower type drops the upper bits, and
/// whoever writes one extends it as its sign asks. A predicate is a LaneMask.
class Registers {
 public:
  template <class T>
  [[nodiscard]] Lanes<T>& lanes(Slot slot) const {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    return *reinterpret_cast<Lanes<T>*>(locate(slot));
  }

  [[nodiscard]] LaneMask& predicate(Slot slot) const { return *reinterpret_cast<LaneMask*>(locate(slot)); }

  /// Leaves the other lanes as they are.
  template <class T>
  [[gnu::always_inline]] void write(Slot slot, const Lanes<T>& values, LaneMask mask) const {
    Lanes<T>& target = lanes<T>(slot);
    if (mask == kAllLanes) {
#pragma GCC ivdep
      for (int lane = 0; lane < kLanes; ++lane) target[lane] = values[lane];
      return;
    }
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) {
      const T before = target[lane];
      const T after = values[lane];
      target[lane] = has_lane(mask, lane) ? after : before;
    }
  }

  template <class T>
  [[gnu::always_inline]] void fill(Slot slot, T value, LaneMask mask) const {
    alignas(32) Lanes<T> values;
#pragma GCC unroll 32
    for (T& each : values) each = value;
    write(slot, values, mask);
  }

  void write_predicate(Slot slot, LaneMask values, LaneMask mask) const {
    predicate(slot) = (predicate(slot) & ~mask) | (values & mask);
  }

  void bind(std::byte* registers, const std::byte* constants) {
    bases_ = {reinterpret_cast<uintptr_t>(registers), reinterpret_cast<uintptr_t>(constants) - kConstantSlot};
  }

 private:
  [[nodiscard]] std::byte* locate(Slot slot) const {
    return reinterpret_cast<std::byte*>(bases_[slot / kConstantSlot] + slot);
  }

  std::array<uintptr_t, 2> bases_{};
};

}  // namespace karat::emulator
