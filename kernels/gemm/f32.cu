// The product for full f32, which tensor cores do not have: dense or batched, with any strides.
//
// A block computes a square tile of d. A step of terms travels from global memory to registers while the step
// before it is multiplied, and then into the other of two stages. For the largest tile, each thread holds
// 16 x 8 results, so six 16-byte reads of shared memory feed 128 multiply-adds. A smaller tile takes longer
// steps, which several teams of threads share out; their sums are added in a fixed order at the end.
#include "gemm/epilogue.cuh"
#include "gemm/kernels.h"

namespace karat::kernels {
namespace {

/// A thread holds 4 * kRowQuads by 4 * kColQuads results, and a team takes kTeamTerms terms of each step.
template <int kSide, int kRowQuadsValue, int kColQuadsValue, int kTeamsValue, int kTeamTermsValue>
struct Tiling {
  static constexpr int kTile = kSide;
  static constexpr int kRowQuads = kRowQuadsValue;
  static constexpr int kColQuads = kColQuadsValue;
  static constexpr int kTeams = kTeamsValue;
  static constexpr int kTeamTerms = kTeamTermsValue;
  static constexpr int kStep = kTeams * kTeamTerms;
  static constexpr int kTeamThreads = kTile * kTile / (16 * kRowQuads * kColQuads);
  static constexpr int kThreads = kTeams * kTeamThreads;
  /// The side of a square within which neighbouring threads hold neighbouring results.
  static constexpr int kPatch = std::min(kTile, 64);

  struct Stage {
    alignas(16) float values[kStep][kTile + 4];  // the padding spreads a column over the banks
  };
  union Shared {
    Stage stages[2][2];
    float4 sums[kTeams > 1 ? kTeams * kTile * kTile / 4 : 1];
  };
};

/// A thread's share of one operand's steps: runs of four elements along the contiguous axis.
template <class T>
class Share {
 public:
  __device__ Share(const Stack& stack, int64_t batch, int64_t first_row)
      : stack_(stack), is_k_major_(stack.col_stride < stack.row_stride) {
    const int64_t pitch = is_k_major_ ? stack.row_stride : stack.col_stride;
    const float* tile = static_cast<const float*>(stack.data) + stack.index(batch, first_row, 0);
    rows_ = static_cast<int>(std::min<int64_t>(stack.rows - first_row, T::kTile));
    has_vectors_ = (is_k_major_ ? stack.col_stride == 1 : stack.row_stride == 1 && rows_ % 4 == 0) &&
                   pitch % 4 == 0 && reinterpret_cast<uintptr_t>(tile) % 16 == 0;
    next_ = tile + stack.index(0, row(0), term(0));
    run_stride_ = stack.index(0, row(1) - row(0), term(1) - term(0));
  }

  /// Reads the next step, with zeros from term `terms` on. Rows past the last hold stale values.
  __device__ __forceinline__ void fetch(int terms) {
    if (has_vectors_ && terms == T::kStep) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (row(run) < rows_) held_[run] = *reinterpret_cast<const float4*>(next_ + run * run_stride_);
      }
    } else {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int rows = rows_ - row(run);
        const int left = terms - term(run);
        const int count = rows <= 0 || left <= 0 ? 0 : is_k_major_ ? left : rows;
        const float* first = next_ + run * run_stride_;
        const int64_t step = is_k_major_ ? stack_.col_stride : stack_.row_stride;
        const auto element = [&](int i) { return i < count ? first[i * step] : 0; };
        held_[run] = {element(0), element(1), element(2), element(3)};
      }
    }
    next_ += T::kStep * stack_.col_stride;
  }

  __device__ __forceinline__ void put(typename T::Stage& stage) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int i = row(run);
      const int p = term(run);
      if (is_k_major_) {
        stage.values[p][i] = held_[run].x;
        stage.values[p + 1][i] = held_[run].y;
        stage.values[p + 2][i] = held_[run].z;
        stage.values[p + 3][i] = held_[run].w;
      } else {
        *reinterpret_cast<float4*>(&stage.values[p][i]) = held_[run];
      }
    }
  }

 private:
  static constexpr int kRuns = T::kTile * T::kStep / 4 / T::kThreads;
  static constexpr int kPairs =
      T::kThreads / 2;  ///< of threads, each of which reads 32 bytes of a k-major row

  [[nodiscard]] __device__ int row(int run) const {
    const auto thread = static_cast<int>(threadIdx.x);
    return is_k_major_ ? thread / 2 % T::kTile + run * kPairs % T::kTile : thread % (T::kTile / 4) * 4;
  }
  [[nodiscard]] __device__ int term(int run) const {
    const auto thread = static_cast<int>(threadIdx.x);
    return is_k_major_ ? thread % 2 * 4 + (thread / 2 / T::kTile + run * kPairs / T::kTile) * 8
                       : thread / (T::kTile / 4) + run * (T::kStep / kRuns);
  }

  const Stack& stack_;
  bool is_k_major_;
  bool has_vectors_;
  int rows_;
  const float* next_;
  int64_t run_stride_;
  float4 held_[kRuns] = {};
};

/// Reads kQuads runs of four values. A warp's runs are adjacent, and a thread's spread over kPatch values.
template <int kPatch, int kCount>
__device__ __forceinline__ void read_quads(float (&values)[kCount], const float* first) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(first + i * kPatch / kCount);
    values[i] = four.x;
    values[i + 1] = four.y;
    values[i + 2] = four.z;
    values[i + 3] = four.w;
  }
}

template <class T, int kRows, int kCols>
__device__ __forceinline__ void multiply_stage(float (&sums)[kRows][kCols], const typename T::Stage& a,
                                               const typename T::Stage& b, int team, int row, int col) {
#pragma unroll
  for (int p = 0; p < T::kTeamTerms; ++p) {
    float left[kRows];
    float right[kCols];
    read_quads<T::kPatch>(left, &a.values[team * T::kTeamTerms + p][row]);
    read_quads<T::kPatch>(right, &b.values[team * T::kTeamTerms + p][col]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) sums[i][j] = fmaf(left[i], right[j], sums[i][j]);
    }
  }
}

struct Problem : Product {
  Finisher finisher;
  bool is_plain;  ///< d gets the f32 sums as they are

  explicit Problem(const Product& p)
      : Product(p),
        finisher(p),
        is_plain(p.d.dtype == DType::f32 && p.d.col_stride == 1 && p.c.data == nullptr && p.alpha == 1 &&
                 p.bias.data == nullptr && p.finish == Finish::none) {}
};

__device__ KARAT_NOINLINE void finish_quad(const Finisher& finisher, Strip strip, float4 four) {
  finisher.finish(strip, {{four.x, four.y, four.z, four.w}}, {});
}

__device__ KARAT_NOINLINE void store_quad(const Problem& p, int64_t batch, int64_t row, int64_t col,
                                          float4 four) {
  if (row >= p.m || col >= p.n) return;
  float* target = static_cast<float*>(p.d.data) + p.d.index(batch, row, col);
  if (p.is_plain && col + 4 <= p.n && reinterpret_cast<uintptr_t>(target) % 16 == 0) {
    *reinterpret_cast<float4*>(target) = four;
  } else {
    const int step = p.is_gated() ? 2 : 1;
    finish_quad(p.finisher, p.finisher.strip(batch, row, col / step, 4 / step), four);
  }
}

template <class T>
__device__ __forceinline__ void add_teams(const Problem& p, const typename T::Shared& shared, int64_t batch,
                                          int64_t first_row, int64_t first_col) {
  constexpr int kQuads = T::kTile * T::kTile / 4;
  __syncthreads();
  for (auto quad = static_cast<int>(threadIdx.x); quad < kQuads; quad += T::kThreads) {
    float4 total = {};
#pragma unroll
    for (int team = 0; team < T::kTeams; ++team) {
      const float4 part = shared.sums[team * kQuads + quad];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    store_quad(p, batch, first_row + 4 * quad / T::kTile, first_col + 4 * quad % T::kTile, total);
  }
  __syncthreads();  // the next tile overwrites the sums
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, 256 / T::kThreads)
    f32_product_kernel(const __grid_constant__ Problem p) {
  constexpr int kTile = T::kTile;
  constexpr int kDown = T::kPatch / (4 * T::kRowQuads);  // threads in a patch
  constexpr int kAcross = T::kPatch / (4 * T::kColQuads);
  auto& shared = *shared_memory<typename T::Shared>();
  const int team = T::kTeams > 1 ? static_cast<int>(threadIdx.x) / T::kTeamThreads : 0;
  const int thread = static_cast<int>(threadIdx.x) % T::kTeamThreads;
  const int patch = thread / (kDown * kAcross);
  const int row = patch / 2 * T::kPatch + thread / kAcross % kDown * 4;
  const int col = patch % 2 * T::kPatch + thread % kAcross * 4;
  const int64_t tiles_down = ceil_div(p.m, kTile);
  const int64_t tiles_across = ceil_div(p.n, kTile);
  for (int64_t tile = blockIdx.x; tile < p.g * tiles_down * tiles_across; tile += gridDim.x) {
    const auto [line, across] = divide(tile, tiles_across);
    const auto [batch, down] = divide(line, tiles_down);
    Share<T> a(p.a.values, batch, down * kTile);
    Share<T> b(p.b.values, batch, across * kTile);
    const auto fetch = [&](int64_t terms_left) {
      a.fetch(static_cast<int>(std::min(terms_left, int64_t{T::kStep})));
      b.fetch(static_cast<int>(std::min(terms_left, int64_t{T::kStep})));
    };
    float sums[4 * T::kRowQuads][4 * T::kColQuads] = {};
    fetch(p.k);
    int turn = 0;
    for (int64_t left = p.k; left > 0; left -= T::kStep, turn ^= 1) {
      a.put(shared.stages[turn][0]);
      b.put(shared.stages[turn][1]);
      __syncthreads();  // which also keeps the next step from overwriting the one before this
      fetch(left - T::kStep);
      multiply_stage<T>(sums, shared.stages[turn][0], shared.stages[turn][1], team, row, col);
    }
    __syncthreads();  // the teams' sums, or the next tile, may overwrite the stage that this one ended on
#pragma unroll
    for (int i = 0; i < 4 * T::kRowQuads; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * T::kColQuads; j += 4) {
        const int own_row = row + i / 4 * 4 * kDown + i % 4;
        const int own_col = col + j * kAcross;
        const float4 four = {sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
        if constexpr (T::kTeams > 1) {
          shared.sums[((team * kTile + own_row) * kTile + own_col) / 4] = four;
        } else {
          store_quad(p, batch, down * kTile + own_row, across * kTile + own_col, four);
        }
      }
    }
    if constexpr (T::kTeams > 1) add_teams<T>(p, shared, batch, down * kTile, across * kTile);
  }
}

struct Instance {
  int tile, step;
  double step_cycles;  ///< on an H100's multiprocessor that is full of blocks
  void (*kernel)(Problem);
  unsigned threads;
  size_t shared_bytes;
};

template <class T>
constexpr Instance instance(double step_cycles) {
  return {T::kTile, T::kStep, step_cycles, f32_product_kernel<T>, T::kThreads, sizeof(typename T::Shared)};
}

}  // namespace

const char* f32_declines(const Product& product) {
  if (product.a.values.dtype != DType::f32) return "the dtype is not f32";
  if (product.batching != Batching::whole) return "the sum runs over several batches";
  if (product.gates_halves()) return "the gate joins columns of different tiles";
  return product.is_empty() || product.k == 0 ? "the product is empty" : nullptr;
}

void run_f32(const Product& product, const Launch& launch) {
  const std::array instances = {
      instance<Tiling<128, 4, 2, 1, 8>>(1400), instance<Tiling<64, 2, 2, 4, 8>>(1820),
      instance<Tiling<32, 2, 2, 16, 8>>(2700), instance<Tiling<16, 1, 1, 16, 16>>(2600)};
  const auto count_tiles = [&](const Instance& each) {
    return product.g * ceil_div(product.m, each.tile) * ceil_div(product.n, each.tile);
  };
  const auto cycles = [&](const Instance& each) {
    constexpr double kFixedSteps = 2;
    return each.step_cycles * static_cast<double>(ceil_div(count_tiles(each), usable_sms(launch))) *
           (static_cast<double>(ceil_div(product.k, each.step)) + kFixedSteps);
  };
  const Instance& best =
      *std::min_element(instances.begin(), instances.end(),
                        [&](const Instance& x, const Instance& y) { return cycles(x) < cycles(y); });
  launch_kernel(best.kernel, {blocks_for(count_tiles(best), launch), best.threads, best.shared_bytes}, launch,
                Problem(product));
}

}  // namespace karat::kernels
