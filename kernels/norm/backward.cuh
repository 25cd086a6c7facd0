// The backward norms. With n = (x - mu) * rsigma and t = dy * gain,
//
//   dx = rsigma * (t - mean(t) - n * mean(t * n))      dgamma = sum of dy * n      dbeta = sum of dy
//
// x and dy are read once. Each thread keeps its columns' dgamma and dbeta in registers, each group leaves one
// row of partial sums in the workspace, and a second kernel adds those in a fixed order.
#pragma once

#include "common/column_sums.cuh"
#include "norm/staged_rows.cuh"

namespace karat::kernels::norm {

struct Backward {
  StagedInput dy, x;
  Matrix dx, dresidual_out, gamma, mu, rsigma;
  NormOptions options;
  float inverse_cols;
  int team_bytes;
  float* dgamma_partials;  ///< [groups, cols]
  float* dbeta_partials;
  float2* means = nullptr;  ///< of t and t * n in each row, if an earlier kernel has written them

  static Backward of(const NormBwdArgs& args, const Tiling& tiling, const Launch& launch) {
    auto* partials = static_cast<float*>(launch.workspace);
    return {.dy = StagedInput::of(args.dy),
            .x = StagedInput::of(args.x),
            .dx = Matrix::of(args.dx),
            .dresidual_out = Matrix::of(args.dresidual_out),
            .gamma = Matrix::of(args.gamma),
            .mu = Matrix::of(args.mu),
            .rsigma = Matrix::of(args.rsigma),
            .options = args.options,
            .inverse_cols = 1 / static_cast<float>(args.x.shape[1]),
            .team_bytes = tiling.team_bytes,
            .dgamma_partials = partials,
            .dbeta_partials = partials + tiling.most_groups() * args.x.shape[1]};
  }

  [[nodiscard]] __device__ float2 means_of(float2 sums) const {
    return {options.centered ? sums.x * inverse_cols : 0, sums.y * inverse_cols};
  }
};

/// A row's saved statistics; zeros past the last row.
struct Saved {
  float mu = 0;
  float rsigma = 0;

  __device__ static Saved of(const Backward& problem, int64_t row) {
    if (row >= problem.dx.rows) return {};
    return {problem.options.centered ? statistic(problem.mu, row) : 0, statistic(problem.rsigma, row)};
  }

  [[nodiscard]] __device__ float normalise(float x) const { return (x - mu) * rsigma; }
};

/// Ragged rows are 16-bit ones that are not plain, but aligned alike in every matrix, and in all the rows of
/// a team. Their aligned packs are taken as plain. That leaves up to 7 elements at each end, of which the
/// first 16 threads of a team own one each.
class RaggedEnd {
 public:
  RaggedEnd() = default;

  /// For packs that cover columns [first, end).
  __device__ RaggedEnd(const Backward& problem, int first, int64_t end) {
    const auto rank = static_cast<int>(threadIdx.x);
    if (blockIdx.x == 0 && rank < first) col_ = rank;
    if (blockIdx.x + 1 == gridDim.x && rank >= kPackSize && end + rank - kPackSize < problem.dx.cols)
      col_ = static_cast<int>(end) + rank - kPackSize;
    if (exists()) gain_ = load_gains(problem.gamma, problem.options.gain, col_)[0];
    fetch(problem, first_row());
  }

  [[nodiscard]] __device__ bool exists() const { return col_ >= 0; }
  [[nodiscard]] __device__ int col() const { return col_; }
  [[nodiscard]] __device__ float2 gradients() const { return gradients_; }

  /// Adds the element to the sums of its row and column, and starts loading that of the team's next row.
  __device__ __forceinline__ void add(const Backward& problem, int64_t row, const Saved& saved,
                                      float2& sums) {
    if (!exists()) return;
    const float dy = widen_pair(dy_, problem.dy.matrix.dtype).x;
    n_ = saved.normalise(widen_pair(x_, problem.dx.dtype).x);
    t_ = dy * gain_;
    gradients_ = {gradients_.x + dy * n_, gradients_.y + dy};
    sums = {sums.x + t_, sums.y + t_ * n_};
    fetch(problem, row + row_stride());
  }

  __device__ __forceinline__ void store(const Backward& problem, int64_t row, const Saved& saved,
                                        float2 means) const {
    if (!exists()) return;
    float dx = saved.rsigma * (t_ - means.x - n_ * means.y);
    if (problem.dresidual_out.data != nullptr)
      dx += widen_pair(at(problem.dresidual_out, row), problem.dx.dtype).x;
    at(problem.dx, row) = static_cast<uint16_t>(narrow_pair(dx, 0, problem.dx.dtype));
  }

 private:
  [[nodiscard]] __device__ uint16_t& at(const Matrix& matrix, int64_t row) const {
    return reinterpret_cast<uint16_t*>(matrix.row(row).start)[col_];
  }

  __device__ __forceinline__ void fetch(const Backward& problem, int64_t row) {
    x_ = dy_ = 0;
    if (!exists() || row >= problem.dx.rows) return;
    x_ = at(problem.x.matrix, row);
    dy_ = at(problem.dy.matrix, row);
  }

  int col_ = -1;
  uint32_t x_ = 0, dy_ = 0;
  float gain_ = 0, n_ = 0, t_ = 0;
  float2 gradients_ = {0, 0};  ///< of gamma and beta
};

/// Adds up the sums of the block's teams, which all cover the same columns, and writes the group's partials.
template <int kPacks, bool kPlain>
__device__ __forceinline__ void write_partials(const Backward& problem,
                                               const Columns<kPacks, kPlain>& columns, float2* table,
                                               const Floats (&dgamma)[kPacks], const Floats (&dbeta)[kPacks],
                                               const RaggedEnd& ragged_end) {
  const int64_t begin = blockIdx.x == 0 ? 0 : columns.first();
  const int64_t end = blockIdx.x + 1 == gridDim.x ? problem.dx.cols : columns.first() + columns.end();
  const auto count = static_cast<int>(std::min(end, problem.dx.cols) - begin);
  const auto entry = [&](unsigned team, int64_t col) -> float2& {
    const unsigned index = team * count + static_cast<unsigned>(col);
    return table[index + index / 16];  // spreads the packs of neighbouring threads over the banks
  };
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if ((columns.inside(k) >> i & 1) != 0)
        entry(threadIdx.y, columns.start(k) - begin + i) = {dgamma[k][i], dbeta[k][i]};
    }
  }
  if (ragged_end.exists()) entry(threadIdx.y, ragged_end.col() - begin) = ragged_end.gradients();
  __syncthreads();
  const int threads = static_cast<int>(blockDim.x * blockDim.y);
  for (int col = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x); col < count; col += threads) {
    float2 sums = {0, 0};
    for (unsigned team = 0; team < blockDim.y; ++team)
      sums = {sums.x + entry(team, col).x, sums.y + entry(team, col).y};
    const int64_t index = blockIdx.y * problem.dx.cols + begin + col;
    problem.dgamma_partials[index] = sums.x;
    if (problem.options.centered) problem.dbeta_partials[index] = sums.y;
  }
}

template <int kBytes, int kDyBytes, bool kPlain, class Sums, bool kRagged = false>
__global__ void __launch_bounds__(kBlockThreads, 1)
    norm_backward_kernel(const __grid_constant__ Backward problem) {
  constexpr int kPacks = packs_per_thread(kBytes + kDyBytes);
  const int head = kRagged ? first_pack_start<kBytes>(first_row_of(problem.dx)) & (kPackSize - 1) : 0;
  const int64_t tail = head + ((problem.dx.cols - head) & -kPackSize);
  const auto columns = kRagged ? Columns<kPacks, kPlain>(head, tail)
                               : Columns<kPacks, kPlain>::template aligned_with<kBytes>(problem.dx);
  const StagedRows<kBytes, kPacks, kPlain> x(problem.x, columns);
  const StagedRows<kDyBytes, kPacks, kPlain> dy(problem.dy, columns);
  const auto slot = [&](int stage) { return team_slot(Sums::kScratchBytes, problem.team_bytes, stage); };
  const auto fetch = [&](int64_t row, int stage) {
    x.fetch(row, slot(stage));
    dy.fetch(row, slot(stage) + x.slot_bytes());
  };
  Saved next = Saved::of(problem, first_row());
  fetch_first_rows(problem.dx.rows, fetch);

  RaggedEnd ragged_end = kRagged ? RaggedEnd(problem, head, tail) : RaggedEnd();
  Sums row_sums;
  Floats gains[kPacks];
  Floats dgamma[kPacks] = {};
  Floats dbeta[kPacks] = {};
#pragma unroll
  for (int k = 0; k < kPacks; ++k)
    gains[k] = load_gains(problem.gamma, problem.options.gain, columns.start(k));

  for_each_row(problem.dx.rows, fetch, [&](int64_t row, int stage) {
    const Saved saved = next;
    next = Saved::of(problem, row + row_stride());
    const Line addends = problem.dresidual_out.row(row);
    const bool has_addends = problem.dresidual_out.data != nullptr && row < problem.dx.rows;
    const auto load_addend = [&](int k) {
      if (!kPlain) return load_pack<kBytes>(addends, columns.start(k));
      return *reinterpret_cast<const Pack<kBytes>*>(addends.start + columns.start(k) * kBytes);
    };
    constexpr bool kLoadsEarly = kPlain && !kRagged;  // the others lack the registers
    Pack<kBytes> early_addends[kPacks] = {};
    if (kLoadsEarly && has_addends) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (columns.inside(k) != 0) early_addends[k] = load_addend(k);
      }
    }
    Floats n[kPacks];
    Floats t[kPacks];
    x.read(row, slot(stage), n);
    dy.read(row, slot(stage) + x.slot_bytes(), t);
    float2 sums = {0, 0};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        n[k][i] = saved.normalise(n[k][i]);
        dgamma[k][i] += t[k][i] * n[k][i];
        dbeta[k][i] += t[k][i];
        t[k][i] *= gains[k][i];
        sums = {sums.x + t[k][i], sums.y + t[k][i] * n[k][i]};
      }
    }
    ragged_end.add(problem, row, saved, sums);
    if (problem.means == nullptr) sums = row_sums.template add<2>(sums);
    if (row >= problem.dx.rows) return;
    const float2 means = problem.means == nullptr ? problem.means_of(sums) : problem.means[row];
    ragged_end.store(problem, row, saved, means);
    columns.template store<kBytes>(problem.dx, row, [&](int k) {
      Floats dx;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) dx[i] = saved.rsigma * (t[k][i] - means.x - n[k][i] * means.y);
      if (has_addends) {
        const Floats more = widen(kLoadsEarly ? early_addends[k] : load_addend(k), problem.dx.dtype);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) dx[i] += more[i];
      }
      return narrow<kBytes>(dx, problem.dx.dtype);
    });
  });
  __syncthreads();  // the table takes over the stages
  write_partials(problem, columns, reinterpret_cast<float2*>(shared_memory<char>() + Sums::kScratchBytes),
                 dgamma, dbeta, ragged_end);
}

inline Tiling tiling_of(const NormBwdArgs& args, const Launch& launch) {
  return {args.dx, size_of(args.x.dtype) + size_of(args.dy.dtype), args.options, launch};
}

inline bool is_plain(const NormBwdArgs& args) {
  return is_plain(args.x) && is_plain(args.dy) && is_plain(args.dx) &&
         (!args.dresidual_out.present() || is_plain(args.dresidual_out));
}

/// Whether the rows are ragged, given a grid that keeps their alignment.
inline bool is_ragged(const NormBwdArgs& args) {
  const auto is_like_dx = [&](const TensorView& view) {
    const auto distance = reinterpret_cast<intptr_t>(view.data) - reinterpret_cast<intptr_t>(args.dx.data);
    return size_of(view.dtype) == 2 && view.strides[1] == 1 && distance % kChunkBytes == 0 &&
           (view.strides[0] - args.dx.strides[0]) % kPackSize == 0;
  };
  constexpr int64_t kShortest = int64_t{17} * kPackSize;  // for a team of 16
  return !is_plain(args.dx) && is_like_dx(args.dx) && is_like_dx(args.x) && is_like_dx(args.dy) &&
         (!args.dresidual_out.present() || is_like_dx(args.dresidual_out)) && args.dx.shape[1] >= kShortest &&
         args.dx.shape[1] < 1 << 20;
}

inline Tiling ragged_tiling_of(const NormBwdArgs& args, const Launch& launch) {
  return {args.dx, args.dx.shape[1] / kPackSize, 4, args.options, launch};
}

template <class Sums>
void launch_backward(const NormBwdArgs& args, const Launch& launch, float2* means = nullptr) {
  Tiling tiling = tiling_of(args, launch);
  void (*kernel)(Backward) = nullptr;
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    dispatch_size<2, 4>(args.dy.dtype, [&](auto dy_bytes) {
      constexpr int kBytes = decltype(bytes)::value;
      constexpr int kDyBytes = decltype(dy_bytes)::value;
      dispatch_plain<std::max(kBytes, kDyBytes)>(
          is_plain(args), [&](auto plain) { kernel = norm_backward_kernel<kBytes, kDyBytes, plain, Sums>; });
    });
  });
  if (is_ragged(args)) {
    const auto ragged_kernel = norm_backward_kernel<2, 2, true, Sums, true>;
    const Tiling ragged = ragged_tiling_of(args, launch);
    // A row of 8193 has the whole packs of one block, but only a cluster of two or more may send sums.
    const bool keeps_cluster = ragged.segments > 1 || tiling.segments == 1;
    if (keeps_cluster && ragged.keeps_alignment(Sums::grid(ragged_kernel, ragged))) {
      kernel = ragged_kernel;
      tiling = ragged;
    }
  }
  Backward problem = Backward::of(args, tiling, launch);
  problem.means = means;
  const Grid grid = Sums::grid(kernel, tiling);
  Sums::launch(kernel, grid, launch, problem);
  launch_column_sums(grid.blocks.y, launch, {problem.dgamma_partials, args.dgamma},
                     {problem.dbeta_partials, args.options.centered ? args.dbeta : TensorView{}});
}

}  // namespace karat::kernels::norm
