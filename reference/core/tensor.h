#pragma once

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "reference/core/array.h"
#include "reference/core/dtype.h"

namespace karat {

using Shape = std::vector<int64_t>;
using Indices = std::vector<int64_t>;

/// first, first + 1, ..., end - 1.
Indices index_range(int64_t first, int64_t end);

int64_t count_elements(const Shape& shape);
/// Row-major strides, in elements.
Shape dense_strides(const Shape& shape);
/// "[3,0,7]": a shape, or the position that unravel returns.
std::string format_shape(const Shape& shape);
Shape unravel(int64_t index, const Shape& shape);

/// A dense row-major host tensor that holds the exact bits of its dtype. An e2m1 code takes a byte here; the
/// harness packs it for kernels.
///
/// The accessors index scalars: element i of a complex tensor is scalars 2i and 2i+1.
class Tensor {
 public:
  Tensor() = default;
  /// All bits zero.
  Tensor(DType dtype, Shape shape);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  /// The number of scalars.
  [[nodiscard]] int64_t size() const { return size_bytes() / scalar_bytes_; }
  [[nodiscard]] int64_t size_bytes() const { return static_cast<int64_t>(bytes_.size()); }
  [[nodiscard]] const uint8_t* data() const { return bytes_.data(); }
  [[nodiscard]] uint8_t* data() { return bytes_.data(); }

  [[nodiscard]] uint64_t code(int64_t i) const {
    switch (scalar_bytes_) {
      case 1:
        return bytes_[i];
      case 2:
        return load<uint16_t>(i);
      case 4:
        return load<uint32_t>(i);
      default:
        return load<uint64_t>(i);
    }
  }
  void set_code(int64_t i, uint64_t code) {
    switch (scalar_bytes_) {
      case 1:
        return store<uint8_t>(i, code);
      case 2:
        return store<uint16_t>(i, code);
      case 4:
        return store<uint32_t>(i, code);
      default:
        return store<uint64_t>(i, code);
    }
  }

  /// The value of scalar i.
  [[nodiscard]] double operator[](int64_t i) const {
    return values_ != nullptr ? values_[code(i)] : decode(dtype_, code(i));
  }
  /// Stores `value` rounded to the dtype.
  void set(int64_t i, double value, Overflow overflow = Overflow::standard) {
    set_code(i, encode(dtype_, value, overflow));
  }

  [[nodiscard]] Array<double> to_doubles() const;
  /// The largest finite magnitude, or 0.
  [[nodiscard]] double largest_finite() const;
  /// Gives the same elements another shape with as many.
  void reshape(Shape shape);

  bool operator==(const Tensor& other) const;

 private:
  template <class Word>
  [[nodiscard]] Word load(int64_t i) const {
    Word word;
    std::memcpy(&word, &bytes_[i * sizeof word], sizeof word);
    return word;
  }
  template <class Word>
  void store(int64_t i, uint64_t code) {
    const auto word = static_cast<Word>(code);
    std::memcpy(&bytes_[i * sizeof word], &word, sizeof word);
  }

  DType dtype_ = DType::f32;
  Shape shape_ = {0};
  int scalar_bytes_ = 4;
  const float* values_ = nullptr;  ///< the value of every code, for dtypes of up to 16 bits
  Array<uint8_t> bytes_;
};

/// Tensors by the names that the op gives them.
using Tensors = std::map<std::string, Tensor, std::less<>>;

}  // namespace karat
