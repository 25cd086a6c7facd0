// The one file that instantiates Eigen's matrix product. Its AVX-512 copy must share no inline function with
// the rest of the program, so it includes nothing else, and the build renames Eigen's namespace for it.
#include "reference/model/multiply_tile.h"

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>

namespace karat {

void multiply_tile(const TileProduct& tile) {
  using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  Eigen::Map<Matrix>(tile.out, tile.rows, tile.pitch).leftCols(tile.cols).noalias() +=
      Eigen::Map<const Matrix>(tile.a, tile.rows, tile.terms) *
      Eigen::Map<const Matrix>(tile.b, tile.cols, tile.terms).transpose();
}

}  // namespace karat
