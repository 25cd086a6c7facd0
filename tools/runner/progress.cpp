#include "tools/runner/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "tools/harness/python.h"

namespace karat {

void print_result(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

void print_message(const std::string& text) {
  std::fflush(stdout);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

Progress::Progress() : is_terminal_(isatty(STDERR_FILENO) != 0) {}

double Progress::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void Progress::update(const std::string& status) {
  if (python_host().ops_socket >= 0) return;  // Python shows standard error only as an error's message
  const double now = seconds();
  const double log_interval = now < 60 ? 5 : 60;
  if (now - last_shown_ < (is_terminal_ ? 0.1 : log_interval)) return;
  last_shown_ = now;
  const std::string line = fmt::format("[{:.0f} s] {}", now, status);
  if (!is_terminal_) return print_message(line + "\n");
  winsize window = {};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  // A wrapped line cannot be rewritten.
  print_message(fmt::format("\r{}\x1b[K", line.substr(0, window.ws_col > 0 ? window.ws_col - 1 : 79)));
  is_showing_ = true;
}

void Progress::print(const std::string& text) {
  clear();
  print_result(text);
}

void Progress::clear() {
  if (is_showing_) std::fputs("\r\x1b[K", stderr);
  is_showing_ = false;
}

}  // namespace karat
