#include "tools/harness/image.h"

#include <atomic>

namespace karat {
namespace {

constexpr int64_t kPageBytes = 4096;

/// The bytes from the first element to the end of the last, in one piece.
int64_t piece_span(const Placement& placement) {
  const auto far = placement.far_axis();
  return placement.kept_span() / (far ? placement.shape[*far] : 1) * placement.unit_bytes;
}

/// Calls `body(element, byte, shift)` for every e2m1 element of a tensor whose rows start on whole bytes.
template <class Body>
void for_each_nibble(const Shape& shape, const Body& body) {
  const int64_t cols = shape.back();
  parallel_for(count_elements(shape), [&](int64_t i) {
    if (i % cols % 2 != 0) return;  // one thread takes both halves of a byte
    const int64_t byte = i / cols * ceil_div(cols, 2) + i % cols / 2;
    body(i, byte, 0);
    if (i % cols + 1 < cols) body(i + 1, byte, 4);
  });
}

}  // namespace

protocol::Image lay_out_image(const Placement& placement, int run, int64_t alignment) {
  const auto far = placement.far_axis();
  const int64_t offset = placement.offset * placement.unit_bytes;
  const int64_t guard = round_up(protocol::kGuardBytes, alignment);
  protocol::Image image = {.pieces = far ? placement.shape[*far] : 1,
                           .pitch = far ? placement.strides[*far] * placement.unit_bytes : 0,
                           .lead = run == 0 ? guard + offset % alignment : offset % kPageBytes};
  const int64_t skipped = (image.pieces - 1) * image.pitch;
  image.extent = round_up(skipped + image.lead + piece_span(placement) + (run == 0 ? 0 : guard), alignment);
  image.piece_bytes = image.extent - skipped;
  return image;
}

ImageView::ImageView(const Placement& placement, const protocol::Image& image, uint8_t* bytes)
    : placement_(placement), byte_strides_(placement.strides), image_(image), bytes_(bytes) {
  for (int64_t& stride : byte_strides_) stride *= placement.unit_bytes;
  if (const auto far = placement.far_axis()) byte_strides_[*far] = image.piece_bytes;
}

template <class Body>
void ImageView::for_each_run(const Body& body) const {
  const Shape& shape = placement_.shape;
  const int64_t units = count_elements(shape);
  if (units == 0) return;
  size_t outer_axes = shape.size();
  int64_t run_units = 1;
  while (outer_axes > 0 &&
         (shape[outer_axes - 1] == 1 || byte_strides_[outer_axes - 1] == run_units * placement_.unit_bytes)) {
    run_units *= shape[--outer_axes];
  }
  parallel_ranges(units, 1, [&](int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end;) {
      const int64_t within = unit % run_units;
      int64_t offset = image_.lead + within * placement_.unit_bytes;
      int64_t rest = unit / run_units;
      for (size_t axis = outer_axes; axis-- > 0; rest /= shape[axis])
        offset += rest % shape[axis] * byte_strides_[axis];
      // Runs may be single elements, so the divisions above serve all the runs along the innermost axis.
      const int64_t runs = within == 0 && outer_axes > 0
                               ? shape[outer_axes - 1] - unit / run_units % shape[outer_axes - 1]
                               : 1;
      for (int64_t run = 0; run < runs && unit < end; ++run) {
        if (run > 0) offset += byte_strides_[outer_axes - 1];
        const int64_t count = std::min(run_units - within, end - unit);
        body(bytes_ + offset, unit, count * placement_.unit_bytes);
        unit += count;
      }
    }
  });
}

void ImageView::fill(uint8_t value) const {
  parallel_ranges(image_.pieces * image_.piece_bytes, 1,
                  [&](int64_t begin, int64_t end) { std::memset(bytes_ + begin, value, end - begin); });
}

void ImageView::fill_elements(uint8_t value) const {
  for_each_run([&](uint8_t* place, int64_t /*unit*/, int64_t bytes) { std::memset(place, value, bytes); });
}

void ImageView::write(const Tensor& tensor) const {
  Tensor packed;
  if (tensor.dtype() == DType::e2m1) {
    packed = Tensor(DType::u8, placement_.shape);
    for_each_nibble(tensor.shape(), [&](int64_t i, int64_t byte, int shift) {
      packed.data()[byte] |= tensor.code(i) << shift;
    });
  }
  const uint8_t* dense = tensor.dtype() == DType::e2m1 ? packed.data() : tensor.data();
  for_each_run([&](uint8_t* place, int64_t unit, int64_t bytes) {
    std::memcpy(place, dense + unit * placement_.unit_bytes, bytes);
  });
}

Tensor ImageView::read(const TensorSpec& spec, bool* clean_padding) const {
  Tensor dense(spec.dtype == DType::e2m1 ? DType::u8 : spec.dtype, placement_.shape);
  for_each_run([&](const uint8_t* place, int64_t unit, int64_t bytes) {
    std::memcpy(dense.data() + unit * placement_.unit_bytes, place, bytes);
  });
  if (spec.dtype != DType::e2m1) return dense;
  Tensor codes(spec.dtype, spec.shape);
  for_each_nibble(spec.shape, [&](int64_t i, int64_t byte, int shift) {
    codes.set_code(i, dense.code(byte) >> shift & 0xF);
  });
  if (clean_padding != nullptr && spec.shape.back() % 2 != 0) {
    const int64_t row_bytes = placement_.shape.back();
    for (int64_t last = row_bytes - 1; last < dense.size(); last += row_bytes)
      *clean_padding = *clean_padding && dense.code(last) < 16;
  }
  return codes;
}

bool ImageView::same_bytes(const ImageView& other) const {
  std::atomic<bool> same = true;
  parallel_ranges(image_.pieces * image_.piece_bytes, 1, [&](int64_t begin, int64_t end) {
    if (std::memcmp(bytes_ + begin, other.bytes_ + begin, end - begin) != 0) same = false;
  });
  return same;
}

std::optional<std::string> ImageView::find_other_than(uint8_t value) const {
  const int64_t size = image_.pieces * image_.piece_bytes;
  if (size == 0 || (bytes_[0] == value && std::memcmp(bytes_, bytes_ + 1, size - 1) == 0))
    return std::nullopt;
  const int64_t at =
      std::find_if(bytes_, bytes_ + size, [&](uint8_t byte) { return byte != value; }) - bytes_;
  const int64_t from_start = at / image_.piece_bytes * image_.pitch + at % image_.piece_bytes - image_.lead;
  const int64_t span = placement_.span() * placement_.unit_bytes;
  if (from_start < 0) return fmt::format("{} bytes before its start", -from_start);
  if (from_start >= span) return fmt::format("{} bytes past its end", from_start - span);
  return fmt::format("in a gap between its elements, {} bytes from its start", from_start);
}

uint64_t poison_code(const Tensor& tensor, int64_t i, uint8_t poison) {
  if (tensor.dtype() == DType::e2m1) return poison >> (i % tensor.shape().back() % 2 * 4) & 0xF;
  return poison * (UINT64_MAX / 0xFF) >> (64 - 8 * element_bytes(scalar_dtype(tensor.dtype())));
}

}  // namespace karat
