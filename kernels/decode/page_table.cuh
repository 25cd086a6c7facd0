// A dense, CSR or sparse table as one: each sequence has a run of entries, and each entry a run of tokens.
#pragma once

#include "attention/problem.cuh"
#include "common/small_divisor.cuh"
#include "decode/paged_call.h"

namespace karat::kernels::decode {

struct Place {
  unsigned page, slot;
};

struct PageTable {
  attention::Strided entries;  ///< [sequence, entry], where the sequences of a CSR table share one row
  attention::Strided lengths;  ///< of the last pages in a CSR table; absent in a sparse one
  attention::Strided indptr;
  SmallDivisor entry_tokens, page_entries;
  int capacity;

  static PageTable of(const PagedCall& call) {
    using attention::Strided;
    const PagedOptions& options = call.options;
    const int64_t page_size = call.k.shape[2];
    const auto capacity = static_cast<int>(call.capacity());
    if (call.is_sparse()) {
      return {Strided::of(options.indices),
              {},
              {},
              SmallDivisor(options.index_block),
              SmallDivisor(page_size / options.index_block),
              capacity};
    }
    if (!options.kv_indptr.present())
      return {Strided::of(call.block_tables),
              Strided::of(call.lengths),
              {},
              SmallDivisor(page_size),
              {},
              capacity};
    Strided list = Strided::of(options.kv_indices);
    std::swap(list.strides[0], list.strides[1]);
    return {list,
            Strided::of(options.last_page_len),
            Strided::of(options.kv_indptr),
            SmallDivisor(page_size),
            {},
            capacity};
  }

  /// `first_slot` is the sequence's first entry. A length that breaks the op's rules is clamped.
  [[nodiscard]] __device__ attention::Tokens tokens(int64_t sequence) const {
    if (!lengths.present()) return {0, capacity};
    int first = 0;
    int64_t length = lengths.at<int>(sequence);
    if (indptr.present()) {
      first = indptr.at<int>(sequence);
      const int64_t pages = indptr.at<int>(sequence + 1) - int64_t{first};
      length = pages > 0 ? (pages - 1) * entry_tokens.value() + length : 0;
    }
    return {first, static_cast<int>(std::clamp<int64_t>(length, 0, capacity))};
  }

  /// The entry that has a token of a sequence, and how many of its tokens come before that one. A negative
  /// entry has no tokens.
  struct Lookup {
    const int* entry;
    unsigned within;
  };

  [[nodiscard]] __device__ __forceinline__ Lookup look_up(unsigned sequence, unsigned first_entry,
                                                          unsigned token) const {
    const auto [entry, within] = entry_tokens.into(token);
    return {&entries.at<int>(sequence, first_entry + entry), within};
  }

  [[nodiscard]] __device__ __forceinline__ Place place(unsigned entry, unsigned within) const {
    const auto [page, index] = page_entries.into(entry);
    return {page, index * entry_tokens.value() + within};
  }
};

}  // namespace karat::kernels::decode
