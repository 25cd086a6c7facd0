// The score of mqa_logits and paged_mqa_logits:
//
//   L(i,j) = scale[j] * sum_h weights[i,h] * max(0, q[i,h,:] . key[j,:])
#pragma once

#include "reference/core/expected.h"
#include "reference/core/random.h"
#include "reference/model/tolerances.h"
#include "reference/ops/attention/attention_head.h"

namespace karat {

struct Indexer {
  const Tensor& q;        ///< e4m3 [rows, heads, head_dim], with the rows under any shape
  const Tensor& weights;  ///< [rows, heads]
  /// Writes the values of key j as that row sees it, and returns its scale.
  std::function<double(int64_t row, int64_t j, double* values)> read_key;
  std::function<Span(int64_t row)> keys_of;
  int64_t rows_per_sequence;  ///< so many rows in a run share their keys
  bool moves_left;            ///< a row's first key is in column 0
  bool cleans;                ///< the other columns are -infinity, not unspecified
  Random sampling;
};

/// Fills `logits`, on a sample of its rows if the model says that the whole costs too much; the other rows
/// are bracketed. A result is unspecified if its key or query has a NaN, which max(0, x) may or may not keep,
/// or if a weight or its scale is not finite.
void expect_logits(const Indexer& indexer, const Model& model, Expected& expected);

}  // namespace karat
