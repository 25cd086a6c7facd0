#pragma once

#include <filesystem>

namespace karat {

/// The folder above the running program's own, which holds bin/, lib/ and share/karat/.
inline std::filesystem::path install_root() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
}

}  // namespace karat
