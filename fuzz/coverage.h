// Which pairs of an op's traits, such as `dtype=bf16` with `k=1`, a fuzz run has reached.
#pragma once

#include "reference/core/text.h"

namespace karat {

struct Coverage {
  /// From least to most known, so that merging takes the larger. The letters are stored in JSON reports.
  enum Mark : char {
    kSameKey = '-',  ///< two traits of one dim or attribute, which make no combination
    kNotYet = '0',
    kNoCase = '1',  ///< the generator was steered to it, and found no valid case of a size to fuzz
    kReached = '2',
  };

  Names traits;
  /// One Mark for each pair of traits, at index(a, b).
  std::string pairs;

  /// Of the traits numbered `a` and `b`, where a < b.
  static size_t index(size_t a, size_t b) { return b * (b - 1) / 2 + a; }

  /// Marks every pair of the traits, whose numbers ascend.
  void mark(const std::vector<size_t>& numbers, Mark mark);
  /// Takes what `other` knows. Coverage of other traits, as from another version of the op, is replaced.
  void merge(const Coverage& other);

  [[nodiscard]] int64_t count(Mark mark) const;
  /// Up to `most` of the pairs that have the mark. A trait that was never reached stands for all its pairs.
  [[nodiscard]] Names list(Mark mark, size_t most) const;
};

}  // namespace karat
