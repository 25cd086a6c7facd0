#pragma once

#include <cstdint>
#include <functional>

namespace karat {

/// What a task leaves to be done in order.
struct Completion {
  std::function<void()> run;
  /// It holds on to much memory, so no task starts while many such are waiting for their turn.
  bool is_heavy = false;
};

/// Runs `task(i)` for i from `first` up to `end` on `threads` threads, and each task's completion on the
/// calling thread in the order of i. Once `should_stop` holds no task starts, so those done are always a
/// prefix. `tick` is called several times a second. A task's exception is rethrown in its turn.
void run_in_order(int64_t first, int64_t end, int threads, const std::function<Completion(int64_t)>& task,
                  const std::function<bool()>& should_stop, const std::function<void()>& tick);

}  // namespace karat
