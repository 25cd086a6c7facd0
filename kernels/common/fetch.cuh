// Loads of packs that stay in flight even where the address is misaligned.
//
// load_pack waits for a misaligned pack before it returns, which leaves one load in flight per thread. Here
// such a pack is read in words, and put in order only when it is used.
#pragma once

#include "common/elementwise.cuh"

namespace karat::kernels {

template <int kBytes>
class Fetched {
 public:
  Fetched() = default;

  /// Elements outside the row read as zero bits.
  __device__ __forceinline__ Fetched(const Matrix& matrix, Spot spot) {
    if constexpr (kBytes == 2) words_[kWords] = kInOrder;
    if constexpr (kBytes == 1) words_[kWords] = words_[kWords + 1] = 0;
    const Line line = matrix.row(spot.row);
    const int64_t first = spot.col;
    const char* source = line.start + first * kBytes;
    const bool is_whole =
        spot.is_inside || (line.step == 1 && first >= 0 && first + kPackSize <= line.length);
    const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(source));
    if (spot.is_whole || (is_whole && address % kPackAlignment<kBytes> == 0)) {
      keep(*reinterpret_cast<const Pack<kBytes>*>(source));
    } else if (is_whole && address % 4 == 0) {
      read_words<kWords>(source);
    } else if (is_whole && kBytes == 2) {
      read_between_words(source);
    } else if (is_whole && kBytes == 1 && first >= 4 && first + kPackSize + 4 <= line.length) {
      read_covering_words(source, address % 4);
    } else if (first >= line.length) {
      keep({});
    } else {
      keep(load_elements<kBytes>(line.start + first * line.step * kBytes, line.step,
                                 bits_within(first, 0, line.length)));
    }
  }

  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> pack() const {
    Pack<kBytes> pack;
#pragma unroll
    for (int w = 0; w < kWords; ++w) pack.words[w] = words_[w];
    if constexpr (kBytes == 1) {
#pragma unroll
      for (int w = 0; w < kWords; ++w)
        pack.words[w] = __funnelshift_r(words_[w], words_[w + 1], words_[kWords + 1]);
    }
    if constexpr (kBytes == 2) {
      if (words_[kWords] == kInOrder) return pack;
#pragma unroll
      for (int w = 0; w < kWords; ++w)
        pack.words[w] = words_[w] << 16 | (w == 0 ? words_[kWords] : words_[w - 1] >> 16);
    }
    return pack;
  }

 private:
  static constexpr int kWords = 2 * kBytes;
  static constexpr uint32_t kInOrder = 0xFFFFFFFF;

  __device__ __forceinline__ void keep(const Pack<kBytes> pack) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) words_[w] = pack.words[w];
  }

  template <int kCount>
  __device__ __forceinline__ void read_words(const char* source) {
#pragma unroll
    for (int w = 0; w < kCount; ++w) words_[w] = reinterpret_cast<const uint32_t*>(source)[w];
  }

  /// 16-bit elements that start in the middle of a word: elements 1 to 7 go first, and element 0 last.
  __device__ __forceinline__ void read_between_words(const char* source) {
    if constexpr (kBytes == 2) {
      const auto* elements = reinterpret_cast<const uint16_t*>(source);
      read_words<kWords - 1>(source + 2);
      words_[kWords - 1] = elements[kPackSize - 1];
      words_[kWords] = elements[0];
    }
  }

  /// Bytes that start `skew` into a word, all of which lies in the row. The shift goes last.
  __device__ __forceinline__ void read_covering_words(const char* source, unsigned skew) {
    if constexpr (kBytes == 1) {
      read_words<kWords + 1>(source - skew);
      words_[kWords + 1] = 8 * skew;
    }
  }

  uint32_t words_[kWords + (kBytes == 1 ? 2 : kBytes == 2 ? 1 : 0)];
};

}  // namespace karat::kernels
