#include "reference/ops/decode/paging.h"

#include <utility>

#include "reference/ops/indices.h"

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
    : run_(c[inputs.contains("indices") ? "index_block" : "page_size"]),
      used_(c["pages"] * (c["page_size"] / run_)) {
  if (inputs.contains("indices")) {
    read_sparse(c, inputs);
  } else if (inputs.contains("kv_indptr")) {
    read_csr(c, inputs);
  } else {
    read_dense(c, inputs, limit);
  }
}

void Paging::read_dense(const Case& c, const Tensors& inputs, int64_t limit) {
  const int64_t longest = std::min(limit, room_in(c["max_pages"], run_));
  require_indices(c, inputs, "lengths", fmt::format("be from 0 to {}", longest),
                  [&](int64_t length) { return length >= 0 && length <= longest; });
  for (const int64_t length : longest_per_sequence(c, inputs.at("lengths")))
    add_sequence(c, inputs, "block_tables", sequences() * c["max_pages"], length);
}

void Paging::read_csr(const Case& c, const Tensors& inputs) {
  require_running_totals(c, inputs, "kv_indptr", c["max_pages"]);
  const Tensor& indptr = inputs.at("kv_indptr");
  const Tensor& last_page_len = inputs.at("last_page_len");
  for (int64_t b = 0; b < last_page_len.size(); ++b) {
    const int64_t pages = index_at(indptr, b + 1) - index_at(indptr, b);
    const int64_t last = index_at(last_page_len, b);
    if (pages > 0 && (last < 1 || last > run_)) {
      c.reject(fmt::format("last_page_len must be from 1 to page_size={} for a sequence with pages, got {}",
                           run_, format_index("last_page_len", last_page_len, b)));
    }
    c.require(pages <= 1 || pages - 1 <= (INT32_MAX - last) / run_,
              "kv_indptr must give a sequence fewer than 2^31 tokens, got {} pages for sequence {}", pages,
              b);
    add_sequence(c, inputs, "kv_indices", index_at(indptr, b), pages > 0 ? (pages - 1) * run_ + last : 0);
  }
}

void Paging::read_sparse(const Case& c, const Tensors& inputs) {
  const int64_t runs = std::ssize(used_);
  require_indices(c, inputs, "indices", fmt::format("be -1, or at least 0 and below {}", runs),
                  [&](int64_t entry) { return entry >= -1 && entry < runs; });
  const Tensor& indices = inputs.at("indices");
  const int64_t topk = indices.shape()[1];
  Indices last_row(runs, -1);
  for (int64_t row = 0; row < indices.shape()[0]; ++row) {
    first_entries_.push_back(std::ssize(entries_));
    for (int64_t i = row * topk; i < (row + 1) * topk; ++i) {
      const int64_t entry = index_at(indices, i);
      if (entry < 0) continue;
      if (std::exchange(last_row[entry], row) == row)
        c.reject(fmt::format("indices must not repeat within a row, got {} again",
                             format_index("indices", indices, i)));
      entries_.push_back(entry);
      used_[entry] = run_;
    }
    lengths_.push_back((std::ssize(entries_) - first_entries_.back()) * run_);
  }
}

void Paging::add_sequence(const Case& c, const Tensors& inputs, const std::string& name, int64_t first,
                          int64_t length) {
  const Tensor& table = inputs.at(name);
  lengths_.push_back(length);
  first_entries_.push_back(std::ssize(entries_));
  for (int64_t i = first, left = length; left > 0; ++i, left -= run_) {
    const int64_t page = index_at(table, i);
    if (page < 0 || page >= std::ssize(used_)) {
      c.reject(fmt::format("a page in use must be at least 0 and below pages={}, got {}", used_.size(),
                           format_index(name, table, i)));
    }
    entries_.push_back(page);
    used_[page] = std::max(used_[page], std::min(run_, left));
  }
}

}  // namespace karat
