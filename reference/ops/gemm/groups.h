// The index input of the grouped products: what it means, and whether it is valid.
#pragma once

#include "reference/model/product.h"

namespace karat {

inline bool groups_along_k(const Case& c) { return c.is("grouping", "k_contiguous"); }

/// `group_ids`, `group_ends` or `group_sizes`.
const char* group_index_name(const Case& c);
/// Throws unless the index input obeys its grouping's rules.
void check_groups(const Case& c, const Tensors& inputs);

/// For the groupings along m: each group's rows of its matrix of `a`.
std::vector<Indices> group_rows(const Case& c, const Tensors& inputs);

/// For k_contiguous: the blocks that one operand's scales have along k, where blocks restart at each group.
struct BlockCount {
  const char* key;
  const char* block_key;

  /// The terms in a block.
  [[nodiscard]] int64_t block(const Case& c) const;
  /// Where each group's blocks start, and last where they end.
  [[nodiscard]] Indices starts(const Case& c, const Tensor& sizes) const;
  [[nodiscard]] int64_t fewest(const Case& c) const;
  [[nodiscard]] int64_t most(const Case& c) const;
  [[nodiscard]] Param declare() const;
};

inline constexpr std::array<BlockCount, 2> kBlockCounts = {{{"a_kb", "a_block_k"}, {"b_kb", "b_block_k"}}};

}  // namespace karat
