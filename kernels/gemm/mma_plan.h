// The tiles of the mma.sync products, and the choice among them.
#pragma once

#include "gemm/plan.h"

namespace karat::kernels::pipeline::mma {

/// What a kernel instance is built from. Its stages fit in 99 KiB, so it is the same on every GPU.
struct Shape {
  int rows, cols;
  int warps_down, warps_across;
  int stages;
  int step_cycles;  ///< of a busy multiprocessor of an H100

  [[nodiscard]] constexpr int threads() const { return warps_down * warps_across * 32; }
  [[nodiscard]] bool is_of(const Schedule& schedule) const {
    return schedule.tile_m == rows && schedule.tile_n == cols;
  }
  /// A tile that is m-major is whole boxes of 64 rows.
  [[nodiscard]] constexpr bool takes_m_major() const { return rows % 64 == 0; }
};

// On an H100, 128 by 256 with two stages is 3 to 10% slower than two blocks of 128 by 128.
inline constexpr Shape kPlainShapes[] = {
    {128, 128, 2, 2, 3, 1030}, {64, 128, 2, 2, 4, 660}, {32, 64, 2, 2, 6, 300}};
inline constexpr Shape kScaledShapes[] = {{128, 128, 2, 4, 3, 3200}, {32, 64, 2, 2, 6, 500}};

/// Whether the plan is for kScaledShapes.
inline bool promotes(const Plan& plan) {
  return plan.method != Method::plain && plan.method != Method::integers;
}

/// Why the kernels cannot take the product, or null if they can.
const char* declines(const Product& product);
Plan make_plan(const Product& product, const Launch& launch, int sms, Splitting splitting);

}  // namespace karat::kernels::pipeline::mma
