// Writing to a paged KV cache, and merging the attention results over parts of one.
#pragma once

#include "reference/ops/indices.h"

namespace karat {

/// The name of the cache that holds `side`, which is k or v.
inline std::string cache_of(const Case& c, const std::string& side) {
  return (c.is("packing", "none") ? side : c.text("packing")) + "_cache";
}

/// For each token page * page_size + slot, or -1 if it is skipped. Throws Error for an invalid address.
Indices places_of_tokens(const Case& c, const Tensors& inputs);

/// Which element of `k_scale` or `v_scale` belongs to a head of the token at `place`.
std::function<int64_t(int64_t place, int64_t head)> scale_index(const Case& c);

MakeFunction make_slots, make_page_table, make_batch_index, make_position;

ReferenceFunction kv_append_reference, merge_attention_reference;

}  // namespace karat
