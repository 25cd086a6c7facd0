// The formats behind tensor_file.h. Their Errors leave the file's name to the caller.
#pragma once

#include "golden/files/byte_stream.h"
#include "golden/files/tensor_file.h"

namespace karat {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

StoredTensor list_npy(std::string name, const FileRange& range);
/// A dtype that NumPy lacks is widened to f32.
std::string make_npy(const Tensor& tensor);

TensorFile list_hdf5(const std::filesystem::path& file);
std::string make_hdf5(const Tensors& tensors);

std::vector<StoredTensor> list_safetensors(const std::filesystem::path& file);
/// The tensors of the shards that a model.safetensors.index.json names. Not every shard need be there.
std::vector<StoredTensor> list_safetensors_index(const std::filesystem::path& file);
std::string make_safetensors(const Tensors& tensors);

}  // namespace karat
