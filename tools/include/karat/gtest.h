// Runs the karat program from a GoogleTest test. Link the CMake target karat::gtest.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstdio>
#include <string>
#include <vector>

/// Fails the test, with all that karat printed, unless karat passes. Skips it if the backend lacks its GPU.
///   KARAT_ASSERT_PASSES("fuzz", "--backend", library, "--cases", "200");
#define KARAT_ASSERT_PASSES(...)                                          \
  do {                                                                    \
    const auto karat_outcome = ::karat::gtest::run({__VA_ARGS__});        \
    if (karat_outcome.status == 77) GTEST_SKIP() << karat_outcome.output; \
    if (karat_outcome.status != 0) GTEST_FAIL() << karat_outcome.output;  \
  } while (false)

namespace karat::gtest {

struct Outcome {
  int status = -1;     ///< karat's exit status; -1 if it has none
  std::string output;  ///< stdout and stderr
};

inline Outcome run(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), KARAT_PROGRAM);
  std::string command = "exec 2>&1";
  for (const std::string& argument : arguments) {
    command += " '";
    for (const char each : argument) command += each == '\'' ? std::string("'\\''") : std::string(1, each);
    command += "'";
  }
  FILE* pipe = popen(command.c_str(), "r");
  if (pipe == nullptr) return {-1, "cannot start " KARAT_PROGRAM};
  Outcome outcome;
  for (int each = std::fgetc(pipe); each != EOF; each = std::fgetc(pipe))
    outcome.output += static_cast<char>(each);
  if (const int status = pclose(pipe); WIFEXITED(status)) outcome.status = WEXITSTATUS(status);
  return outcome;
}

}  // namespace karat::gtest
