// Shares a product among the threads, in tiles.
#include "reference/core/array.h"
#include "reference/model/multiply_tile.h"

namespace karat {
namespace {

constexpr int64_t kTile = 256;

/// Only whole tiles take AVX-512, which sums in another order. The thinner products that make the inputs of
/// attention_bwd thus give the same bits with and without it.
void multiply(const TileProduct& tile) {
#ifdef KARAT_HAVE_AVX512
  if (tile.rows == kTile && tile.cols == kTile && __builtin_cpu_supports("avx512f"))
    return multiply_tile_avx512(tile);
#endif
  multiply_tile(tile);
}

}  // namespace

void add_product_nt(const double* a, const double* b, double* out, int64_t m, int64_t n, int64_t k) {
  const int64_t tiles_across = ceil_div(n, kTile);
  parallel_for(ceil_div(m, kTile) * tiles_across, kTile * k, [&](int64_t tile) {
    const int64_t i = tile / tiles_across * kTile;
    const int64_t j = tile % tiles_across * kTile;
    multiply({a + i * k, b + j * k, out + i * n + j, std::min(kTile, m - i), std::min(kTile, n - j), k, n});
  });
}

}  // namespace karat
