// What the declarations, inputs and references of the decoding ops share.
#pragma once

#include "reference/ops/attention/attention_head.h"
#include "reference/ops/common.h"
#include "reference/ops/decode/paging.h"

namespace karat {

/// The value class in which the queries are the last m keys, and each sees those up to itself.
inline constexpr const char* kCausalValues = "causal";

/// A bound on the tokens of all sequences together, as paged_lengths makes them.
inline double most_tokens(const Case& c) {
  const int64_t share = c["batch"] > 0 ? ceil_div(2 * c["pages"], c["batch"]) : 0;
  return static_cast<double>(c["batch"]) *
         static_cast<double>(std::min({c["max_pages"], c["pages"], share})) *
         static_cast<double>(c["page_size"]);
}

/// The longest sequence that is generated, which takes up to twice its share of the pages unless `is_full`.
int64_t longest_length(const Case& c, bool is_full);

/// `side` is "k" or "v".
inline bool has_scales(const Case& c, const std::string& side) {
  return c.params.contains(side + "_dtype") && c.text(side + "_dtype") != c.text("dtype");
}

inline std::function<Span(int64_t)> dense_windows(const Case& c, const Tensors& inputs) {
  return [&starts = inputs.at("k_start"), &ends = inputs.at("k_end"), n = c["n"]](int64_t i) {
    return Span{static_cast<int64_t>(starts[i]), std::min(static_cast<int64_t>(ends[i]), n)};
  };
}

/// Where a slot's bytes lie in kv_cache. A place is page * page_size + slot.
struct IndexerCacheLayout {
  int64_t page_size, head_dim;

  explicit IndexerCacheLayout(const Case& c) : page_size(c["page_size"]), head_dim(c["head_dim"]) {}
  [[nodiscard]] int64_t page_start(int64_t place) const {
    return place / page_size * page_size * (head_dim + 4);
  }
  [[nodiscard]] int64_t values_at(int64_t place) const {
    return page_start(place) + place % page_size * head_dim;
  }
  [[nodiscard]] int64_t scale_at(int64_t place) const {
    return page_start(place) + page_size * head_dim + place % page_size * 4;
  }
  [[nodiscard]] double scale(const Tensor& cache, int64_t place) const {
    float value = 0;
    std::memcpy(&value, cache.data() + scale_at(place), sizeof value);
    return value;
  }
};

/// One length per sequence or several, none above `limit`.
TensorSpec paged_lengths(DimExprs shape, int64_t limit = INT32_MAX);
/// Shuffled pages, shared where there are too few. Entries past a sequence's end are out of range or stale.
TensorSpec block_tables(const Case& c);
TensorSpec indexer_weights(const Case& c, const DimExpr& rows);
MakeFunction make_indexer_scales, make_window_starts, make_window_ends, make_indexer_cache;

ReferenceFunction paged_attention_reference, mqa_logits_reference, paged_mqa_logits_reference;

}  // namespace karat
