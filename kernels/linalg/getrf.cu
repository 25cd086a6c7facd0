// LU factorization with row pivoting, one team per matrix.
//
// `panels` gives each thread a row and factors a few columns at a time in registers. Rows stay with their
// threads meanwhile: a swap only exchanges two threads' positions, and each row moves once per panel.
// `unblocked` works in global memory and takes any size.
#include "linalg/matrices.cuh"

namespace karat::kernels {
namespace {

constexpr int kTallest = 512;
constexpr int kUnblockedThreads = 256;
/// The columns of U that shared memory holds at once.
constexpr int kSolvedColumns = 128;

template <class T>
struct Problem {
  Matrices<T> a, lu;
  Matrices<int32_t> pivots, info;

  explicit Problem(const GetrfArgs& args)
      : a(as_matrices<T>(args.a, args.layout)),
        lu(as_matrices<T>(args.lu, args.layout)),
        pivots(as_rows<int32_t>(args.pivots)),
        info(as_rows<int32_t>(args.info)) {}
};

/// A bid for the pivot. The words compare in order: the magnitude's bits, then the complement of the row. So
/// the first row wins a tie, a NaN cannot confuse the ranking, and all zeros, which is no bid, always loses.
template <class T>
struct Bid {
  static constexpr int kWords = sizeof(Real<T>) / 4 + 1;
  uint32_t words[kWords];

  static __device__ Bid of(T value, int row) {
    if constexpr (kWords == 2) {
      return {{__float_as_uint(magnitude(value)), ~static_cast<uint32_t>(row)}};
    } else {
      const auto bits = static_cast<uint64_t>(__double_as_longlong(magnitude(value)));
      return {{static_cast<uint32_t>(bits >> 32), static_cast<uint32_t>(bits), ~static_cast<uint32_t>(row)}};
    }
  }
  [[nodiscard]] __device__ int row() const { return static_cast<int>(~words[kWords - 1]); }

  template <int kLanes>
  [[nodiscard]] __device__ Bid best_of_lanes() const {
    Bid best;
    bool leads = true;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const uint32_t word = leads ? words[w] : 0;
      best.words[w] =
          kLanes == kWarpSize ? __reduce_max_sync(kWholeWarp, word) : warp_reduce(word, Larger{}, kLanes);
      leads = leads && word == best.words[w];
    }
    return best;
  }

  /// For a team of whole warps. A barrier has to come between two calls.
  __device__ Bid best_of_team(Bid* per_warp) const {
    const Bid best = best_of_lanes<kWarpSize>();
    if (blockDim.x == kWarpSize) return best;
    const unsigned lane = threadIdx.x % kWarpSize;
    if (lane == 0) per_warp[threadIdx.x / kWarpSize] = best;
    __syncthreads();
    return (lane < blockDim.x / kWarpSize ? per_warp[lane] : Bid{}).template best_of_lanes<kWarpSize>();
  }
};

/// x / pivot for an x no larger than the pivot, which may be subnormal. A zero pivot leaves x alone.
template <class T>
__device__ T multiplier(T x, T pivot) {
  const Real<T> size = magnitude(pivot);
  const Real<T> scale = safe_scale(size);
  return scaled(x, scale) * reciprocal(size == 0 ? from_parts<T>(1) : scaled(pivot, scale));
}

/// The columns that a thread moves between two barriers.
template <class T>
constexpr int kRun = 64 / sizeof(T);

/// With kWhole the matrix is a single panel, and a team is kWidth lanes of a warp.
template <class T, int kWidth, bool kWhole>
class PanelFactorizer {
 public:
  using Line = SharedLine<T, kWidth>;

  /// Followed by the solved columns of U, a Line each.
  struct Shared {
    Line pivot_rows[kWhole ? 2 : kWidth];
    int sources[kWidth];  ///< where each pivot row lies until the panel is done
    Bid<T> bids[kWhole ? 1 : kTallest / kWarpSize];
  };

  static __host__ __device__ size_t shared_bytes(int64_t n, int team) {
    return sizeof(Shared) + (n > kWidth ? sizeof(Line) * solved_columns(team) : 0);
  }

  __device__ PanelFactorizer(const Problem<T>& problem, int64_t b)
      : in_(problem.a[b]),
        out_(problem.lu[b]),
        pivots_(problem.pivots[b]),
        m_(static_cast<int>(problem.a.first.rows)),
        shared_(*reinterpret_cast<Shared*>(shared_memory<char>() +
                                           threadIdx.y * shared_bytes(in_.cols, blockDim.x))) {}

  /// Returns `info`.
  __device__ __forceinline__ int factor() {
    if constexpr (kWhole) {
      factor_panel();
      __syncwarp();
    } else {
      for (; first_ < pivots_.cols; first_ += kWidth) {
        factor_panel();
        for (int j = 0; j < first_; j += kRun<T>) move_run<false>(j, nullptr);
        update_right();
        in_ = out_;
        sync_team();
      }
    }
    return info_;
  }

 private:
  static __host__ __device__ int solved_columns(int team) {
    return team < kSolvedColumns ? team : kSolvedColumns;
  }
  [[nodiscard]] __device__ bool has_row() const { return row_ >= first_ && row_ < m_; }
  static __device__ void sync() {
    if constexpr (kWhole)
      __syncwarp();
    else
      sync_team();
  }

  __device__ __forceinline__ void factor_panel() {
    position_ = row_;
    in_.across(row_, first_, has_row()).load(held_);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      if (first_ + k < pivots_.cols) eliminate(k);
    }
    out_.across(position_, first_, has_row()).store(held_);
  }

  __device__ __forceinline__ void eliminate(int k) {
    const int j = first_ + k;
    const Bid<T> bid = position_ >= j && row_ < m_ ? Bid<T>::of(held_[k], position_) : Bid<T>{};
    int winner = 0;
    if constexpr (kWhole)
      winner = bid.template best_of_lanes<kWidth>().row();
    else
      winner = bid.best_of_team(shared_.bids).row();

    Line& pivot_row = shared_.pivot_rows[kWhole ? k % 2 : k];
    if (position_ == winner) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        if (!kWhole || c >= k / 4 * 4) pivot_row.at[c] = held_[c];
      }
      if (!kWhole) shared_.sources[k] = row_;
      pivots_.store(0, j, winner + 1);
    }
    position_ = position_ == winner ? j : position_ == j ? winner : position_;
    sync();

    if (info_ == 0 && magnitude(pivot_row.at[k]) == 0) info_ = j + 1;
    if (position_ <= j) return;
    held_[k] = multiplier(held_[k], pivot_row.at[k]);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      if (c > k) held_[c] = add_product(held_[c], -held_[k], pivot_row.at[c]);
    }
  }

  __device__ __forceinline__ void update_right() {
    // With only its part of L left, a pivot row takes the same update as the rows below it.
#pragma unroll
    for (int k = 0; k < kWidth; ++k) held_[k] = first_ + k < position_ ? held_[k] : T{};
    Line* solved = reinterpret_cast<Line*>(&shared_ + 1);
    const int count = solved_columns(blockDim.x);
    for (int64_t j = first_ + kWidth; j < in_.cols; j += count) {
      if (row_ < count) solve_column(j + row_, solved[row_]);
      for (int c = 0; c < count && j + c < in_.cols; c += kRun<T>) move_run<true>(j + c, solved + c);
      sync_team();
    }
  }

  /// The panel's rows of column j of U, by forward substitution, a few rows at a time to spare registers.
  __device__ __forceinline__ void solve_column(int64_t j, Line& u) const {
    constexpr int kGroup = 4;
    const int count = m_ - first_;
#pragma unroll 8
    for (int k = 0; k < kWidth; ++k) u.at[k] = k < count ? in_.load(shared_.sources[k], j) : T{};
#pragma unroll 1
    for (int group = 0; group < kWidth / kGroup && group * kGroup < count; ++group) {
      const int top = group * kGroup;
      const Line* lower = shared_.pivot_rows + top;
      T x[kGroup];
#pragma unroll
      for (int k = 0; k < kGroup; ++k) x[k] = u.at[top + k];
#pragma unroll 1
      for (int earlier = 0; earlier < group; ++earlier) {
#pragma unroll
        for (int e = 0; e < kGroup * kGroup; ++e) {
          const int c = earlier * kGroup + e % kGroup;
          x[e / kGroup] = add_product(x[e / kGroup], -lower[e / kGroup].at[c], u.at[c]);
        }
      }
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
#pragma unroll
        for (int c = 0; c < k; ++c) x[k] = add_product(x[k], -lower[k].at[top + c], x[c]);
        u.at[top + k] = top + k < count ? x[k] : T{};
      }
    }
  }

  /// Moves this thread's row to its position in the columns from j on; with kUpdates, less L times `solved`.
  template <bool kUpdates>
  __device__ __forceinline__ void move_run(int64_t j, const Line* solved) const {
    const bool changes = kUpdates ? has_row() : position_ != row_;
    T run[kRun<T>];
    in_.across(row_, j, changes).load(run);
    sync_team();
    if (!changes) return;
#pragma unroll
    for (int c = 0; c < kRun<T>; ++c) {
      if constexpr (kUpdates) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) run[c] = add_product(run[c], -held_[k], solved[c].at[k]);
      }
    }
    out_.across(position_, j).store(run);
  }

  MatrixView<T> in_;  ///< the input for the first panel, then the output
  MatrixView<T> out_;
  MatrixView<int32_t> pivots_;
  int m_;
  Shared& shared_;
  int row_ = static_cast<int>(threadIdx.x);
  int position_ = 0;  ///< where the swaps so far put this thread's row
  int first_ = 0;     ///< the panel's first row and column
  int info_ = 0;
  T held_[kWidth];
};

template <class T, int kWidth, bool kWhole>
__global__ void __launch_bounds__(kTallest) factor_panels(const __grid_constant__ Problem<T> problem) {
  for_each_matrix(problem.a.count, [&](int64_t b) {
    const int info = PanelFactorizer<T, kWidth, kWhole>(problem, b).factor();
    if (threadIdx.x == 0) problem.info[b].store(0, 0, info);
  });
}

template <class T, int kWidth, bool kWhole>
void launch_panels(const Problem<T>& problem, const Launch& launch) {
  const int64_t n = problem.a.first.cols;
  const dim3 block = team_block(kWhole ? kWidth : std::max<int64_t>(problem.a.first.rows, kWarpSize), 64);
  const size_t bytes = PanelFactorizer<T, kWidth, kWhole>::shared_bytes(n, block.x);
  launch_kernel(factor_panels<T, kWidth, kWhole>, team_grid(problem.a.count, block, bytes, launch), launch,
                problem);
}

void run_panels(const GetrfArgs& args, const Launch& launch) {
  const int64_t side = std::max(args.a.shape[1], args.a.shape[2]);
  if (args.a.dtype == DType::f32 && side <= 32) {
    const Problem<float> problem(args);
    if (side <= 8) return launch_panels<float, 8, true>(problem, launch);
    if (side <= 16) return launch_panels<float, 16, true>(problem, launch);
    return launch_panels<float, 32, true>(problem, launch);
  }
  dispatch_scalar(args.a.dtype, [&]<class T>(T /*zero*/) {
    launch_panels<T, 128 / sizeof(T), false>(Problem<T>(args), launch);
  });
}

const char* panels_decline(const GetrfArgs& args) {
  return args.a.shape[row_axis(args.layout)] > kTallest ? "m is above 512" : nullptr;
}

template <class T>
__device__ int find_pivot(const MatrixView<T>& w, int j) {
  Bid<T> bid{};
  Real<T> largest = -1;
  for (int64_t i = int64_t{j} + threadIdx.x; i < w.rows; i += blockDim.x) {
    const T value = w.load(i, j);
    if (magnitude(value) <= largest) continue;
    largest = magnitude(value);
    bid = Bid<T>::of(value, static_cast<int>(i));
  }
  return bid.best_of_team(shared_memory<Bid<T>>()).row();
}

template <class T>
__global__ void factor_unblocked(const __grid_constant__ Problem<T> problem) {
  for_each_matrix(problem.a.count, [&](int64_t b) {
    const MatrixView<T> w = problem.lu[b];
    copy_matrix(problem.a[b], w);
    int info = 0;
    for (int j = 0; j < problem.pivots.first.cols; ++j) {
      const int winner = find_pivot(w, j);
      if (threadIdx.x == 0) problem.pivots[b].store(0, j, winner + 1);
      for (int64_t c = threadIdx.x; c < w.cols; c += blockDim.x) {
        const T displaced = w.load(j, c);
        w.store(j, c, w.load(winner, c));
        w.store(winner, c, displaced);
      }
      sync_team();
      const T pivot = w.load(j, j);
      if (info == 0 && magnitude(pivot) == 0) info = j + 1;
      for (int64_t i = int64_t{j} + 1 + threadIdx.x; i < w.rows; i += blockDim.x)
        w.store(i, j, multiplier(w.load(i, j), pivot));
      sync_team();
      for_each_element(w, j + 1, [&](int64_t i, int64_t c) {
        w.store(i, c, add_product(w.load(i, c), -w.load(i, j), w.load(j, c)));
      });
      sync_team();
    }
    if (threadIdx.x == 0) problem.info[b].store(0, 0, info);
  });
}

void run_unblocked(const GetrfArgs& args, const Launch& launch) {
  const int64_t side = std::max(args.a.shape[1], args.a.shape[2]);
  const dim3 block = team_block(std::clamp<int64_t>(side, kWarpSize, kUnblockedThreads), 1);
  dispatch_scalar(args.a.dtype, [&]<class T>(T /*zero*/) {
    const Grid grid = team_grid(args.a.shape[0], block, sizeof(Bid<T>) * block.x / kWarpSize, launch);
    launch_kernel(factor_unblocked<T>, grid, launch, Problem<T>(args));
  });
}

}  // namespace

Kernels<GetrfArgs> GetrfArgs::kernels() {
  static constexpr std::array<Kernel<GetrfArgs>, 2> kKernels = {{
      {.name = "panels",
       .run = run_panels,
       .declines = panels_decline,
       .where = "m<=512 strides=any align=1 empty=true alias=true"},
      {.name = "unblocked", .run = run_unblocked},
  }};
  return kKernels;
}

}  // namespace karat::kernels
