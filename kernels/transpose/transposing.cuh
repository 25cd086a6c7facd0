// The one kernel behind transpose and cast_transpose.
//
// A block runs an element-wise op (common/elementwise.cuh) over one tile and leaves the cast results in
// shared memory. After a barrier it writes them in both orientations, so that y_t has the very bits of y. An
// op with two results fills two tiles. Each thread keeps to one pack of columns, whose sums the block adds up
// in a fixed order.
#pragma once

#include "common/elementwise.cuh"
#include "common/fetch.cuh"
#include "transpose/tile.cuh"

namespace karat::kernels {

/// Where each of an op's results goes.
struct TransposingOutputs {
  Matrix y[2];  ///< may be absent
  Matrix y_t[2];
  float* partial_sums = nullptr;    ///< [row tiles, cols], if wanted
  bool inputs_are_contiguous = false;  ///< along their rows
  int overlap = 0;  ///< the rows that a tile shares with the one above; launch_transposing sets it
};

template <int kOutBytes, class Op>
class TransposingBlock {
 public:
  using OwnTile = Tile<kOutBytes>;
  using Results = decltype(std::declval<Op>().compute({}, {}));
  static constexpr int kTiles = std::is_same_v<Results, TwoResults> ? 2 : 1;
  static constexpr bool kHasSums = std::is_same_v<Results, Floats>;
  static constexpr bool kCasts = !std::is_same_v<Results, Pack<kOutBytes>>;
  /// With a cast, or single bytes, the further rows cost more than whole sectors gain.
  static constexpr bool kMayOverlap = !kCasts && kOutBytes > 1;
  /// The column sums and then amax reuse the tiles' memory.
  static constexpr size_t kSharedBytes = kTiles * sizeof(OwnTile);
  static_assert(kSharedBytes >= kTileThreads * sizeof(Floats));

  __device__ TransposingBlock(const Op& op, const TransposingOutputs& out, const OutputCast<kOutBytes>& cast)
      : op_(op), out_(out), cast_(cast), cast_state_(kCasts ? cast.start() : State{}) {}

  __device__ __forceinline__ void run(int64_t row_tile, int64_t col_tile) {
    const int overlap = kMayOverlap ? out_.overlap : 0;
    const Spot corner = {row_tile * (OwnTile::kRows - overlap) - overlap, col_tile * OwnTile::kCols};
    const Floats sums = fill_tiles(corner);
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < kTiles; ++t) {
      const OwnTile& tile = shared_memory<OwnTile>()[t];
      if (out_.y[t].data != nullptr) tile.template store<false>(out_.y[t], corner.row, corner.col);
      if (overlap > 0) {
        tile.store_whole_sectors(out_.y_t[t], corner.col, corner.row);
      } else {
        tile.template store<true>(out_.y_t[t], corner.col, corner.row);
      }
    }
    __syncthreads();
    if (kHasSums && out_.partial_sums != nullptr) store_sums(sums, row_tile, corner.col);
  }

  __device__ void finish() const {
    if constexpr (kCasts) cast_.finish(cast_state_, shared_memory<float>());
  }

 private:
  using State = typename OutputCast<kOutBytes>::State;

  static constexpr unsigned kRowsPerPass = kTileThreads / OwnTile::kPacksPerRow;
  /// Up to 96 bytes in flight per thread.
  static constexpr int kUnroll = std::bit_floor(
      std::clamp<size_t>(128 / sizeof(typename Op::Loaded), 1, std::min(4U, OwnTile::kRows / kRowsPerPass)));

  [[nodiscard]] __device__ int64_t rows() const { return out_.y_t[0].cols; }
  [[nodiscard]] __device__ int64_t cols() const { return out_.y_t[0].rows; }

  /// Returns the sums of this thread's results.
  __device__ __forceinline__ Floats fill_tiles(Spot corner) {
    auto* tiles = shared_memory<OwnTile>();
    const unsigned col = threadIdx.x % OwnTile::kPacksPerRow * kPackSize;
    // A row outside the matrix is sent beyond the last column, where loads give zeros.
    const auto spot = [&](unsigned row) {
      const bool exists = corner.row + row < rows() && (!kMayOverlap || corner.row + row >= 0);
      return exists ? Spot{corner.row + row, corner.col + col} : Spot{0, cols()};
    };
    // A gated gradient has no registers to spare for a second way to load.
    const bool is_inside = kTiles == 1 && out_.inputs_are_contiguous && (!kMayOverlap || corner.row >= 0) &&
                          corner.row + OwnTile::kRows <= rows() && corner.col + OwnTile::kCols <= cols();
    // A warp's rows lie kPackSize apart, and so are aligned alike. Lanes that load in different ways would
    // wait for each other's loads. A gated gradient has no registers for that order.
    static_assert(kTileThreads / kWarpSize == kPackSize);
    const unsigned own_row =
        kTiles == 2 ? threadIdx.x / OwnTile::kPacksPerRow
                    : threadIdx.x / kWarpSize + threadIdx.x % kWarpSize / OwnTile::kPacksPerRow * kPackSize;
    Floats sums = {};
#pragma unroll 1
    for (unsigned first = own_row; first < OwnTile::kRows; first += kUnroll * kRowsPerPass) {
      typename Op::Loaded loaded[kUnroll];
      if (is_inside) {
#pragma unroll
        for (int u = 0; u < kUnroll; ++u)
          loaded[u] = op_.load({.row = corner.row + first + int64_t{u} * kRowsPerPass, .col = corner.col + col, .is_inside = true});
      } else {
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) loaded[u] = op_.load(spot(first + u * kRowsPerPass));
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const unsigned row = first + u * kRowsPerPass;
        const Results results = op_.compute(loaded[u], spot(row));
        if constexpr (kTiles == 2) {
          tiles[0].put(row, col, cast_.apply(results.first, cast_state_));
          tiles[1].put(row, col, cast_.apply(results.second, cast_state_));
        } else if constexpr (kHasSums) {
          tiles[0].put(row, col, cast_.apply(results, cast_state_));
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[i] += results[i];
        } else {
          tiles[0].put(row, col, results);
        }
      }
    }
    return sums;
  }

  __device__ void store_sums(const Floats& sums, int64_t row_tile, int64_t first_col) const {
    shared_memory<Pack<4>>()[threadIdx.x] = narrow<4>(sums, DType::f32);
    __syncthreads();
    if (threadIdx.x < OwnTile::kCols && first_col + threadIdx.x < cols()) {
      float sum = 0;
#pragma unroll
      for (unsigned i = 0; i < kRowsPerPass; ++i)
        sum += shared_memory<float>()[i * OwnTile::kCols + threadIdx.x];
      out_.partial_sums[row_tile * cols() + first_col + threadIdx.x] = sum;
    }
    __syncthreads();  // the next tile overwrites the sums
  }

  const Op& op_;
  const TransposingOutputs& out_;
  const OutputCast<kOutBytes>& cast_;
  State cast_state_;
};

/// Tiles are numbered down the columns of a band of this many tile rows. The blocks that run together then
/// touch runs of kilobytes in both orientations.
inline constexpr int64_t kBandTiles = 16;

template <int kOutBytes, class Op>
__global__ void __launch_bounds__(kTileThreads)
    transposing_kernel(const __grid_constant__ Op op, const __grid_constant__ TransposingOutputs out,
                       const __grid_constant__ OutputCast<kOutBytes> cast, int64_t row_tiles,
                       int64_t col_tiles) {
  TransposingBlock<kOutBytes, Op> block(op, out, cast);
  for (int64_t tile = blockIdx.x; tile < row_tiles * col_tiles; tile += gridDim.x) {
    const Quotient band = divide(tile, kBandTiles * col_tiles);
    const int64_t first_row_tile = band.quotient * kBandTiles;
    const Quotient place = divide(band.remainder, std::min(+kBandTiles, row_tiles - first_row_tile));
    block.run(first_row_tile + place.remainder, place.quotient);
  }
  block.finish();
}

template <int kOutBytes, class Op>
void launch_transposing(const Op& op, TransposingOutputs out, const Launch& launch,
                        const Fp8Output& fp8 = {}) {
  const Matrix& y_t = out.y_t[0];
  const bool splits_sectors = y_t.step == 1 && y_t.cols > Tile<kOutBytes>::kRows &&
                              (reinterpret_cast<intptr_t>(y_t.data) | y_t.row_bytes) % 32 != 0;
  if (TransposingBlock<kOutBytes, Op>::kMayOverlap && splits_sectors) out.overlap = Tile<kOutBytes>::kOverlap;
  const int64_t row_tiles = ceil_div(y_t.cols + out.overlap, Tile<kOutBytes>::kRows - out.overlap);
  const int64_t col_tiles = ceil_div(out.y_t[0].rows, Tile<kOutBytes>::kCols);
  const Grid grid = {.blocks = blocks_for(row_tiles * col_tiles, launch),
                     .threads = kTileThreads,
                     .shared_bytes = TransposingBlock<kOutBytes, Op>::kSharedBytes};
  launch_kernel(transposing_kernel<kOutBytes, Op>, grid, launch, op, out,
                OutputCast<kOutBytes>(fp8, out.y_t[0].dtype), row_tiles, col_tiles);
}

}  // namespace karat::kernels
