// The references' one matrix product, and one thread's part of it.
#pragma once

#include <cstdint>

namespace karat {

/// out += a * b^T for row-major a [m,k], b [n,k] and out [m,n]. Each thread computes whole tiles of `out`.
void add_product_nt(const double* a, const double* b, double* out, int64_t m, int64_t n, int64_t k);

/// out += a * b^T for row-major a [rows,terms] and b [cols,terms]. The rows of `out` are `pitch` apart.
struct TileProduct {
  const double* a;
  const double* b;
  double* out;
  int64_t rows, cols, terms, pitch;
};

void multiply_tile(const TileProduct& tile);
/// The same source, compiled for AVX-512 where the build defines KARAT_HAVE_AVX512.
void multiply_tile_avx512(const TileProduct& tile);

}  // namespace karat
