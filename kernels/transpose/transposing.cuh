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
  bool inputs_are_aligned = false;  ///< lines_are_aligned holds for the rows of every input
};

/// The tiles of outputs of kOutBytes each.
template <int kOutBytes>
struct TransposingTiles {
  using OwnTile = Tile<kOutBytes>;

  TileAxis down, across;
  int64_t row_tiles, col_tiles;

  TransposingTiles(const TransposingOutputs& out, const Launch& launch)
      : down{OwnTile::kRows, overlap_for(out.y_t)}, across{OwnTile::kCols, overlap_for(out.y)} {
    row_tiles = down.count(out.y_t[0].cols);
    col_tiles = across.count(out.y_t[0].rows);
    // Taller tiles have less of their work done twice, but there have to be enough of them.
    if (down.overlap == 0 || kOutBytes > 2 || row_tiles * col_tiles < int64_t{16} * usable_sms(launch))
      return;
    down.size *= 2;
    row_tiles = down.count(out.y_t[0].cols);
  }

 private:
  /// The order of the column sums follows the tiles. So that it repeats, an address counts only modulo 16.
  static int overlap_for(const Matrix (&outputs)[2]) {
    intptr_t skew = 0;
    for (const Matrix& each : outputs)
      skew |= reinterpret_cast<intptr_t>(each.data) % 16 | each.row_bytes % kSectorBytes;
    return outputs[0].step == 1 && skew != 0 ? OwnTile::kOverlap : 0;
  }
};

template <int kOutBytes, class Op>
class TransposingBlock {
 public:
  using OwnTile = Tile<kOutBytes>;
  using Results = decltype(std::declval<Op>().compute({}, {}));
  static constexpr int kTiles = std::is_same_v<Results, TwoResults> ? 2 : 1;
  static constexpr bool kHasSums = std::is_same_v<Results, Floats>;
  static constexpr bool kCasts = !std::is_same_v<Results, Pack<kOutBytes>>;
  /// The op only reads its `source`.
  static constexpr bool kHasSource = requires(Op op) { op.source; };

  /// The threads' sums follow the tiles, whose memory amax reuses.
  static constexpr size_t shared_bytes(int rows, bool has_sums) {
    return kTiles * OwnTile::bytes(rows) + (has_sums ? kTileThreads * sizeof(Floats) : 0);
  }

  __device__ TransposingBlock(const Op& op, const TransposingOutputs& out, const OutputCast<kOutBytes>& cast)
      : op_(op), out_(out), cast_(cast), cast_state_(kCasts ? cast.start() : State{}) {}

  __device__ __forceinline__ void run(const TileSide& down, const TileSide& across, int64_t row_tile) {
    const Floats sums = fill_tiles(down, across.start);
    const bool has_sums = kHasSums && out_.partial_sums != nullptr;
    char* table = shared_memory<char>() + shared_bytes(down.size, false);
    if (has_sums) reinterpret_cast<Pack<4>*>(table)[threadIdx.x] = narrow<4>(sums, DType::f32);
    __syncthreads();
    if (has_sums) store_sums(reinterpret_cast<const float*>(table), row_tile, across);
#pragma unroll 1
    for (int t = 0; t < kTiles; ++t) {
      const OwnTile tile(t, down.size);
      if (kCasts && out_.y[t].data != nullptr) tile.template store<false>(out_.y[t], down, across);
      tile.template store<true>(out_.y_t[t], across, down);
    }
    __syncthreads();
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

  [[nodiscard]] __device__ bool has_contiguous_source() const {
    if constexpr (kHasSource) return op_.source.step == 1;
    return false;
  }

  /// Returns the sums of this thread's results, in the rows that the tile above does not take.
  __device__ __forceinline__ Floats fill_tiles(const TileSide& down, int64_t first_col) {
    const Spot corner = {down.start, first_col};
    const OwnTile tiles[] = {{0, down.size}, {1, down.size}};
    const auto height = static_cast<unsigned>(down.within(rows()));
    const unsigned col = threadIdx.x % OwnTile::kPacksPerRow * kPackSize;
    // A row outside the matrix is sent beyond the last column, where loads give zeros.
    const auto spot = [&](unsigned row) {
      return row < height ? Spot{corner.row + row, corner.col + col} : Spot{0, cols()};
    };
    // A gated gradient has no registers to spare for a second way to load.
    const bool is_inside =
        kTiles == 1 && height % OwnTile::kRows == 0 && corner.col + OwnTile::kCols <= cols();
    // A warp's rows lie kPackSize apart, and so are aligned alike. Lanes that load in different ways would
    // wait for each other's loads. A gated gradient has no registers for that order.
    static_assert(kTileThreads / kWarpSize == kPackSize);
    const unsigned own_row =
        kTiles == 2 ? threadIdx.x / OwnTile::kPacksPerRow
                    : threadIdx.x / kWarpSize + threadIdx.x % kWarpSize / OwnTile::kPacksPerRow * kPackSize;
    const unsigned first_summed = out_.partial_sums != nullptr ? down.shared() : height;
    Floats sums = {};
#pragma unroll 1
    for (unsigned first = own_row; first < height; first += kUnroll * kRowsPerPass) {
      typename Op::Loaded loaded[kUnroll];
      const auto load_inside = [&](bool is_aligned) {
#pragma unroll
        for (int u = 0; u < kUnroll; ++u)
          loaded[u] =
              op_.load({corner.row + first + int64_t{u} * kRowsPerPass, corner.col + col, is_aligned, true});
      };
      // A plain cast has no registers to spare for a third way.
      if (is_inside && out_.inputs_are_aligned && !(kCasts && kHasSource)) {
        load_inside(true);
      } else if (is_inside && has_contiguous_source()) {
        load_inside(false);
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
          if (row < first_summed) continue;
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[i] += results[i];
        } else {
          tiles[0].put(row, col, results);
        }
      }
    }
    return sums;
  }

  __device__ void store_sums(const float* table, int64_t row_tile, const TileSide& across) const {
    if (const auto col = static_cast<int>(threadIdx.x);
        col >= across.shared() && col < across.within(cols())) {
      float sum = 0;
#pragma unroll
      for (unsigned i = 0; i < kRowsPerPass; ++i) sum += table[i * OwnTile::kCols + threadIdx.x];
      out_.partial_sums[row_tile * cols() + across.start + col] = sum;
    }
  }

  const Op& op_;
  const TransposingOutputs& out_;
  const OutputCast<kOutBytes>& cast_;
  State cast_state_;
};

/// Tiles are numbered down the columns of a band of this many tile rows. The blocks that run together then
/// touch runs of kilobytes in both orientations.
inline constexpr int64_t kBandTiles = 16;

/// On a multiprocessor. Ops that load and write few bytes need the occupancy; the compiler decides for the
/// others.
template <int kOutBytes, class Op>
inline constexpr int kResidentTiles =
    sizeof(typename Op::Loaded) <= sizeof(Fetched<2>) && kOutBytes <= 2 ? 4 : 0;

template <int kOutBytes, class Op>
__global__ void __launch_bounds__(kTileThreads, kResidentTiles<kOutBytes, Op>)
    transposing_kernel(const __grid_constant__ Op op, const __grid_constant__ TransposingOutputs out,
                       const __grid_constant__ OutputCast<kOutBytes> cast,
                       const __grid_constant__ TransposingTiles<kOutBytes> tiles) {
  const int64_t row_tiles = tiles.row_tiles, col_tiles = tiles.col_tiles;
  TransposingBlock<kOutBytes, Op> block(op, out, cast);
  for (int64_t tile = blockIdx.x; tile < row_tiles * col_tiles; tile += gridDim.x) {
    const Quotient band = divide(tile, kBandTiles * col_tiles);
    const int64_t first_row_tile = band.quotient * kBandTiles;
    const Quotient place = divide(band.remainder, std::min(+kBandTiles, row_tiles - first_row_tile));
    const int64_t row_tile = first_row_tile + place.remainder;
    block.run({tiles.down, row_tile}, {tiles.across, place.quotient}, row_tile);
  }
  block.finish();
}

template <int kOutBytes, class Op>
void launch_transposing(const Op& op, const TransposingOutputs& out, const Launch& launch,
                        const Fp8Output& fp8 = {}) {
  const TransposingTiles<kOutBytes> tiles(out, launch);
  const Grid grid = {.blocks = blocks_for(tiles.row_tiles * tiles.col_tiles, launch),
                     .threads = kTileThreads,
                     .shared_bytes = TransposingBlock<kOutBytes, Op>::shared_bytes(
                         tiles.down.size, out.partial_sums != nullptr)};
  launch_kernel(transposing_kernel<kOutBytes, Op>, grid, launch, op, out,
                OutputCast<kOutBytes>(fp8, out.y_t[0].dtype), tiles);
}

}  // namespace karat::kernels
