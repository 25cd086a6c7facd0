// The device memory of a worker, which is kept between cases because mapping it is slow.
#pragma once

#include <vector>

#include "tools/harness/worker/device.h"

namespace karat::worker {

/// A slot stands for a buffer of the current case. Each has a small range of its own. The large ranges go to
/// whichever slots need them, as now one tensor and now another has far offsets.
class Mappings {
 public:
  /// One per buffer, one for the workspace, and two for a timed copy.
  static constexpr int kCopySlot = protocol::kMaxTensors + 1;
  static constexpr int kSlots = kCopySlot + 2;

  explicit Mappings(Device& device) : device_(device) {}
  Mappings(const Mappings&) = delete;
  Mappings& operator=(const Mappings&) = delete;
  ~Mappings();

  /// Frees the large ranges for any slot. The same calls of `take` then give the same memory again, contents
  /// and all.
  void start_case();
  /// At least `bytes`.
  Range take(int slot, int64_t bytes);
  /// Unmaps the large ranges that the case has not taken, unless memory is plentiful.
  void trim();

  /// What `take` last gave to the slot.
  [[nodiscard]] Range of(int slot) const { return taken_[slot]; }

 private:
  static constexpr int kFree = -1;
  struct Large {
    Range range;
    int slot;
  };

  Range take_small(int slot, int64_t bytes);
  Range take_large(int slot, int64_t bytes);
  void unmap_free_ranges();

  Device& device_;
  std::array<Range, kSlots> small_;
  std::array<Range, kSlots> taken_;
  std::vector<Large> large_;
  bool has_freed_ = false;
};

}  // namespace karat::worker
