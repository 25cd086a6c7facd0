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
      const BiasMap& bias, int warp, int head, int column) const {
    scorer.apply(dots, head, column, [&] {
      if constexpr (kDType == DType::f16 && !kRowsAreKeys) {
        if (!bias.is_loaded) return scorer.template add_bias_as<DType::f32>(dots, head, column);
      }
      const int matrix = lane_index() / 8;
#pragma unroll
      for (int slice = 0; slice < kColumns / 16; ++slice) {
        const int row = warp * kWarpRows + matrix % 2 * 8;
        const int first = slice * 16 + matrix / 2 * 8;
        const int query = (kRowsAreKeys ? first : row) + lane_index() % 8;
        const int key = kRowsAreKeys ? row : first;
        uint32_t words[4];
        sm90::load_four_matrices<kRowsAreKeys>(
            words, tile.boxes[key / kBoxChannels] + sm90::swizzled_offset(query, key % kBoxChannels * 2));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 terms = widen_pair(words[i], kDType);
          float* pair = dots + 8 * slice + 2 * i;
          pair[0] = scorer.biased(pair[0], terms.x);
          pair[1] = scorer.biased(pair[1], terms.y);
        }
      }
    });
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
