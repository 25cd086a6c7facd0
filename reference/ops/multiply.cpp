// The one file that instantiates Eigen's matrix product.
#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>

#include "reference/ops/product.h"

namespace karat {

void multiply_nt(const double* a, const double* b, double* out, int64_t m, int64_t n, int64_t k) {
  using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  constexpr int64_t kTile = 256;
  const int64_t tiles_across = ceil_div(n, kTile);
  parallel_for(ceil_div(m, kTile) * tiles_across, kTile * k, [&](int64_t tile) {
    const int64_t i = tile / tiles_across * kTile;
    const int64_t j = tile % tiles_across * kTile;
    const int64_t rows = std::min(kTile, m - i);
    const int64_t cols = std::min(kTile, n - j);
    Eigen::Map<Matrix>(out, m, n).block(i, j, rows, cols).noalias() =
        Eigen::Map<const Matrix>(a + i * k, rows, k) *
        Eigen::Map<const Matrix>(b + j * k, cols, k).transpose();
  });
}

}  // namespace karat
