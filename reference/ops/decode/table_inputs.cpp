// How the lengths and tables of the paged ops are generated.
#include <numeric>

#include "reference/ops/decode/decode.h"
#include "reference/ops/decode/paged_case.h"
#include "reference/ops/indices.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

/// Length i of those that are at most `longest`. It is at least its sequence's queries, where they fit.
int64_t draw_length(const InputContext& context, int64_t i, int64_t longest) {
  const Random& random = context.random;
  if (is_idle(context.values, random, i)) return 0;
  if (context.values.name == kFullValues) return longest;
  const int64_t any = 1 + random.below(3 * i, std::max<int64_t>(longest, 1));
  const int64_t nudge = random.below(3 * i + 1, 3);
  const std::array<int64_t, 5> edges = {nudge, longest, longest,
                                        round_up(any, context.c["page_size"]) + nudge - 1,
                                        round_up(any, 64) + nudge - 1};
  const int64_t kind = random.below(3 * i + 2, 12);
  const auto totals = context.earlier.find("cu_seqlens_q");
  const int64_t queries =
      totals == context.earlier.end() ? 0 : index_at(totals->second, i + 1) - index_at(totals->second, i);
  return std::min(std::max(kind < std::ssize(edges) ? edges[kind] : any, queries), longest);
}

int64_t longest_in(const InputContext& context) {
  return longest_length(context.c, context.values.name == kFullValues);
}

/// Decoding, empty and prefilling sequences in any order. Queries that the longest sequences could not hold
/// are padding, or for an odd seed come before their sequence's first token.
void make_query_totals(Tensor& totals, const InputContext& context) {
  const int64_t batch = totals.size() - 1;
  const bool is_full = context.values.name == kFullValues;
  const int64_t longest =
      context.values.seed % 2 == 1 ? INT32_MAX : std::max<int64_t>(longest_in(context), 1);
  int64_t left = context.c["tq"];
  Indices counts(batch);
  const Shuffle order(batch, context.random.fork("order"));
  for (int64_t i = 0; i < batch; ++i) {
    const int64_t kind = context.random.below(2 * i, 8);
    const int64_t even = ceil_div(left, batch - i);
    const int64_t drawn = kind == 0 ? 0 : kind < 4 ? 1 : 1 + context.random.below(2 * i + 1, 3 * even + 1);
    const int64_t least = left - (batch - 1 - i) * longest;
    left -= counts[order(i)] = std::min({is_full ? even : std::max(drawn, least), longest, left});
  }
  for (int64_t b = 0; b < batch; ++b) set_index(totals, b + 1, index_at(totals, b) + counts[b]);
}

/// Hands out shuffled pages, again from the first when all are taken.
class PagePool {
 public:
  explicit PagePool(const InputContext& context)
      : random_(context.random),
        order_(std::min<int64_t>(context.c["pages"], INT32_MAX)),
        pages_(context.c["pages"]) {
    std::iota(order_.begin(), order_.end(), 0);
    const Random shuffle = random_.fork("shuffle");
    for (int64_t i = 1; i < std::ssize(order_); ++i) std::swap(order_[i], order_[shuffle.below(i, i + 1)]);
  }

  /// An entry that is not used is out of range or stale.
  void fill(Tensor& table, int64_t i, bool is_used) {
    const std::array<int64_t, 6> unused = {-1, -1, 0, pages_, INT32_MAX, INT32_MIN};
    const int64_t page =
        is_used && pages_ > 0 ? order_[taken_++ % order_.size()] : unused[random_.below(i, unused.size())];
    table.set(i, static_cast<double>(page));
  }

 private:
  Random random_;
  Indices order_;
  int64_t pages_;
  size_t taken_ = 0;
};

void make_tables(Tensor& tables, const InputContext& context) {
  const Case& c = context.c;
  const int64_t max_pages = c["max_pages"];
  const int64_t page_size = c["page_size"];
  const std::vector<int64_t> lengths = longest_per_sequence(c, context.earlier.at("lengths"));
  PagePool pool(context);
  for (int64_t i = 0; i < tables.size(); ++i)
    pool.fill(tables, i, i % max_pages < ceil_div(lengths[i / max_pages], page_size));
}

/// The lengths of a CSR table, which follow the class of kv_indptr.
Indices draw_csr_lengths(const InputContext& context) {
  const Case& c = context.c;
  const Values& values = c.values_of("kv_indptr");
  const InputContext shared = {c, values, Random(values.seed).fork("lengths"), context.earlier};
  const int64_t longest = longest_in(shared);
  Indices lengths(c["batch"]);
  for (int64_t b = 0, left = c["max_pages"]; b < std::ssize(lengths); ++b) {
    lengths[b] = draw_length(shared, b, std::min(longest, room_in(left, c["page_size"])));
    left -= ceil_div(lengths[b], c["page_size"]);
  }
  return lengths;
}

void make_indptr(Tensor& indptr, const InputContext& context) {
  const Indices lengths = draw_csr_lengths(context);
  for (int64_t b = 0; b < std::ssize(lengths); ++b)
    set_index(indptr, b + 1, index_at(indptr, b) + ceil_div(lengths[b], context.c["page_size"]));
}

void make_last_page_len(Tensor& last, const InputContext& context) {
  const Indices lengths = draw_csr_lengths(context);
  const Tensor& indptr = context.earlier.at("kv_indptr");
  const int64_t page_size = context.c["page_size"];
  for (int64_t b = 0; b < last.size(); ++b)
    set_index(last, b, indptr[b + 1] > indptr[b] ? (lengths[b] + page_size - 1) % page_size + 1 : 0);
}

void make_page_list(Tensor& list, const InputContext& context) {
  const Tensor& indptr = context.earlier.at("kv_indptr");
  PagePool pool(context);
  for (int64_t i = 0; i < list.size(); ++i) pool.fill(list, i, i < index_at(indptr, indptr.size() - 1));
}

/// Rows that are full, short, empty, or have -1 scattered through them or at their start.
void make_indices(Tensor& indices, const InputContext& context) {
  const Case& c = context.c;
  const int64_t topk = c["topk"];
  const int64_t runs = room_in(c["pages"], c["page_size"] / c["index_block"]);
  const bool is_full = context.values.name == kFullValues;
  // A quarter of the cache is in no row, and so holds NaN.
  const int64_t listed = is_full ? runs : runs - runs / 4;
  const Shuffle among_all(runs, context.random);
  parallel_for(c["tq"], topk, [&](int64_t row) {
    const Random random = context.random.fork(row);
    const Shuffle among_listed(listed, random.fork("order"));
    const int64_t kind = is_full ? 7 : is_idle(context.values, context.random, row) ? 0 : random.below(0, 8);
    const int64_t cut = random.below(1, topk + 1);
    for (int64_t i = 0, taken = 0; i < topk; ++i) {
      const std::array skips = {true, i >= cut, i >= cut, i < cut, random.below(2 + i, 3) == 0};
      const bool is_skipped = taken == listed || (kind < std::ssize(skips) && skips[kind]);
      set_index(indices, row * topk + i, is_skipped ? -1 : among_all(among_listed(taken++)));
    }
  });
}

}  // namespace

int64_t longest_length(const Case& c, bool is_full) {
  if (c["batch"] == 0) return 0;
  const auto share_of = [&](int64_t pages) { return ceil_div(pages * (is_full ? 1 : 2), c["batch"]); };
  const bool shares_table = c.params.contains("table") && c.is("table", "csr");
  const int64_t entries = shares_table ? share_of(c["max_pages"]) : c["max_pages"];
  return room_in(std::min({entries, c["max_pages"], c["pages"], share_of(c["pages"])}), c["page_size"]);
}

TensorSpec paged_lengths(DimExprs shape, int64_t limit) {
  TensorSpec spec = input("lengths", DType::i32, std::move(shape));
  spec.make = [limit](Tensor& lengths, const InputContext& context) {
    const int64_t longest = std::min(limit, longest_in(context));
    for (int64_t i = 0; i < lengths.size(); ++i) set_index(lengths, i, draw_length(context, i, longest));
  };
  return spec;
}

TensorSpec block_tables(const Case& c) {
  return made_by(make_tables, input("block_tables", DType::i32, {c.dim("batch"), c.dim("max_pages")}));
}

TensorSpecs table_inputs(const Case& c) {
  using enum DType;
  if (c.is("table", "sparse"))
    return {made_by(make_indices, input("indices", i32, {c.dim("tq"), c.dim("topk")}))};
  const DimExpr batch = c.dim("batch");
  TensorSpecs specs = {paged_lengths({batch}), block_tables(c)};
  if (c.is("table", "csr")) {
    specs = {made_by(make_indptr, input("kv_indptr", i32, {batch + 1})),
             made_by(make_last_page_len, input("last_page_len", i32, {batch})),
             made_by(make_page_list, input("kv_indices", i32, {c.dim("max_pages")}))};
  }
  if (c.flag("varlen"))
    specs.insert(specs.begin(), made_by(make_query_totals, input("cu_seqlens_q", i32, {batch + 1})));
  return specs;
}

}  // namespace karat
