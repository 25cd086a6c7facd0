// Loads, stores and conversions of eight elements at a time.
//
// Kernels are templates on an element's size only and switch on the dtype at run time, which keeps instances
// few. Loading and converting are separate steps, so that a thread can have several loads in flight.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels {

inline constexpr int kPackSize = 8;

/// The bits of kPackSize elements of kBytes each.
template <int kBytes>
struct alignas(kBytes == 1 ? 8 : 16) Pack {
  uint32_t words[2 * kBytes];
};

struct Floats {
  float values[kPackSize];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// Elements along one axis of a tensor.
struct Line {
  char* start;
  int64_t step;  ///< in elements
  int64_t length;
};

/// The rows of a rank-2 tensor; a rank-1 tensor is one row.
struct Matrix {
  char* data = nullptr;
  int64_t row_bytes = 0;
  int64_t step = 1;
  int64_t rows = 0;
  int64_t cols = 0;
  DType dtype = DType::f32;

  static Matrix of(const TensorView& view) {
    if (!view.present()) return {};
    const int last = view.rank - 1;
    return {.data = static_cast<char*>(view.data),
            .row_bytes = last > 0 ? view.strides[0] * size_of(view.dtype) : 0,
            .step = view.strides[last],
            .rows = last > 0 ? view.shape[0] : 1,
            .cols = view.shape[last],
            .dtype = view.dtype};
  }

  /// All of a dense tensor as one row.
  static Matrix flat(const TensorView& view) {
    return {.data = static_cast<char*>(view.data), .rows = 1, .cols = view.size(), .dtype = view.dtype};
  }

  [[nodiscard]] __device__ Line row(int64_t i) const { return {data + i * row_bytes, step, cols}; }
};

template <int kBytes>
inline constexpr int kPackAlignment = alignof(Pack<kBytes>);

/// Where a line's first pack starts: at or before element 0, so that the packs after it are aligned. An odd
/// width then costs two partial packs per line, not scalar accesses throughout.
template <int kBytes>
__device__ int first_pack_start(const Line& line) {
  return line.step == 1
             ? -static_cast<int>(reinterpret_cast<uintptr_t>(line.start) % kPackAlignment<kBytes> / kBytes)
             : 0;
}

/// Whether every line along `axis` is contiguous and starts at a multiple of 16 bytes.
inline bool lines_are_aligned(const TensorView& view, int axis) {
  auto address_bits = reinterpret_cast<uintptr_t>(view.data);
  for (int other = 0; other < view.rank; ++other) {
    if (other != axis && view.shape[other] > 1) address_bits |= view.strides[other] * size_of(view.dtype);
  }
  return view.strides[axis] == 1 && address_bits % 16 == 0;
}

/// The most packs that a line of `length` elements along `axis` of `view` takes when it starts at
/// first_pack_start.
inline int64_t packs_per_line(const TensorView& view, int axis, int64_t length) {
  const bool is_shifted = view.strides[axis] == 1 && !lines_are_aligned(view, axis) && length > 0;
  return ceil_div(length + (is_shifted ? kPackSize - 1 : 0), kPackSize);
}

/// Bit i says whether element first + i lies in [begin, end).
__device__ inline unsigned bits_within(int64_t first, int64_t begin, int64_t end) {
  if (first >= begin && first + kPackSize <= end) return 0xFF;
  const auto below = [&](int64_t limit) {
    const int64_t count = limit - first;
    return count <= 0 ? 0U : count >= kPackSize ? 0xFFU : (1U << count) - 1;
  };
  return below(end) & ~below(begin);
}

template <int kBytes>
__device__ bool is_whole_and_aligned(const Line& line, int64_t first) {
  return line.step == 1 && first >= 0 && first + kPackSize <= line.length &&
         reinterpret_cast<uintptr_t>(line.start + first * kBytes) % kPackAlignment<kBytes> == 0;
}

/// Sets element i, whose bits have to be zero so far.
template <int kBytes>
__device__ __forceinline__ void read_element(Pack<kBytes>& pack, int i, const char* source) {
  if constexpr (kBytes == 1)
    pack.words[i / 4] |= uint32_t{*reinterpret_cast<const uint8_t*>(source)} << i % 4 * 8;
  if constexpr (kBytes == 2)
    pack.words[i / 2] |= uint32_t{*reinterpret_cast<const uint16_t*>(source)} << i % 2 * 16;
#pragma unroll
  for (int w = 0; w < kBytes / 4; ++w)
    pack.words[i * (kBytes / 4) + w] = reinterpret_cast<const uint32_t*>(source)[w];
}

// The element-by-element paths are real calls: inlined many times over, their address arithmetic would take
// the registers that kernels need for data.

template <int kBytes>
__device__ KARAT_NOINLINE Pack<kBytes> load_elements(const char* source, int64_t step, unsigned inside) {
  Pack<kBytes> pack = {};
#pragma unroll
  for (int i = 0; i < kPackSize; ++i, source += step * kBytes) {
    if ((inside >> i & 1) != 0) read_element(pack, i, source);
  }
  return pack;
}

template <int kBytes>
__device__ KARAT_NOINLINE void store_elements(char* target, int64_t step, unsigned inside,
                                              Pack<kBytes> pack) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i, target += step * kBytes) {
    if ((inside >> i & 1) == 0) continue;
    if constexpr (kBytes == 1) *reinterpret_cast<uint8_t*>(target) = pack.words[i / 4] >> i % 4 * 8;
    if constexpr (kBytes == 2) *reinterpret_cast<uint16_t*>(target) = pack.words[i / 2] >> i % 2 * 16;
#pragma unroll
    for (int w = 0; w < kBytes / 4; ++w)
      reinterpret_cast<uint32_t*>(target)[w] = pack.words[i * (kBytes / 4) + w];
  }
}

/// Elements [first, first + kPackSize) of the line; those outside it read as zero bits.
template <int kBytes>
__device__ __forceinline__ Pack<kBytes> load_pack(const Line& line, int64_t first) {
  if (is_whole_and_aligned<kBytes>(line, first))
    return *reinterpret_cast<const Pack<kBytes>*>(line.start + first * kBytes);
  if (first >= line.length) return {};
  return load_elements<kBytes>(line.start + first * line.step * kBytes, line.step,
                               bits_within(first, 0, line.length));
}

/// Writes the elements that lie inside the line.
template <int kBytes>
__device__ __forceinline__ void store_pack(const Line& line, int64_t first, const Pack<kBytes>& pack) {
  if (is_whole_and_aligned<kBytes>(line, first)) {
    *reinterpret_cast<Pack<kBytes>*>(line.start + first * kBytes) = pack;
  } else if (first < line.length) {
    store_elements(line.start + first * line.step * kBytes, line.step, bits_within(first, 0, line.length),
                   pack);
  }
}

/// A range of pack numbers.
template <class Index>
struct PackRange {
  Index begin = 0;
  Index end = 0;

  /// The packs, counted from element `first`, that lie wholly in elements [from, to); first <= from <= to.
  __device__ static PackRange within(int first, Index from, Index to) {
    return {ceil_div(from - first, kPackSize), (to - first) / kPackSize};
  }
  [[nodiscard]] __device__ bool contains(Index p) const { return p >= begin && p < end; }
};

/// A line cut into packs from element `first`. It decides once which packs are whole and aligned, so a loop
/// over many of them costs a third of what load_pack and store_pack do.
template <int kBytes, class Index = int>
class PackedLine {
 public:
  PackedLine() = default;
  __device__ PackedLine(const Line& line, int first) : line_(line), first_(first) {
    if (line.step == 1 && reinterpret_cast<uintptr_t>(address(0)) % kPackAlignment<kBytes> == 0) {
      vectors_ = PackRange<Index>::within(first, 0, static_cast<Index>(line.length));
    }
  }

  [[nodiscard]] __device__ const Line& line() const { return line_; }
  /// Of pack p's first element.
  [[nodiscard]] __device__ Index start(Index p) const { return first_ + p * kPackSize; }
  [[nodiscard]] __device__ bool is_vector(Index p) const { return vectors_.contains(p); }
  [[nodiscard]] __device__ Pack<kBytes>* address(Index p) const {
    return reinterpret_cast<Pack<kBytes>*>(line_.start + int64_t{first_} * kBytes) + p;
  }

  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> load(Index p) const {
    return is_vector(p) ? *address(p) : load_pack<kBytes>(line_, start(p));
  }
  __device__ __forceinline__ void store(Index p, const Pack<kBytes>& pack) const {
    if (!is_vector(p)) return store_pack(line_, start(p), pack);
    *address(p) = pack;
  }

 private:
  Line line_{};
  int first_ = 0;
  PackRange<Index> vectors_;
};

}  // namespace karat::kernels
