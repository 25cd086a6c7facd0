// The portable kernel of all seven products, in f32 on the ordinary cores: any dtype, layout and strides.
//
// A block of 16 x 16 threads computes a 64 x 64 tile of d, 4 x 4 results per thread. It first notes which
// group each of the tile's rows belongs to, and then makes one pass per group that it found. Each step of a
// pass stages 16 terms of both operands in shared memory (9 KiB), widened to f32 and scaled, with zeros
// beyond the edges and in the rows of other groups.
#include "common/team.cuh"
#include "gemm/elements.cuh"

namespace karat::kernels {
namespace {

constexpr int kTile = 64;
constexpr int kStep = 16;
constexpr int kPerThread = 4;
constexpr int kThreadsAcross = kTile / kPerThread;
constexpr int kThreads = kThreadsAcross * kThreadsAcross;
constexpr int64_t kNoGroup = INT64_MAX;

struct Stage {
  alignas(16) float values[kStep][kTile + 4];  // the padding spreads a column over the banks
};

struct Shared {
  Stage a, b;
  int64_t group_of_row[kTile];
};

struct Tile {
  int64_t matrix;  ///< of d
  int64_t first_row;
  int64_t first_col;
};

/// The tiles of d, numbered along its rows.
struct Tiling {
  int64_t matrices, down, across;

  [[nodiscard]] __host__ __device__ int64_t count() const { return matrices * down * across; }
  [[nodiscard]] __device__ Tile operator[](int64_t index) const {
    return {index / (down * across), index / across % down * kTile, index % across * kTile};
  }
};

__device__ int64_t group_of_row(const Product& product, int64_t matrix, int64_t i) {
  using enum Batching;
  if (i >= product.m) return kNoGroup;
  if (product.batching == m_masked) return i < product.group_entry(matrix) ? matrix : kNoGroup;
  if (product.batching == m_contiguous) {
    const int64_t id = product.group_entry(i);
    return id >= 0 && id < product.g ? id : kNoGroup;
  }
  if (product.batching != m_psum && product.batching != ragged) return matrix;
  for (int64_t e = 0, start = 0; e < product.g && start <= i; ++e) {
    const int64_t end = product.group_entry(e) + (product.batching == ragged ? start : 0);
    if (i < end) return e;
    start = product.batching == ragged ? end : ceil_div(end, product.align) * product.align;
  }
  return kNoGroup;
}

/// The lowest group after `previous` that has rows in the tile.
__device__ int64_t next_group(const Shared& shared, int64_t previous) {
  int64_t next = kNoGroup;
  for (const int64_t e : shared.group_of_row) next = e > previous && e < next ? e : next;
  return next;
}

/// The terms of one factor that belong to group e. Whole warps make it together.
class Terms {
 public:
  __device__ Terms(const Product& product, const Factor& factor, int64_t e)
      : factor_(factor),
        is_scaled_(product.is_scaled),
        count_(product.k),
        row_stride_(factor.values.row_stride) {
    int64_t first = 0;
    int64_t first_block = 0;
    if (product.batching == Batching::k_splits) {
      first = product.split_start(e);
      count_ = product.split_start(e + 1) - first;
    } else if (product.batching == Batching::k_contiguous || product.batching == Batching::k_packed) {
      for (int64_t before = threadIdx.x % kWarpSize; before < e; before += kWarpSize) {
        first += product.group_entry(before);
        first_block +=
            divide(product.group_entry(before) + factor.block_terms - 1, factor.block_terms).quotient;
      }
      first = warp_reduce(first, Sum{});
      first_block = warp_reduce(first_block, Sum{});
      count_ = product.group_entry(e);
    }
    if (product.batching == Batching::k_packed) {
      first *= factor.values.rows;
      row_stride_ = count_ * factor.values.col_stride;
    }
    start_ = factor.values.index(e, 0, first);
    scale_start_ = factor.scales.index(e, 0, first_block);
  }

  [[nodiscard]] __device__ int64_t count() const { return count_; }

  /// Starts to load this thread's share of the terms from `first_term` on, in those rows first_row + i for
  /// which `is_wanted(i)`.
  template <class Predicate>
  __device__ __forceinline__ void fetch(int64_t first_row, int64_t first_term, const Predicate& is_wanted) {
#pragma unroll
    for (int u = 0; u < kShare; ++u) {
      const auto [i, p] = place(u);
      codes_[u] = scales_[u] = {};
      if (!is_wanted(i) || first_term + p >= count_) continue;
      const int64_t row = first_row + i;
      const int64_t term = first_term + p;
      codes_[u] = Code::load(factor_.values, start_ + row * row_stride_ + term * factor_.values.col_stride);
      if (!is_scaled_) continue;
      const int64_t block = factor_.scales.index(0, divide(row, factor_.block_rows).quotient,
                                                 divide(term, factor_.block_terms).quotient);
      scales_[u] = Code::load(factor_.scales, scale_start_ + block);
    }
  }

  __device__ __forceinline__ void stage(Stage& into) const {
#pragma unroll
    for (int u = 0; u < kShare; ++u) {
      const auto [i, p] = place(u);
      into.values[p][i] =
          codes_[u].value(factor_.values.dtype) * (is_scaled_ ? scales_[u].value(factor_.scales.dtype) : 1);
    }
  }

 private:
  static constexpr int kShare = kTile * kStep / kThreads;

  struct Place {
    int row, term;
  };

  /// Neighbouring threads take neighbours in memory.
  [[nodiscard]] __device__ Place place(int u) const {
    const int slot = u * kThreads + static_cast<int>(threadIdx.x);
    return factor_.values.col_stride < row_stride_ ? Place{slot / kStep, slot % kStep}
                                                   : Place{slot % kTile, slot / kTile};
  }

  const Factor& factor_;
  bool is_scaled_;
  int64_t count_;
  int64_t row_stride_;
  int64_t start_ = 0;
  int64_t scale_start_ = 0;
  Code codes_[kShare];
  Code scales_[kShare];
};

/// One thread's results for one group: 4 x 4 products, and in the first column the sums of squares.
class Results {
 public:
  __device__ Results(const Product& product, const Tile& tile, int64_t group, Shared& shared)
      : product_(product), tile_(tile), group_(group), shared_(shared) {}

  __device__ __forceinline__ void add(int64_t e) {
    Terms a(product_, product_.a, e);
    Terms b(product_, product_.b, e);
    const bool has_rows = has_row(0) || has_row(1) || has_row(2) || has_row(3);
    for (int64_t first_term = 0; first_term < a.count(); first_term += kStep) {
      // All the loads of a step are in flight together, since a deep and narrow product waits for little
      // else.
      a.fetch(tile_.first_row, first_term, [&](int i) { return shared_.group_of_row[i] == group_; });
      b.fetch(tile_.first_col, first_term, [&](int j) { return tile_.first_col + j < product_.n; });
      a.stage(shared_.a);
      b.stage(shared_.b);
      __syncthreads();
      if (has_rows && tile_.first_col + col_ < product_.n) multiply_stages();
      if (has_rows && sums_squares()) square_stage();
      __syncthreads();  // the next step overwrites the stages
    }
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (!has_row(i)) continue;
      const int64_t row = tile_.first_row + row_ + i;
#pragma unroll
      for (int j = 0; j < kPerThread; ++j) store_sum(row, tile_.first_col + col_ + j, sums_[i][j]);
      if (sums_squares())
        store_float(product_.squares.data, product_.squares.index(group_, row, 0), DType::f32, squares_[i]);
    }
  }

 private:
  [[nodiscard]] __device__ bool has_row(int i) const { return shared_.group_of_row[row_ + i] == group_; }
  [[nodiscard]] __device__ bool sums_squares() const {
    return product_.batching == Batching::k_splits && tile_.first_col + col_ == 0;
  }

  __device__ __forceinline__ void multiply_stages() {
#pragma unroll
    for (int p = 0; p < kStep; ++p) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
        for (int j = 0; j < kPerThread; ++j)
          sums_[i][j] = fmaf(shared_.a.values[p][row_ + i], shared_.b.values[p][col_ + j], sums_[i][j]);
      }
    }
  }

  __device__ __forceinline__ void square_stage() {
    for (const auto& term : shared_.a.values) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) squares_[i] = fmaf(term[row_ + i], term[row_ + i], squares_[i]);
    }
  }

  __device__ void store_sum(int64_t i, int64_t j, float sum) const {
    const Stack& c = product_.c;
    const Stack& d = product_.d;
    if (j >= product_.n) return;
    if (c.data != nullptr) sum += load_float(c.data, c.index(group_, i, j), c.dtype);
    store_float(d.data, d.index(group_, i, product_.gapped_column(j)), d.dtype, sum);
  }

  const Product& product_;
  Tile tile_;
  int64_t group_;
  Shared& shared_;
  int row_ = static_cast<int>(threadIdx.x) / kThreadsAcross * kPerThread;
  int col_ = static_cast<int>(threadIdx.x) % kThreadsAcross * kPerThread;
  float sums_[kPerThread][kPerThread] = {};
  float squares_[kPerThread] = {};
};

__global__ void __launch_bounds__(kThreads, 1)
    portable_product_kernel(const __grid_constant__ Product product, const Tiling tiling) {
  Shared& shared = *shared_memory<Shared>();
  for (int64_t index = blockIdx.x; index < tiling.count(); index += gridDim.x) {
    const Tile tile = tiling[index];
    if (threadIdx.x < kTile)
      shared.group_of_row[threadIdx.x] = group_of_row(product, tile.matrix, tile.first_row + threadIdx.x);
    __syncthreads();
    for (int64_t group = next_group(shared, -1); group != kNoGroup; group = next_group(shared, group)) {
      Results results(product, tile, group, shared);
      const int64_t end = product.batching == Batching::summed ? product.g : group + 1;
      for (int64_t e = group; e < end; ++e) results.add(e);
      results.store();
    }
    __syncthreads();  // the next tile overwrites the groups
  }
}

}  // namespace

void run_portable(const Product& product, const Launch& launch) {
  using enum Batching;
  const bool has_one_matrix = product.batching == summed || product.batching == m_contiguous ||
                              product.batching == m_psum || product.batching == ragged;
  const int64_t fewest_columns =
      product.batching == k_splits ? 1 : 0;  // the squares are there even if n is 0
  const Tiling tiling = {.matrices = has_one_matrix ? 1 : product.g,
                         .down = ceil_div(product.m, kTile),
                         .across = ceil_div(std::max(product.n, fewest_columns), kTile)};
  if (tiling.across == 0) return;
  launch_kernel(portable_product_kernel, {blocks_for(tiling.count(), launch), kThreads, sizeof(Shared)},
                launch, product, tiling);
}

}  // namespace karat::kernels
