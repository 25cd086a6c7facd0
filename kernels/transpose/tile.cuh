// A tile of results in shared memory, from which a block writes rows or columns.
#pragma once

#include "common/pack.cuh"

namespace karat::kernels {

inline constexpr int kTileThreads = 256;

/// Its rows and its columns are at least 128 bytes long. The packs of a row are permuted by the row's number,
/// so that the lanes that walk down a column meet different banks.
template <int kBytes>
class Tile {
 public:
  static constexpr int kRows = kBytes == 1 ? 128 : 64;
  static constexpr int kCols = kBytes <= 2 ? 128 : 64;
  static constexpr unsigned kPacksPerRow = kCols / kPackSize;

  /// A sector of 32 bytes that two tiles each write a part of takes several times as long as a whole one. So
  /// along lines that do not start on a sector, neighbouring tiles overlap by this much, and part where a
  /// sector ends.
  static constexpr int kOverlap = std::max(32 / kBytes, kPackSize);

  static int overlap_along(const Matrix& out) {
    const auto address_bits = reinterpret_cast<intptr_t>(out.data) | (out.rows > 1 ? out.row_bytes : 0);
    return out.step == 1 && address_bits % 32 != 0 ? kOverlap : 0;
  }

  /// Where the tile lies along one axis of a matrix. Its first `overlap` elements are in the tile before it
  /// too.
  struct Span {
    int64_t start;
    int overlap;
  };

  __device__ void put(unsigned row, unsigned col, const Pack<kBytes>& pack) {
    packs_[place(row, col)] = pack;
  }

  /// Writes the tile's share of `out`, as far as `out` reaches.
  template <bool kTransposed>
  __device__ __forceinline__ void store(const Matrix& out, Span lines, Span along) const {
    constexpr unsigned kLines = kTransposed ? kCols : kRows;
    constexpr int kLength = kTransposed ? kRows : kCols;
    constexpr unsigned kPacks = kLength / kPackSize, kLinesPerPass = kTileThreads / kPacks;
    const auto end = static_cast<unsigned>(std::min<int64_t>(+kLines, out.rows - lines.start));
    const unsigned own = threadIdx.x % kPacks * kPackSize;
    char* target =
        out.row(lines.start + threadIdx.x / kPacks).start + (along.start + own) * out.step * kBytes;
    if (along.overlap == 0 && out.step == 1 && along.start + kLength <= out.cols) {
#pragma unroll 4
      for (unsigned pass = 0; pass < kLines / kLinesPerPass;
           ++pass, target += kLinesPerPass * out.row_bytes) {
        const unsigned line = pass * kLinesPerPass + threadIdx.x / kPacks;
        const Pack<kBytes> pack = pack_at<kTransposed>(line, own);
        if (line >= static_cast<unsigned>(lines.overlap) && line < end)
          *reinterpret_cast<Pack<kBytes>*>(target) = pack;
      }
      return;
    }
    if (own < static_cast<unsigned>(along.overlap)) return;
    // In the tile's own positions, which fit 32 bits.
    const auto first_inside = static_cast<int>(std::max<int64_t>(-along.start, 0));
    const auto end_inside = static_cast<int>(std::min<int64_t>(+kLength, out.cols - along.start));
#pragma unroll 1
    for (unsigned line = threadIdx.x / kPacks; line < end;
         line += kLinesPerPass, target += kLinesPerPass * out.row_bytes) {
      if (line < static_cast<unsigned>(lines.overlap)) continue;
      const auto skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(target) - own * kBytes) % 32;
      const unsigned back = along.overlap > 0 ? skew : 0;
      const auto first = static_cast<int>(own - back / kBytes);
      const Pack<kBytes> pack = shifted_pack_at<kTransposed>(line, first);
      if (out.step == 1 && first >= first_inside && first + kPackSize <= end_inside) {
        *reinterpret_cast<Pack<kBytes>*>(target - back) = pack;
      } else {
        store_elements(target - back, out.step, bits_within(first, first_inside, end_inside), pack);
      }
    }
  }

 private:
  __device__ static unsigned place(unsigned row, unsigned col) {
    return row * kPacksPerRow + (col / kPackSize ^ row / kPackSize);
  }

  /// Element `at` of a row or column.
  template <bool kTransposed>
  [[nodiscard]] __device__ __forceinline__ const char* element(unsigned line, unsigned at) const {
    const unsigned row = kTransposed ? at : line;
    const unsigned col = kTransposed ? line : at;
    return reinterpret_cast<const char*>(&packs_[place(row, col)]) + size_t{col % kPackSize} * kBytes;
  }

  template <bool kTransposed>
  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> pack_at(unsigned line, unsigned first) const {
    if constexpr (!kTransposed) return packs_[place(line, first)];
    Pack<kBytes> pack = {};
    const char* source = element<true>(line, first);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i, source += ptrdiff_t{kCols} * kBytes) read_element(pack, i, source);
    return pack;
  }

  /// The same from any element on, which may take two packs of a row or two groups of rows.
  template <bool kTransposed>
  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> shifted_pack_at(unsigned line, unsigned first) const {
    constexpr int kPitch = (kTransposed ? kCols : 1) * kBytes;
    const char* early = element<kTransposed>(line, first);
    const char* late = element<kTransposed>(line, first + kPackSize - 1) - (kPackSize - 1) * kPitch;
    Pack<kBytes> pack = {};
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      read_element(pack, i,
                   (static_cast<int>(first % kPackSize) + i < kPackSize ? early : late) + i * kPitch);
    return pack;
  }

  Pack<kBytes> packs_[kRows * kPacksPerRow];
};

}  // namespace karat::kernels
