// A tensor as a file holds it, before anyone has said what it is for.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "reference/core/tensor.h"

namespace karat {

/// The element type that a file states.
struct StoredType {
  enum class Kind : uint8_t { real, complex, signed_integer, unsigned_integer, boolean, raw, other };

  Kind kind = Kind::other;
  int bytes = 0;
  /// Set if the type is one of karat's.
  std::optional<DType> dtype;
  /// For messages: "bf16", "u16", "2-byte void".
  std::string name;

  static StoredType of(DType dtype);
  static StoredType of(Kind kind, int bytes);
  static StoredType other(std::string name) { return {.name = std::move(name)}; }
};

struct StoredTensor {
  std::string name;
  StoredType type;
  Shape shape;
  /// Fills a buffer of exactly the tensor's size with its elements, row-major and little-endian. Throws
  /// Error.
  std::function<void(std::span<uint8_t>)> read;
  /// Why it cannot be read, if that is known. The file's other tensors can still be used.
  std::string obstacle;
};

inline std::span<uint8_t> bytes_of(Tensor& tensor) {
  return {tensor.data(), static_cast<size_t>(tensor.size_bytes())};
}

inline std::string_view chars_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.size_bytes())};
}

/// Reorders the elements of a column-major tensor in place.
void to_row_major(std::span<uint8_t> bytes, const Shape& shape, int64_t element_size);

/// The same values, rounded if they have to be. Both dtypes are real, or both complex.
Tensor converted(const Tensor& tensor, DType dtype);

/// The CRC-32 of zlib and zip.
uint32_t crc32_of(const void* data, size_t bytes, uint32_t so_far = 0);

}  // namespace karat
