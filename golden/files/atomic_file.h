#pragma once

#include <filesystem>
#include <string_view>

namespace karat {

/// Replaces `file` whole or leaves it as it was, even if the process is killed or the disk fills. Creates
/// missing folders, keeps an existing file's permissions, follows a symbolic link, and writes straight to a
/// pipe or device such as /dev/stdout. Throws an Error that names the file and the cause.
void write_atomically(const std::filesystem::path& file, std::string_view bytes);

}  // namespace karat
