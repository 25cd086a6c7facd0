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

  __device__ TileSide(const TileAxis& axis, int64_t index) : TileAxis(axis), start(index * (size - overlap)) {}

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

  /// With a spare pack at each end, into which shifted reads reach.
  static constexpr size_t bytes(int rows) { return ceil_div(place(rows, 0) * size_t{kBytes}, 16) * 16; }

  __device__ Tile(int index, int rows) : data_(shared_memory<char>() + static_cast<unsigned>(index * bytes(rows))) {}

  __device__ void put(unsigned row, unsigned col, const Pack<kBytes>& pack) const {
    *reinterpret_cast<Pack<kBytes>*>(element(row, col)) = pack;
  }

  /// Writes the tile's share of `out`, whose rows are the tile's columns if kTransposed.
  template <bool kTransposed>
  __device__ __forceinline__ void store(const Matrix& out, const TileSide& across, const TileSide& along) const {
    const Matrix part = {.data = out.row(across.start).start + along.start * out.step * kBytes,
                         .row_bytes = out.row_bytes,
                         .step = out.step,
                         .rows = across.within(out.rows),
                         .cols = along.within(out.cols)};
    const unsigned thread = unhoisted(threadIdx.x);
    if (out.step == 1 && (along.overlap | across.overlap) == 0 && part.rows == across.size && part.cols == along.size)
      return store_plain<kTransposed>(part, thread);
#pragma unroll 1
    for (unsigned line = thread / kLanes<kTransposed>; line < kSectorBytes; line += kLinesPerPass<kTransposed>) {
      const unsigned first_line = static_cast<int>(line) < across.shared() ? line + kSectorBytes : line;
      const auto address = reinterpret_cast<uintptr_t>(part.row(first_line).start);
      const int shift = along.overlap > 0 ? static_cast<int>(address % kSectorBytes / kBytes) : 0;
      const int begin = std::max(along.shared() - shift, 0);
#pragma unroll 1
      for (int at = thread % kLanes<kTransposed> * kPackSize; at < along.size; at += kLength<kTransposed>)
        store_alike<kTransposed>(part, first_line, at - shift, begin);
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
  static constexpr unsigned place(unsigned row, unsigned col) {
    return row * kCols + (row / kPackSize + 1) * kPackSize + col;
  }
  [[nodiscard]] __device__ char* element(unsigned row, unsigned col) const { return data_ + place(row, col) * kBytes; }

  /// For a `part` of kRows x kCols, with aligned lines.
  template <bool kTransposed>
  __device__ __forceinline__ void store_plain(const Matrix& part, unsigned thread) const {
    const unsigned first = thread % kLanes<kTransposed> * kPackSize;
    const unsigned line = thread / kLanes<kTransposed>;
    char* target = part.row(line).start + size_t{first} * kBytes;
    const char* source = kTransposed ? element(first, line) : element(line, first);
    constexpr unsigned kStep = kTransposed ? kLinesPerPass<true> : place(kLinesPerPass<false>, 0) - place(0, 0);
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

  /// Writes the pack at `first` of every 32nd line from `line` on, as far as it lies after `begin`. Those lines
  /// are aligned alike.
  template <bool kTransposed>
  __device__ __forceinline__ void store_alike(const Matrix& part, unsigned line, int first, int begin) const {
    const auto end = static_cast<int>(part.cols);
    if (first + kPackSize <= begin || first >= end) return;
    unsigned offsets[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      offsets[i] = (kTransposed ? place(std::max(first + i, 0), line) : place(line, 0) + first) * kBytes;
    const char* source = data_;
    char* target = part.row(line).start + first * part.step * kBytes;
    const bool is_whole = part.step == 1 && first >= begin && first + kPackSize <= end;
    const auto store_next = [&](const auto& store) {
      Pack<kBytes> pack = {};
      if constexpr (kTransposed) {
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) read_element(pack, i, source + offsets[i]);
      } else {
        pack = read_shifted<Pack<kBytes>>(source, offsets[0]);
      }
      store(pack);
      source += size_t{kTransposed ? kSectorBytes : place(kSectorBytes, 0) - place(0, 0)} * kBytes;
      target += kSectorBytes * part.row_bytes;
    };
    const auto lines = static_cast<unsigned>(part.rows);
    if (is_whole) {
#pragma unroll
      for (unsigned pass = 0; pass < (kTransposed ? kCols : 2 * kRows); pass += kSectorBytes) {
        if (line + pass >= lines) break;
        store_next([&](const Pack<kBytes>& pack) { *reinterpret_cast<Pack<kBytes>*>(target) = pack; });
      }
    } else {
      const unsigned inside = bits_within(first, begin, end);
#pragma unroll 1
      for (; line < lines; line += kSectorBytes)
        store_next([&](const Pack<kBytes>& pack) { store_elements(target, part.step, inside, pack); });
    }
  }

  char* data_;
};

}  // namespace karat::kernels
