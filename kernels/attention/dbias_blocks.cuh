// The f32 sums of a shared dbias, laid out for a pass whose rows are keys: its warps then add whole lines of
// memory, which L2 takes much faster than single sectors.
#pragma once

#include "attention/staging.cuh"

namespace karat::kernels::attention {

/// Blocks of 16 keys by 8 queries, each as four registers of every lane of a warp.
struct DbiasBlocks {
  static constexpr int kKeys = 16, kQueries = 8;
  static constexpr int kFloats = kKeys * kQueries;

  /// [sequence, head, block of keys, block of queries * kFloats]
  static TensorView take(const TensorView& dbias, Workspace& workspace) {
    const auto& shape = dbias.shape;
    TensorView view = TensorView::dense(
        nullptr, DType::f32,
        {shape[0], shape[1], ceil_div(shape[3], kKeys), ceil_div(shape[2], kQueries) * kFloats});
    view.data = workspace.take<float>(view.size());
    return view;
  }

  /// Queues the rounding of `blocks` into `dbias`.
  static void deliver(const TensorView& blocks, const TensorView& dbias, const Launch& launch);
};

}  // namespace karat::kernels::attention
