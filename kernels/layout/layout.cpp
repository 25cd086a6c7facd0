// Argument checks of the layout and sequence ops.
#include "karat/layout.h"

#include <cmath>
#include <sstream>

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

const DTypes kWholeByteDTypes = {DType::f64,  DType::f32,  DType::f16, DType::bf16, DType::e4m3,
                                 DType::e5m2, DType::e8m0, DType::c64, DType::c128, DType::i8,
                                 DType::u8,   DType::i32,  DType::i64};

/// The shape of y.
std::vector<int64_t> check_tiles(const Checks& checks, const Tiling& tiling) {
  std::vector<int64_t> shape = shape_of(tiling.x);
  size_t largest_rank = 2;
  for (const std::vector<int64_t>& tile : tiling.tiles) {
    checks.that(!tile.empty() && tile.size() <= largest_rank,
                "a tile must have one or two sizes, and no more than the one before",
                static_cast<double>(tile.size()));
    largest_rank = tile.size();
    for (const int64_t size : tile) {
      int64_t& extent = shape[shape.size() - tile.size()];
      checks.that(size > 0 && (&tile == &tiling.tiles.front() || extent % size == 0),
                  "a tile size must be positive and divide that of the tile before",
                  static_cast<double>(size));
      extent = extent > 0 ? (extent - 1) / size + 1 : 0;
      shape.push_back(size);
    }
  }
  return shape;
}

void check_tiling(const char* op, const Tiling& tiling) {
  const Checks checks(op);
  const TensorView& y = tiling.y;
  checks.tensor("x", tiling.x, kWholeByteDTypes, {kAny, kAny, kAny});
  checks.tensor("y", y, {tiling.x.dtype}, check_tiles(checks, tiling));
  if (!y.is_dense()) throw Error(std::string(op) + ": y must be dense, got other strides");
  const int swizzle = tiling.swizzle;
  checks.that(swizzle == 16 || swizzle == 32 || swizzle == 64 || swizzle == 128,
              "swizzle must be 16, 32, 64 or 128", swizzle);
  const int64_t row_bytes = y.shape[y.rank - 1] * size_of(y.dtype);
  checks.that(swizzle == 16 || row_bytes == swizzle,
              "the last axis of y must have as many bytes as the swizzle", static_cast<double>(row_bytes));
}

/// Reads the canonical spelling of `tiles`: 64x32/8x8, or none.
Tiling tiling_of(const Call& call) {
  Tiling tiling = {.x = call.tensor("x"),
                   .y = call.tensor("y"),
                   .tiles = {},
                   .swizzle = static_cast<int>(call.integer("swizzle"))};
  std::istringstream text{std::string(call.text("tiles"))};
  int separator = '/';
  for (int64_t size = 0; text >> size; separator = text.get()) {
    if (separator == '/') tiling.tiles.emplace_back();
    tiling.tiles.back().push_back(size);
  }
  return tiling;
}

void check_sequences(const Checks& checks, const TensorView& x, const TensorView& y) {
  checks.tensor("x", x, kWholeByteDTypes, {kAny, kAny, kAny});
  checks.like("y", y, x);
}

}  // namespace

void TileArgs::check() const { check_tiling("tile", *this); }
TileArgs TileArgs::from(const Call& call) { return {tiling_of(call)}; }

void UntileArgs::check() const { check_tiling("untile", *this); }
UntileArgs UntileArgs::from(const Call& call) { return {tiling_of(call)}; }

void FlipSequencesArgs::check() const {
  const Checks checks("flip_sequences");
  check_sequences(checks, x, y);
  checks.tensor("lengths", lengths, {DType::i32}, {x.shape[0]});
}

FlipSequencesArgs FlipSequencesArgs::from(const Call& call) {
  return {.x = call.tensor("x"), .lengths = call.tensor("lengths"), .y = call.tensor("y")};
}

void ShiftRightArgs::check() const {
  const Checks checks("shift_right");
  check_sequences(checks, x, y);
  if (segment_ids.present())
    checks.tensor("segment_ids", segment_ids, {DType::i32}, {x.shape[0], x.shape[1]});
}

ShiftRightArgs ShiftRightArgs::from(const Call& call) {
  return {.x = call.tensor("x"), .y = call.tensor("y"), .segment_ids = call.tensor("segment_ids")};
}

void SinusoidalPositionsArgs::check() const {
  const Checks checks("sinusoidal_positions");
  checks.tensor("y", y, kFloats, {kAny, kAny});
  checks.that(min_scale > 0 && std::isfinite(min_scale), "min_scale must be positive and finite", min_scale);
  checks.that(max_scale > 0 && std::isfinite(max_scale), "max_scale must be positive and finite", max_scale);
}

SinusoidalPositionsArgs SinusoidalPositionsArgs::from(const Call& call) {
  return {.y = call.tensor("y"),
          .variant = call.choice<SinusoidVariant>("variant", {"interleaved", "split"}),
          .min_scale = call.real("min_scale"),
          .max_scale = call.real("max_scale")};
}

}  // namespace karat::kernels
