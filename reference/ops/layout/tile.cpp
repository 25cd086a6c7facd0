// tile and untile: x [batch,m,n] to and from nested tiles, with the shared-memory swizzle.
//
// A level with tile (t_1..t_r) turns the last r indices into (i_1/t_1 .. i_r/t_r, i_1%t_1 .. i_r%t_r).
#include "reference/ops/moved_data.h"

namespace karat {
namespace {

using Tiles = std::vector<Shape>;

/// Tensors cross to kernels with at most 12 axes, of which the matrix has 3.
constexpr size_t kMostTileSizes = 9;
constexpr int64_t kChunkBytes = 16;

Shape parse_level(std::string_view level, std::string_view text) {
  Shape sizes;
  for (const std::string& word : split(level, "x,")) sizes.push_back(parse_integer(word).value_or(0));
  const auto is_valid = [](int64_t size) { return size >= 1 && size <= kLargestDim; };
  if (sizes.empty() || sizes.size() > 2 || level.starts_with('x') || level.ends_with('x') ||
      !std::all_of(sizes.begin(), sizes.end(), is_valid)) {
    fail("each of tiles must be one or two sizes from 1 to {}, as in 64x32/8x8, got '{}'", kLargestDim, text);
  }
  return sizes;
}

/// Reads 64x32/8x8, (64,32)(8,8), ((64,32),(8,8)) or none. Throws Error.
Tiles parse_tiles(std::string_view text) {
  Tiles tiles;
  size_t count = 0;
  const std::string lower = lowercase(text);
  for (const std::string& level : split(lower == "none" ? "" : lower, "/()[]")) {
    if (level == ",") continue;
    const Shape tile = parse_level(level, text);
    const auto divides = [](int64_t inner, int64_t outer) { return outer % inner == 0; };
    if (!tiles.empty() && (tile.size() > tiles.back().size() ||
                           !std::equal(tile.rbegin(), tile.rend(), tiles.back().rbegin(), divides))) {
      fail("each of tiles must divide the one before and have no more sizes, got '{}'", text);
    }
    count += tile.size();
    if (count > kMostTileSizes)
      fail("tiles may have at most {} sizes in all, got '{}'", kMostTileSizes, text);
    tiles.push_back(tile);
  }
  return tiles;
}

std::string spell_tiles(std::string_view text) {
  Names levels;
  for (const Shape& tile : parse_tiles(text)) levels.push_back(join(tile, "x"));
  return levels.empty() ? "none" : join(levels, "/");
}

Shape tiled_shape(const Case& c) {
  Shape shape = {c["batch"], c["m"], c["n"]};
  for (const Shape& tile : parse_tiles(c.text("tiles"))) {
    const size_t first = shape.size() - tile.size();
    for (size_t r = 0; r < tile.size(); ++r) shape[first + r] = ceil_div(shape[first + r], tile[r]);
    shape.insert(shape.end(), tile.begin(), tile.end());
  }
  return shape;
}

int64_t last_axis_bytes(const Case& c) { return tiled_shape(c).back() * element_bytes(c.dtype("dtype")); }

/// Calls `body(index in x, index in y)` for every element of x.
template <class Body>
void for_each_element(const Case& c, const Body& body) {
  const Tiles tiles = parse_tiles(c.text("tiles"));
  const Shape strides = dense_strides(tiled_shape(c));
  const int64_t m = c["m"];
  const int64_t n = c["n"];
  const int64_t bytes = element_bytes(c.dtype("dtype"));
  const int64_t chunks = c["swizzle"] / kChunkBytes;
  parallel_for(c["batch"] * m * n, [&](int64_t element) {
    std::array<int64_t, 3 + kMostTileSizes> index = {element / n / m, element / n % m, element % n};
    size_t rank = 3;
    for (const Shape& tile : tiles) {
      for (const int64_t size : tile) {
        index[rank] = index[rank - tile.size()] % size;
        index[rank - tile.size()] /= size;
        ++rank;
      }
    }
    int64_t offset = 0;
    for (size_t axis = 0; axis < rank; ++axis) offset += index[axis] * strides[axis] * bytes;
    body(element, (offset ^ (offset >> 7) % chunks << 4) / bytes);
  });
}

TensorSpecs tensors(const Case& c, bool to_tiles) {
  TensorSpec x = input("x", c.dtype("dtype"), {c["batch"], c["m"], c["n"]});
  TensorSpec y = input("y", c.dtype("dtype"), tiled_shape(c));
  y.dense_only = true;
  (to_tiles ? y : x).role = TensorSpec::Role::output;
  return to_tiles ? TensorSpecs{x, y} : TensorSpecs{y, x};
}

void tile_reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  const Tensor& x = inputs.at("x");
  Tensor& y = expected.at("y").make_copied();
  for_each_element(c, [&](int64_t in_x, int64_t in_y) { copy_elements(y, in_y, x, in_x); });
}

void untile_reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  const Tensor& y = inputs.at("y");
  Tensor& x = expected.at("x").make_copied();
  for_each_element(c, [&](int64_t in_x, int64_t in_y) { copy_elements(x, in_x, y, in_y); });
}

ValueList tried_tiles(const Case& c) {
  ValueList tiles;
  for (const char* text :
       {"8x8", "64x32/8x8", "none", "16", "3x5", "1x1", "12x6/4x3/3", "16x16/8x8/2x4/1x2/2"})
    tiles.emplace_back(text);
  for (const int bytes : {32, 64, 128}) {
    const int width = bytes / element_bytes(c.dtype("dtype"));
    tiles.emplace_back(fmt::format("8x{}", width));
    tiles.emplace_back(fmt::format("6x{}/3x{}", 2 * width, width));
  }
  return tiles;
}

bool is_swizzle(int64_t bytes) { return bytes == 16 || bytes == 32 || bytes == 64 || bytes == 128; }

ValueList tried_swizzles(const Case& c) {
  const int64_t bytes = last_axis_bytes(c);
  return is_swizzle(bytes) ? ValueList{kChunkBytes, bytes, bytes} : ValueList{kChunkBytes};
}

void check_params(const Case& c) {
  c.require(is_swizzle(c["swizzle"]), "swizzle must be 16, 32, 64 or 128, got {}", c["swizzle"]);
  c.require(c["swizzle"] == kChunkBytes || c["swizzle"] == last_axis_bytes(c),
            "with swizzle={0} the last axis of y must be {0} bytes, got {1}", c["swizzle"],
            last_axis_bytes(c));
}

/// Both directions have the same params and cases.
Op declare(bool to_tiles) {
  return {
      .name = to_tiles ? "tile" : "untile",
      .summary = to_tiles ? "Reorder matrices into nested, optionally swizzled tiles"
                          : "Reorder nested, optionally swizzled tiles into matrices",
      .params = {param::dim("batch").by_default(1), param::dim("m"), param::dim("n"), moved_dtype_param(),
                 param::text("tiles", "8x8").spelled_by(spell_tiles).trying(tried_tiles),
                 param::integer("swizzle", kChunkBytes).trying(tried_swizzles)},
      .check_params = check_params,
      .tensors = [to_tiles](const Case& c) { return tensors(c, to_tiles); },
      .reference = to_tiles ? tile_reference : untile_reference,
      .value_classes = {"normal", "special", "codes"},
      .golden_cases = {"m=0 n=8", "batch=2 m=16 n=24 values=normal:1",
                       "m=71 n=46 dtype=bf16 tiles=64x32/8x8 values=codes:32000",
                       "m=8 n=32 tiles=8x32 swizzle=128 values=special:2",
                       "batch=2 m=9 n=70 dtype=f16 tiles=8x32 swizzle=64 x.strides=720,72,1 values=normal:3",
                       "m=13 n=64 dtype=e4m3 tiles=6x64/3x32 swizzle=32 y.offset=1 values=codes:4",
                       "batch=3 m=5 n=7 dtype=c128 tiles=4x6/2x3/3 x.strides=1,3,15 values=normal:5",
                       "m=5 n=19 dtype=i64 tiles=8/2 values=codes:6",
                       "m=12 n=8 dtype=f64 tiles=none swizzle=64 x.offset=1 values=normal:7"},
      .verify_cases = {"m=128 n=192 dtype=f16 tiles=64x64 swizzle=128 values=codes:0",
                       "batch=3 m=9 n=40 x.strides=1073741832,40,1 values=normal:1"},
      .bench_cases = {"m=16384 n=4096 dtype=bf16 tiles=64x64 swizzle=128"},
      .model_cases = {{"Llama 3 8B attention weight as tensor-core operands",
                       "m=6144 n=4096 dtype=bf16 tiles=128x64/8x64 swizzle=128"},
                      {"DeepSeek-V3 expert weights",
                       "batch=2 m=2048 n=7168 dtype=e4m3 tiles=128x128 swizzle=128"},
                      {"GPT-2 embedding table", "m=50257 n=768 dtype=f16 tiles=64x32/8x8"}},
  };
}

}  // namespace

Op declare_tile() { return declare(true); }
Op declare_untile() { return declare(false); }

}  // namespace karat
