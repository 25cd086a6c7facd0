// Reading a stretch of a file in order, plain or deflated.
#pragma once

#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

struct z_stream_s;

namespace karat {

struct FileRange {
  std::filesystem::path file;
  uint64_t offset = 0;
  uint64_t size = 0;  ///< after inflating
  bool deflated = false;
  std::optional<uint32_t> crc32;

  static FileRange whole(const std::filesystem::path& file) {
    return {.file = file, .size = std::filesystem::file_size(file)};
  }
};

/// Throws an Error when the file ends early, and when the last byte of a range shows its checksum wrong.
class ByteStream {
 public:
  explicit ByteStream(FileRange range);

  void read(std::span<uint8_t> bytes);
  std::string read_text(uint64_t size);
  [[nodiscard]] uint64_t remaining() const { return range_.size - position_; }

  /// A little-endian number.
  template <class Number>
  Number read_number() {
    Number number{};
    read({reinterpret_cast<uint8_t*>(&number), sizeof number});
    return number;
  }

 private:
  struct EndInflater {
    void operator()(z_stream_s* stream) const;
  };

  void check_remaining(uint64_t size) const;
  size_t read_some(std::span<uint8_t> bytes);
  void inflate_into(std::span<uint8_t> bytes);

  FileRange range_;
  std::ifstream file_;
  std::unique_ptr<z_stream_s, EndInflater> inflater_;
  std::vector<uint8_t> deflated_;
  uint64_t position_ = 0;
  uint32_t crc32_ = 0;
};

/// Appends a little-endian number.
template <class Number>
void append_number(std::string& bytes, uint64_t value) {
  const auto number = static_cast<Number>(value);
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

/// Throws an Error that names the file and the cause unless it is a regular file that may be read.
void check_readable(const std::filesystem::path& file);

}  // namespace karat
