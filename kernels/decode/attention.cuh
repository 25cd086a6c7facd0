// paged_attention and mla_attention as the kernels that take one query at a time see them. Each cuts a
// query's keys into ranges of tokens, and leaves a partial result per range and head in the workspace for
// merge_partials.
#pragma once

#include <cfloat>
#include <numbers>

#include "decode/operand.cuh"
#include "decode/page_table.cuh"

namespace karat::kernels::decode {

/// A running maximum starts here, not at -infinity, so that a score of -infinity minus it is not NaN.
inline constexpr float kLowestScore = -FLT_MAX;

/// Of one range: the largest score, and the sum of exp(score - largest).
struct alignas(8) Statistics {
  float largest;
  float sum;
};

__device__ __forceinline__ float fast_exp(float x) { return exp2_flushing(x * std::numbers::log2e_v<float>); }

__device__ __forceinline__ void add_scaled(float4& sums, float weight, const float4& four) {
  sums = {fmaf(weight, four.x, sums.x), fmaf(weight, four.y, sums.y), fmaf(weight, four.z, sums.z),
          fmaf(weight, four.w, sums.w)};
}

/// Where one query's partial results are. It has none if its keys were not cut, and its result is stored.
struct alignas(16) Ranges {
  int64_t first_slot, end_slot;
};

/// The tokens that a query sees: `count` of its sequence's, from `first` on.
struct Keys {
  int sequence, first_entry;
  int first, count;
  int position;  ///< the query's, counted from `first`
};

struct PagedAttention {
  Operand q, q_pe, k_pages, kpe, v_pages, k_scale, v_scale, cu_seqlens_q, out, lse;
  PageTable table;
  int64_t rows, sequences, heads, kv_heads, group, head_dim, dr, dvo;
  bool has_aligned_queries;  ///< to 16 bytes
  bool stores_fours;         ///< whether `out` is 16-bit, in whole and aligned fours
  bool causal;
  int reach_left, chunk;
  float scale, lse_factor;
  attention::Modifiers modifiers;
  Ranges* ranges;          ///< [rows]
  Statistics* statistics;  ///< [slots, heads]
  float* partials;         ///< [slots, heads, dvo in whole fours]: sums of exp(score - largest) * V

  static PagedAttention of(const PagedCall& call, int64_t slots, const Launch& launch);
  static size_t workspace_bytes(const PagedCall& call, int64_t slots);

  /// A row of q after the last sequence sees nothing.
  [[nodiscard]] __device__ __forceinline__ Keys keys_of(int64_t row) const {
    auto sequence = static_cast<int>(row);
    int later_queries = 0;
    if (cu_seqlens_q.data != nullptr) {
      if (row >= *cu_seqlens_q.at<int>(sequences) || sequences == 0) return {};
      sequence = find_sequence(row);
      later_queries = std::max(*cu_seqlens_q.at<int>(sequence + 1) - 1 - static_cast<int>(row), 0);
    }
    const auto [first_entry, length] = table.tokens(sequence);
    const int position = length - 1 - later_queries;
    auto first = static_cast<int>(std::max<int64_t>(int64_t{position} - reach_left, 0));
    int end = causal ? position + 1 : length;
    if (chunk > 0) {
      const int start = position - position % chunk;
      first = std::max(first, start);
      end = position < 0 ? 0 : start + std::min(end - start, chunk);
    }
    return {sequence, first_entry, first, std::max(end - first, 0), position - first};
  }

  [[nodiscard]] __device__ int64_t partial_index(int64_t slot, int64_t head) const {
    return slot * heads + head;
  }

  [[nodiscard]] __device__ int64_t partial_pitch() const { return (dvo + 3) & ~3; }
  [[nodiscard]] __device__ float* partial(int64_t index) const { return partials + index * partial_pitch(); }

  /// `distance` is that from the query to the key.
  [[nodiscard]] __device__ __forceinline__ float score(float dot, float slope, float distance) const {
    return fmaf(-slope, distance, modifiers.capped(dot * scale));
  }

  /// Gives what the weighted sums of all a query's keys are to be multiplied by. It stores the lse if
  /// `is_first`.
  [[nodiscard]] __device__ float finish(int64_t row, int64_t head, const Statistics& total,
                                        bool is_first) const {
    if (lse.data == nullptr && !modifiers.sinks.present())
      return total.sum == 0 ? 0 : reciprocal_flushing(total.sum);
    const auto result = attention::Normalizer::of(total.largest, total.sum, modifiers.sink(head));
    if (is_first && lse.data != nullptr) *lse.at<float>(row, head) = result.lse * lse_factor;
    return 1 / result.denominator;
  }

  /// Stores those of channels p to p + 3 that exist, times `factor`.
  __device__ __forceinline__ void store_four(int64_t row, int64_t head, int64_t p, float4 sums,
                                             float factor) const {
    sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    char* target = out.at(row, head, p);
    if (stores_fours) {
      *reinterpret_cast<uint2*>(target) = {narrow_pair(sums.x, sums.y, out.dtype),
                                           narrow_pair(sums.z, sums.w, out.dtype)};
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 4 && p + i < dvo; ++i, target += out.stride_bytes[2]) {
      store_float(target, 0, out.dtype, sums.x);
      sums = {sums.y, sums.z, sums.w, 0};
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int find_sequence(int64_t row) const {
    int sequence = 0;
    for (auto after = static_cast<int>(sequences); after - sequence > 1;) {
      const int middle = sequence + (after - sequence) / 2;
      const bool is_reached = *cu_seqlens_q.at<int>(middle) <= row;
      sequence = is_reached ? middle : sequence;
      after = is_reached ? after : middle;
    }
    return sequence;
  }
};

/// `most_ranges` of a query only shapes the work; any number gives the right result. `unit` takes
/// the largest scores to base e.
void merge_partials(const PagedAttention& problem, int64_t most_ranges, const Launch& launch, float unit = 1);

}  // namespace karat::kernels::decode
