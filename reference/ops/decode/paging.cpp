#include "reference/ops/decode/paging.h"

#include <numeric>

namespace karat {
namespace {

/// The tokens that `pages` pages hold, up to what an i32 can count.
int64_t room_in(int64_t pages, int64_t page_size) {
  return pages > INT32_MAX / page_size ? INT32_MAX : pages * page_size;
}

std::vector<int64_t> longest_per_sequence(const Case& c, const Tensor& lengths) {
  std::vector<int64_t> longest(c["batch"]);
  for (int64_t i = 0; i < lengths.size(); ++i) {
    int64_t& of_sequence = longest[i / (lengths.size() / std::ssize(longest))];
    of_sequence = std::max(of_sequence, static_cast<int64_t>(lengths[i]));
  }
  return longest;
}

/// Sequences take up to twice their share of the pages, so the work follows the size of the cache.
void make_lengths(Tensor& lengths, const Making& making, int64_t limit) {
  if (lengths.size() == 0) return;
  const Case& c = making.c;
  const int64_t page_size = c["page_size"];
  const bool is_full = making.values.name == kFullValues;
  const int64_t share = ceil_div(c["pages"] * (is_full ? 1 : 2), c["batch"]);
  const int64_t longest = std::min(limit, room_in(std::min({c["max_pages"], c["pages"], share}), page_size));
  const Random idle = making.random.fork("idle");
  for (int64_t i = 0; i < lengths.size(); ++i) {
    if (making.values.name == kIdleValues && (making.values.seed % 4 != 3 || idle.below(i, 8) > 0)) continue;
    const int64_t any = 1 + making.random.below(3 * i, std::max<int64_t>(longest, 1));
    const int64_t nudge = making.random.below(3 * i + 1, 3);
    const std::array<int64_t, 12> kinds = {nudge,
                                           longest,
                                           longest,
                                           round_up(any, page_size) + nudge - 1,
                                           round_up(any, 64) + nudge - 1,
                                           any,
                                           any,
                                           any,
                                           any,
                                           any,
                                           any,
                                           any};
    const int64_t length = is_full ? longest : kinds[making.random.below(3 * i + 2, kinds.size())];
    lengths.set(i, static_cast<double>(std::min(length, longest)));
  }
}

void make_tables(Tensor& tables, const Making& making) {
  const Case& c = making.c;
  const int64_t pages = c["pages"];
  const int64_t max_pages = c["max_pages"];
  std::vector<int64_t> order(std::min<int64_t>(pages, INT32_MAX));
  std::iota(order.begin(), order.end(), 0);
  const Random shuffle = making.random.fork("shuffle");
  for (int64_t i = 1; i < std::ssize(order); ++i) std::swap(order[i], order[shuffle.below(i, i + 1)]);
  const std::vector<int64_t> lengths = longest_per_sequence(c, making.earlier.at("lengths"));
  size_t taken = 0;
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    const int64_t used = pages > 0 ? ceil_div(lengths[b], c["page_size"]) : 0;
    for (int64_t column = 0, i = b * max_pages; column < max_pages; ++column, ++i) {
      const std::array<int64_t, 6> unused = {-1, -1, 0, pages, INT32_MAX, INT32_MIN};
      const int64_t page =
          column < used ? order[taken++ % order.size()] : unused[making.random.below(i, unused.size())];
      tables.set(i, static_cast<double>(page));
    }
  }
}

}  // namespace

TensorSpec paged_lengths(Shape shape, int64_t limit) {
  TensorSpec spec = input("lengths", DType::i32, std::move(shape));
  spec.make = [limit](Tensor& lengths, const Making& making) { make_lengths(lengths, making, limit); };
  return spec;
}

TensorSpec block_tables(const Case& c) {
  TensorSpec spec = input("block_tables", DType::i32, {c["batch"], c["max_pages"]});
  spec.make = make_tables;
  return spec;
}

Paging::Paging(const Case& c, const Tensors& inputs, int64_t limit)
    : tables_(inputs.at("block_tables")),
      page_size_(c["page_size"]),
      max_pages_(c["max_pages"]),
      lengths_(longest_per_sequence(c, inputs.at("lengths"))),
      used_slots_(c["pages"]) {
  const Tensor& lengths = inputs.at("lengths");
  const int64_t longest = std::min(limit, room_in(max_pages_, page_size_));
  for (int64_t i = 0; i < lengths.size(); ++i) {
    c.require(lengths[i] >= 0 && lengths[i] <= static_cast<double>(longest),
              "lengths must be from 0 to {}, got lengths{} = {}", longest,
              format_shape(unravel(i, lengths.shape())), lengths[i]);
  }
  for (int64_t b = 0; b < std::ssize(lengths_); ++b) {
    for (int64_t column = 0; column * page_size_ < lengths_[b]; ++column) {
      const auto page = static_cast<int64_t>(tables_[b * max_pages_ + column]);
      c.require(page >= 0 && page < std::ssize(used_slots_),
                "a page in use must be at least 0 and below pages={}, got block_tables[{},{}] = {}",
                used_slots_.size(), b, column, page);
      used_slots_[page] =
          std::max(used_slots_[page], std::min(page_size_, lengths_[b] - column * page_size_));
    }
  }
}

}  // namespace karat
