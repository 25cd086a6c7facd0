#include "fuzz/text_file.h"

#include <array>
#include <fstream>

#include "reference/core/error.h"
#include "reference/core/text.h"

namespace karat {

std::string read_text_file(const std::filesystem::path& file, size_t largest_bytes) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream || is_directory(file)) fail("{}: cannot be read", file.string());
  const auto check_size = [&](size_t bytes) {
    if (bytes > largest_bytes) {
      fail("{}: it is over the limit of {} for such a file", file.string(),
           format_bytes(static_cast<double>(largest_bytes)));
    }
  };
  if (is_regular_file(file)) check_size(file_size(file));
  std::string text;
  for (std::array<char, 1 << 16> piece{}; stream.read(piece.data(), piece.size()).gcount() > 0;) {
    text.append(piece.data(), stream.gcount());
    check_size(text.size());
  }
  if (stream.bad()) fail("{}: cannot be read", file.string());
  return text;
}

}  // namespace karat
