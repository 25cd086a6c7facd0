#include "gemm/mma_plan.h"

#include <cmath>
#include <span>

namespace karat::kernels::pipeline::mma {
namespace {

double count_of(double x, double each) { return std::ceil(x / each); }

/// A rough time in cycles of an H100.
double cost_of(const Load& load, const Shape& shape, int splits, int sms) {
  constexpr int kEpilogueSteps = 3;
  constexpr double kMemoryBytesPerCycle = 1500;
  constexpr double kAddingCycles = 5000;
  const double products = load.products;
  const double rows = load.rows;
  const double n = load.n;
  const double jobs = products * count_of(rows, shape.rows) * count_of(n, shape.cols) * splits;
  const double multiplying =
      count_of(jobs, sms) * (count_of(load.steps, splits) + kEpilogueSteps) * shape.step_cycles;
  const double reading = products * (rows + n) * load.steps * kStepBytes / kMemoryBytesPerCycle;
  const double adding =
      kAddingCycles + 2 * splits * products * rows * n * sizeof(float) / kMemoryBytesPerCycle;
  // Among schedules that memory limits, the one with more slack in the rest hides latency better.
  return std::max(multiplying, reading) + multiplying / 8 + (splits > 1 ? adding : 0);
}

Schedule choose_tiles(const Plan& plan, const Load& load, int sms, bool may_split) {
  constexpr int kShortestSplit = 4;  // steps
  constexpr int kBandRows = 2048;
  Schedule chosen = plan.schedule;
  chosen.clusters = sms;
  double best = -1;
  for (const Shape& shape : promotes(plan) ? std::span<const Shape>(kScaledShapes) : kPlainShapes) {
    if (!plan.a.is_k_major && !shape.takes_m_major()) continue;
    const double down = count_of(load.rows, shape.rows);
    const double across = count_of(load.n, shape.cols);
    const double most = may_split ? std::min<double>(2 * sms / (load.products * down * across),
                                                     load.steps / double{kShortestSplit})
                                  : 1;
    for (int splits = 1; splits <= std::max(most, 1.0); ++splits) {
      const double cost = cost_of(load, shape, splits, sms);
      if (best >= 0 && cost >= best) continue;
      best = cost;
      chosen.tile_m = shape.rows;
      chosen.tile_n = shape.cols;
      chosen.tiles_across = static_cast<int>(across);
      chosen.band = static_cast<int>(std::min(down, count_of(kBandRows, shape.rows)));
      chosen.splits = splits;
    }
  }
  return chosen;
}

}  // namespace

const char* declines(const Product& product) {
  return product.batching == Batching::k_splits ? "a and b differ in dtype" : pipeline::declines(product);
}

Plan make_plan(const Product& product, const Launch& launch, int sms, Splitting splitting) {
  return pipeline::make_plan(product, launch, sms, splitting,
                             {.choose_tiles = choose_tiles, .has_tma = false, .can_fuse = false});
}

}  // namespace karat::kernels::pipeline::mma
