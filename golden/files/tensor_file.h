// Files of named tensors: HDF5, NumPy's .npy and .npz, and safetensors.
#pragma once

#include <filesystem>

#include "golden/files/stored_tensor.h"

namespace karat {

struct TensorFile {
  std::vector<StoredTensor> tensors;
  /// The line of a golden or saved failure that holds one case.
  std::string case_line;
};

/// Reads a file's table of contents. The format follows from the contents, not the name. Errors, also those
/// of each tensor's `read`, name the file. HDF5 is read in a forked child, so no other thread may be using
/// golden files meanwhile.
TensorFile open_tensor_file(const std::filesystem::path& file);

/// Throws an Error unless the extension is one that write_tensor_file knows.
void check_tensor_file_name(const std::filesystem::path& file);
/// Writes .h5, .npz or .safetensors by extension, atomically.
void write_tensor_file(const std::filesystem::path& file, const Tensors& tensors);

}  // namespace karat
