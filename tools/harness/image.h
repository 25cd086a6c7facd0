// Moves a tensor into and out of the byte image of its buffer: strides, offset, e2m1 packing and guard bands.
#pragma once

#include "reference/core/placement.h"
#include "tools/harness/protocol.h"

namespace karat {

/// How a buffer lies in one run. The base keeps the tensor's offset modulo `alignment` bytes.
protocol::Image lay_out_image(const Placement& placement, int run, int64_t alignment);

/// A tensor's elements within the bytes of an image.
class ImageView {
 public:
  ImageView(const Placement& placement, const protocol::Image& image, uint8_t* bytes);

  /// Sets every byte of the image, or only those of the elements.
  void fill(uint8_t value) const;
  void fill_elements(uint8_t value) const;
  void write(const Tensor& tensor) const;
  /// `clean_padding` is cleared if an e2m1 row of odd length does not end in a zero nibble.
  [[nodiscard]] Tensor read(const TensorSpec& spec, bool* clean_padding = nullptr) const;

  [[nodiscard]] bool same_bytes(const ImageView& other) const;
  /// Where the first byte that is not `value` lies: "3 bytes before its start", "in a gap between its
  /// elements".
  [[nodiscard]] std::optional<std::string> find_other_than(uint8_t value) const;

 private:
  /// Calls `body(address, dense index of the first unit, bytes)` for every contiguous run of elements.
  template <class Body>
  void for_each_run(const Body& body) const;

  Placement placement_;
  Shape byte_strides_;  ///< in the image, where a far axis is packed
  const protocol::Image& image_;
  uint8_t* bytes_;
};

/// The code that scalar i of a tensor has while its bytes are all `poison`.
uint64_t poison_code(const Tensor& tensor, int64_t i, uint8_t poison);

}  // namespace karat
