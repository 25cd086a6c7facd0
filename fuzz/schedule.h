// The guards that cost too much for every case. Each comes round at a fixed period, so that a run of a known
// length is sure to include it. The periods are primes, which gives every shard its share.
#pragma once

#include <cstdint>
#include <optional>

namespace karat {

/// The guards of one case. A number says how often that guard has come round before, so that tensors and dims
/// can take turns.
struct Schedule {
  /// One tensor reaches past element 2^31.
  std::optional<uint64_t> far_offsets;
  /// One dim is just past 65536, the limit of a grid's y and z and of a 16-bit index.
  std::optional<uint64_t> many_items;
  /// The hints `launch.replay` and `launch.repeats`.
  bool replays = false;
  bool repeats = false;
};

/// A run is long from the first case that `karat verify` does not reach.
inline constexpr uint64_t kFirstLongRunCase = 100;

inline Schedule schedule_of(uint64_t index) {
  const auto turn = [index](uint64_t first, uint64_t period) {
    const bool is_due = index >= first && (index - first) % period == 0;
    return is_due ? std::optional((index - first) / period) : std::nullopt;
  };
  const std::optional<uint64_t> many_items = turn(kFirstLongRunCase, 97);
  if (many_items) return {.many_items = many_items};
  return {.far_offsets = turn(20, 23),
          .replays = turn(kFirstLongRunCase + 1, 41).has_value(),
          .repeats = turn(kFirstLongRunCase + 2, 211).has_value()};
}

}  // namespace karat
