// `launch.copies=rows:8200`: the kernel gets a case with 8200 times the rows, whose inputs are this case's
// over and over, and its last rows are judged as this case's outputs. Dense tensors thus pass 2^31 elements
// on a device while the host holds one copy.
#pragma once

#include "reference/core/op.h"

namespace karat {

struct Copies {
  std::string dim;
  int64_t count = 1;

  /// Reads `DIM:COUNT`; nothing for `none`. Throws Error.
  static std::optional<Copies> parse(std::string_view text);
  /// Of a valid case.
  static std::optional<Copies> of(const Case& c);
  [[nodiscard]] std::string text() const { return fmt::format("{}:{}", dim, count); }
};

/// The declaration of the hint.
Param copies_param(const Op& op);

/// The case that the kernel is given, which has no `launch.copies`.
Case enlarged(Case c, const Copies& copies);

/// For each tensor that grows, the axis along which it does. Throws Error unless the enlarged case is valid,
/// and each of its tensors is either as before or dense and so many copies along one axis.
std::map<std::string, size_t> find_copied_axes(const Case& c, const Copies& copies);

}  // namespace karat
