#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace karat {

/// Bad usage or bad input. The program prints the message and exits with status 2.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace karat
