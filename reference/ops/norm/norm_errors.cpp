#include "reference/ops/norm/norm_errors.h"

namespace karat {

std::vector<Estimate> norm_gains(const Case& c, const Tensor& gamma, const NormRounding& rounding) {
  const bool adds_one = c.flag("zero_centered_gamma");
  const bool is_rounded = c.flag("round_gamma");
  std::vector<Estimate> gains(gamma.size());
  for (int64_t j = 0; j < gamma.size(); ++j) {
    // A kernel may also multiply by 1 and by gamma, and add the products.
    gains[j] =
        adds_one ? Estimate{1 + gamma[j], rounding.step * (1 + std::abs(gamma[j]))} : Estimate{gamma[j]};
    if (is_rounded) gains[j] = {round_to(gamma.dtype(), gains[j].value)};
  }
  return gains;
}

RowMoments::RowMoments(const Tensor& x, int64_t row) {
  const int64_t cols = x.shape()[1];
  for (int64_t i = row * cols; i < (row + 1) * cols; ++i) {
    mean += x[i];
    mean_magnitude += std::abs(x[i]);
    mean_square += x[i] * x[i];
  }
  const auto count = static_cast<double>(cols);
  mean /= count;
  mean_magnitude /= count;
  mean_square /= count;
  for (int64_t i = row * cols; i < (row + 1) * cols; ++i) variance += (x[i] - mean) * (x[i] - mean);
  variance /= count;
}

}  // namespace karat
