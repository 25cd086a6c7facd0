// A step's tile of the bias, which arrives with the first stream of a general Hopper instance.
#pragma once

#include "attention/scores.cuh"
#include "attention/sm90_pipeline.cuh"

namespace karat::kernels::attention {

/// A 16-bit bias as TMA sees it. An f32 one is not loaded, but read by WarpScores.
struct BiasMap {
  CUtensorMap map;
  bool is_loaded = false;
  bool has_sequences = false, has_heads = false;

  /// For tiles of `queries` queries, from a view that is_loadable, or an absent one.
  static BiasMap of(TensorView bias, int queries) {
    if (!bias.present()) return {};
    for (int axis = 0; axis < 3; ++axis) {
      if (bias.shape[axis] == 1) bias.strides[axis] = kBoxChannels;  // unused, but it has to be aligned
    }
    return {sm90::make_tensor_map(bias, {1, 1, queries, kBoxChannels}), true, bias.shape[0] > 1,
            bias.shape[1] > 1};
  }
};

/// widen_pair, but with f16 halves that need not be moved first.
template <DType kDType>
__device__ __forceinline__ float2 widen_bias(uint32_t word) {
  return kDType == DType::f16 ? __half22float2(reinterpret_cast<const __half2&>(word))
                              : widen_pair(word, kDType);
}

/// sm90::store_four_matrices for their transposes.
__device__ inline void store_four_transposed(void* row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   sm90::shared_address(row)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <Shape kShape, bool kRowsAreKeys>
struct BiasTile {
  static constexpr int kQueries = kRowsAreKeys ? kShape.columns : kShape.rows();
  Tile<kQueries, kRowsAreKeys ? kShape.rows() : kShape.columns> tile;

  /// The whole loading warp calls it. It counts as one load at the barrier, even without a bias.
  __device__ void load(const BiasMap& bias, const Job& job, int head, int column, Barrier& full) {
    if (lane_index() != 0) return;
    full.arrive_expecting(bias.is_loaded ? sizeof tile : 0);
    if (!bias.is_loaded) return;
#pragma unroll
    for (int box = 0; box < tile.kBoxes; ++box) {
      sm90::load_box(tile.boxes[box], bias.map,
                     {bias.has_sequences ? job.sequence : 0, bias.has_heads ? head : 0,
                      kRowsAreKeys ? column : job.first_row,
                      (kRowsAreKeys ? job.first_row : column) + box * kBoxChannels},
                     full);
    }
  }

  /// WarpScores::apply with this tile.
  template <DType kDType, int kColumns, bool kModifies>
  __device__ __forceinline__ void apply(
      const WarpScores<kDType, kColumns, true, kRowsAreKeys, kModifies>& scorer, float (&dots)[kColumns / 2],
      const BiasMap& bias, int warp, int head, int column) {
    scorer.apply_with(dots, column, [&] {
      if (scorer.has_slopes()) scorer.alibi(head).add(dots, column);
      if (!scorer.has_bias()) return;
      if constexpr (kDType == DType::f16 && !kRowsAreKeys) {
        if (!bias.is_loaded) return scorer.template add_bias_as<DType::f32>(dots, head, column);
      }
      const float factor = scorer.bias_factor();
#pragma unroll
      for (int slice = 0; slice < kColumns / 16; ++slice) {
        uint32_t words[4];
        sm90::load_four_matrices<kRowsAreKeys>(words, matrix_row(warp, slice));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 terms = widen_bias<kDType>(words[i]);
          float* pair = dots + 8 * slice + 2 * i;
          pair[0] = fmaf(terms.x, factor, pair[0]);
          pair[1] = fmaf(terms.y, factor, pair[1]);
        }
      }
    });
  }

  /// Puts a warp's dS^T where its bias was. A fence has to come before the stage is released.
  template <DType kDType, int kCount>
  __device__ __forceinline__ void keep_gradient(const float (&ds)[kCount], int warp) {
    static_assert(kRowsAreKeys);
#pragma unroll
    for (int slice = 0; slice < kCount / 8; ++slice) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = narrow_pair(ds[8 * slice + 2 * i], ds[8 * slice + 2 * i + 1], kDType);
      store_four_transposed(matrix_row(warp, slice), words);
    }
  }

  /// Once all warps have done that, each stores some whole rows of the tile.
  __device__ __forceinline__ void store_gradient(const Problem& problem, const Strided& dbias, const Job& job,
                                                 int warp, int head, int column) {
    const int query = 2 * unhoisted(warp) + lane_index() / 16;
    const int key = lane_index() % 16 * 8;
    const int queries =
        job.first_row + key < problem.keys.longest ? problem.queries.longest - column - query : 0;
    auto* target = &dbias.at<uint16_t>(job.sequence, head, column + query) + job.first_row + key;
    const char* source = place(query, key);
#pragma unroll
    for (int first = 0; first < kQueries; first += 16, target += 16 * dbias.strides[2]) {
      const uint4 eight = *reinterpret_cast<const uint4*>(source + first * sm90::kSwizzleBytes);
      if (first < queries) *reinterpret_cast<uint4*>(target) = eight;
    }
  }

 private:
  __device__ char* place(int query, int key) {
    return tile.boxes[key / kBoxChannels] + sm90::swizzled_offset(query, key % kBoxChannels * 2);
  }

  /// The row that this lane names, among the four matrices of a warp's 16 columns.
  __device__ char* matrix_row(int warp, int slice) {
    const int matrix = lane_index() / 8;
    const int row = warp * kWarpRows + matrix % 2 * 8;
    const int first = slice * 16 + matrix / 2 * 8;
    return place((kRowsAreKeys ? first : row) + lane_index() % 8, kRowsAreKeys ? row : first);
  }
};

/// A base of a kernel's shared memory, which takes no room in a plain instance.
template <Shape kShape, bool kRowsAreKeys, bool kUsed = kShape.general>
struct BiasStages {};

template <Shape kShape, bool kRowsAreKeys>
struct BiasStages<kShape, kRowsAreKeys, true> {
  BiasTile<kShape, kRowsAreKeys> bias[kShape.first_stages];
};

}  // namespace karat::kernels::attention
