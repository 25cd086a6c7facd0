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

  __device__ void put(unsigned row, unsigned col, const Pack<kBytes>& pack) {
    packs_[place(row, col)] = pack;
  }

  /// Writes the tile to `out` from (first_line, start) on, as far as `out` reaches. The whole block has to
  /// call it. Each line is cut into packs where its own address is aligned; if that is not at its start, the
  /// first pack wraps around and holds both ends.
  template <bool kTransposed>
  __device__ __forceinline__ void store(const Matrix& out, int64_t first_line, int64_t start) const {
    constexpr int kLength = kTransposed ? kRows : kCols;
    constexpr unsigned kPacks = kLength / kPackSize;
    const auto lines =
        static_cast<unsigned>(std::min<int64_t>(kTransposed ? +kCols : +kRows, out.rows - first_line));
    const auto length = static_cast<int>(std::min<int64_t>(+kLength, out.cols - start));
    const unsigned unshifted = threadIdx.x % kPacks * kPackSize;
    char* target = out.row(first_line + threadIdx.x / kPacks).start + start * out.step * kBytes;
#pragma unroll 1
    for (unsigned i = threadIdx.x / kPacks; i < lines; i += kTileThreads / kPacks) {
      const Line line = {target, out.step, length};
      const int shift = first_pack_start<kBytes>(line);
      const int first = static_cast<int>(unshifted) + shift;
      const Pack<kBytes> pack = shift != 0    ? gather<kTransposed>(i, first)
                                : kTransposed ? gather<true>(i, unshifted)
                                              : packs_[place(i, unshifted)];
      store_pack(line, first, pack);
      if (first < 0) store_pack(line, first + kLength, pack);
      target += kTileThreads / kPacks * out.row_bytes;
    }
  }

 private:
  __device__ static unsigned place(unsigned row, unsigned col) {
    return row * kPacksPerRow + (col / kPackSize ^ row / kPackSize);
  }

  /// Elements `first` onward of a row or column, wrapping around at its end.
  template <bool kTransposed>
  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> gather(unsigned line, unsigned first) const {
    Pack<kBytes> pack = {};
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const unsigned row = kTransposed ? (first + i) % kRows : line;
      const unsigned col = kTransposed ? line : (first + i) % kCols;
      read_element(
          pack, i,
          reinterpret_cast<const char*>(&packs_[place(row, col)]) + size_t{col % kPackSize} * kBytes);
    }
    return pack;
  }

  Pack<kBytes> packs_[kRows * kPacksPerRow];
};

}  // namespace karat::kernels
