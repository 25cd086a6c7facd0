// Loads and stores of packs for a kernel that finds out once, for many packs, whether they are whole and
// aligned.
#pragma once

#include "common/pack.cuh"

namespace karat::kernels {

/// Whether every line along the last axis is made of whole, aligned packs. An absent tensor has no other.
inline bool has_whole_packs(const TensorView& view) {
  return !view.present() ||
         (lines_are_aligned(view, view.rank - 1) && view.shape[view.rank - 1] % kPackSize == 0);
}

template <int kBytes>
__device__ __forceinline__ Pack<kBytes>& whole_pack(char* line, int64_t first) {
  return *reinterpret_cast<Pack<kBytes>*>(line + first * kBytes);
}

template <int kBytes>
__device__ __forceinline__ Pack<kBytes> load_pack(const Line& line, int64_t first, bool is_whole) {
  if (is_whole) return whole_pack<kBytes>(line.start, first);
  return load_pack<kBytes>(line, first);
}

template <int kBytes>
__device__ __forceinline__ void store_pack(const Line& line, int64_t first, const Pack<kBytes>& pack,
                                           bool is_whole) {
  if (!is_whole) return store_pack(line, first, pack);
  whole_pack<kBytes>(line.start, first) = pack;
}

}  // namespace karat::kernels
