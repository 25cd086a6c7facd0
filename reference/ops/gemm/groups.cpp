#include "reference/ops/gemm/groups.h"

namespace karat {
namespace {

int64_t at(const Tensor& index, int64_t i) { return static_cast<int64_t>(index[i]); }

void check_ids(const Case& c, const Tensor& ids) {
  const int64_t g = c["g"];
  const int64_t align = c["align"];
  for (int64_t i = 0; i < ids.size(); ++i) {
    const int64_t id = at(ids, i);
    if (id == -1) continue;
    c.require(id >= 0 && id < g, "group ids must be from -1 to {}, got group_ids[{}] = {}", g - 1, i, id);
    c.require(i % align == 0 || id == at(ids, i - 1),
              "each run of align={} rows holds one id and then only -1, got group_ids[{}] = {} after {}",
              align, i, id, at(ids, std::max<int64_t>(i - 1, 0)));
  }
}

void check_ends(const Case& c, const Tensor& ends) {
  for (int64_t e = 0; e < ends.size(); ++e) {
    const int64_t start = e > 0 ? round_up(at(ends, e - 1), c["align"]) : 0;
    c.require(at(ends, e) >= start && at(ends, e) <= c["m"],
              "a group ends between its start, {} here, and m={}, got group_ends[{}] = {}", start, c["m"], e,
              at(ends, e));
  }
}

void check_sizes(const Case& c, const Tensor& sizes) {
  const char* dim = groups_along_k(c) ? "k" : "m";
  int64_t total = 0;
  for (int64_t e = 0; e < sizes.size(); ++e) {
    c.require(at(sizes, e) >= 0 && at(sizes, e) <= c[dim],
              "group sizes must be from 0 to {}={}, got group_sizes[{}] = {}", dim, c[dim], e, at(sizes, e));
    total += at(sizes, e);
  }
  if (c.is("grouping", "ragged"))
    c.require(total <= c["m"], "group_sizes must sum to at most m={}, got {}", c["m"], total);
  if (!groups_along_k(c)) return;
  c.require(total == c["k"], "group_sizes must sum to k={}, got {}", c["k"], total);
  for (const BlockCount& count : kBlockCounts) {
    if (!c.params.contains(count.key)) continue;
    const int64_t used = count.starts(c, sizes).back();
    c.require(c[count.key] >= used, "{} must be at least {} for these groups, got {}", count.key, used,
              c[count.key]);
  }
}

}  // namespace

const char* group_index_name(const Case& c) {
  return c.is("grouping", "m_contiguous") ? "group_ids"
         : c.is("grouping", "m_psum")     ? "group_ends"
                                          : "group_sizes";
}

void check_groups(const Case& c, const Tensors& inputs) {
  const auto check = c.is("grouping", "m_contiguous") ? check_ids
                     : c.is("grouping", "m_psum")     ? check_ends
                                                      : check_sizes;
  check(c, inputs.at(group_index_name(c)));
}

std::vector<Indices> group_rows(const Case& c, const Tensors& inputs) {
  const Tensor& index = inputs.at(group_index_name(c));
  std::vector<Indices> rows(c["g"]);
  if (c.is("grouping", "m_contiguous")) {
    for (int64_t i = 0; i < index.size(); ++i) {
      if (at(index, i) >= 0) rows[at(index, i)].push_back(i);
    }
    return rows;
  }
  const bool has_ends = c.is("grouping", "m_psum");
  const bool is_masked = c.is("grouping", "m_masked");
  int64_t start = 0;
  for (int64_t e = 0; e < index.size(); ++e) {
    const int64_t end = has_ends ? at(index, e) : start + at(index, e);
    rows[e] = index_range(start, end);
    start = has_ends ? round_up(end, c["align"]) : is_masked ? 0 : end;
  }
  return rows;
}

int64_t BlockCount::block(const Case& c) const {
  return c[block_key] > 0 ? c[block_key] : std::max<int64_t>(c["k"], 1);
}

Indices BlockCount::starts(const Case& c, const Tensor& sizes) const {
  const int64_t terms = block(c);
  Indices blocks = {0};
  for (int64_t e = 0; e < sizes.size(); ++e) blocks.push_back(blocks.back() + ceil_div(at(sizes, e), terms));
  return blocks;
}

int64_t BlockCount::fewest(const Case& c) const { return ceil_div(c["k"], block(c)); }

/// Every group that is not empty can open a block with a single term.
int64_t BlockCount::most(const Case& c) const {
  const int64_t groups = std::min(c["g"], c["k"]);
  return groups + (c["k"] - groups) / block(c);
}

Param BlockCount::declare() const {
  const BlockCount count = *this;
  return param::dim(key)
      .by_default([count](const Case& c) { return Value(groups_along_k(c) ? count.most(c) : 0); })
      .trying([count](const Case& c) { return ValueList{count.most(c), count.most(c), count.fewest(c)}; })
      .only_with("grouping", {"k_contiguous"});
}

}  // namespace karat
