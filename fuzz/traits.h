// The things about a case that fuzzing tries to see in every pairing.
#pragma once

#include "reference/core/filter.h"

namespace karat {

struct Trait {
  /// Traits of one key are not paired with each other.
  std::string key;
  /// Terms of a filter, such as `k%64=1 k>1`; or words in brackets where no filter can ask for the trait.
  std::string name;
  std::function<bool(const Case&)> holds;

  [[nodiscard]] bool is_filter() const { return !name.starts_with('('); }
};

/// Attribute values, kinds of size, value classes and placements, as far as `filters` admit them. `samples`
/// are cases of the op, since what a param may be depends on the params before it.
std::vector<Trait> find_traits(const Op& op, const std::vector<Filter>& filters,
                               const std::vector<Case>& samples);

}  // namespace karat
