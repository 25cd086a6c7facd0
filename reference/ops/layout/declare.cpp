// The params, tensors and cases of tile, untile, flip_sequences, shift_right and sinusoidal_positions.
#include "reference/ops/layout/layout.h"
#include "reference/ops/op_classes.h"

namespace karat {
namespace {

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

std::string spell_tiles(std::string_view text) {
  Names levels;
  for (const Shape& tile : parse_tiles(text)) levels.push_back(join(tile, "x"));
  return levels.empty() ? "none" : join(levels, "/");
}

int64_t last_axis_bytes(const Case& c) { return tiled_shape(c).back() * element_bytes(c.dtype("dtype")); }

TensorSpecs tile_tensors(const Case& c, bool to_tiles) {
  TensorSpec x = input("x", c.dtype("dtype"), {c.dim("batch"), c.dim("m"), c.dim("n")});
  TensorSpec y = input("y", c.dtype("dtype"), tiled_axes(c));
  y.dense_only = true;
  (to_tiles ? y : x).role = TensorSpec::Role::output;
  return to_tiles ? TensorSpecs{x, y} : TensorSpecs{y, x};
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
  return is_swizzle(bytes) ? ValueList{kSwizzleChunkBytes, bytes, bytes} : ValueList{kSwizzleChunkBytes};
}

void check_swizzle(const Case& c) {
  c.require(is_swizzle(c["swizzle"]), "swizzle must be 16, 32, 64 or 128, got {}", c["swizzle"]);
  c.require(c["swizzle"] == kSwizzleChunkBytes || c["swizzle"] == last_axis_bytes(c),
            "with swizzle={0} the last axis of y must be {0} bytes, got {1}", c["swizzle"],
            last_axis_bytes(c));
}

/// Both directions have the same params and cases.
Op declare_tiling(bool to_tiles) {
  return {
      .name = to_tiles ? "tile" : "untile",
      .summary = to_tiles ? "Reorder matrices into nested, optionally swizzled tiles"
                          : "Reorder nested, optionally swizzled tiles into matrices",
      .params = {param::dim("batch").by_default(1), param::dim("m"), param::dim("n"), moved_dtype_param(),
                 param::text("tiles", "8x8").spelled_by(spell_tiles).trying(tried_tiles),
                 param::integer("swizzle", kSwizzleChunkBytes).trying(tried_swizzles)},
      .check_params = check_swizzle,
      .tensors = [to_tiles](const Case& c) { return tile_tensors(c, to_tiles); },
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

DimExprs sequence_shape(const Case& c) { return {c.dim("batch"), c.dim("len"), c.dim("dim")}; }

TensorSpecs flip_tensors(const Case& c) {
  TensorSpec lengths = input("lengths", DType::i32, {c.dim("batch")});
  lengths.make = make_flip_lengths;
  return {input("x", c.dtype("dtype"), sequence_shape(c)), lengths,
          output("y", c.dtype("dtype"), sequence_shape(c))};
}

void check_lengths(const Case& c, const Tensors& inputs) {
  const Tensor& lengths = inputs.at("lengths");
  for (int64_t b = 0; b < lengths.size(); ++b) {
    c.require(lengths[b] >= 0 && lengths[b] <= static_cast<double>(c["len"]),
              "lengths must be from 0 to len={}, got lengths[{}] = {}", c["len"], b, lengths[b]);
  }
}

TensorSpecs shift_tensors(const Case& c) {
  TensorSpecs specs = {input("x", c.dtype("dtype"), sequence_shape(c))};
  if (c.flag("segmented")) {
    specs.push_back(input("segment_ids", DType::i32, {c.dim("batch"), c.dim("len")}));
    specs.back().make = make_shift_segment_ids;
  }
  specs.push_back(output("y", c.dtype("dtype"), sequence_shape(c)));
  return specs;
}

std::vector<Param> sequence_params(const std::vector<Param>& more = {}) {
  std::vector<Param> params = {param::dim("batch").by_default(1), param::dim("len"), param::dim("dim"),
                               moved_dtype_param()};
  params.insert(params.end(), more.begin(), more.end());
  return params;
}

constexpr const char* kFarApart = "batch=3 len=9 dim=8 x.strides=1073741832,8,1 y.strides=1073741840,8,1";

}  // namespace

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

DimExprs tiled_axes(const Case& c) {
  DimExprs shape = {c.dim("batch"), c.dim("m"), c.dim("n")};
  for (const Shape& tile : parse_tiles(c.text("tiles"))) {
    const size_t first = shape.size() - tile.size();
    for (size_t r = 0; r < tile.size(); ++r) shape[first + r] = ceil_div(shape[first + r], tile[r]);
    shape.insert(shape.end(), tile.begin(), tile.end());
  }
  return shape;
}

Op declare_tile() { return declare_tiling(true); }
Op declare_untile() { return declare_tiling(false); }

Op declare_flip_sequences() {
  return {
      .name = "flip_sequences",
      .summary = "Reverse each padded sequence, leaving its padding at the end",
      .params = sequence_params(),
      .tensors = flip_tensors,
      .check_inputs = check_lengths,
      .reference = flip_sequences_reference,
      .value_classes = {"normal", "special", "codes", kFullValues, kIdleValues},
      .golden_cases = {"batch=2 len=0 dim=3",
                       "batch=4 len=5 dim=1 dtype=i32 lengths.data=3,0,5,1 values=codes:1",
                       "batch=3 len=11 dim=16 values=special:2",
                       "batch=5 len=7 dim=9 dtype=bf16 x.strides=112,16,1 y.offset=1 values=codes:32600",
                       "batch=2 len=6 dim=3 dtype=c128 y.strides=1,2,12 values=normal:4",
                       "batch=6 len=33 dim=2 dtype=u8 lengths.strides=2 values=codes:5"},
      .verify_cases = {kFarApart},
      .bench_cases = {"batch=32 len=512 dim=4096 dtype=bf16"},
      .model_cases = {{"Bidirectional LSTM embeddings", "batch=64 len=56 dim=300"},
                      {"Bidirectional LSTM token ids", "batch=64 len=56 dim=1 dtype=i32"}},
  };
}

Op declare_shift_right() {
  return {
      .name = "shift_right",
      .summary = "Delay each sequence by one step, optionally within segments",
      .params = sequence_params({param::flag("segmented", false)}),
      .tensors = shift_tensors,
      .reference = shift_right_reference,
      .value_classes = {"normal", "special", "codes"},
      .golden_cases =
          {"batch=2 len=0 dim=3", "batch=4 len=9 dim=1 dtype=i32 values=codes:1",
           "batch=3 len=11 dim=16 segmented=true values=special:2",
           "batch=5 len=7 dim=9 dtype=bf16 x.strides=112,16,1 y.offset=1 values=codes:32600",
           "batch=2 len=6 dim=3 dtype=c64 y.strides=1,2,12 values=normal:4",
           "batch=6 len=33 dim=1 dtype=i64 segmented=true segment_ids.strides=1,6 values=codes:5"},
      .verify_cases = {kFarApart},
      .bench_cases = {"batch=32 len=512 dim=4096 dtype=bf16 segmented=true"},
      .model_cases = {{"Llama 3 packed token ids", "batch=16 len=8192 dim=1 dtype=i64 segmented=true"},
                      {"GPT-2 embeddings", "batch=8 len=1024 dim=768"}},
  };
}

Op declare_sinusoidal_positions() {
  constexpr double kSmallestScale = 0x1p-149;
  return {
      .name = "sinusoidal_positions",
      .summary = "The fixed table of sine and cosine position embeddings",
      .params =
          {param::dim("len").by_default(2048), param::dim("dim"),
           param::choice("variant", {"interleaved", "split"}),
           param::real("min_scale", 1).at_least(kSmallestScale).trying({1.0, 1.0, 0.01, 2.5}),
           param::real("max_scale", 10000).at_least(kSmallestScale).trying({1e4, 1e4, 5e5, 1.0, 0.5, 1e30}),
           param::dtype("out_dtype", kFloatDTypes)},
      .tensors =
          [](const Case& c) {
            return TensorSpecs{output("y", c.dtype("out_dtype"), {c.dim("len"), c.dim("dim")})};
          },
      .reference = sinusoidal_positions_reference,
      .value_classes = {"normal"},
      .golden_cases = {"len=0 dim=8", "len=20 dim=64",
                       "len=33 dim=7 out_dtype=bf16 max_scale=500000 y.offset=1",
                       "len=17 dim=32 variant=split min_scale=2.5 out_dtype=f16",
                       "len=9 dim=13 variant=split y.strides=1,9",
                       "len=2048 dim=2 variant=split min_scale=0.5"},
      .verify_cases = {"dim=64", "len=131072 dim=4 variant=split", "len=3 dim=40 y.strides=1073741832,1"},
      .bench_cases = {"len=16384 dim=4096"},
      .model_cases = {{"Transformer base", "dim=512"},
                      {"Transformer big, WMT", "len=256 dim=1024 variant=split"},
                      {"Whisper large encoder", "len=1500 dim=1280 variant=split out_dtype=f16"}},
  };
}

}  // namespace karat
