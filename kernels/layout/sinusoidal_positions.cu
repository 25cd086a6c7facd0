// sinusoidal_positions. A thread keeps the frequencies of eight columns and walks down the rows. Angles are
// formed and reduced in f64, in half turns, so the error does not grow with the position.
#include <numbers>

#include "common/convert.cuh"
#include "common/strips.cuh"
#include "karat/layout.h"

namespace karat::kernels {
namespace {

constexpr int kDepth = 32;

/// A column is sin(pi * (t * rate + phase)).
struct Wave {
  double rate;
  double phase;
};

class Waves {
 public:
  explicit Waves(const SinusoidalPositionsArgs& args)
      : half_(args.y.shape[1] / 2), is_split_(args.variant == SinusoidVariant::split) {
    const double first = is_split_ ? args.min_scale : 1;
    const double steps = is_split_ ? static_cast<double>(std::max<int64_t>(half_ - 1, 1))
                                   : static_cast<double>(args.y.shape[1]) / 2;
    first_rate_ = first / std::numbers::pi;
    log2_decay_ = std::log2(first / args.max_scale) / steps;
  }

  [[nodiscard]] __device__ Wave at(int64_t col) const {
    if (is_split_ && col >= 2 * half_) return {};
    const bool is_cosine = is_split_ ? col >= half_ : col % 2 != 0;
    const int64_t index = is_split_ ? col - (is_cosine ? half_ : 0) : col / 2;
    return {.rate = first_rate_ * exp2(log2_decay_ * static_cast<double>(index)),
            .phase = is_cosine ? 0.5 : 0};
  }

 private:
  int64_t half_;
  bool is_split_;
  double first_rate_;
  double log2_decay_;
};

template <int kBytes>
__global__ void __launch_bounds__(kStripThreads)
    sinusoids_kernel(Matrix y, Waves all, Strips<kDepth> strips) {
  for (int64_t tile = blockIdx.x; tile < strips.tiles; tile += gridDim.x) {
    const Strip strip = strips.in_tile(tile);
    const int64_t col = strip.col + first_pack_start<kBytes>(y.row(strip.row));
    if (col >= y.cols) continue;
    Wave waves[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) waves[i] = all.at(col + i);
#pragma unroll 1
    for (int u = 0; u < kDepth && strip.row_at(u) < y.rows; ++u) {
      const auto t = static_cast<double>(strip.row_at(u));
      Floats values;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        // Next to this constant, doubles are 2 apart, so adding it rounds to whole turns.
        constexpr double kWholeTurns = 0x1.8p53;
        const double angle = fma(t, waves[i].rate, waves[i].phase);
        values[i] = sinpif(static_cast<float>(angle - (angle + kWholeTurns - kWholeTurns)));
      }
      store_pack(y.row(strip.row_at(u)), col, narrow<kBytes>(values, y.dtype));
    }
  }
}

void run_portable(const SinusoidalPositionsArgs& args, const Launch& launch) {
  const Matrix y = Matrix::of(args.y);
  const int64_t packs = packs_per_line(args.y, 1, y.cols);
  const Strips<kDepth> strips(y.rows, packs, strip_threads(y.rows, packs));
  dispatch_size<2, 4>(y.dtype, [&](auto bytes) {
    launch_kernel(sinusoids_kernel<bytes>, strips.grid(launch), launch, y, Waves(args), strips);
  });
}

}  // namespace

Kernels<SinusoidalPositionsArgs> SinusoidalPositionsArgs::kernels() {
  static constexpr Kernel<SinusoidalPositionsArgs> kKernels[] = {{.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
