// Mixture of experts. docs/ops/ gives the exact meaning of each op.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

enum class Scoring : uint8_t { softmax, sigmoid, sqrt_softplus };

/// From logits [t, e] and an optional f32 bias [e] to i32 `ids` and f32 `weights`, [t, k], the best first.
struct MoeRouteArgs {
  TensorView logits, bias, ids, weights;
  Scoring scoring = Scoring::softmax;
  int groups = 1, groups_kept = 1, group_top = 1;
  bool renormalize = false;
  float epsilon = 0, factor = 1;

  void check() const;
  static Kernels<MoeRouteArgs> kernels();
  static MoeRouteArgs from(const Call& call);
};

/// Groups the routes of i32 ids [t, k] by expert, in ascending order. There are t * k + e * (align - 1)
/// rows.
struct MoePermuteArgs {
  TensorView ids;
  TensorView order, offsets, block_expert,
      row_of;       ///< i32 [rows], [e + 1], [ceil(rows / align)] and [t, k]
  TensorView x, y;  ///< optional, [t, n] and [rows, n]
  int align = 1;
  int expert_offset = 0;  ///< the id of expert 0. An id that is none of the e experts' counts as -1.

  void check() const;
  static Kernels<MoePermuteArgs> kernels();
  static MoePermuteArgs from(const Call& call);
};

/// From y [rows, n], and i32 `row_of` and f32 `weights` [t, k], to out [t, n].
struct MoeCombineArgs {
  TensorView y, row_of, weights, out;
  float factor = 1;

  void check() const;
  static Kernels<MoeCombineArgs> kernels();
  static MoeCombineArgs from(const Call& call);
};

}  // namespace karat::kernels
