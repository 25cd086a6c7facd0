#include "reference/model/arrays.h"

#include "reference/model/multiply_tile.h"

namespace karat {
namespace {

constexpr int64_t kBlockElements = 2048;
constexpr int64_t kCostPerElement = 4;

}  // namespace

Lines Lines::range(int64_t first, int64_t end, int64_t pitch, int64_t length, int64_t step) {
  Lines lines = {index_range(first, end), length, step};
  for (int64_t& start : lines.starts) start *= pitch;
  return lines;
}

Lines Lines::shifted(int64_t by) const {
  Lines lines = *this;
  for (int64_t& start : lines.starts) start += by;
  return lines;
}

Doubles load(const Tensor& tensor, const Lines& lines) {
  Doubles values(lines.count(), lines.length);
  double* into = values.data();
  if (tensor.dtype() == DType::f32) {
    const auto* floats = reinterpret_cast<const float*>(tensor.data());
    lines.for_each([=](int64_t i, int64_t at) { into[i] = floats[at]; });
  } else if (tensor.dtype() == DType::bf16) {
    const auto* halves = reinterpret_cast<const uint16_t*>(tensor.data());
    lines.for_each(
        [=](int64_t i, int64_t at) { into[i] = std::bit_cast<float>(uint32_t{halves[at]} << 16); });
  } else {
    lines.for_each([&](int64_t i, int64_t at) { into[i] = tensor[at]; });
  }
  return values;
}

void store(const Doubles& values, const Lines& lines, Tensor& tensor, Overflow overflow) {
  lines.for_each([&](int64_t entry, int64_t at) { tensor.set(at, values(entry), overflow); });
}

void for_each_block(int64_t count, int64_t length, const std::function<void(int64_t, int64_t)>& body) {
  length = std::max<int64_t>(length, 1);
  const int64_t lines = ceil_div(kBlockElements, length);
  parallel_for(ceil_div(count, lines), kCostPerElement * lines * length,
               [&](int64_t block) { body(block * lines, std::min(count, (block + 1) * lines)); });
}

void for_each_patch(int64_t rows, int64_t cols, const std::function<void(const Lines&)>& body) {
  if (cols == 0 || rows == 0) return;
  if (cols <= kBlockElements)
    return for_each_block(rows, cols,
                          [&](int64_t first, int64_t end) { body(Lines::rows(first, end, cols)); });
  const int64_t pieces = ceil_div(cols, kBlockElements);
  parallel_for(rows * pieces, kCostPerElement * kBlockElements, [&](int64_t piece) {
    const int64_t first = piece % pieces * kBlockElements;
    body(Lines::run(first, std::min(first + kBlockElements, cols)).shifted(piece / pieces * cols));
  });
}

Doubles multiply(const Doubles& a, const Doubles& b) {
  Doubles product = Doubles::Zero(a.rows(), b.rows());
  add_product(product, a, b);
  return product;
}

void add_product(Doubles& sum, const Doubles& a, const Doubles& b) {
  add_product_nt(a.data(), b.data(), sum.data(), a.rows(), b.rows(), a.cols());
}

}  // namespace karat
