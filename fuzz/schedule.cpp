#include "fuzz/schedule.h"

namespace karat {
namespace {

/// The kinds' periods are multiples of this, and their first numbers differ modulo it. It is prime, which
/// gives every shard its share.
constexpr uint64_t kCycle = 23;
/// The model-sized cases among the default 1000.
constexpr uint64_t kDefaultTurns = 39;

}  // namespace

Schedule schedule_of(const Op& op, uint64_t index, bool is_gpu) {
  using enum Schedule::Kind;
  const auto turn = [index](uint64_t first, uint64_t period) {
    const bool is_due = index >= first && (index - first) % period == 0;
    return is_due ? std::optional((index - first) / period) : std::nullopt;
  };
  // Ops take their largest cases at different numbers, or every thread would hold one at once.
  const uint64_t stagger = kCycle * Random(0).fork(op.name).below(0, 37);
  // `karat verify` runs the first 100 cases, and gets only far offsets.
  if (const auto due = turn(100, 3 * kCycle)) return {many_items, *due};
  if (const auto due = turn(105, kCycle); due && *due < kDefaultTurns) return {model_sized, *due};
  // They cost fifty times what an ordinary case does, so a longer run has them less often.
  if (const auto due = turn(105 + kDefaultTurns * kCycle, 5 * kCycle))
    return {model_sized, kDefaultTurns + *due};
  if (const auto due = turn(110 + stagger, 37 * kCycle); due && is_gpu) return {fills_gpu, *due};
  if (const auto due = turn(1015 + stagger, 223 * kCycle); due && is_gpu) return {dense_past_2_31, *due};
  const auto far = turn(20, kCycle);
  return {.kind = far ? far_offsets : ordinary,
          .turn = far.value_or(0),
          .replays = turn(101, 41).has_value(),
          .repeats = turn(102, 211).has_value()};
}

}  // namespace karat
