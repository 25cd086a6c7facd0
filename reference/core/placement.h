// Where a tensor's elements lie in a kernel's memory, and how much memory a case needs.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// A tensor's place in units of storage: elements, except that for e2m1 a unit is the byte that holds two.
struct Placement {
  int unit_bytes = 1;
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  /// Units from the first element to the end of the last; 0 for an empty tensor.
  [[nodiscard]] int64_t span() const;
  /// Units that checking has to keep of the span, which is less when far_axis() leaves gaps out.
  [[nodiscard]] int64_t kept_span() const;
  /// The outermost axis, if its stride skips more than a mebibyte, as in tests of offsets past 2^31.
  [[nodiscard]] std::optional<size_t> far_axis() const;
};

/// Follows an alias to the input that it shares.
Placement placement_of(const Case& c, const TensorSpec& spec);
/// The strides of a dense tensor, in elements: e2m1 rows start on whole bytes.
Shape dense_strides(const TensorSpec& spec);

/// Checks a tensor's strides and offset. Throws Error.
void validate_placement(const Case& c, const TensorSpec& spec);

inline constexpr int64_t kDefaultMemoryLimit = int64_t{16} << 30;
/// The farthest that strides may reach in one tensor.
inline constexpr int64_t kLargestSpanBytes = int64_t{32} << 30;

/// An estimate of the host memory that checking the case takes.
double memory_needed(const Case& c);
/// Throws an Error that states both figures if the case needs more than `limit_bytes`.
void check_memory(const Case& c, int64_t limit_bytes);

}  // namespace karat
