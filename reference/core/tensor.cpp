#include "reference/core/tensor.h"

#include <mutex>
#include <numeric>

#include "reference/core/error.h"
#include "reference/core/text.h"

namespace karat {
namespace {

const float* value_table(DType dtype) {
  static const auto kTables = [] {
    std::array<std::vector<float>, kFormats.size()> tables;
    for (const Format& format : kFormats) {
      if (format.bits > 16) continue;
      std::vector<float>& table = tables[static_cast<size_t>(format.dtype)];
      table.resize(size_t{1} << 8 * element_bytes(format.dtype));
      for (size_t code = 0; code < table.size(); ++code)
        table[code] = static_cast<float>(decode(format.dtype, code));
    }
    return tables;
  }();
  return format_of(dtype).bits > 16 ? nullptr : kTables[static_cast<size_t>(dtype)].data();
}

}  // namespace

Indices index_range(int64_t first, int64_t end) {
  Indices indices(end - first);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

int64_t count_elements(const Shape& shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count) || count > INT64_MAX / 64) {
      fail("no tensor can have the shape {}", format_shape(shape));
    }
  }
  return count;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride)) {
      fail("no tensor can have the shape {}", format_shape(shape));
    }
  }
  return strides;
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", join(shape)); }

Shape unravel(int64_t index, const Shape& shape) {
  Shape position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) position[axis] = index % shape[axis];
  return position;
}

Tensor::Tensor(DType dtype, Shape shape)
    : dtype_(dtype),
      shape_(std::move(shape)),
      scalar_bytes_(element_bytes(scalar_dtype(dtype))),
      values_(value_table(dtype)),
      bytes_(count_elements(shape_) * element_bytes(dtype)) {
  parallel_ranges(size_bytes(), 1,
                  [&](int64_t begin, int64_t end) { std::memset(data() + begin, 0, end - begin); });
}

Array<double> Tensor::to_doubles() const {
  Array<double> values(size());
  parallel_for(size(), [&](int64_t i) { values[i] = (*this)[i]; });
  return values;
}

double Tensor::largest_finite() const {
  double largest = 0;
  std::mutex mutex;
  parallel_ranges(size(), 1, [&](int64_t begin, int64_t end) {
    double local = 0;
    for (int64_t i = begin; i < end; ++i) {
      const double magnitude = std::abs((*this)[i]);
      if (magnitude > local && magnitude < kInfinity) local = magnitude;
    }
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, local);
  });
  return largest;
}

void Tensor::reshape(Shape shape) {
  if (count_elements(shape) != count_elements(shape_)) {
    fail("cannot reshape {} to {}", format_shape(shape_), format_shape(shape));
  }
  shape_ = std::move(shape);
}

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ && bytes_ == other.bytes_;
}

}  // namespace karat
