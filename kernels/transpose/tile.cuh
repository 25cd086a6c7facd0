// A tile of results in shared memory, from which a block writes rows or columns.
#pragma once

#include "common/byte_run.cuh"
#include "common/unhoisted.cuh"

namespace karat::kernels {

inline constexpr int kTileThreads = 256;
/// A sector that two tiles each write a part of takes several times as long as a whole one.
inline constexpr int kSectorBytes = 32;

/// How the tiles cut one axis. Where its lines do not start on a sector, neighbours overlap by one, and part
/// wherever a sector of the line ends.
struct TileAxis {
  int size;
  int overlap;

  [[nodiscard]] int64_t count(int64_t length) const { return ceil_div(length, size - overlap); }
};

/// Where a tile lies along an axis.
struct TileSide : TileAxis {
  int64_t start;

  __device__ TileSide(const TileAxis& axis, int64_t index)
      : TileAxis(axis), start(index * (size - overlap)) {}

  /// The lines that the tile before it takes.
  [[nodiscard]] __device__ int shared() const { return start == 0 ? 0 : overlap; }
  /// What lies inside a matrix of that length.
  [[nodiscard]] __device__ int within(int64_t length) const {
    return static_cast<int>(std::min<int64_t>(size, length - start));
  }
};

/// Its rows and its columns are at least 128 bytes long. A spare pack follows every 8 rows, so that the lanes
/// that walk down a column meet different banks.
template <int kBytes>
class Tile {
 public:
  /// A tile may have a multiple of these rows.
  static constexpr int kRows = kBytes == 1 ? 128 : 64;
  static constexpr int kCols = kBytes <= 2 ? 128 : 64;
  static constexpr unsigned kPacksPerRow = kCols / kPackSize;
  static constexpr int kOverlap = std::max(kSectorBytes / kBytes, kPackSize);

  /// With spare rows before it and a spare pack after it, into which shifted reads reach.
  static constexpr size_t bytes(int rows) {
    return ceil_div(static_cast<size_t>(place(rows, 0) + kPackSize) * kBytes, 16) * 16;
  }

  __device__ Tile(int index, int rows)
      : data_(shared_memory<char>() + static_cast<unsigned>(index * bytes(rows))) {}

  __device__ void put(unsigned row, unsigned col, const Pack<kBytes>& pack) const {
    *reinterpret_cast<Pack<kBytes>*>(element(row, col)) = pack;
  }

  /// Writes the tile's share of `out`, whose rows are the tile's columns if kTransposed.
  template <bool kTransposed>
  __device__ __forceinline__ void store(const Matrix& out, const TileSide& across,
                                        const TileSide& along) const {
    const Matrix part = {.data = out.row(across.start).start + along.start * out.step * kBytes,
                         .row_bytes = out.row_bytes,
                         .step = out.step,
                         .rows = across.within(out.rows),
                         .cols = along.within(out.cols)};
    const unsigned thread = unhoisted(threadIdx.x);
    if (out.step == 1 && (along.overlap | across.overlap) == 0 && part.rows == across.size &&
        part.cols == along.size)
      return store_plain<kTransposed>(part, thread);
    // The columns of a warp lie in different words, and so in different banks however each is shifted.
    constexpr unsigned kPerWarp = kWarpSize / kLanes<kTransposed>,
                       kPerWord = kTransposed ? ceil_div(4, kBytes) : 1;
    const unsigned group = thread / kLanes<kTransposed>, in_words = group % (kPerWarp * kPerWord);
#pragma unroll 1
    for (unsigned line = group - in_words + in_words % kPerWarp * kPerWord + in_words / kPerWarp;
         line < kSectorBytes; line += kLinesPerPass<kTransposed>) {
      const unsigned first_line = static_cast<int>(line) < across.shared() ? line + kSectorBytes : line;
      const auto address = reinterpret_cast<uintptr_t>(part.row(first_line).start);
      const int shift = along.overlap > 0 ? static_cast<int>(address % kSectorBytes / kBytes) : 0;
      const int first = static_cast<int>(thread % kLanes<kTransposed> * kPackSize) - shift;
      store_alike<kTransposed>(part, first_line, first, std::max(along.shared() - shift, 0),
                               along.size - shift);
    }
  }

 private:
  template <bool kTransposed>
  static constexpr int kLength = kTransposed ? kRows : kCols;
  template <bool kTransposed>
  static constexpr unsigned kLanes = kLength<kTransposed> / kPackSize;
  template <bool kTransposed>
  static constexpr unsigned kLinesPerPass = kTileThreads / kLanes<kTransposed>;

  /// In elements.
  static constexpr int place(int row, int col) {
    return (row + kPackSize) * kCols + ((row + kPackSize) >> 3) * kPackSize + col;
  }
  [[nodiscard]] __device__ char* element(unsigned row, unsigned col) const {
    return data_ + static_cast<ptrdiff_t>(place(static_cast<int>(row), static_cast<int>(col)) * kBytes);
  }

  /// For a `part` of kRows x kCols, with aligned lines.
  template <bool kTransposed>
  __device__ __forceinline__ void store_plain(const Matrix& part, unsigned thread) const {
    const unsigned first = thread % kLanes<kTransposed> * kPackSize;
    const unsigned line = thread / kLanes<kTransposed>;
    char* target = part.row(line).start + size_t{first} * kBytes;
    const char* source = kTransposed ? element(first, line) : element(line, first);
    constexpr unsigned kStep =
        kTransposed ? kLinesPerPass<true> : place(kLinesPerPass<false>, 0) - place(0, 0);
#pragma unroll 4
    for (unsigned pass = 0; pass < kLength<!kTransposed> / kLinesPerPass<kTransposed>; ++pass) {
      Pack<kBytes> pack = {};
      if constexpr (kTransposed) {
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) read_element(pack, i, source + ptrdiff_t{i} * kCols * kBytes);
      } else {
        pack = *reinterpret_cast<const Pack<kBytes>*>(source);
      }
      *reinterpret_cast<Pack<kBytes>*>(target) = pack;
      source += size_t{kStep} * kBytes;
      target += kLinesPerPass<kTransposed> * part.row_bytes;
    }
  }

  /// Writes elements [begin, end) of every 32nd line from `line` on, which are aligned alike. This thread
  /// takes the pack at `first`, and in a tall tile the one kRows below it.
  template <bool kTransposed>
  __device__ __forceinline__ void store_alike(const Matrix& part, unsigned line, int first, int begin,
                                              int end) const {
    constexpr int kLineStep = (kTransposed ? kSectorBytes : place(kSectorBytes, 0) - place(0, 0)) * kBytes;
    end = std::min(end, static_cast<int>(part.cols));
    const auto lines = static_cast<unsigned>(part.rows);
    const int in_group = first & (kPackSize - 1);
    int offset =
        (kTransposed ? place(first, static_cast<int>(line)) : place(static_cast<int>(line), first)) * kBytes;
    const auto read = [&](int further) {
      if constexpr (!kTransposed) return read_shifted<Pack<kBytes>>(data_ + further, offset);
      Pack<kBytes> pack = {};
#pragma unroll
      for (int i = 0; i < kPackSize; ++i)
        read_element(
            pack, i,
            data_ + (offset + ((in_group + i) & kPackSize) * kBytes) + (further + i * kCols * kBytes));
      return pack;
    };
    char* corner = part.row(line).start;
    const int64_t pitch = kSectorBytes * part.row_bytes;
#pragma unroll 1
    for (; first < end; first += kLength<kTransposed>, offset += (place(kRows, 0) - place(0, 0)) * kBytes) {
      if (part.step == 1 && first >= begin && first + kPackSize <= end) {
        char* target = corner + ptrdiff_t{first} * kBytes;
#pragma unroll
        for (int pass = 0; pass < (kTransposed ? kCols : 2 * kRows) / kSectorBytes; ++pass, target += pitch) {
          if (line + pass * kSectorBytes >= lines) break;
          *reinterpret_cast<Pack<kBytes>*>(target) = read(pass * kLineStep);
        }
      } else if (first + kPackSize > begin) {
        char* target = corner + first * part.step * kBytes;
#pragma unroll 1
        for (int pass = 0; line + pass * kSectorBytes < lines; ++pass, target += pitch)
          store_elements(target, part.step, bits_within(first, begin, end), read(pass * kLineStep));
      }
      if (!kTransposed) break;
    }
  }

  char* data_;
};

}  // namespace karat::kernels
