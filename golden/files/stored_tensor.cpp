#include "golden/files/stored_tensor.h"

#include <fmt/core.h>

#include <cstring>

namespace karat {

StoredType StoredType::of(DType dtype) {
  Kind kind = is_complex(dtype) ? Kind::complex : Kind::real;
  if (is_integer(dtype)) kind = dtype == DType::u8 ? Kind::unsigned_integer : Kind::signed_integer;
  return {.kind = kind, .bytes = element_bytes(dtype), .dtype = dtype, .name = name_of(dtype)};
}

StoredType StoredType::of(Kind kind, int bytes) {
  if (kind == Kind::raw) return {.kind = kind, .bytes = bytes, .name = fmt::format("{}-byte void", bytes)};
  if (kind == Kind::boolean && bytes == 1) return {.kind = kind, .bytes = 1, .name = "bool"};
  const std::string name =
      fmt::format("{}{}", std::string_view("fciub??")[static_cast<size_t>(kind)], 8 * bytes);
  if (const auto dtype = parse_dtype(name)) return of(*dtype);
  const bool is_whole = kind == Kind::signed_integer || kind == Kind::unsigned_integer;
  if (!is_whole || (bytes != 2 && bytes != 4 && bytes != 8)) return other(name);
  return {.kind = kind, .bytes = bytes, .name = name};
}

void to_row_major(std::span<uint8_t> bytes, const Shape& shape, int64_t element_size) {
  const Array<uint8_t> column_major(bytes.begin(), bytes.end());
  parallel_for(count_elements(shape), [&](int64_t i) {
    int64_t source = 0;
    int64_t rest = i;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis])
      source = source * shape[axis] + rest % shape[axis];
    std::memcpy(&bytes[i * element_size], &column_major[source * element_size], element_size);
  });
}

Tensor converted(const Tensor& tensor, DType dtype) {
  Tensor result(dtype, tensor.shape());
  parallel_for(tensor.size(), [&](int64_t i) { result.set(i, tensor[i]); });
  return result;
}

}  // namespace karat
