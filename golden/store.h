// Golden files: cases with their input bits and whole Expected, in HDF5. A saved failure is the same format.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "reference/core/op.h"

namespace karat {

namespace hdf5 {
class Node;
}

/// What a saved failure adds to a golden.
struct SavedFailure {
  std::string backend;
  std::string kernel;
  std::string kind;
  std::string message;
  Tensors outputs;  ///< the kernel's; empty after a crash or hang
};

struct Golden {
  Case c;
  Tensors inputs;
  Expected expected;  ///< under the default Model
  std::optional<SavedFailure> failure;
  /// From `karat golden add`, not from the op's golden_cases, so the file is its only record.
  bool added = false;
};

/// What can still be read of a golden file.
struct Salvage {
  std::vector<Golden> goldens;
  /// Why the rest cannot; empty for a whole file.
  Names problems;
  /// Whether the rest may hold an added case.
  bool may_lose_added = false;
};

/// Throws an Error only if the file cannot be opened, is of a newer format or exceeds the memory limit.
Salvage salvage_goldens(const std::filesystem::path& file, int64_t memory_limit_bytes);

/// Throws an Error that names the file and the cause if it is missing, damaged or of a newer format.
std::vector<Golden> read_goldens(const std::filesystem::path& file, int64_t memory_limit_bytes);
/// Atomic: the file is either replaced whole or left as it was.
void write_goldens(const std::filesystem::path& file, const std::vector<Golden>& goldens);

/// Whether an open HDF5 file says that it is a golden file. Throws an Error if it is one of a newer format.
bool is_golden_format(const hdf5::Node& root);
/// Empty unless the open golden file holds exactly one case.
std::string only_case_line(const hdf5::Node& root);

inline std::filesystem::path golden_file(const std::filesystem::path& dir, const Op& op) {
  return dir / (op.name + ".h5");
}

}  // namespace karat
