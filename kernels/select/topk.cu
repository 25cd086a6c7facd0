// topk. A block takes a row. In a long one it first looks for a short list: it cuts the row into groups, and
// keeps the elements that reach the k-th largest of the groups' maxima. Those are sorted in shared memory.
//
// If they are too many, radix selection finds the k-th largest key. The block then collects the elements
// above it and enough of those that equal it, in order of index. They go through the workspace.
#include "common/divisor.cuh"
#include "common/sort.cuh"
#include "common/whole_packs.cuh"
#include "karat/select.h"
#include "select/radix.cuh"

namespace karat::kernels {
namespace {

struct Topk {
  Strided<2> x, indices, values, table;
  Strided<1> starts, lengths;
  Divisor page_size;
  int64_t rows;
  bool prefers_highest, sorted;
  uint64_t* ranks;  ///< [rows, min(k, n)]
};

/// Writes the ranks of the `count` chosen elements.
__device__ void collect(const Row& row, int64_t count, bool prefers_highest, SelectionMemory& shared,
                        uint64_t* ranks) {
  constexpr uint64_t kOneTied = uint64_t{1} << 32;  // one scan counts both kinds
  const Threshold last = find_kth_largest(row, count, shared);
  const auto above = static_cast<int64_t>(last.above), wanted = count - above;
  const int64_t skipped = prefers_highest ? static_cast<int64_t>(last.tied) - wanted : 0;
  uint64_t seen = 0;
  for (int64_t col = row.first(); col - int64_t{threadIdx.x} * kPackSize < row.line.length;
       col += Row::pitch()) {
    const Floats values = load_floats(row.line, col, row.dtype);
    const unsigned inside = bits_within(col, 0, row.line.length);
    uint64_t own = 0;
    Row::visit_pack(values, col, inside, [&](float x, int64_t) {
      own += row.key_of(x) > last.key ? 1 : row.key_of(x) == last.key ? kOneTied : 0;
    });
    const Prefix prefix = block_scan(own, shared.scan);
    auto next_above = static_cast<int64_t>((seen + prefix.before) % kOneTied);
    int64_t next_tied = static_cast<int64_t>((seen + prefix.before) / kOneTied) - skipped;
    seen += prefix.total;
    if (own == 0) continue;
    Row::visit_pack(values, col, inside, [&](float x, int64_t index) {
      const uint32_t key = row.key_of(x);
      if (key < last.key) return;
      const int64_t place = key > last.key ? next_above++ : above + next_tied++;
      if (key > last.key || (place >= above && place < count))
        ranks[place] = ranked(key, static_cast<uint32_t>(index));
    });
  }
}

/// For each thread: its maxima, and later room for as many entries of the short list as they take.
struct alignas(16) ListMemory {
  SelectionMemory selection;
  unsigned length;

  [[nodiscard]] __device__ Floats* maxima() { return reinterpret_cast<Floats*>(this + 1); }
  [[nodiscard]] __device__ uint64_t* ranks() { return reinterpret_cast<uint64_t*>(this + 1); }
  [[nodiscard]] __device__ static unsigned capacity() {
    return blockDim.x * (sizeof(Floats) / sizeof(uint64_t));
  }
};

/// Calls `visit(value, its place in the pack, index)` for this thread's share, with 64 bytes in flight.
template <int kBytes, class Visit>
__device__ __forceinline__ void stream(const Row& row, const Visit& visit) {
  constexpr int kBatch = 8 / kBytes;
  const int64_t pitch = Row::pitch(), length = row.line.length;
  for (int64_t col = row.first(); col < length;) {
    if (!is_whole_and_aligned<kBytes>(row.line, col) || col + (kBatch - 1) * pitch + kPackSize > length) {
      const Floats values = widen(load_pack<kBytes>(row.line, col), row.dtype);
      const unsigned inside = bits_within(col, 0, length);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) visit((inside >> i & 1) != 0 ? values[i] : NAN, i, col + i);
      col += pitch;
      continue;
    }
    Pack<kBytes> packs[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) packs[u] = whole_pack<kBytes>(row.line.start, col + u * pitch);
#pragma unroll
    for (int u = 0; u < kBatch; ++u, col += pitch) {
      const Floats values = widen(packs[u], row.dtype);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) visit(values[i], i, col + i);
    }
  }
}

/// Leaves at least the `count` largest in shared.ranks(), in any order, unless their number, which it
/// returns, is beyond the capacity. A NaN is never among them. `flip` turns the order of equal elements.
template <int kBytes>
__device__ unsigned make_short_list(const Row& row, int64_t count, uint32_t flip, ListMemory& shared) {
  Floats maxima;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) maxima[i] = -INFINITY;
  stream<kBytes>(row, [&](float x, int i, int64_t) { maxima[i] = fmaxf(maxima[i], x); });
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) largest = fmaxf(largest, maxima[i]);
  shared.maxima()[threadIdx.x] = maxima;
  if (threadIdx.x == 0) shared.length = 0;
  __syncthreads();
  const Row groups = {{reinterpret_cast<char*>(shared.maxima()), 1, Row::pitch()}, DType::f32};
  const float least = value_of_key(find_kth_largest(groups, count, shared.selection).key);
  if (largest >= least) {
    stream<kBytes>(row, [&](float x, int, int64_t index) {
      if (!(x >= least)) return;
      const unsigned place = atomicAdd(&shared.length, 1U);
      if (place < ListMemory::capacity())
        shared.ranks()[place] = ranked(ordered_key(x), static_cast<uint32_t>(index) ^ flip);
    });
  }
  __syncthreads();
  return shared.length;
}

__device__ void write_choice(const Topk& p, int64_t r, const Row& row, int64_t place, int64_t index) {
  const auto [column, slot] = p.page_size.into(index);
  p.indices.at<int>(r, place) = static_cast<int>(
      p.table.data != nullptr ? p.table.at<int>(r, column) * p.page_size.value() + slot : index);
  if (p.values.data != nullptr)
    store_float(p.values.address(r, place), 0, p.x.dtype,
                load_float(row.line.start, index * row.line.step, row.dtype));
}

__global__ void __launch_bounds__(kLargestTeam) topk_kernel(const __grid_constant__ Topk p) {
  const int64_t k = p.indices.length;
  for (int64_t r = blockIdx.x; r < p.rows; r += gridDim.x) {
    const int64_t start = p.starts.data != nullptr ? p.starts.at<int>(r) : 0;
    const int64_t length = p.lengths.data != nullptr ? p.lengths.at<int>(r) : p.x.length - start;
    const auto count = static_cast<unsigned>(std::min(k, length));
    for (int64_t place = int64_t{count} + threadIdx.x; place < k; place += blockDim.x) {
      p.indices.at<int>(r, place) = -1;
      if (p.values.data != nullptr) store_float(p.values.address(r, place), 0, p.x.dtype, -INFINITY);
    }
    if (count == 0) continue;
    const Row row = {{p.x.address(r, start), p.x.step, length}, p.x.dtype};
    ListMemory& shared = *shared_memory<ListMemory>();
    uint32_t flip = p.prefers_highest ? ~0U : 0;
    uint64_t* ranks = shared.ranks();
    unsigned listed = 0;
    if (length > kWarpSize && count <= ListMemory::capacity() * 3 / 4) {
      listed = row.dtype == DType::f32 ? make_short_list<4>(row, count, flip, shared)
                                       : make_short_list<2>(row, count, flip, shared);
    }
    const bool is_listed = listed >= count && listed <= ListMemory::capacity();
    if (!is_listed) {
      ranks = p.ranks + r * std::min(k, p.x.length);
      listed = count;
      flip = 0;
      collect(row, count, p.prefers_highest, shared.selection, ranks);
      __syncthreads();
    }
    if (is_listed || p.sorted) sort_descending(ranks, listed, [] { __syncthreads(); });
    for (unsigned place = threadIdx.x; place < count; place += blockDim.x)
      write_choice(p, r, row, place, index_of(ranks[place]) ^ flip);
    __syncthreads();  // the next row overwrites the list
  }
}

size_t ranks_bytes(const TopkArgs& args, const Launch& /*launch*/) {
  return args.x.shape[0] * std::min(args.indices.shape[1], args.x.shape[1]) * sizeof(uint64_t);
}

void run_radix(const TopkArgs& args, const Launch& launch) {
  if (args.indices.size() == 0) return;
  const Topk p = {.x = args.x,
                  .indices = args.indices,
                  .values = args.values,
                  .table = args.table,
                  .starts = args.starts,
                  .lengths = args.lengths,
                  .page_size = Divisor(args.page_size),
                  .rows = args.x.shape[0],
                  .prefers_highest = args.tie == TopkTie::highest,
                  .sorted = args.sorted,
                  .ranks = static_cast<uint64_t*>(launch.workspace)};
  Grid grid = block_per_row(p.rows, p.x.length, launch);
  grid.shared_bytes = sizeof(ListMemory) + grid.threads.x * sizeof(Floats);
  launch_kernel(topk_kernel, grid, launch, p);
}

}  // namespace

Kernels<TopkArgs> TopkArgs::kernels() {
  static constexpr Kernel<TopkArgs> kKernels[] = {
      {.name = "radix", .run = run_radix, .workspace_bytes = ranks_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
