// Sorting by the blockDim.x threads of a team, in any memory.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels {

/// A bitonic network in which every comparison puts the larger first, so that any length works.
/// `synchronize` is the team's barrier.
template <class Synchronize>
__device__ void sort_descending(uint64_t* ranks, unsigned count, const Synchronize& synchronize) {
  for (unsigned run = 1; run < count; run *= 2) {
    for (unsigned distance = run; distance > 0; distance /= 2) {
      synchronize();
      for (unsigned pair = threadIdx.x;; pair += blockDim.x) {
        const unsigned i = 2 * pair - (pair & (distance - 1));
        const unsigned j = distance == run ? i ^ (2 * run - 1) : i + distance;
        if (i >= count) break;
        if (j >= count) continue;
        const uint64_t first = ranks[i], second = ranks[j];
        ranks[i] = std::max(first, second);
        ranks[j] = std::min(first, second);
      }
    }
  }
  synchronize();
}

}  // namespace karat::kernels
