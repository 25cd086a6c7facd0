// Value classes: the named ways to fill a tensor. A released class never changes; a better one gets a new
// name.
#pragma once

#include <optional>
#include <string>

#include "reference/core/random.h"
#include "reference/core/tensor.h"
#include "reference/core/text.h"

namespace karat {

/// The `values=normal:7` of a case line.
struct Values {
  std::string name = "normal";
  uint64_t seed = 0;

  /// `special` or `special_runs`.
  [[nodiscard]] bool is_special() const { return name == "special" || name == "special_runs"; }
  /// `constant` or `two_valued`.
  [[nodiscard]] bool has_few_values() const { return name == "constant" || name == "two_valued"; }

  bool operator==(const Values&) const = default;
};

/// The class of inputs that came from a file and so cannot be made again from the case line.
inline constexpr std::string_view kGivenValues = "given";

/// The classes that an op has unless it says otherwise. Fuzzing draws their variants too.
const Names& common_value_classes();
/// Every class that any op takes: those, their variants, and `codes`, in which element i holds bit pattern
/// i + seed, so that 65536 elements hold every 16-bit value.
const Names& all_value_classes();

/// The classes that an op gets along with `name`, and that its name covers in a filter.
Names variants_of(std::string_view name);

/// The powers of two around which the `tiny` and `huge` classes lie. They default to the ends of the dtype;
/// an op whose intermediates would leave f32's range there moves them inwards.
struct Magnitudes {
  std::optional<int> tiny_exponent;
  std::optional<int> huge_exponent;
};

/// Fills `tensor` from one of all_value_classes(). `random` already includes the seed.
void fill_values(Tensor& tensor, const Values& values, const Random& random,
                 const Magnitudes& magnitudes = {});

}  // namespace karat
