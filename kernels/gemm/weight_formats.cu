// Reading 4-bit weights in every packing, to dequantize or to repack them. A thread takes eight terms of a
// column.
#include "common/overlap.cuh"
#include "common/strided.cuh"
#include "gemm/weight_only.h"

namespace karat::kernels {
namespace {

constexpr int kBlockBytes = 18;  // of q4_0

template <class T>
__device__ T at(const Stack& stack, int64_t row, int64_t col) {
  return static_cast<const T*>(stack.data)[stack.index(0, row, col)];
}

/// Of a column, in words that are packed along n.
__device__ uint32_t nibble_of(const Weights& w, const Stack& words, int64_t row, int64_t col) {
  const auto j = static_cast<unsigned>(col) % kCodesPerWord;
  const unsigned place = w.packing == WeightPacking::n8 ? j / 2 + 4 * (j % 2) : j;
  return at<uint32_t>(words, row, col / kCodesPerWord) >> 4 * place & 15;
}

/// The codes of the terms from 8 * word on, as k8 packs them.
__device__ uint32_t codes_of(const Weights& w, int64_t word, int64_t col) {
  if (w.packing == WeightPacking::k8) return at<uint32_t>(w.code, word, col);
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kCodesPerWord; ++i) {
    const int64_t term = word * kCodesPerWord + i;
    if (term >= w.k) break;
    if (w.packing == WeightPacking::n8) {
      codes |= nibble_of(w, w.code, term, col) << 4 * i;
    } else {
      const uint32_t byte = at<uint8_t>(w.code, col, word / 4 * kBlockBytes + 2 + word % 2 * 8 + i);
      codes |= (byte >> word / 2 % 2 * 4 & 15) << 4 * i;
    }
  }
  return codes;
}

__device__ uint32_t scale_bits_of(const Weights& w, int64_t group, int64_t col) {
  if (w.packing != WeightPacking::q4_0) return at<uint16_t>(w.scale, group, col);
  return at<uint8_t>(w.code, col, group * kBlockBytes) | at<uint8_t>(w.code, col, group * kBlockBytes + 1)
                                                             << 8;
}

__device__ int zero_of(const Weights& w, int64_t group, int64_t col) {
  if (w.zero.data == nullptr) return 8;
  const uint32_t stored =
      w.zero.dtype == DType::u8 ? at<uint8_t>(w.zero, group, col) : nibble_of(w, w.zero, group, col);
  return static_cast<int>(stored) + w.zero_offset;
}

/// A warp has eight columns of four words each, so that it reads and writes whole sectors.
struct Place {
  int64_t word, col;

  __device__ Place(const Weights& w, int64_t item) {
    const auto [down, across] = divide(item / 4, w.n);
    word = 4 * down + item % 4;
    col = across;
  }

  __host__ __device__ static int64_t count(const Weights& w) { return ceil_div(w.words_down(), 4) * 4 * w.n; }
};

__global__ void __launch_bounds__(kItemThreads)
    dequantize_kernel(const __grid_constant__ Weights w, Matrix target) {
  let_next_kernel_start();
  const bool has_index = w.group_index.data != nullptr;
  const DType scale_dtype = w.packing == WeightPacking::q4_0 ? DType::f16 : target.dtype;
  for (int64_t item = first_item(); item < Place::count(w); item += item_stride()) {
    const auto [word, col] = Place(w, item);
    if (word >= w.words_down()) continue;
    const uint32_t codes = codes_of(w, word, col);
    Floats values;
    float scale = 0;
    int zero = 0;
#pragma unroll
    for (int i = 0; i < kCodesPerWord; ++i) {
      const int64_t term = word * kCodesPerWord + i;
      if (i == 0 || ((has_index || w.group % kCodesPerWord != 0) && term < w.k)) {
        const int64_t group =
            has_index ? at<int32_t>(w.group_index, term, 0) : divide(term, w.group).quotient;
        scale = widen_pair(scale_bits_of(w, group, col), scale_dtype).x;
        zero = zero_of(w, group, col);
      }
      values[i] = static_cast<float>(static_cast<int>(codes >> 4 * i & 15) - zero) * scale;
    }
    reinterpret_cast<Pack<2>*>(target.row(col).start)[word] = narrow<2>(values, target.dtype);
  }
}

__global__ void __launch_bounds__(kItemThreads)
    repack_kernel(const __grid_constant__ Weights w, const __grid_constant__ Weights target) {
  for (int64_t item = first_item(); item < Place::count(w); item += item_stride()) {
    const auto [word, col] = Place(w, item);
    if (word >= w.words_down()) continue;
    static_cast<uint32_t*>(target.code.data)[target.code.index(0, word, col)] = codes_of(w, word, col);
    const auto [group, term] = divide(word * kCodesPerWord, w.group);
    if (term != 0) continue;
    static_cast<uint16_t*>(target.scale.data)[target.scale.index(0, group, col)] =
        scale_bits_of(w, group, col);
    if (target.zero.data != nullptr)
      static_cast<uint8_t*>(target.zero.data)[target.zero.index(0, group, col)] = zero_of(w, group, col);
  }
}

}  // namespace

void dequantize_weights(const Weights& weights, const TensorView& target, const Launch& launch) {
  launch_kernel(dequantize_kernel, grid_of_items(Place::count(weights), launch), launch, weights,
                Matrix::of(target));
}

void repack_weights(const Weights& weights, const Weights& target, const Launch& launch) {
  launch_kernel(repack_kernel, grid_of_items(Place::count(weights), launch), launch, weights, target);
}

}  // namespace karat::kernels
