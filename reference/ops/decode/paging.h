// Paged caches: token t of sequence b is in page block_tables[b, t / page_size], slot t % page_size.
//
// An op that uses this has the dims `batch`, `pages`, `page_size` and `max_pages`, and declares `lengths`,
// then `block_tables`, then its cache.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// The tokens that `pages` pages hold, up to what an i32 can count.
int64_t room_in(int64_t pages, int64_t page_size);
std::vector<int64_t> longest_per_sequence(const Case& c, const Tensor& lengths);

class Paging {
 public:
  /// Throws Error if a length is above `limit` or the table's room, or a page in use does not exist.
  Paging(const Case& c, const Tensors& inputs, int64_t limit = INT32_MAX);

  /// The largest of the sequence's lengths.
  [[nodiscard]] int64_t length(int64_t b) const { return lengths_[b]; }
  /// page * page_size + slot.
  [[nodiscard]] int64_t place(int64_t b, int64_t t) const {
    return static_cast<int64_t>(tables_.code(b * max_pages_ + t / page_size_)) * page_size_ + t % page_size_;
  }
  /// Whether any sequence has a token there.
  [[nodiscard]] bool is_used(int64_t place) const {
    return place % page_size_ < used_slots_[place / page_size_];
  }

 private:
  const Tensor& tables_;
  int64_t page_size_, max_pages_;
  std::vector<int64_t> lengths_;
  std::vector<int64_t> used_slots_;
};

}  // namespace karat
