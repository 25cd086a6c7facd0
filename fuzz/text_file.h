#pragma once

#include <filesystem>
#include <string>

namespace karat {

/// A whole file or pipe. Throws an Error that names it if it cannot be read or is longer than
/// `largest_bytes`.
std::string read_text_file(const std::filesystem::path& file, size_t largest_bytes);

}  // namespace karat
