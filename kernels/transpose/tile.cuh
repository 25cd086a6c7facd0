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
  /// call it.
  template <bool kTransposed>
  __device__ __forceinline__ void store(const Matrix& out, int64_t first_line, int64_t start) const {
    constexpr int kLines = kTransposed ? kCols : kRows;
    constexpr int kLength = kTransposed ? kRows : kCols;
    const Matrix part = {.data = out.row(first_line).start + start * out.step * kBytes,
                         .row_bytes = out.row_bytes,
                         .step = out.step,
                         .rows = std::min<int64_t>(+kLines, out.rows - first_line),
                         .cols = std::min<int64_t>(+kLength, out.cols - start)};
    const auto address_bits = reinterpret_cast<intptr_t>(part.data) | part.row_bytes;
    if (out.step == 1 && address_bits % kPackAlignment<kBytes> == 0 && part.rows == kLines &&
        part.cols == kLength) {
      return store_packs<kTransposed, true>(part);
    }
    if (out.step == 1) store_packs<kTransposed, false>(part);
    store_ends<kTransposed>(part);
  }

  /// A sector of 32 bytes that two tiles each write a part of takes several times as long as a whole one.
  /// Tiles whose first kOverlap rows are also in the tile above can part where a sector ends.
  static constexpr int kOverlap = std::max(32 / kBytes, kPackSize);

  /// store<true> for such a tile, and an `out` with contiguous lines. `start` may be negative.
  __device__ __forceinline__ void store_whole_sectors(const Matrix& out, int64_t first_line,
                                                      int64_t start) const {
    constexpr unsigned kPacks = kRows / kPackSize, kLinesPerPass = kTileThreads / kPacks;
    const unsigned own = threadIdx.x % kPacks * kPackSize;
    if (own < kOverlap) return;
    const auto lines = static_cast<unsigned>(std::min<int64_t>(+kCols, out.rows - first_line));
    const auto first_inside = static_cast<int>(std::max<int64_t>(-start, 0));
    const auto end_inside = static_cast<int>(std::min<int64_t>(+kRows, out.cols - start));
    char* corner = out.row(first_line + threadIdx.x / kPacks).start + start * kBytes;
#pragma unroll 1
    for (unsigned line = threadIdx.x / kPacks; line < lines;
         line += kLinesPerPass, corner += kLinesPerPass * out.row_bytes) {
      const auto first = static_cast<int>(own - reinterpret_cast<uintptr_t>(corner) % 32 / kBytes);
      const Pack<kBytes> pack = column_pack_at(line, first);
      char* target = corner + ptrdiff_t{first} * kBytes;
      if (first >= first_inside && first + kPackSize <= end_inside) {
        *reinterpret_cast<Pack<kBytes>*>(target) = pack;
      } else {
        store_elements(target, 1, bits_within(first, first_inside, end_inside), pack);
      }
    }
  }

 private:
  using Element =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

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

  /// From any row on. The permutation changes where the pack enters the next group of kPackSize rows.
  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> column_pack_at(unsigned col, int first) const {
    constexpr ptrdiff_t kPitch = ptrdiff_t{kCols} * kBytes;
    const char* early = element<true>(col, first);
    const char* late = element<true>(col, first + kPackSize - 1) - (kPackSize - 1) * kPitch;
    Pack<kBytes> pack = {};
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      read_element(pack, i, ((first & (kPackSize - 1)) + i < kPackSize ? early : late) + i * kPitch);
    return pack;
  }

  /// Writes the packs that lie wholly in a line when it is cut where its own address is aligned. kPlain says
  /// that `part` is as large as the tile, and that each line starts aligned.
  template <bool kTransposed, bool kPlain>
  __device__ __forceinline__ void store_packs(const Matrix& part) const {
    constexpr unsigned kPacks = (kTransposed ? kRows : kCols) / kPackSize;
    constexpr unsigned kLinesPerPass = kTileThreads / kPacks;
    const unsigned unshifted = threadIdx.x % kPacks * kPackSize;
    // A thread's lines are a multiple of 16 apart, and so are aligned alike.
    const int shift = kPlain ? 0 : first_pack_start<kBytes>(part.row(threadIdx.x / kPacks));
    const int first = static_cast<int>(unshifted) + shift;
    const bool is_inside = first >= 0 && first + kPackSize <= static_cast<int>(part.cols);
    const auto lines = is_inside ? static_cast<unsigned>(part.rows) : 0;
    char* target = part.row(threadIdx.x / kPacks).start + ptrdiff_t{first} * kBytes;
#pragma unroll 4
    for (unsigned pass = 0; pass < (kTransposed ? kCols : kRows) / kLinesPerPass; ++pass) {
      const unsigned line = pass * kLinesPerPass + threadIdx.x / kPacks;
      Pack<kBytes> pack = pack_at<kTransposed>(line, unshifted);
      if constexpr (!kPlain) pack = reach_back(pack, -shift);
      if (kPlain || line < lines) *reinterpret_cast<Pack<kBytes>*>(target) = pack;
      target += kLinesPerPass * part.row_bytes;
    }
  }

  /// Writes the elements that store_packs leaves, with kPackSize threads to a line.
  template <bool kTransposed>
  __device__ __forceinline__ void store_ends(const Matrix& part) const {
    constexpr unsigned kLinesPerPass = kTileThreads / kPackSize;
    const auto length = static_cast<int>(part.cols);
    const Line first_line = part.row(threadIdx.x / kPackSize);
    const int head =
        part.step == 1 ? std::min(first_pack_start<kBytes>(first_line) & (kPackSize - 1), length) : length;
    const int packed = (length - head) & -kPackSize;
#pragma unroll 1
    for (auto end = static_cast<int>(threadIdx.x % kPackSize); end < length - packed; end += kPackSize) {
      const int at = end < head ? end : end + packed;
      char* target = first_line.start + at * part.step * kBytes;
#pragma unroll
      for (unsigned pass = 0; pass < (kTransposed ? kCols : kRows) / kLinesPerPass; ++pass) {
        const unsigned line = pass * kLinesPerPass + threadIdx.x / kPackSize;
        const auto bits = *reinterpret_cast<const Element*>(element<kTransposed>(line, at));
        if (line < static_cast<unsigned>(part.rows)) *reinterpret_cast<Element*>(target) = bits;
        target += kLinesPerPass * part.row_bytes;
      }
    }
  }

  /// The pack that starts `count` elements earlier, in the pack of the lane below. The whole warp has to call
  /// it.
  __device__ __forceinline__ static Pack<kBytes> reach_back(Pack<kBytes> pack, unsigned count) {
    constexpr int kWords = 2 * kBytes;
    constexpr int kBorrowed = kPackAlignment<kBytes> / 4;
    uint32_t words[kBorrowed + kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[kBorrowed + w] = pack.words[w];
#pragma unroll
    for (int w = 0; w < kBorrowed; ++w) words[w] = __shfl_up_sync(kWholeWarp, words[kWords + w], 1);
    const unsigned bytes = count * kBytes;
#pragma unroll
    for (int step = 1; step <= kBorrowed / 2; ++step) {
#pragma unroll
      for (int w = kBorrowed + kWords - 1; w > 0; --w) {
        const uint32_t earlier = words[std::max(w - step, 0)];
        if ((bytes / 4 & step) != 0) words[w] = earlier;
      }
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      pack.words[w] = __funnelshift_l(words[kBorrowed + w - 1], words[kBorrowed + w], bytes % 4 * 8);
    return pack;
  }

  Pack<kBytes> packs_[kRows * kPacksPerRow];
};

}  // namespace karat::kernels
