// topk. In `warp`, a warp takes a short row and chooses its few elements one by one.
//
// In `radix`, a block takes a row. Radix selection finds its k-th largest key. The block then collects the
// elements above it and enough of those that equal it, in order of index, and sorts them if it is asked to.
//
// That reads the row five times, so a long one is first cut down. A kernel on all SMs finds the maxima of
// short groups of elements. At least k elements reach the k-th largest of those, and seldom many more. The
// block lists them, reading only their groups, and selects from that list unless it is too long.
#include "common/divisor.cuh"
#include "common/largest.cuh"
#include "common/overlap.cuh"
#include "common/sort.cuh"
#include "karat/select.h"
#include "select/radix.cuh"

namespace karat::kernels {
namespace {

/// The sizes of a row's short list, and of what leads to it. All are 0 if it has none.
struct ListSizes {
  unsigned log2_packs = 0;  ///< of a group, whose packs are in one warp
  int64_t groups = 0, capacity = 0;

  explicit ListSizes(const TopkArgs& args) {
    constexpr int64_t kShortestRow = 4096, kFewestGroups = 512;
    const int64_t n = args.x.shape[1], k = args.indices.shape[1], packs = n / kPackSize;
    if (n < kShortestRow || (n < 8 * kShortestRow ? 4 : 2) * k > packs) return;
    // With four groups for each result, the list is about 15% longer than k.
    log2_packs =
        std::bit_width(std::clamp<uint64_t>(packs / std::max(4 * k, kFewestGroups), 1, kWarpSize)) - 1;
    groups = ceil_div(((packs + 1) >> log2_packs) + 1, kPackSize) * kPackSize;
    capacity = ceil_div(2 * k + kFewestGroups, kPackSize) * kPackSize;
  }

  [[nodiscard]] __host__ __device__ int64_t words() const { return groups + 3 * capacity; }
};

struct Topk {
  Strided<2> x, indices, values, table;
  Strided<1> starts, lengths;
  Divisor page_size;
  int64_t rows;
  bool prefers_highest, sorted;
  ListSizes list;
  uint32_t* lists;  ///< [rows, list.words()]
  uint64_t* ranks;  ///< [rows, min(k, n)], if they do not fit in shared memory

  [[nodiscard]] __device__ Row window(int64_t r) const {
    const int64_t start = starts.data != nullptr ? starts.at<int>(r) : 0;
    return {{x.address(r, start), x.step, lengths.data != nullptr ? lengths.at<int>(r) : x.length - start},
            x.dtype};
  }
};

/// A row's part of the workspace. Maxima and values have the row's dtype, whose keys may take fewer passes.
class List {
 public:
  __device__ List(const Topk& p, int64_t r) : sizes_(p.list), start_(p.lists + r * p.list.words()) {}

  [[nodiscard]] __device__ uint32_t* maxima() const { return start_; }
  [[nodiscard]] __device__ uint32_t* groups() const { return start_ + sizes_.groups; }
  [[nodiscard]] __device__ uint32_t* values() const { return groups() + sizes_.capacity; }
  [[nodiscard]] __device__ uint32_t* indices() const { return values() + sizes_.capacity; }

 private:
  const ListSizes& sizes_;
  uint32_t* start_;
};

/// A thread has 64 bytes in flight.
template <int kBytes>
constexpr int kTilePacks = kItemThreads * 8 / kBytes;

template <int kBytes>
__host__ __device__ int64_t tiles_per_row(const ListSizes& list) {
  return ceil_div(list.groups << list.log2_packs, kTilePacks<kBytes>);
}

/// A NaN is no maximum.
template <int kBytes>
__global__ void __launch_bounds__(kItemThreads) maxima_kernel(const __grid_constant__ Topk p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  constexpr int kPacks = kTilePacks<kBytes> / kItemThreads;
  const unsigned lanes = 1U << p.list.log2_packs;
  for (int64_t tile = blockIdx.x; tile < p.rows * tiles_per_row<kBytes>(p.list); tile += gridDim.x) {
    const auto [r, part] = divide(tile, tiles_per_row<kBytes>(p.list));
    const Line line = p.window(r).line;
    const PackedLine<kBytes, int64_t> packs(line, first_pack_start<kBytes>(line));
    const int64_t first = part * kTilePacks<kBytes> + threadIdx.x;
    Pack<kBytes> loaded[kPacks];
#pragma unroll
    for (int u = 0; u < kPacks; ++u) loaded[u] = packs.load(first + int64_t{u} * kItemThreads);
#pragma unroll
    for (int u = 0; u < kPacks; ++u) {
      const int64_t pack = first + int64_t{u} * kItemThreads;
      const unsigned inside = bits_within(packs.start(pack), 0, line.length);
      float max = -INFINITY;
      Row::visit_pack(widen(loaded[u], p.x.dtype), 0, inside, [&](float x, int64_t) { max = fmaxf(max, x); });
      max = warp_reduce(max, Max{}, lanes);
      if ((threadIdx.x & (lanes - 1)) == 0 && inside != 0)
        store_float(List(p, r).maxima(), pack >> p.list.log2_packs, p.x.dtype, max);
    }
  }
}

/// Calls `write(place, value, index)` for the elements of at least `least`, in order, in `count` packs of the
/// row that start at `col_of(i)`. Returns how many they are, or else some number beyond `capacity`.
template <class ColOf, class Write>
__device__ int64_t list_from(const Row& row, int64_t count, const ColOf& col_of, float least,
                             int64_t capacity, SelectionMemory& shared, const Write& write) {
  int64_t listed = 0;
#pragma unroll 1
  for (int64_t i = threadIdx.x; i - threadIdx.x < count && listed <= capacity; i += blockDim.x) {
    const int64_t col = i < count ? col_of(i) : row.line.length;
    const Floats values = load_floats(row.line, col, row.dtype);
    unsigned chosen = 0;
    Row::visit_pack(values, 0, bits_within(col, 0, row.line.length),
                    [&](float x, int64_t at) { chosen |= x >= least ? 1U << at : 0; });
    const Prefix prefix = block_scan<unsigned>(std::popcount(chosen), shared.scan);
    int64_t place = listed + static_cast<int64_t>(prefix.before);
    listed += static_cast<int64_t>(prefix.total);
    Row::visit_pack(values, col, listed <= capacity ? chosen : 0,
                    [&](float x, int64_t index) { write(place++, x, static_cast<uint32_t>(index)); });
  }
  __syncthreads();
  return listed;
}

/// The values of the row's short list, or a row of no length if it has none that holds the `count` largest.
__device__ Row shortened(const Topk& p, const Row& row, const List& list, unsigned count,
                         SelectionMemory& shared) {
  const auto row_at = [&](uint32_t* start, int64_t length) {
    return Row{{reinterpret_cast<char*>(start), 1, length}, row.dtype};
  };
  const unsigned log2_packs = p.list.log2_packs;
  const int64_t first = row.first() - int64_t{threadIdx.x} * kPackSize, capacity = p.list.capacity;
  const Row maxima = row_at(list.maxima(), ((row.line.length - first - 1) / kPackSize >> log2_packs) + 1);
  if (capacity == 0 || 4 * maxima.line.length < int64_t{5} * count) return {};
  const uint32_t key = find_kth_largest(maxima, count, shared).key;
  // The idle bits of a negative number's key are ones.
  const float least = value_of_key(key >> 31 != 0 ? key : key | ~(~0U << row.idle_bits()));
  const int64_t groups = list_from(
      maxima, ceil_div(maxima.line.length, kPackSize), [](int64_t i) { return i * kPackSize; }, least,
      capacity, shared, [&](int64_t place, float, uint32_t group) { list.groups()[place] = group; });
  if (groups > capacity) return {};
  const auto col_of = [&](int64_t i) {
    const int64_t group = i >> log2_packs;
    return first + (i + ((list.groups()[group] - group) << log2_packs)) * kPackSize;
  };
  const int64_t listed = list_from(row, groups << log2_packs, col_of, least, capacity, shared,
                                   [&](int64_t place, float x, uint32_t index) {
                                     store_float(list.values(), place, row.dtype, x);
                                     list.indices()[place] = index;
                                   });
  return listed >= count && listed <= capacity ? row_at(list.values(), listed) : Row{};
}

/// Writes the ranks of the `count` chosen elements.
__device__ KARAT_NOINLINE void collect(Row row, unsigned count, bool prefers_highest, SelectionMemory& shared,
                                       uint64_t* ranks) {
  constexpr unsigned kOneTied = 1 << 16;  // one scan counts both kinds
  const Threshold last = find_kth_largest(row, count, shared);
  const auto above = static_cast<unsigned>(last.above);
  // The first tied element's place, which wraps around if some are skipped.
  unsigned seen_above = 0, seen_tied = prefers_highest ? static_cast<unsigned>(count - last.tied) : above;
  for (int64_t col = row.first(); col - int64_t{threadIdx.x} * kPackSize < row.line.length;
       col += Row::pitch()) {
    const Floats values = load_floats(row.line, col, row.dtype);
    const unsigned inside = bits_within(col, 0, row.line.length);
    unsigned own = 0;
    Row::visit_pack(values, col, inside, [&](float x, int64_t) {
      own += row.key_of(x) > last.key ? 1 : row.key_of(x) == last.key ? kOneTied : 0;
    });
    const Prefix prefix = block_scan(own, shared.scan);
    unsigned next_above = seen_above + static_cast<unsigned>(prefix.before % kOneTied);
    unsigned next_tied = seen_tied + static_cast<unsigned>(prefix.before / kOneTied);
    seen_above += static_cast<unsigned>(prefix.total % kOneTied);
    seen_tied += static_cast<unsigned>(prefix.total / kOneTied);
    if (own == 0) continue;
    Row::visit_pack(values, col, inside, [&](float x, int64_t index) {
      const uint32_t key = row.key_of(x);
      if (key < last.key) return;
      const unsigned place = key > last.key ? next_above++ : next_tied++;
      if (key > last.key || (place >= above && place < count))
        ranks[place] = ranked(key, static_cast<uint32_t>(index));
    });
  }
}

__device__ void write_choice(const Topk& p, int64_t r, const Row& row, int64_t place, int64_t index) {
  const auto [column, slot] = p.page_size.into(index);
  p.indices.at<int>(r, place) = static_cast<int>(
      p.table.data != nullptr ? p.table.at<int>(r, column) * p.page_size.value() + slot : index);
  if (p.values.data != nullptr)
    store_float(p.values.address(r, place), 0, p.x.dtype,
                load_float(row.line.start, index * row.line.step, row.dtype));
}

/// Fills the places beyond the length of the window, and returns how many others there are.
__device__ unsigned pad_results(const Topk& p, int64_t r, const Row& row) {
  const int64_t count = std::min(p.indices.length, row.line.length);
#pragma unroll 1
  for (int64_t place = count + threadIdx.x; place < p.indices.length; place += blockDim.x) {
    p.indices.at<int>(r, place) = -1;
    if (p.values.data != nullptr) store_float(p.values.address(r, place), 0, p.x.dtype, -INFINITY);
  }
  return static_cast<unsigned>(count);
}

constexpr int kWarpsPerBlock = 4;

__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize) warp_kernel(const __grid_constant__ Topk p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  uint32_t* keys = shared_memory<uint32_t>() + threadIdx.y * p.x.length;
  for (int64_t r = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.y; r < p.rows;
       r += int64_t{gridDim.x} * kWarpsPerBlock) {
    const Row row = p.window(r);
    const auto length = static_cast<unsigned>(row.line.length);
    const unsigned count = pad_results(p, r, row);
    // The first of equal keys wins. A lane reads only the keys that it has written.
    const auto index_at = [&](unsigned j) { return p.prefers_highest ? length - 1 - j : j; };
    const auto read = [&](DType dtype) {  // with a constant dtype, no load waits for another
#pragma unroll 4
      for (unsigned j = threadIdx.x; j < length; j += kWarpSize)
        keys[j] = key_of_score(load_float(row.line.start, index_at(j) * row.line.step, dtype));
    };
    row.dtype == DType::f32   ? read(DType::f32)
    : row.dtype == DType::f16 ? read(DType::f16)
                              : read(DType::bf16);
    uint64_t rank = kAboveAll;
    unsigned own = 0;
    for (unsigned place = 0; place < count; ++place) {
      rank = warp_largest_below(rank, keys, length);
      if (place == threadIdx.x) own = index_of(rank);
    }
    if (threadIdx.x < count) write_choice(p, r, row, threadIdx.x, index_at(own));
  }
}

__global__ void __launch_bounds__(kLargestTeam) topk_kernel(const __grid_constant__ Topk p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  SelectionMemory& shared = *shared_memory<SelectionMemory>();
  const int64_t k = p.indices.length;
  for (int64_t r = blockIdx.x; r < p.rows; r += gridDim.x) {
    const Row row = p.window(r);
    const unsigned count = pad_results(p, r, row);
    if (count == 0) continue;
    const List list(p, r);
    const Row listed = shortened(p, row, list, count, shared);
    const bool is_listed = listed.line.length > 0;
    uint64_t* ranks =
        p.ranks != nullptr ? p.ranks + r * std::min(k, p.x.length) : reinterpret_cast<uint64_t*>(&shared + 1);
    collect(is_listed ? listed : row, count, p.prefers_highest, shared, ranks);
    __syncthreads();
    if (p.sorted) sort_descending(ranks, count, [] { __syncthreads(); });
    for (unsigned place = threadIdx.x; place < count; place += blockDim.x)
      write_choice(p, r, row, place,
                   is_listed ? list.indices()[index_of(ranks[place])] : index_of(ranks[place]));
  }
}

constexpr size_t kMostSharedRankBytes = size_t{32} * 1024;

size_t rank_bytes(const TopkArgs& args) {
  return std::min(args.indices.shape[1], args.x.shape[1]) * sizeof(uint64_t);
}

/// The lists, and then the ranks.
size_t list_and_rank_bytes(const TopkArgs& args, const Launch& /*launch*/) {
  return args.x.shape[0] * (ListSizes(args).words() * sizeof(uint32_t) +
                            (rank_bytes(args) > kMostSharedRankBytes ? rank_bytes(args) : 0));
}

Topk topk_of(const TopkArgs& args) {
  return {.x = args.x,
          .indices = args.indices,
          .values = args.values,
          .table = args.table,
          .starts = args.starts,
          .lengths = args.lengths,
          .page_size = Divisor(args.page_size),
          .rows = args.x.shape[0],
          .prefers_highest = args.tie == TopkTie::highest,
          .sorted = args.sorted,
          .list = ListSizes(args)};
}

const char* warp_declines(const TopkArgs& args) {
  const int64_t n = args.x.shape[1], k = args.indices.shape[1];
  return n <= 2048 && k <= kWarpSize && n * k <= 1 << 14
             ? nullptr
             : "it takes n up to 2048, k up to 32 and n * k up to 2^14";
}

void run_warp(const TopkArgs& args, const Launch& launch) {
  if (args.indices.size() == 0) return;
  const Topk p = topk_of(args);
  const Grid grid = {blocks_for(ceil_div(p.rows, kWarpsPerBlock), launch),
                     {kWarpSize, kWarpsPerBlock},
                     kWarpsPerBlock * p.x.length * sizeof(uint32_t)};
  launch_overlapped(warp_kernel, grid, launch, p);
}

void run_radix(const TopkArgs& args, const Launch& launch) {
  if (args.indices.size() == 0) return;
  Topk p = topk_of(args);
  const ListSizes& list = p.list;
  const int64_t rows = p.rows, k = p.indices.length;
  const bool shares_ranks = rank_bytes(args) <= kMostSharedRankBytes;
  p.lists = static_cast<uint32_t*>(launch.workspace);
  p.ranks = shares_ranks ? nullptr : reinterpret_cast<uint64_t*>(p.lists + rows * list.words());
  int64_t length = p.x.length;
  if (list.groups > 0) {
    dispatch_size<2, 4>(p.x.dtype, [&](auto bytes) {
      launch_overlapped(maxima_kernel<bytes>,
                        {blocks_for(rows * tiles_per_row<bytes>(list), launch), kItemThreads}, launch, p);
    });
    length =
        std::max({list.groups, k * kPackSize << list.log2_packs, length / 32});  // the last if its list fails
  }
  Grid grid = block_per_row(rows, rows <= usable_sms(launch) ? 2 * length : length, launch);
  grid.shared_bytes += shares_ranks ? rank_bytes(args) : 0;
  launch_overlapped(topk_kernel, grid, launch, p);
}

}  // namespace

Kernels<TopkArgs> TopkArgs::kernels() {
  static constexpr Kernel<TopkArgs> kKernels[] = {
      {.name = "warp",
       .run = run_warp,
       .declines = warp_declines,
       .where = "n<=2048 k<=32 strides=any align=1 empty=true"},
      {.name = "radix", .run = run_radix, .workspace_bytes = list_and_rank_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
