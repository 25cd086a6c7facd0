// The portable kernel of all seven products, in f32 on the ordinary cores: any dtype, layout and strides.
//
// A block of 16 x 16 threads computes a 64 x 64 tile of d, 4 x 4 results per thread. It first notes which
// group each of the tile's rows belongs to, and then makes one pass per group that it found. Each step of a
// pass stages 16 terms of both operands in shared memory (9 KiB), widened to f32 and scaled, with zeros
// beyond the edges and in the rows of other groups. i8 codes are summed as integers, and scaled afterwards.
#include "common/team.cuh"
#include "gemm/elements.cuh"
#include "gemm/epilogue.cuh"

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
        is_scaled_(factor.scales.data != nullptr && !product.has_integers()),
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

  /// Starts to load this thread's share of a step's terms below `end`. `row_of(i)` is the row for place i of
  /// the tile, or -1 for none.
  template <class RowOf>
  __device__ __forceinline__ void fetch(int64_t first_term, int64_t end, const RowOf& row_of) {
#pragma unroll
    for (int u = 0; u < kShare; ++u) {
      const auto [i, p] = place(u);
      codes_[u] = scales_[u] = {};
      const int64_t row = row_of(i);
      const int64_t term = first_term + p;
      if (row < 0 || term >= end) continue;
      codes_[u] = Code::load(factor_.values, start_ + row * row_stride_ + term * factor_.values.col_stride);
      if (!is_scaled_) continue;
      const int64_t block = scale_index(factor_, 0, divide(row, factor_.block_rows).quotient,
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

/// Of the four places of a tile from `col` on.
__device__ KARAT_NOINLINE void store_sums(const Finisher& finisher, int64_t group, int64_t row, int64_t col,
                                          float4 sums) {
  const int step = finisher.is_gated() ? 2 : 1;
  if (col / step >= finisher.items()) return;
  const bool has_halves = finisher.is_gated() && !finisher.is_interleaved();
  finisher.finish(finisher.strip(group, row, col / step, kPerThread / step),
                  {{sums.x, has_halves ? sums.z : sums.y, sums.z, sums.w}}, {{sums.y, sums.w}});
}

/// One thread's results for one group: 4 x 4 products, and in the first column the sums of squares.
class Results {
 public:
  __device__ Results(const Product& product, const Tile& tile, int64_t group, Shared& shared)
      : product_(product), tile_(tile), group_(group), shared_(shared) {}

  __device__ __forceinline__ void add(int64_t e) {
    Terms a(product_, product_.a, e);
    Terms b(product_, product_.b, e);
    for_each_step(a, b, 0, a.count(), [&] {
      if (tile_.first_col + col_ < product_.n) multiply_stages();
      if (sums_squares()) square_stage();
    });
  }

  /// Each run of terms in which no scale changes has an exact sum.
  __device__ __forceinline__ void add_integers() {
    Terms a(product_, product_.a, 0);
    Terms b(product_, product_.b, 0);
    uint32_t zeros[kPerThread] = {};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (has_row(i) && product_.zeros.data != nullptr)
        zeros[i] = static_cast<const uint32_t*>(product_.zeros.data)[product_.zeros.index(0, row_of(i), 0)];
    }
    for (int64_t first = 0, end = 0; first < product_.k; first = end) {
      const auto block_end = [&](const Factor& factor) {
        return first + factor.block_terms - divide(first, factor.block_terms).remainder;
      };
      end = std::min(std::min(block_end(product_.a), block_end(product_.b)), product_.k);
      uint32_t run[kPerThread][kPerThread] = {};
      for_each_step(a, b, first, end, [&] {
        for_each_term([&](int i, int j, float left, float right) {
          run[i][j] += (static_cast<int>(left) - zeros[i]) * static_cast<int>(right);
        });
      });
      add_scaled(run, first);
    }
  }

  __device__ __forceinline__ void store(const Finisher& finisher) const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (!has_row(i)) continue;
      const float* sums = sums_[i];
      store_sums(finisher, group_, row_of(i), tile_.first_col + col_, {sums[0], sums[1], sums[2], sums[3]});
      if (sums_squares())
        store_float(product_.squares.data, product_.squares.index(group_, row_of(i), 0), DType::f32,
                    squares_[i]);
    }
  }

 private:
  [[nodiscard]] __device__ bool has_row(int i) const { return shared_.group_of_row[row_ + i] == group_; }
  [[nodiscard]] __device__ bool sums_squares() const {
    return product_.batching == Batching::k_splits && tile_.first_col + col_ == 0;
  }

  [[nodiscard]] __device__ int64_t row_of(int i) const { return tile_.first_row + row_ + i; }

  /// The row of B for place j of the tile, or -1. The two columns that a gate joins become neighbours.
  [[nodiscard]] __device__ int64_t column_of(int j) const {
    const int64_t col = tile_.first_col + j;
    if (col >= product_.n) return -1;
    return product_.gates_halves() ? col / 2 + col % 2 * (product_.n / 2) : col;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_step(Terms& a, Terms& b, int64_t first, int64_t end,
                                                const Body& body) {
    const bool has_rows = has_row(0) || has_row(1) || has_row(2) || has_row(3);
    for (; first < end; first += kStep) {
      // All the loads of a step are in flight together, since a deep and narrow product waits for little
      // else.
      a.fetch(first, end,
              [&](int i) { return shared_.group_of_row[i] == group_ ? tile_.first_row + i : -1; });
      b.fetch(first, end, [&](int j) { return column_of(j); });
      a.stage(shared_.a);
      b.stage(shared_.b);
      __syncthreads();
      if (has_rows) body();
      __syncthreads();  // the next step overwrites the stages
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_term(const Visit& visit) const {
#pragma unroll
    for (int p = 0; p < kStep; ++p) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
        for (int j = 0; j < kPerThread; ++j)
          visit(i, j, shared_.a.values[p][row_ + i], shared_.b.values[p][col_ + j]);
      }
    }
  }

  __device__ __forceinline__ void multiply_stages() {
    for_each_term(
        [&](int i, int j, float left, float right) { sums_[i][j] = fmaf(left, right, sums_[i][j]); });
  }

  __device__ __forceinline__ void add_scaled(const uint32_t (&run)[kPerThread][kPerThread], int64_t term) {
    float column_scales[kPerThread] = {};
#pragma unroll
    for (int j = 0; j < kPerThread; ++j) {
      if (column_of(col_ + j) >= 0) column_scales[j] = scale_of(product_.b, 0, column_of(col_ + j), term);
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const float row_scale = has_row(i) ? scale_of(product_.a, 0, row_of(i), term) : 0;
#pragma unroll
      for (int j = 0; j < kPerThread; ++j)
        sums_[i][j] += row_scale * column_scales[j] * static_cast<float>(static_cast<int>(run[i][j]));
    }
  }

  __device__ __forceinline__ void square_stage() {
    for (const auto& term : shared_.a.values) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) squares_[i] = fmaf(term[row_ + i], term[row_ + i], squares_[i]);
    }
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
    portable_product_kernel(const __grid_constant__ Product product,
                            const __grid_constant__ Finisher finisher, const Tiling tiling) {
  Shared& shared = *shared_memory<Shared>();
  for (int64_t index = blockIdx.x; index < tiling.count(); index += gridDim.x) {
    const Tile tile = tiling[index];
    if (threadIdx.x < kTile)
      shared.group_of_row[threadIdx.x] = group_of_row(product, tile.matrix, tile.first_row + threadIdx.x);
    __syncthreads();
    for (int64_t group = next_group(shared, -1); group != kNoGroup; group = next_group(shared, group)) {
      Results results(product, tile, group, shared);
      const int64_t end = product.batching == Batching::summed ? product.g : group + 1;
      for (int64_t e = group; e < end; ++e) product.has_integers() ? results.add_integers() : results.add(e);
      results.store(finisher);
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
                launch, product, Finisher(product), tiling);
}

}  // namespace karat::kernels
