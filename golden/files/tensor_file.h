// Files of named tensors: HDF5, NumPy's .npy and .npz, safetensors, and raw elements.
#pragma once

#include <filesystem>

#include "golden/files/stored_tensor.h"

namespace karat {

struct TensorFile {
  std::vector<StoredTensor> tensors;
  /// The line of a golden or saved failure that holds one case.
  std::string case_line;
  /// It holds bare elements, which raw_tensor reads once their dtype and shape are known.
  bool is_raw = false;
};

/// Reads a file's table of contents. The format follows from the contents; only a raw file needs its name.
/// Errors, also those of each tensor's `read`, name the file. HDF5 is read in a forked child, so no other
/// thread may be using golden files meanwhile.
TensorFile open_tensor_file(const std::filesystem::path& file);

/// A raw file's elements: dense, row-major and little-endian, and for e2m1 one or two to a byte. Throws an
/// Error if its size does not fit.
StoredTensor raw_tensor(const std::filesystem::path& file, DType dtype, const Shape& shape);

/// Throws an Error unless the extension is one that write_tensor_file knows.
void check_tensor_file_name(const std::filesystem::path& file);
/// Writes .h5, .npz or .safetensors by extension, atomically.
void write_tensor_file(const std::filesystem::path& file, const Tensors& tensors);

}  // namespace karat
