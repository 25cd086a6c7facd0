// What loads, stores and atomics have in common: cache hints, and the order that they make between threads.
#pragma once

#include "tools/emulator/decode/decoder.h"
#include "tools/emulator/machine/memory.h"
#include "tools/emulator/races/timeline.h"

namespace karat::emulator {

/// Also uses up the operand that a cache policy adds.
void ignore_cache_hints(Decoder& decoder);

struct Ordering {
  bool is_strong;  ///< volatile, relaxed, acquire or release
  bool is_volatile;
  Scope release;
};

Ordering take_ordering(Decoder& decoder);
Scope take_scope(Decoder& decoder);

void set_flag(Warp& warp, const Place& place, Scope release);
/// For a strong access that has changed nothing. Lanes that keep coming back to one place give way to others.
void poll(Warp& warp, LaneMask lanes, const Place& place);

}  // namespace karat::emulator
