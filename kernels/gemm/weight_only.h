// What the kernels of weight_only_gemm share.
#pragma once

#include "gemm/product.h"
#include "karat/weight_only.h"

namespace karat::kernels {

inline constexpr int kCodesPerWord = 8;

/// The weights of a call, as a kernel argument. Each Stack has the two axes of its tensor.
struct Weights {
  Stack code, scale, zero;
  Stack group_index;  ///< a row for each term
  WeightPacking packing;
  int64_t n, k;
  int64_t group;  ///< at least 1
  int zero_offset;

  static Weights of(const WeightOnlyGemmArgs& args);
  [[nodiscard]] __host__ __device__ int64_t groups() const { return (k + group - 1) / group; }
  [[nodiscard]] __host__ __device__ int64_t words_down() const {
    return (k + kCodesPerWord - 1) / kCodesPerWord;
  }
};

/// Rounds the weights to the dtype of `target`, which is [n,k] with rows of whole, aligned packs.
void dequantize_weights(const Weights& weights, const TensorView& target, const Launch& launch);
/// Writes the weights as `target` describes them: in k8, with u8 zeros and no offset. They have no
/// group_index.
void repack_weights(const Weights& weights, const Weights& target, const Launch& launch);

/// For few rows of `a`, where reading the weights is the whole cost.
Kernel<WeightOnlyGemmArgs> streaming_kernel();

}  // namespace karat::kernels
