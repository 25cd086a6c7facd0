// Paged caches: where token t of sequence b lies. A place is page * page_size + slot.
//
// An op that uses this has the dims `batch`, `pages`, `page_size` and `max_pages`, and declares one kind of
// table before its cache:
//
//   dense    lengths, block_tables                  page block_tables[b, t / page_size]
//   csr      kv_indptr, last_page_len, kv_indices   page kv_indices[kv_indptr[b] + t / page_size]
//   sparse   indices                                each query is a sequence, of the places that it lists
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

  [[nodiscard]] int64_t sequences() const { return std::ssize(lengths_); }
  /// The largest of the sequence's lengths.
  [[nodiscard]] int64_t length(int64_t b) const { return lengths_[b]; }
  [[nodiscard]] int64_t place(int64_t b, int64_t t) const {
    return entries_[first_entries_[b] + t / run_] * run_ + t % run_;
  }
  /// Whether any sequence has a token there.
  [[nodiscard]] bool is_used(int64_t place) const { return place % run_ < used_[place / run_]; }

 private:
  void read_dense(const Case& c, const Tensors& inputs, int64_t limit);
  void read_csr(const Case& c, const Tensors& inputs);
  void read_sparse(const Case& c, const Tensors& inputs);
  /// Of `length` tokens, whose pages are in the input `name` from element `first` on.
  void add_sequence(const Case& c, const Tensors& inputs, const std::string& name, int64_t first,
                    int64_t length);

  int64_t run_;  ///< the places that one entry stands for
  Indices lengths_, first_entries_, entries_;
  Indices used_;  ///< of each run
};

}  // namespace karat
