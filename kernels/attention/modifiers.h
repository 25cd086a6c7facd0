// The checks on a soft cap, chunks, ALiBi slopes and sinks, which every attention op takes alike.
#pragma once

#include <cmath>

#include "common/checks.h"

namespace karat::kernels::attention {

struct ModifierArgs {
  float soft_cap;
  int64_t chunk;
  TensorView slopes, sinks;

  void check(const Checks& checks, int64_t sequences, int64_t heads) const {
    checks.that(std::isfinite(soft_cap) && soft_cap >= 0, "soft_cap must be finite and at least 0", soft_cap);
    checks.that(chunk >= 0, "chunk must be at least 0", static_cast<double>(chunk));
    if (sinks.present()) checks.tensor("sinks", sinks, {DType::f32}, {heads});
    if (!slopes.present()) return;
    using Shape = std::vector<int64_t>;
    checks.tensor("slopes", slopes, {DType::f32},
                  slopes.rank == 1 ? Shape{heads} : Shape{slopes.shape[0] == 1 ? 1 : sequences, heads});
  }
};

}  // namespace karat::kernels::attention
