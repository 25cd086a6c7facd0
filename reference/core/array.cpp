#include "reference/core/array.h"

#include <malloc.h>
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>

namespace karat {

void advise_huge_pages(void* start, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes >= 4 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

void reuse_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

void parallel_ranges(int64_t count, int64_t item_cost, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kSmallestTask = 1 << 16;
  if (count <= 0) return;
  const int64_t threads = omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
  const int64_t step =
      std::max(ceil_div(kSmallestTask, std::max<int64_t>(item_cost, 1)), ceil_div(count, 4 * threads));
  if (threads == 1 || step >= count) {
    body(0, count);
    return;
  }
#pragma omp parallel for schedule(dynamic)
  for (int64_t begin = 0; begin < count; begin += step) body(begin, std::min(begin + step, count));
}

}  // namespace karat
