#pragma once

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "reference/core/error.h"

namespace karat {

/// A test with an empty folder of its own.
class ScratchTest : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_ = testing::TempDir() + "karat-test-" + std::to_string(getpid());
};

inline std::string contents_of(const std::filesystem::path& file) {
  std::ostringstream text;
  text << std::ifstream(file, std::ios::binary).rdbuf();
  return text.str();
}

inline void overwrite(const std::filesystem::path& file, const std::string& bytes) {
  std::filesystem::remove(file);  // truncating in place makes some file systems flush
  std::ofstream(file, std::ios::binary) << bytes;
}

inline auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

}  // namespace karat
