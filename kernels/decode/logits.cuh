// mqa_logits and paged_mqa_logits as one problem: each sequence has some rows of queries, and each row scores
// a window of the sequence's keys. mqa_logits is one sequence whose keys lie in one page.
#pragma once

#include "common/divisor.cuh"
#include "decode/operand.cuh"
#include "karat/decode.h"

namespace karat::kernels::decode {

/// Keys [start, end), of which key j goes to column j - shift. An empty window is all zeros.
struct Window {
  int start = 0;
  int end = 0;
  int shift = 0;
};

struct Logits {
  Operand q;             ///< [sequences, rows, heads, head_dim]
  Operand keys;          ///< [pages, page_size, head_dim]
  Operand scales;        ///< [pages, page_size], at any alignment
  Operand weights;       ///< [sequences * rows, heads]
  Operand starts, ends;  ///< [sequences, rows]; without `starts`, windows start at 0
  Operand block_tables;  ///< [sequences, max_pages]; without it, every key is in page 0
  Operand logits;        ///< [sequences * rows, columns]
  int64_t sequences, rows, heads, head_dim, pages, columns;
  Divisor page_size;
  int64_t most_keys;
  bool ends_are_of_last_row;  ///< each earlier row then sees one key fewer
  bool moves_left;
  bool cleans;

  static Logits of(const MqaLogitsArgs& args);
  static Logits of(const PagedMqaLogitsArgs& args);

  [[nodiscard]] __device__ Window window(int64_t sequence, int64_t row) const {
    if (row >= rows) return {};
    const int start = starts.data != nullptr ? std::max(*starts.at<int32_t>(sequence, row), 0) : 0;
    const int shift = moves_left ? start : 0;
    const int64_t given = *ends.at<int32_t>(sequence, row) - (ends_are_of_last_row ? rows - 1 - row : 0);
    const int64_t end = std::min(std::min(given, most_keys), shift + columns);
    return end > start ? Window{start, static_cast<int>(end), shift} : Window{};
  }

  /// The page in column `index` of a sequence's table.
  [[nodiscard]] __device__ int page(int64_t sequence, int64_t index) const {
    return block_tables.data != nullptr ? *block_tables.at<int32_t>(sequence, index) : 0;
  }
};

/// max(0, x) that keeps a NaN.
__device__ __forceinline__ float rectify(float x) {
#ifdef KARAT_EMULATOR
  return x < 0 ? 0 : x;
#else
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#endif
}

void run_portable_logits(const Logits& problem, const Launch& launch);

const char* hopper_logits_declines(const Logits& problem);
void run_hopper_logits(const Logits& problem, const Launch& launch);

}  // namespace karat::kernels::decode
