#include "reference/ops/gemm/groups.h"

#include <numeric>

namespace karat {
namespace {

const char* index_name(const Case& c) {
  return c.is("grouping", "m_contiguous") ? "group_ids"
         : c.is("grouping", "m_psum")     ? "group_ends"
                                          : "group_sizes";
}

int64_t at(const Tensor& index, int64_t i) { return static_cast<int64_t>(index[i]); }
bool is_balanced(const Making& making) { return making.values.name == kBalanced; }

/// Where g groups that share `total` end, at multiples of `step` if not at the total. Some groups are empty.
Indices cut(int64_t total, int64_t step, const Making& making) {
  const int64_t g = making.c["g"];
  const int64_t steps = ceil_div(total, step);
  Indices ends(g, total);
  for (int64_t e = 1; e < g; ++e) {
    const bool repeats = !is_balanced(making) && making.random.below(2 * e, 6) == 0;
    const int64_t place = is_balanced(making) ? steps * e / g : making.random.below(2 * e + 1, steps + 1);
    ends[e] = repeats ? ends[e - 1] : std::min(place * step, total);
  }
  std::sort(ends.begin(), ends.end());
  return ends;
}

/// How many of `count` places are in use: often all or all but one, and seldom none.
int64_t used_of(int64_t count, const Making& making, int64_t draw) {
  const Random random = making.random.fork("used");
  const int64_t kind = random.below(2 * draw, 8);
  if (is_balanced(making) || count == 0 || kind < 3) return count;
  return kind == 3 ? std::max<int64_t>(count - 1, 1) : 1 + random.below(2 * draw + 1, count);
}

/// Groups in order, padded as a sorting kernel leaves them; or any group, or none, in each run of `align`
/// rows.
void make_ids(Tensor& ids, const Making& making) {
  const int64_t align = making.c["align"];
  const int64_t g = making.c["g"];
  const Random choices = making.random.fork("choices");
  const bool is_sorted = is_balanced(making) || choices.below(0, 2) == 0;
  const Indices ends = cut(ids.size(), align, making);
  for (int64_t start = 0; start < ids.size(); start += align) {
    const int64_t count = std::min(align, ids.size() - start);
    const int64_t e = is_sorted ? std::upper_bound(ends.begin(), ends.end(), start) - ends.begin()
                                : choices.below(2 * start + 1, g);
    int64_t used = is_sorted && start + count < ends[e] ? count : used_of(count, making, start);
    if (!is_sorted && ids.size() > align && choices.below(2 * start + 2, 6) == 0) used = 0;
    for (int64_t i = 0; i < count; ++i) ids.set(start + i, static_cast<double>(i < used ? e : -1));
  }
}

void make_ends(Tensor& index, const Making& making) {
  const int64_t m = making.c["m"];
  const int64_t align = making.c["align"];
  const Indices ends = cut(used_of(m, making, index.size()), align, making);
  int64_t start = 0;
  for (int64_t e = 0; e < index.size(); ++e) {
    // The next group starts on a multiple of `align`, which must not lie past m even if that group is empty.
    const int64_t limit = e + 1 == index.size() ? ends[e] : std::min(ends[e], m / align * align);
    const int64_t last_run = std::max(start, round_up(limit, align) - align);
    const int64_t end = limit > start ? last_run + used_of(limit - last_run, making, e) : start;
    index.set_code(e, end);
    start = round_up(end, align);
  }
}

/// A step that leaves the scales of k_contiguous room, wherever the groups are cut.
int64_t k_step(const Making& making) {
  const Case& c = making.c;
  const Indices usual = {1, 1, 16, 128};
  int64_t step = is_balanced(making) ? 128 : usual[making.random.fork("step").below(0, std::ssize(usual))];
  if (step > c["k"]) step = 1;
  for (const BlockCount& count : kBlockCounts) {
    if (c.params.contains(count.key) && c[count.key] < count.most(c))
      step = std::lcm(std::min(step, c["k"]), std::min(count.block(c), c["k"]));
  }
  return step;
}

void make_sizes(Tensor& sizes, const Making& making) {
  const Case& c = making.c;
  if (c.is("grouping", "m_masked")) {
    for (int64_t e = 0; e < sizes.size(); ++e) {
      const bool is_empty = !is_balanced(making) && sizes.size() > 1 && making.random.below(e, 6) == 0;
      sizes.set_code(e, is_empty ? 0 : used_of(c["m"], making, e));
    }
    return;
  }
  const Indices ends =
      groups_along_k(c) ? cut(c["k"], k_step(making), making) : cut(used_of(c["m"], making, 0), 1, making);
  for (int64_t e = 0; e < sizes.size(); ++e) sizes.set_code(e, ends[e] - (e > 0 ? ends[e - 1] : 0));
}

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

TensorSpec group_index(const Case& c) {
  const bool has_ids = c.is("grouping", "m_contiguous");
  TensorSpec index = input(index_name(c), DType::i32, {c[has_ids ? "m" : "g"]});
  index.make = has_ids ? make_ids : c.is("grouping", "m_psum") ? make_ends : make_sizes;
  return index;
}

void check_groups(const Case& c, const Tensors& inputs) {
  const auto check = c.is("grouping", "m_contiguous") ? check_ids
                     : c.is("grouping", "m_psum")     ? check_ends
                                                      : check_sizes;
  check(c, inputs.at(index_name(c)));
}

std::vector<Indices> group_rows(const Case& c, const Tensors& inputs) {
  const Tensor& index = inputs.at(index_name(c));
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
