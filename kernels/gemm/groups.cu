// From a grouping's index input to the scheduler's tables, by one block that takes kThreads entries at a
// time.
//
// Entries that break the op's rules are clamped, so they give wrong results but no stray access.
#include "common/overlap.cuh"
#include "gemm/plan.h"

namespace karat::kernels::pipeline {
namespace {

constexpr int kThreads = 256;

struct Shared {
  int64_t warp_sums[kThreads / kWarpSize];
  int ids[kThreads];
};

/// A sum over the entries in order.
class RunningSum {
 public:
  /// Every thread gives its entry's value, and gets the sum of those before it.
  __device__ int64_t before(int64_t value) {
    int64_t* warp_sums = shared_memory<Shared>()->warp_sums;
    const unsigned lane = threadIdx.x % kWarpSize;
    int64_t sum = value;
    for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
      const int64_t lower = __shfl_up_sync(kWholeWarp, sum, distance);
      if (lane >= distance) sum += lower;
    }
    if (lane == kWarpSize - 1) warp_sums[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    sum += total_ - value;
    for (unsigned warp = 0; warp < kThreads / kWarpSize; ++warp) {
      if (warp < threadIdx.x / kWarpSize) sum += warp_sums[warp];
      total_ += warp_sums[warp];
    }
    __syncthreads();  // the next call overwrites warp_sums
    return sum;
  }
  [[nodiscard]] __device__ int64_t total() const { return total_; }

 private:
  int64_t total_ = 0;
};

__device__ int clamped(int64_t value, int64_t most) {
  return static_cast<int>(std::max<int64_t>(std::min(value, most), 0));
}

__device__ int64_t entry_or_zero(const Product& p, int64_t e) {
  return e >= 0 && e < p.g ? std::max<int64_t>(p.group_entry(e), 0) : 0;
}

/// An entry is `align` rows, named by the first one's id. The first of a run of equal entries gets all its
/// rows. That includes padding rows, whose results are unspecified.
__device__ Panel rows_of_ids(const Product& p, int64_t entry, int64_t entries) {
  int* ids = shared_memory<Shared>()->ids;
  const auto own = static_cast<int>(threadIdx.x);
  const int id = ids[own] = entry < entries ? static_cast<int>(p.group_entry(entry * p.align)) : -1;
  __syncthreads();
  if (id < 0 || id >= p.g || (own > 0 && ids[own - 1] == id)) return {};
  int length = 1;
  while (own + length < kThreads && ids[own + length] == id) ++length;
  return {id, clamped(entry * p.align, p.m), clamped((entry + length) * p.align, p.m)};
}

__device__ Panel rows_of_group(const Product& p, int64_t e, RunningSum& sizes) {
  const int64_t entry = entry_or_zero(p, e);
  int64_t start = 0;
  if (p.batching == Batching::ragged) start = sizes.before(entry);
  if (p.batching == Batching::m_psum) start = ceil_div(entry_or_zero(p, e - 1), p.align) * p.align;
  return {static_cast<int>(e), clamped(start, p.m),
          clamped(p.batching == Batching::ragged ? start + entry : entry, p.m)};
}

__global__ void __launch_bounds__(kThreads) list_panels_kernel(const __grid_constant__ Plan plan) {
  let_next_kernel_start();
  const Product& p = plan.product;
  const bool has_ids = p.batching == Batching::m_contiguous;
  const int64_t entries = has_ids ? ceil_div(p.m, p.align) : p.g;
  const int height = plan.schedule.panel_rows();
  RunningSum sizes;
  RunningSum panels;
  for (int64_t first = 0; first < entries; first += kThreads) {
    const int64_t entry = first + threadIdx.x;
    const Panel rows = has_ids ? rows_of_ids(p, entry, entries) : rows_of_group(p, entry, sizes);
    int64_t place = panels.before(ceil_div(std::max(rows.row_end - rows.row, 0), height));
    for (int row = rows.row; row < rows.row_end && place < plan.panel_capacity; row += height)
      plan.schedule.panels[place++] = {rows.group, row, rows.row_end};
  }
  if (threadIdx.x == 0) *plan.schedule.panel_count = clamped(panels.total(), plan.panel_capacity);
}

__global__ void __launch_bounds__(kThreads) list_term_groups_kernel(const __grid_constant__ Plan plan) {
  let_next_kernel_start();
  const Product& p = plan.product;
  RunningSum sizes;
  RunningSum steps;
  RunningSum a_blocks;
  RunningSum b_blocks;
  for (int64_t first = 0; first < p.g; first += kThreads) {
    const int64_t e = first + threadIdx.x;
    const int64_t size = entry_or_zero(p, e);
    TermGroup group = {.first_term = clamped(sizes.before(size), p.k)};
    group.terms = clamped(size, p.k - group.first_term);
    group.steps =
        std::max(ceil_div(static_cast<int>(plan.terms.staged_terms(group.terms)), plan.terms.step_terms), 1);
    group.first_step = static_cast<int>(steps.before(group.steps));
    group.first_a_block = static_cast<int>(a_blocks.before(ceil_div<int64_t>(group.terms, p.a.block_terms)));
    group.first_b_block = static_cast<int>(b_blocks.before(ceil_div<int64_t>(group.terms, p.b.block_terms)));
    if (e < p.g) plan.schedule.groups[e] = group;
  }
}

}  // namespace

void list_groups(const Plan& plan, const Launch& launch) {
  if (!plan.has_tables()) return;
  launch_kernel(plan.schedule.walk == Walk::panels ? list_panels_kernel : list_term_groups_kernel,
                {1, kThreads, sizeof(Shared)}, launch, plan);
}

}  // namespace karat::kernels::pipeline
