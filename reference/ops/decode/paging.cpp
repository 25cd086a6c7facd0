#include "reference/ops/decode/paging.h"

namespace karat {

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
