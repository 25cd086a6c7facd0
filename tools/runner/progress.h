// Progress on standard error: one line that rewrites itself on a terminal, and a plain line now and then in a
// log.
#pragma once

#include <chrono>
#include <string>

namespace karat {

/// To standard output and standard error. A closed pipe or a full disk there is no error, as the reports have
/// still to be written.
void print_result(const std::string& text);
void print_message(const std::string& text);

class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  /// Shows `status` if enough time has passed since the last one.
  void update(const std::string& status);
  /// Prints a result to standard output without tearing the status line.
  void print(const std::string& text);
  [[nodiscard]] double seconds() const;

 private:
  void clear();

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool is_terminal_;
  bool is_showing_ = false;
  double last_shown_ = 0;
};

}  // namespace karat
