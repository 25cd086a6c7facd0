// tile and untile walk y in order, so that one side is always contiguous, and look up each unit's place in x.
#include "karat/layout.h"
#include "layout/move.cuh"

namespace karat::kernels {
namespace {

constexpr int kChunkBytes = 16;

class TileMap {
 public:
  TileMap(const Tiling& tiling, int unit, bool to_tiles)
      : x_(tiling.x, unit),
        y_(static_cast<char*>(tiling.y.data)),
        rows_(tiling.x.shape[1]),
        units_per_row_(tiling.x.shape[2] * size_of(tiling.x.dtype) / unit),
        unit_(unit),
        swizzle_mask_(tiling.swizzle - kChunkBytes),
        to_tiles_(to_tiles) {
    // Each axis of y is a digit of the row or of the column. Those of extent 1 are always 0.
    std::vector<bool> is_row = {false, true, false};
    for (const std::vector<int64_t>& tile : tiling.tiles) {
      if (tile.size() == 2) is_row.push_back(true);
      is_row.push_back(false);
    }
    const int last = tiling.y.rank - 1;
    int64_t row_weight = 1;
    int64_t col_weight = 1;
    for (int axis = last; axis > 0; --axis) {
      const int64_t extent =
          axis == last ? tiling.y.shape[axis] * size_of(tiling.y.dtype) / unit : tiling.y.shape[axis];
      if (extent == 1) continue;
      int64_t& weight = is_row[axis] ? row_weight : col_weight;
      digits_[count_++] = {.extent = Divisor(extent), .weight = weight, .is_row = is_row[axis]};
      weight *= extent;
    }
  }

  __device__ __forceinline__ Move operator()(int64_t unit) const {
    int64_t rest = unit;
    int64_t row = 0;
    int64_t col = 0;
#pragma unroll 1
    for (int d = 0; d < count_; ++d) {
      const Quotient split = digits_[d].extent.into(rest);
      const int64_t part = split.remainder * digits_[d].weight;
      row += digits_[d].is_row ? part : 0;
      col += digits_[d].is_row ? 0 : part;
      rest = split.quotient;
    }
    const int64_t offset = unit * unit_;
    char* in_y = y_ + (offset ^ (offset >> 3 & swizzle_mask_));
    char* in_x = row < rows_ && col < units_per_row_ ? x_.at(rest, row, col) : nullptr;
    return to_tiles_ ? Move{.source = in_x, .target = in_y} : Move{.source = in_y, .target = in_x};
  }

 private:
  struct Digit {
    Divisor extent;
    int64_t weight;
    bool is_row;
  };

  UnitTensor x_;
  char* y_;
  int64_t rows_;
  int64_t units_per_row_;
  int unit_;
  int swizzle_mask_;
  bool to_tiles_;
  int count_ = 0;
  Digit digits_[TensorView::kMaxRank] = {};  ///< innermost first; what is left of an index is the batch
};

template <class Args>
void run_portable(const Args& args, const Launch& launch) {
  if (args.y.size() == 0) return;
  const int unit = unit_bytes(args.x, args.y);
  launch_moves(TileMap(args, unit, std::is_same_v<Args, TileArgs>), args.y.size() * size_of(args.y.dtype),
               unit, launch);
}

}  // namespace

Kernels<TileArgs> TileArgs::kernels() {
  static constexpr Kernel<TileArgs> kKernels[] = {{.name = "portable", .run = run_portable<TileArgs>}};
  return kKernels;
}

Kernels<UntileArgs> UntileArgs::kernels() {
  static constexpr Kernel<UntileArgs> kKernels[] = {{.name = "portable", .run = run_portable<UntileArgs>}};
  return kKernels;
}

}  // namespace karat::kernels
