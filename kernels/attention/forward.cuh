// What the forwards on tensor cores share: their tensors, the running softmax, and the way out of a job.
#pragma once

#include <cfloat>

#include "attention/scores.cuh"

namespace karat::kernels::attention {

/// An FP8 `v` in workspace, as tiles of 128 channels by 128 keys. Each sequence starts a tile.
struct ValueTiles {
  static constexpr int kSide = 128;
  static constexpr int kBytes = kSide * kSide;

  Tiling tiling;
  char* data;

  [[nodiscard]] __device__ char* at(int64_t head, int64_t tile) const {
    return data + (head * tiling.count + tile) * kBytes;
  }
};

/// Canonical views with aligned rows. q, k and v are 16-bit, and o has their dtype or is f32. For an instance
/// that keeps FP8, q and k are e4m3, as is a v that becomes value tiles, and o is anything but e5m2.
struct ForwardTensors {
  TensorView q, k, v;
  AttentionOutput o;
  TensorView lse;
  TensorView bias;    ///< for an instance that loads it, unless it is f32
  Division division;  ///< o and lse have a head for each part
  Amax p_amax;
  unsigned* counter;
  ValueTiles value_tiles;  ///< for an instance that has them to fill
};

struct ForwardInstance {
  int rows;      ///< of a tile
  int channels;  ///< the largest head size
  bool general;
  void (*launch)(const Problem&, const ForwardTensors&, const Launch&);
  int blocks_per_sm = 1;
  bool has_value_tiles = false;
};

/// The part of a kernel's argument that says where results go.
struct ForwardResults {
  Output o;
  Strided lse;
  Amax p_amax;
  /// Weights are 2^headroom times larger, so that their dtype keeps all that FP8 with any p_scale would.
  float headroom;
  float unit;  ///< 2^-headroom

  static ForwardResults of(const Problem& problem, const ForwardTensors& tensors) {
    const float largest = is_fp8(tensors.q.dtype) ? 448 : is_fp8(problem.q.dtype) ? 0x1p14F : 1;
    return {Output::of(tensors.o), Strided::of(tensors.lse), tensors.p_amax, std::log2(largest), 1 / largest};
  }
};

/// The softmax of a thread's two rows so far. A weight is 2^(score - offset).
struct RunningSoftmax {
  float offsets[2] = {-FLT_MAX, -FLT_MAX};  ///< finite, so that a row with nothing visible makes no NaN
  float totals[2] = {0, 0};                 ///< of this thread's columns only
  float rescales[2];                        ///< what the last update() asks of earlier weights

  /// Turns scores over `factor`, less the thread's shift for each row, into weights. Adding -0 costs no
  /// instruction.
  template <int kCount>
  __device__ __forceinline__ void update(float (&scores)[kCount], float factor, float headroom,
                                         const float (&shifts)[2] = {-0.0F, -0.0F}) {
    const auto score = [&](float value, int h, float plus) { return fmaf(value, factor, shifts[h] + plus); };
    // One chain for each of a thread's four kinds of element. With two, each step waits for the one before.
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
    float tops[2];
#pragma unroll
    for (int h = 0; h < 2; ++h)
      tops[h] = highest_in_row(score(fmaxf(highest[2 * h], highest[2 * h + 1]), h, -headroom));
    update_with(scores, tops, score);
  }

  /// The same for any `score(value, row, plus)`. `tops` are the rows' highest scores, less the headroom.
  template <int kCount, class Score>
  __device__ __forceinline__ void update_with(float (&values)[kCount], const float (&tops)[2],
                                              const Score& score) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float offset = fmaxf(offsets[h], tops[h]);
      rescales[h] = exp2_flushing(offsets[h] - offset);
      offsets[h] = offset;
      totals[h] *= rescales[h];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int h = i % 4 / 2;
      values[i] = exp2_flushing(score(values[i], h, -offsets[h]));
      totals[h] += values[i];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= rescales[i % 4 / 2];
  }
};

/// Where one of a warp's rows goes in o and lse.
struct ResultRow {
  int slot, head;
  bool exists;

  __device__ static ResultRow of(const Job& job, const Division& division, int row_in_tile) {
    const int query = job.first_row + division.packing.query_of(row_in_tile);
    return {job.band.q.first_slot + query,
            job.result_head + division.packing.head_of(row_in_tile) * division.parts,
            query < job.band.q.length && row_in_tile < division.packing.rows};
  }
};

/// Writes a warp's lse if it `has_lse`, and gives each of the thread's rows the factor that takes its sums to
/// `o`.
__device__ __forceinline__ void finish_softmax(const Problem& problem, const Division& division,
                                               const ForwardResults& results, const Job& job, int warp,
                                               const RunningSoftmax& softmax, float (&factors)[2],
                                               bool has_lse = true) {
  float totals[2], largest[2], largest_weights[2] = {1, 1};
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    totals[h] = softmax.totals[h] * results.unit;
    totals[h] += __shfl_xor_sync(kWholeWarp, totals[h], 1);
    totals[h] += __shfl_xor_sync(kWholeWarp, totals[h], 2);
    largest[h] = softmax.offsets[h] + results.headroom;
  }
  if (problem.modifiers.sinks.present() && job.result_head == job.head * division.parts) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int head = job.head + division.packing.head_of(warp * kWarpRows + row_of(2 * h));
      const float sink = kLog2E * problem.modifiers.sinks.at<float>(head);
      const float top = fmaxf(largest[h], sink);
      largest_weights[h] = totals[h] == 0 ? 0 : exp2_flushing(largest[h] - top);
      totals[h] = fmaf(totals[h], largest_weights[h], exp2_flushing(sink - top));
      largest[h] = top;
    }
  }
  float peaks[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    // A NaN has to stay, as dropout may have removed its weight.
    peaks[h] = totals[h] == 0 ? 0 : reciprocal_flushing(totals[h]) * largest_weights[h];
    factors[h] = peaks[h] * results.unit * problem.dropout.kept_factor * problem.v.scale_inv.get();
  }
  // Two of the four lanes that share the rows take one each.
  const int own = lane_index() % 2;
  const float lse = (own == 0 ? largest[0] : largest[1]) + log2f(own == 0 ? totals[0] : totals[1]);
  const auto row = ResultRow::of(job, division, warp * kWarpRows + row_of(2 * own));
  if (has_lse && row.exists && lane_index() % 4 < 2)
    results.lse.at<float>(job.sequence, row.slot, row.head) =
        problem.lse_in_base_2 ? lse : lse * (1 / kLog2E);
  results.p_amax.include(row.exists ? fmaxf(own == 0 ? peaks[0] : peaks[1], 0) : 0);
}

/// Writes a warp's rows of o from `first_channel` on, with the factors from finish_softmax().
template <DType kDType, int kCount>
__device__ __forceinline__ void store_o(const Problem& problem, const Division& division,
                                        const ForwardResults& results, const Job& job, int warp,
                                        const float (&sums)[kCount], const float (&factors)[2],
                                        int first_channel = 0) {
  const auto target_of = [&](int row_in_warp) {
    const auto row = ResultRow::of(job, division, warp * kWarpRows + row_in_warp);
    return RowTarget{results.o.index(job.sequence, row.slot, row.head) + first_channel,
                     row.exists ? problem.dvo - first_channel : 0};
  };
  store_rows<kDType>(results.o, target_of, sums, factors);
}

}  // namespace karat::kernels::attention
