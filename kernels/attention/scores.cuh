// From a warp's dot products to its scores: cap, ALiBi, bias, mask and segments; and which of them dropout
// keeps.
#pragma once

#include "attention/alibi.cuh"
#include "attention/schedule.cuh"
#include "attention/soft_cap.cuh"
#include "sm80/copies.cuh"

namespace karat::kernels::attention {

/// A query and a key.
struct Pair {
  int query, key;
};

/// In a form that ptxas turns into one instruction for seven bits.
template <class Bits>
__device__ __forceinline__ bool has_bit(Bits bits, int index) {
  return (static_cast<uint32_t>(bits >> index / 32 * 32) & 1U << index % 32) != 0;
}

/// Shifts the carry of a + b into `bits`.
__device__ inline void append_carry(uint32_t& bits, uint32_t a, uint32_t b) {
  asm("{ .reg .b32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0; }" : "+r"(bits) : "r"(a), "r"(b));
}

/// Replaces the values whose bit is not set.
template <int kCount, class Bits>
__device__ __forceinline__ void keep_only(float (&values)[kCount], Bits kept, float otherwise) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = has_bit(kept, i) ? values[i] : otherwise;
}

template <int kCount, class Bits>
__device__ __forceinline__ void drop(float (&values)[kCount], Bits kept) {
  keep_only(values, kept, 0);
}

/// A warp's 16 rows within one job. Where a result has a bit per element, bit i stands for element i.
/// Only a general instance takes bias, segments and dropout, and only one that modifies a cap, slopes and
/// chunks.
template <DType kDType, int kColumns, bool kGeneral, bool kRowsAreKeys, bool kModifies = kGeneral>
class WarpScores {
 public:
  static constexpr int kCount = kColumns / 2;
  static_assert(!kGeneral || kColumns <= 128, "a thread has at most 64 bits");
  using Bits = std::conditional_t<(kCount > 32), uint64_t, uint32_t>;

  /// `dot_factor` takes a dot product to a score in base 2. A general instance packs no heads.
  __device__ WarpScores(const Problem& problem, const Job& job, int warp, float dot_factor,
                        const Packing& packing = {})
      : problem_(problem), job_(job), packing_(packing), warp_(warp), dot_factor_(dot_factor) {
    // Queries past the end spoil only their own results, unless they reach dbias or the cap's choice.
    const int last_token = kRowsAreKeys || kGeneral || caps() ? INT32_MAX : job.band.q.length - 1;
    const Range first = job.band.keys_of<kModifies>(min(token_of(0), last_token));
    const Range last = job.band.keys_of<kModifies>(min(token_of(kWarpRows - 1), last_token));
    factor_ = caps() ? problem.modifiers.soft_cap * kLog2E : keeps_factor() ? dot_factor : 1;
    seen_by_all_ = {last.begin, keeps_factor() ? std::min(first.end, last.end) : 0};
  }

  /// Frees registers, for a kernel that holds on to the object through its main loop.
  __device__ void make_uniform() {
    dot_factor_ = uniform(dot_factor_);
    factor_ = uniform(factor_);
    // In the forward, ptxas would drop a shuffle of these. A reduction leaves its result in a uniform
    // register.
    const auto bound = [](int column) {
      return kRowsAreKeys ? uniform(column) : __reduce_max_sync(kWholeWarp, column);
    };
    seen_by_all_ = {bound(seen_by_all_.begin), bound(seen_by_all_.end)};
  }

  /// What apply() leaves to be multiplied by. It is positive, so it keeps maxima and minus infinity.
  [[nodiscard]] __device__ float factor() const { return factor_; }

  [[nodiscard]] __device__ Pair pair_of(int element, int first_column) const {
    return pair(first_row() + row_of(element), first_column + column_of(element));
  }

  [[nodiscard]] __device__ bool caps() const { return kModifies && problem_.modifiers.caps(); }

  [[nodiscard]] __device__ bool has_slopes() const {
    return kModifies && problem_.modifiers.slopes.present();
  }

  /// Whether the tile has hidden pairs, segments and bias aside.
  [[nodiscard]] __device__ bool is_on_edge(int first_column) const {
    return first_column < seen_by_all_.begin || first_column + kColumns > seen_by_all_.end;
  }

  /// Takes dot products to capped scores over factor().
  [[nodiscard]] __device__ Tanh tanh() const {
    return {unhoisted(dot_factor_) * (problem_.modifiers.inverse_cap * (1 / kLog2E))};
  }

  /// It zeroes hidden dot products first, since what lies in padding must have no say.
  __device__ __forceinline__ Extremes find_extremes(float (&dots)[kCount], int first_column) const {
    if (is_on_edge(first_column)) hide(dots, first_column, 0);
    return Extremes::of(dots);
  }

  /// If caps(), this comes before apply(). It tries the polynomials with at least kFewest terms.
  template <int kFewest>
  __device__ __forceinline__ void cap(float (&dots)[kCount], int first_column) const {
    const Extremes extremes = find_extremes(dots, first_column);
    tanh().template apply<kFewest>(dots, extremes);
  }

  /// If has_slopes().
  [[nodiscard]] __device__ Alibi alibi(int head) const {
    Alibi alibi;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = unhoisted(warp_) * kWarpRows + row_of(2 * h);
      alibi.slopes[h] =
          -over_factor(problem_.modifiers.slopes.at<float>(job_.sequence, head + packing_.head_of(row)));
      alibi.distances[h] = job_.band.distance(job_.first_row + packing_.query_of(row), column_of(0));
    }
    return alibi;
  }

  /// Turns dot products into scores over factor(), and hidden ones into minus infinity.
  __device__ __forceinline__ void apply(float (&dots)[kCount], int head, int first_column) const {
    apply_with(dots, first_column, [&] {
      if (has_slopes()) alibi(head).add(dots, first_column);
      if constexpr (kGeneral) {
        if (has_bias()) add_bias(dots, head, first_column);
      }
    });
  }

  /// The same, with `add_terms()` to add ALiBi and the bias.
  template <class AddTerms>
  __device__ __forceinline__ void apply_with(float (&dots)[kCount], int first_column,
                                             const AddTerms& add_terms) const {
    const auto scale = [&] {
      if (caps() || keeps_factor()) return;
#pragma unroll
      for (float& dot : dots) dot *= dot_factor_;
    };
    if constexpr (kAddsTerms) {
      scale();
      add_terms();
    }
    if (is_on_edge(first_column)) {
      if constexpr (!kAddsTerms) scale();
      hide(dots, first_column, -INFINITY);
    }
    if constexpr (kGeneral) {
      if (problem_.segment_ids_q.present()) keep_only(dots, same_segment_bits(first_column), -INFINITY);
    }
  }

  [[nodiscard]] __device__ bool has_bias() const { return kGeneral && problem_.bias.present(); }
  /// What takes the bias to the units of apply().
  [[nodiscard]] __device__ float bias_factor() const { return over_factor(problem_.bias_scale); }

  /// Reads the bias from global memory.
  __device__ __forceinline__ void add_bias(float (&dots)[kCount], int head, int first_column) const {
    // Only FP8, which runs as f16, has an f32 bias.
    if (kDType == DType::f16 && !kRowsAreKeys && problem_.bias.dtype == DType::f32)
      return add_bias_as<DType::f32>(dots, head, first_column);
    add_bias_as<kDType>(dots, head, first_column);
  }

  template <DType kBiasType>
  __device__ __forceinline__ void add_bias_as(float (&dots)[kCount], int head, int first_column) const {
    const Strided& bias = problem_.bias;
    const auto bytes_to = [&](Pair step) {
      return bias.index(0, 0, step.query, step.key) * size_of(kBiasType);
    };
    const char* first = static_cast<const char*>(bias.data) +
                        bias.index(job_.sequence, head) * size_of(kBiasType) +
                        bytes_to(pair_of(0, first_column));
    const char* sources[4] = {first, first + bytes_to(pair(0, 1)), first + bytes_to(pair(8, 0)),
                              first + bytes_to(pair(8, 1))};
    const Extent inside = extent_from(first_column);
    const float factor = bias_factor();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      dots[i] = fmaf(inside.holds(i) ? load_float(sources[i % 4], 0, kBiasType) : 0, factor, dots[i]);
      sources[i % 4] += bytes_to(pair(0, 8));
    }
    if (inside.rows > 0 && inside.columns > kColumns)
      sm80::prefetch_address(first + bytes_to(pair(0, kColumns)));
    if (inside.rows > 8 && inside.columns > kColumns)
      sm80::prefetch_address(first + bytes_to(pair(8, kColumns)));
  }

  /// How far a tensor over all pairs, such as the bias, reaches from the thread's first element.
  struct Extent {
    int rows, columns;

    [[nodiscard]] __device__ bool holds(int i) const {
      return i % 4 / 2 * 8 < rows && i / 4 * 8 + i % 2 < columns;
    }
  };

  [[nodiscard]] __device__ Extent extent_from(int first_column) const {
    return {(kRowsAreKeys ? problem_.keys : problem_.queries).longest - first_row() - row_of(0),
            (kRowsAreKeys ? problem_.queries : problem_.keys).longest - first_column - column_of(0)};
  }

  /// Which elements dropout keeps.
  [[nodiscard]] __device__ Bits kept_bits(int head, int first_column) const {
    const Dropout& dropout = problem_.dropout;
    if (!dropout.active) return ~Bits{0};
    if (!dropout.keep_mask.present())
      return dropout.threshold == 0 ? ~Bits{0} : draw_kept_bits(head, first_column);
    Bits kept = 0;
#pragma unroll 1
    for (int i = kCount - 1; i >= 0; --i) {
      const Pair own = pair_of(i, first_column);
      kept = kept << 1 | Bits{dropout.mask_keeps(job_.sequence, head, own.query, own.key)};
    }
    return kept;
  }

 private:
  static constexpr bool kAddsTerms = kGeneral || kModifies;

  /// Read from the job each time, since registers are scarcer than reads of shared memory.
  [[nodiscard]] __device__ int first_row() const { return job_.first_row + warp_ * kWarpRows; }

  /// Whether dot products can wait for their factor. It has to be positive, and terms are divided by it.
  [[nodiscard]] __device__ bool keeps_factor() const { return dot_factor_ > (kAddsTerms ? 0x1p-60F : 0); }

  [[nodiscard]] __device__ float over_factor(float term) const {
    return term * (kLog2E * reciprocal_flushing(unhoisted(factor())));
  }

  /// Philox gives four keys of a query at once, which two or four lanes own. Each of those lanes draws a
  /// share of the columns for them all. It draws for both its rows together, whose first rounds have much in
  /// common.
  [[nodiscard]] __device__ Bits draw_kept_bits(int head, int first_column) const {
    constexpr int kOwners = kRowsAreKeys ? 4 : 2;
    constexpr int kLanesApart = kRowsAreKeys ? 4 : 1;
    constexpr int kShare = kCount / kOwners;
    static_assert(kShare % 4 == 0);
    const Pair start = pair_of(0, first_column + lane_index() / kLanesApart % kOwners * 2 * kShare);
    const int sequence = job_.sequence;
    const uint32_t minus_threshold = -problem_.dropout.threshold;
    uint32_t shares[kOwners] = {};
#pragma unroll(kRowsAreKeys ? 1 : 2)
    for (int first = kShare - 4; first >= 0; first -= 4) {
#pragma unroll
      for (int e = kOwners - 1; e >= 0; --e) {
        const Pair step = kRowsAreKeys ? pair(e / 2 * 8, 2 * first + e % 2) : pair(e * 8, 2 * first);
        const uint4 drawn = problem_.dropout.draw(sequence, head, start.query + step.query,
                                                  (start.key >> 2) + (step.key >> 2));
        const uint32_t words[4] = {drawn.x, drawn.y, drawn.z, drawn.w};
#pragma unroll
        for (int key = 3; key >= 0; --key)
          append_carry(shares[key * kOwners / 4], words[key], minus_threshold);
      }
    }
    transpose_among_lanes<kLanesApart>(shares);
    Bits kept = 0;
#pragma unroll
    for (int owner = 0; owner < kOwners; ++owner) kept |= Bits{shares[owner]} << owner * kShare;
    return kept;
  }

  /// Replaces what lies outside the band.
  __device__ __forceinline__ void hide(float (&dots)[kCount], int first_column, float hidden) const {
    // A bit for each of the thread's elements of a row that lies before a column.
    const auto bits_before = [](int column) {
      return (uint64_t{1} << std::clamp((column >> 3) * 2 + std::min(column & 7, 2), 0, kCount / 2)) - 1;
    };
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Range seen = seen_from(h, first_column);
      const uint64_t bits = bits_before(seen.end) & ~bits_before(seen.begin);
#pragma unroll
      for (int j = 0; j < kCount / 2; ++j) {
        float& dot = dots[j / 2 * 4 + 2 * h + j % 2];
        dot = has_bit(bits, j) ? dot : hidden;
      }
    }
  }

  __device__ static Pair pair(int row, int column) {
    return kRowsAreKeys ? Pair{column, row} : Pair{row, column};
  }

  [[nodiscard]] __device__ int token_of(int row) const {
    return packing_.heads == 1 ? first_row() + row
                               : job_.first_row + packing_.query_of(warp_ * kWarpRows + row);
  }

  /// The columns that the thread's row h sees, counted from its first.
  [[nodiscard]] __device__ Range seen_from(int h, int first_column) const {
    const int lane = kRowsAreKeys ? lane_index() : static_cast<int>(unhoisted(threadIdx.x) % kWarpSize);
    const Range seen = job_.band.keys_of<kModifies>(token_of(lane / 4 + 8 * h));
    const int origin = first_column + lane % 4 * 2;
    return {seen.begin - origin, seen.end - origin};
  }

  [[nodiscard]] __device__ Bits same_segment_bits(int first_column) const {
    Bits bits = 0;
#pragma unroll 2
    for (int j = kCount / 4 - 1; j >= 0; --j) {
      uint32_t four = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pair own = pair_of(i, first_column + 8 * j);
        const bool is_same =
            problem_.segment_ids_q.at<int>(job_.sequence,
                                           std::min(own.query, problem_.queries.longest - 1)) ==
            problem_.segment_ids_kv.at<int>(job_.sequence, std::min(own.key, problem_.keys.longest - 1));
        four |= is_same ? 1U << i : 0;
      }
      bits = bits << 4 | four;
    }
    return bits;
  }

  const Problem& problem_;
  const Job& job_;
  Packing packing_;
  int warp_;
  float dot_factor_, factor_;
  Range seen_by_all_;  ///< the columns that need no more than factor()
};

}  // namespace karat::kernels::attention
