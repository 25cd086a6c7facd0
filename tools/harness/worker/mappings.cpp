#include "tools/harness/worker/mappings.h"

#include <utility>

namespace karat::worker {
namespace {

constexpr int64_t kLargeBytes = int64_t{1} << 30;

}  // namespace

Mappings::~Mappings() {
  try {
    start_case();
    unmap_free_ranges();
    for (const Range& range : small_) {
      if (range.start != nullptr) device_.unmap(range);
    }
  } catch (const DeviceError&) {
    return;  // a faulted device gives nothing back
  }
}

void Mappings::start_case() {
  for (Large& large : large_) has_freed_ |= std::exchange(large.slot, kFree) != kFree;
}

Range Mappings::take(int slot, int64_t bytes) {
  return taken_[slot] = bytes > kLargeBytes ? take_large(slot, bytes) : take_small(slot, bytes);
}

void Mappings::trim() {
  if (std::exchange(has_freed_, false) && !device_.keeps_spare()) unmap_free_ranges();
}

Range Mappings::take_small(int slot, int64_t bytes) {
  Range& range = small_[slot];
  if (range.start != nullptr && range.bytes < bytes) device_.unmap(std::exchange(range, {}));
  if (range.start == nullptr) range = device_.map(bytes);
  return range;
}

Range Mappings::take_large(int slot, int64_t bytes) {
  for (Large& large : large_) {
    if (large.slot != kFree && large.slot != slot) continue;
    large.slot = large.range.bytes >= bytes ? slot : kFree;
    if (large.slot == slot) return large.range;
  }
  unmap_free_ranges();
  large_.push_back({device_.map(bytes), slot});
  return large_.back().range;
}

void Mappings::unmap_free_ranges() {
  for (auto large = large_.begin(); large != large_.end();) {
    if (large->slot != kFree) {
      ++large;
      continue;
    }
    const Range range = large->range;
    large = large_.erase(large);
    device_.unmap(range);
  }
}

}  // namespace karat::worker
