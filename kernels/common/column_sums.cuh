// The second step of a sum across rows: adds up the partial sums that the blocks of an earlier kernel left.
#pragma once

#include "karat/tensor_view.h"

namespace karat::kernels {

struct ColumnSum {
  const float* partials = nullptr;  ///< [parts, cols], with `pitch` floats between rows
  TensorView sums;                  ///< [cols], f32, f16 or bf16, any stride; skipped if absent
  int64_t pitch = 0;                ///< 0 for dense
};

/// Queues one launch for both sums, which have the same `cols`. The order of the additions depends on `parts`
/// and `cols` alone, and no parts give zeros.
void launch_column_sums(int64_t parts, const Launch& launch, const ColumnSum& first,
                        const ColumnSum& second = {});

}  // namespace karat::kernels
