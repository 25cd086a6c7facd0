#include "tools/harness/signals.h"

#include <atomic>
#include <chrono>
#include <csignal>

namespace karat {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<Clock::time_point> first_signal;
static_assert(decltype(first_signal)::is_always_lock_free, "a signal handler uses it");

void on_signal(int signal) {
  const Clock::time_point now = Clock::now();
  Clock::time_point first;
  if (first_signal.compare_exchange_strong(first, now) || now - first < std::chrono::seconds(1)) return;
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void stop_on_signals() {
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

bool was_interrupted() { return first_signal.load() != Clock::time_point(); }

}  // namespace karat
