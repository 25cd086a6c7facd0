// One thread's part of multiply_nt.
#pragma once

#include <cstdint>

namespace karat {

/// out = a * b^T for row-major a [rows,terms] and b [cols,terms]. The rows of `out` are `pitch` apart.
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
