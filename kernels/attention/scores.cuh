// From a warp's dot products to its scores: cap, ALiBi, bias, mask and segments; and which of them dropout
// keeps.
#pragma once

#include "attention/schedule.cuh"
#include "attention/warp_rows.cuh"
#include "sm80/copies.cuh"

namespace karat::kernels::attention {

/// A query and a key.
struct Pair {
  int query, key;
};

/// Replaces the values whose bit is not set.
template <int kCount, class Bits>
__device__ __forceinline__ void keep_only(float (&values)[kCount], Bits kept, float otherwise) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto word = static_cast<uint32_t>(kept >> i / 32 * 32);
    values[i] = (word & 1U << i % 32) != 0 ? values[i] : otherwise;
  }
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
    const Range first = job.band.keys_of<kModifies>(token_of(0));
    const Range last = job.band.keys_of<kModifies>(token_of(kWarpRows - 1));
    seen_by_all_ = {last.begin, dot_factor > 0 ? std::min(first.end, last.end) : 0};
  }

  /// Frees three registers, for a kernel that holds on to the object through its main loop.
  __device__ void make_uniform() {
    dot_factor_ = uniform(dot_factor_);
    seen_by_all_ = {uniform(seen_by_all_.begin), uniform(seen_by_all_.end)};
  }

  /// What apply() leaves to be multiplied by. It is positive, so it keeps maxima and minus infinity.
  [[nodiscard]] __device__ float factor() const {
    return !makes_scores() && dot_factor_ > 0 ? dot_factor_ : 1;
  }

  [[nodiscard]] __device__ Pair pair_of(int element, int first_column) const {
    return pair(first_row() + row_of(element), first_column + column_of(element));
  }

  [[nodiscard]] __device__ bool caps() const { return kModifies && problem_.modifiers.caps(); }

  /// If caps(), this comes before apply(). It turns dot products into capped scores.
  __device__ __forceinline__ void cap(float (&dots)[kCount], int first_column) const {
    // What lies in padding has no say in the choice below.
    if (is_on_edge(first_column)) hide(dots, first_column, 0);
    const float factor = unhoisted(dot_factor_);
    const float to_argument = factor * (problem_.modifiers.inverse_cap / kLog2E);
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest[i % 2] = fmaxf(largest[i % 2], fabsf(dots[i]));
    const float size = fabsf(to_argument);
    const bool is_small = fmaxf(largest[0], largest[1]) * size <= 0.5F && size > 0x1p-18F && size < 0x1p10F &&
                          factor > 0x1p-16F;
    if (__all_sync(kWholeWarp, is_small) != 0) return cap_small(dots, factor, to_argument * to_argument);
    const float bound = unhoisted(problem_.modifiers.soft_cap) * kLog2E;
#pragma unroll
    for (float& dot : dots)
      dot = fmaf(reciprocal_flushing(1 + exp2_flushing(dot * (2 * kLog2E * to_argument))), -2 * bound, bound);
  }

  /// The cap's derivative where cap() gave `score`. Without a cap it is 1.
  [[nodiscard]] __device__ float cap_slope(float score) const {
    const float tanh = score * (problem_.modifiers.inverse_cap / kLog2E);
    return fmaf(-tanh, tanh, 1);
  }

  /// Turns dot products into scores over factor(), and hidden ones into minus infinity.
  __device__ __forceinline__ void apply(float (&dots)[kCount], int head, int first_column) const {
    apply(dots, head, first_column, [&] { add_bias(dots, head, first_column); });
  }

  /// The same with another source of the bias: `add_bias()` replaces each dot product by biased().
  template <class AddBias>
  __device__ __forceinline__ void apply(float (&dots)[kCount], int head, int first_column,
                                        const AddBias& add_bias) const {
    if (has_slopes()) add_alibi(dots, head, first_column);
    if constexpr (kGeneral) {
      if (has_bias()) add_bias();
    }
    if (is_on_edge(first_column)) {
      if (!makes_scores() && !(dot_factor_ > 0)) {
#pragma unroll
        for (float& dot : dots) dot *= dot_factor_;
      }
      hide(dots, first_column, -INFINITY);
    }
    if constexpr (kGeneral) {
      if (problem_.segment_ids_q.present()) keep_only(dots, same_segment_bits(first_column), -INFINITY);
    }
  }

  [[nodiscard]] __device__ float biased(float dot, float bias) const {
    return fmaf(bias, problem_.bias_scale * kLog2E, dot * (caps() || has_slopes() ? 1 : dot_factor_));
  }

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
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      dots[i] = biased(dots[i], inside.holds(i) ? load_float(sources[i % 4], 0, kBiasType) : 0);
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

  /// Philox gives four keys of a query at once, which two or four lanes own. Each of those draws one such
  /// quad for every 8 columns, and they exchange the bits.
  [[nodiscard]] __device__ Bits kept_bits(int head, int first_column) const {
    if (!problem_.dropout.active) return ~Bits{0};
    constexpr Bits kFirstOfFour = ~Bits{0} / 15;
    const int role = kRowsAreKeys ? lane_index() / 4 % 4 : lane_index() % 2;
    const Pair start = pair_of(kRowsAreKeys ? role : 2 * role, first_column);
    Bits drawn = 0;
    const auto draw = [&](int j, const auto& keeps) {
      const Pair step = pair(0, 8 * j);
      drawn = drawn << 4 | keeps(start.query + step.query, (start.key >> 2) + step.key / 4);
    };
    const Dropout& dropout = problem_.dropout;
    if (dropout.keep_mask.present()) {
#pragma unroll 1
      for (int j = kCount / 4 - 1; j >= 0; --j)
        draw(j, [&](int query, int quad) { return dropout.given_keeps(job_.sequence, head, query, quad); });
    } else {
      const int sequence = job_.sequence;
#pragma unroll 4
      for (int j = kCount / 4 - 1; j >= 0; --j)
        draw(j, [&](int query, int quad) { return dropout.random_keeps(sequence, head, query, quad); });
    }
    constexpr int kOwners = kRowsAreKeys ? 4 : 2;
    constexpr int kOwnKeys = 4 / kOwners;
    constexpr int kLanesApart = kRowsAreKeys ? 4 : 1;
    Bits kept = 0;
#pragma unroll
    for (int other = 0; other < kOwners; ++other) {
      const Bits theirs = __shfl_sync(kWholeWarp, drawn, lane_index() + (other - role) * kLanesApart);
      kept |= (theirs >> role * kOwnKeys & kFirstOfFour * (2 * kOwnKeys - 1)) << other * kOwnKeys;
    }
    return kept;
  }

 private:
  /// Read from the job each time, since registers are scarcer than reads of shared memory.
  [[nodiscard]] __device__ int first_row() const { return job_.first_row + warp_ * kWarpRows; }
  [[nodiscard]] __device__ bool has_bias() const { return kGeneral && problem_.bias.present(); }
  [[nodiscard]] __device__ bool has_slopes() const {
    return kModifies && problem_.modifiers.slopes.present();
  }
  /// Whether apply() leaves whole scores, with no factor to come.
  [[nodiscard]] __device__ bool makes_scores() const { return has_bias() || caps() || has_slopes(); }

  /// cap() where tanh's argument x is at most 1/2, as it mostly is in models. A minimax polynomial is
  /// then within 2^-22 of tanh(x), and spares the special function unit, which the softmax keeps busy.
  __device__ __forceinline__ void cap_small(float (&dots)[kCount], float factor, float square) const {
    const float terms[4] = {factor, -0.333264602F * factor * square, 0.131858534F * factor * square * square,
                            -0.0442290171F * factor * square * square * square};
#pragma unroll
    for (float& dot : dots) {
      const float s = dot * dot;
      dot *= fmaf(fmaf(fmaf(terms[3], s, terms[2]), s, terms[1]), s, terms[0]);
    }
  }

  __device__ __forceinline__ void add_alibi(float (&dots)[kCount], int head, int first_column) const {
    const float factor = caps() ? 1 : dot_factor_;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = unhoisted(warp_) * kWarpRows + row_of(2 * h);
      const float slope =
          -kLog2E * problem_.modifiers.slopes.at<float>(job_.sequence, head + packing_.head_of(row));
      const auto first = static_cast<float>(
          job_.band.distance(job_.first_row + packing_.query_of(row), first_column + column_of(0)));
#pragma unroll
      for (int j = 0; j < kCount / 2; ++j) {
        float& dot = dots[j / 2 * 4 + 2 * h + j % 2];
        dot = fmaf(fabsf(first - static_cast<float>(j / 2 * 8 + j % 2)), slope, dot * factor);
      }
    }
  }

  /// Replaces what lies outside the band.
  __device__ __forceinline__ void hide(float (&dots)[kCount], int first_column, float hidden) const {
    const Range seen[2] = {seen_from(0, first_column), seen_from(1, first_column)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) dots[i] = seen[i % 4 / 2].holds(i / 4 * 8 + i % 2) ? dots[i] : hidden;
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
    const Range seen = job_.band.keys_of<kModifies>(token_of(row_of(2 * h)));
    const int origin = first_column + column_of(0);
    return {seen.begin - origin, seen.end - origin};
  }

  [[nodiscard]] __device__ bool is_on_edge(int first_column) const {
    return first_column < seen_by_all_.begin || first_column + kColumns > seen_by_all_.end;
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
  float dot_factor_;
  Range seen_by_all_;  ///< the columns that need no more than factor()
};

}  // namespace karat::kernels::attention
