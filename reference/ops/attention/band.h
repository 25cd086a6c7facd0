// Which keys each query of one sequence sees.
#pragma once

#include "reference/ops/attention/attention_head.h"

namespace karat {

/// Lengths, mask and window together: query i sees key j if least <= j - i <= most. With a `chunk`, their
/// positions also have to lie in the same run of so many.
struct Band {
  int64_t queries, keys, least, most;
  int64_t chunk = 0;
  int64_t first_query = 0, first_key = 0;  ///< their positions

  /// Query i is at position i + shift, and sees `left` keys before that and `right` after; -1 is all.
  static Band of(int64_t queries, int64_t keys, int64_t shift, int64_t left, int64_t right, int64_t chunk);

  [[nodiscard]] Span keys_of(int64_t i) const;
  [[nodiscard]] Span queries_of(int64_t j) const {
    return Band{keys, queries, -most, -least, chunk, first_key, first_query}.keys_of(j);
  }
  [[nodiscard]] double pairs() const;
};

}  // namespace karat
