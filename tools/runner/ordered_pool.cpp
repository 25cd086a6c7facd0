#include "tools/runner/ordered_pool.h"

#include <omp.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace karat {

void run_in_order(int64_t first, int64_t end, int threads, const std::function<Completion(int64_t)>& task,
                  const std::function<bool()>& should_stop, const std::function<void()>& tick) {
  std::mutex mutex;
  std::condition_variable changed;
  std::condition_variable_any lightened;
  int heavy = 0;
  std::map<int64_t, Completion> finished;
  int64_t next_to_start = first;
  int64_t next_to_complete = first;
  int running = threads;
  const int cores_per_thread = std::max(omp_get_max_threads() / threads, 1);

  const auto work = [&](const std::stop_token& unwinding) {
    omp_set_num_threads(cores_per_thread);
    std::unique_lock lock(mutex);
    while (lightened.wait(lock, unwinding, [&] { return heavy < 2 * threads; }) && next_to_start < end &&
           !unwinding.stop_requested() && !should_stop()) {
      const int64_t i = next_to_start++;
      lock.unlock();
      Completion completion;
      try {
        completion = task(i);
      } catch (...) {
        completion.run = [error = std::current_exception()] { std::rethrow_exception(error); };
      }
      lock.lock();
      heavy += completion.is_heavy ? 1 : 0;
      finished[i] = std::move(completion);
      if (i == next_to_complete) changed.notify_one();
    }
    --running;
    changed.notify_one();
  };
  std::vector<std::jthread> pool;
  pool.reserve(threads);
  for (int t = 0; t < threads; ++t) pool.emplace_back(work);

  for (;; tick()) {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, std::chrono::milliseconds(100),
                     [&] { return running == 0 || finished.contains(next_to_complete); });
    auto entry = finished.extract(next_to_complete);
    if (entry.empty() && running == 0) return;
    if (entry.empty()) continue;
    ++next_to_complete;
    lock.unlock();
    entry.mapped().run();
    if (!entry.mapped().is_heavy) continue;
    lock.lock();
    --heavy;
    lightened.notify_all();
  }
}

}  // namespace karat
