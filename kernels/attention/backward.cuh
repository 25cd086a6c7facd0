// What the backwards on tensor cores share: their passes and tensors, and the ways out of a job.
#pragma once

#include "attention/per_query.cuh"
#include "attention/scores.cuh"

namespace karat::kernels::attention {

enum class Pass : uint8_t { dq, dk, dv, dk_dv, all };

constexpr bool rows_are_keys(Pass pass) { return pass != Pass::dq; }
constexpr bool needs_ds(Pass pass) { return pass != Pass::dv; }
constexpr bool makes_dv(Pass pass) { return pass != Pass::dq && pass != Pass::dk; }

/// What dP and D take on their way to dS: `scale`, unless dbias needs a dS without it.
__host__ __device__ inline float early_scale(const Problem& problem) {
  return problem.bias.present() ? problem.bias_scale : problem.scale;
}

/// What is left of `scale` after that.
__device__ inline float late_scale(const Problem& problem) {
  return early_scale(problem) == problem.scale ? 1 : problem.scale;
}

/// Canonical views with aligned rows. The gradients have the inputs' dtype, or are f32.
struct BackwardTensors {
  TensorView q, k, v, dout, dq, dk, dv;
  Division division;  ///< of the passes over keys; dk and dv have a head for each part
  TensorView bias;    ///< for a family that loads it in tiles
  Strided dbias;      ///< f32 zeros if shared, in one pass as DbiasBlocks; else in the inputs' dtype, with
                      ///< aligned rows
  bool shares_dbias;
  PerQuery per_query;
  unsigned* counter;
};

/// Passes that together make every gradient.
struct Recipe {
  void (*launch_passes)(const Problem&, const BackwardTensors&, const Launch&);
  int query_tile;  ///< every step over queries lies within one tile of this many
  int key_tile;    ///< the rows of a job over keys
  int channels;
  int dq_channels;           ///< of PerQuery::dq_sums; 0 without them
  bool adds_singly = false;  ///< as in PerQuery
};

/// The part of a kernel's argument that says where results go.
struct BackwardResults {
  Strided from_ds;  ///< dq or dk
  Strided dv, dbias;
  bool shares_dbias;

  static BackwardResults of(const BackwardTensors& tensors, Pass pass) {
    return {Strided::of(rows_are_keys(pass) ? tensors.dk : tensors.dq), Strided::of(tensors.dv),
            tensors.dbias, tensors.shares_dbias};
  }
};

/// One number per query, for the elements of a thread: from its two rows, or from a stage's columns.
template <bool kRowsAreKeys>
struct QueryNumbers {
  float of_rows[2];

  __device__ __forceinline__ float2 of_pair(int element, const float* of_columns) const {
    if (kRowsAreKeys) return *reinterpret_cast<const float2*>(of_columns + column_of(element));
    return {of_rows[element % 4 / 2], of_rows[element % 4 / 2]};
  }
};

/// Gives a thread's dS to dbias: it is added if sequences or heads share that, and otherwise stored.
template <DType kDType, int kColumns, bool kModifies>
__device__ __forceinline__ void add_to_dbias(
    const BackwardResults& results, const Job& job,
    const WarpScores<kDType, kColumns, true, false, kModifies>& scorer, int column,
    const float (&p)[kColumns / 2], const float (&ds)[kColumns / 2], int head) {
  const Pair first = scorer.pair_of(0, column);
  const auto inside = scorer.extent_from(column);
  const int64_t start = results.dbias.index(job.sequence, head, first.query) + first.key;
  // Neighbouring keys go together, as rows are padded to whole pairs. A query past the end of its sequence
  // may have any dS.
  const auto each_pair = [&](auto* place, const auto& give) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      if (inside.holds(i)) {
        give(place + i % 4 / 2 * 8 * results.dbias.strides[2] + i / 4 * 8,
             float2{p[i] > 0 ? ds[i] : 0, p[i + 1] > 0 ? ds[i + 1] : 0});
      }
    }
  };
  if (results.shares_dbias) {
    each_pair(static_cast<float*>(results.dbias.data) + start, [](float* place, float2 terms) {
#if __CUDA_ARCH__ >= 900
      atomicAdd(reinterpret_cast<float2*>(place), terms);
#else
      atomicAdd(place, terms.x);
      atomicAdd(place + 1, terms.y);
#endif
    });
  } else {
    each_pair(static_cast<uint16_t*>(results.dbias.data) + start, [](uint16_t* place, float2 terms) {
      *reinterpret_cast<uint32_t*>(place) = narrow_pair(terms.x, terms.y, kDType);
    });
  }
}

/// Turns scores over `factor` into probabilities.
template <bool kRowsAreKeys, int kCount>
__device__ __forceinline__ void scores_to_p(float (&p)[kCount], float factor,
                                            const QueryNumbers<kRowsAreKeys>& minus_lse,
                                            const float* of_columns) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 offsets = minus_lse.of_pair(i, of_columns);
    p[i] = exp2_flushing(fmaf(p[i], factor, offsets.x));
    p[i + 1] = exp2_flushing(fmaf(p[i + 1], factor, offsets.y));
  }
}

/// Turns dP into weight(i) * (dP - D), which with P is dS. `factor` is that of dP; `minus_d` has its own
/// already.
template <bool kRowsAreKeys, int kCount, class Weight>
__device__ __forceinline__ void dp_to_ds(float (&ds)[kCount], const Weight& weight, float factor,
                                         const QueryNumbers<kRowsAreKeys>& minus_d, const float* of_columns) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 offsets = minus_d.of_pair(i, of_columns);
    ds[i] = weight(i) * fmaf(ds[i], factor, offsets.x);
    ds[i + 1] = weight(i + 1) * fmaf(ds[i + 1], factor, offsets.y);
  }
}

/// Writes the first `channels` of a warp's rows, times `factor`.
template <DType kDType, int kCount>
__device__ __forceinline__ void store_gradient(const Strided& tensor, const Job& job, int warp,
                                               const float (&sums)[kCount], int channels, float factor) {
  const int first_row = job.first_row + warp * kWarpRows;
  const int64_t start = tensor.index(job.sequence, job.band.q.first_slot + first_row, job.result_head);
  const auto target_of = [&](int row) {
    return RowTarget{start + tensor.index(0, row), first_row + row < job.band.q.length ? channels : 0};
  };
  store_rows<kDType>(tensor, target_of, sums, {factor, factor});
}

}  // namespace karat::kernels::attention
