// The gradient of the sinks, which every backward finds in the same way from its D = dout . o.
#pragma once

#include "attention/problem.cuh"

namespace karat::kernels::attention {

/// An f32 for each element of a canonical `lse`, in `memory`, with each head's together.
inline Strided deltas_in(void* memory, const TensorView& lse) {
  const int64_t slots = lse.shape[kSlot];
  return {memory, DType::f32, {lse.shape[kSequence] > 1 ? slots : 0, 1, lse.shape[kSequence] * slots}};
}

/// Queues it, if the problem has sinks. `deltas` has D for every query.
void find_dsinks(const Problem& problem, const TensorView& lse, const Strided& deltas,
                 const TensorView& dsinks, const Launch& launch);

}  // namespace karat::kernels::attention
