// tile and untile: x [batch,m,n] to and from nested tiles, with the shared-memory swizzle.
//
// A level with tile (t_1..t_r) turns the last r indices into (i_1/t_1 .. i_r/t_r, i_1%t_1 .. i_r%t_r).
#include "reference/ops/layout/layout.h"

namespace karat {
namespace {

/// Calls `body(index in x, index in y)` for every element of x.
template <class Body>
void for_each_element(const Case& c, const Body& body) {
  const Tiles tiles = parse_tiles(c.text("tiles"));
  const Shape strides = dense_strides(tiled_shape(c));
  const int64_t m = c["m"];
  const int64_t n = c["n"];
  const int64_t bytes = element_bytes(c.dtype("dtype"));
  const int64_t chunks = c["swizzle"] / kSwizzleChunkBytes;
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

}  // namespace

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

}  // namespace karat
