// What the decode kernels share: strided tensors, and how many blocks to give a sequence.
#pragma once

#include "common/convert.cuh"

namespace karat::kernels::decode {

/// A tensor of up to four axes. An absent one has no data.
struct Operand {
  char* data = nullptr;
  int64_t stride_bytes[4] = {};
  DType dtype = DType::f32;

  /// The view's axes become those from `first_axis` on. Any other index is ignored.
  static Operand of(const TensorView& view, int first_axis = 0) {
    Operand operand = {.data = static_cast<char*>(view.data), .dtype = view.dtype};
    for (int axis = 0; axis < view.rank; ++axis)
      operand.stride_bytes[first_axis + axis] = view.strides[axis] * size_of(view.dtype);
    return operand;
  }

  template <class T = char>
  [[nodiscard]] __device__ __forceinline__ T* at(int64_t i, int64_t j = 0, int64_t k = 0,
                                                 int64_t l = 0) const {
    return reinterpret_cast<T*>(data + i * stride_bytes[0] + j * stride_bytes[1] + k * stride_bytes[2] +
                                l * stride_bytes[3]);
  }
};

/// Into how many parts to cut each of `sequences` runs of up to `longest` tokens, when `resident` blocks run
/// at once. More waves of blocks shorten the tail that uneven lengths leave, but each block has to start.
inline int64_t parts_per_sequence(int64_t sequences, int64_t longest, int64_t resident) {
  constexpr int64_t kStartTokens = 384;  // about what an H100 streams while a block starts and ends
  constexpr int64_t kShortest = 256;
  constexpr double kTailWaves = 0.25;
  const auto time = [&](int64_t parts) {
    const int64_t tokens = longest / parts + kStartTokens;
    return (static_cast<double>(ceil_div(sequences * parts, resident)) + kTailWaves) *
           static_cast<double>(tokens);
  };
  int64_t best = 1;
  for (int64_t waves = 1; waves <= 8; ++waves) {
    const int64_t parts = std::max<int64_t>(std::min(waves * resident / sequences, longest / kShortest), 1);
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

}  // namespace karat::kernels::decode
