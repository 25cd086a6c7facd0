// The f32 scales of an FP8 operand, in the order that cuBLASLt reads: those of 1 x 128 blocks with the row
// index running fastest, and those of 128 x 128 blocks with k running fastest, padded to a multiple of four.
#pragma once

#include <algorithm>

#include "tools/peers/vendor.h"

namespace karat::vendor {

class Scales {
 public:
  /// `view` is [row blocks, k blocks]; `block_rows` is 0 for one scale per tensor, or 1 or 128.
  Scales(const kernels::TensorView& view, int64_t block_rows)
      : view_(view),
        block_rows_(block_rows),
        fast_(block_rows == 1 ? 0 : 1),
        pitch_(block_rows == 128 ? (view.shape[1] + 3) / 4 * 4 : view.shape[fast_]) {}

  static bool can_arrange(const kernels::TensorView& view) {
    return is_adjacent(view, 0) || is_adjacent(view, 1);
  }

  [[nodiscard]] cublasLtMatmulMatrixScale_t mode() const {
#if CUBLAS_VERSION >= 120900
    if (block_rows_ == 1) return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    if (block_rows_ == 128) return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
#endif
    return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return (pitch_ * view_.shape[1 - fast_] * sizeof(float) + 255) / 256 * 256;
  }

  /// The scales where they lie, or else a copy in `workspace`, which a benchmark then includes in its time.
  const void* arranged(void* workspace, cudaStream_t stream) const {
    const int slow = 1 - fast_;
    const bool is_transposed = !is_adjacent(view_, fast_);
    if (!is_transposed && view_.shape[fast_] == pitch_ &&
        (view_.strides[slow] == pitch_ || view_.shape[slow] == 1) &&
        reinterpret_cast<uintptr_t>(view_.data) % 16 == 0)
      return view_.data;
    const int inner = is_transposed ? slow : fast_;
    const float one = 1;
    const float zero = 0;
    auto* copy = static_cast<float*>(workspace);
    check(cublasSetStream(cublas_library(), stream), "cublasSetStream");
    check(cublasSgeam_64(cublas_library(), is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N,
                         view_.shape[fast_], view_.shape[slow], &one, static_cast<const float*>(view_.data),
                         std::max(view_.strides[1 - inner], view_.shape[inner]), &zero, copy, pitch_, copy,
                         pitch_),
          "rearranging scales");
    return copy;
  }

 private:
  static bool is_adjacent(const kernels::TensorView& view, int axis) {
    return view.strides[axis] == 1 || view.shape[axis] == 1;
  }

  kernels::TensorView view_;
  int64_t block_rows_;
  int fast_;  ///< the axis that runs fastest for cuBLASLt
  int64_t pitch_;
};

}  // namespace karat::vendor
