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

/// Adds up the sums of the block's teams, which all cover the same columns, and writes the group's partials.
template <int kPacks, bool kPlain, bool kRagged>
__device__ __forceinline__ void write_partials(const Backward& problem,
                                               const Columns<kPacks, kPlain, kRagged>& columns, float2* table,
                                               const Floats (&dgamma)[kPacks],
                                               const Floats (&dbeta)[kPacks]) {
  const int64_t begin = columns.first() + columns.begin();
  const int count = columns.end() - columns.begin();
  const auto entry = [&](unsigned team, int col) -> float2& {
    const unsigned index = team * columns.width() + col;
    return table[index + index / 16];  // spreads the packs of neighbouring threads over the banks
  };
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if ((columns.inside(k) >> i & 1) != 0)
        entry(threadIdx.y, columns.offset(k) - columns.begin() + i) = {dgamma[k][i], dbeta[k][i]};
    }
  }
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
  const auto columns = Columns<kPacks, kPlain, kRagged>::template aligned_with<kBytes>(problem.dx);
  const StagedRows<kBytes, kPacks, kPlain, kRagged> x(problem.x, columns);
  const StagedRows<kDyBytes, kPacks, kPlain, kRagged> dy(problem.dy, columns);
  const auto slot = [&](int stage) { return team_slot(Sums::kScratchBytes, problem.team_bytes, stage); };
  const auto fetch = [&](int64_t row, int stage) {
    x.fetch(row, slot(stage));
    dy.fetch(row, slot(stage) + x.slot_bytes());
  };
  Saved next = Saved::of(problem, first_row());
  fetch_first_rows(problem.dx.rows, fetch);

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
    const bool has_addends = !kRagged && problem.dresidual_out.data != nullptr && row < problem.dx.rows;
    Pack<kBytes> early_addends[kPacks] =
        {};  // only the plain instances have the registers to load them this early
    if (kPlain && has_addends) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (columns.inside(k) != 0)
          early_addends[k] =
              *reinterpret_cast<const Pack<kBytes>*>(addends.start + columns.start(k) * kBytes);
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
    if (problem.means == nullptr) sums = row_sums.template add<2>(sums);
    if (row >= problem.dx.rows) return;
    const float2 means = problem.means == nullptr ? problem.means_of(sums) : problem.means[row];
    columns.template store<kBytes>(problem.dx, row, [&](int k) {
      Floats dx;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) dx[i] = saved.rsigma * (t[k][i] - means.x - n[k][i] * means.y);
      if (has_addends) {
        const Floats more =
            widen(kPlain ? early_addends[k] : load_pack<kBytes>(addends, columns.start(k)), problem.dx.dtype);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) dx[i] += more[i];
      }
      return narrow<kBytes>(dx, problem.dx.dtype);
    });
  });
  __syncthreads();  // the table takes over the stages
  write_partials(problem, columns, reinterpret_cast<float2*>(shared_memory<char>() + Sums::kScratchBytes),
                 dgamma, dbeta);
}

inline Tiling tiling_of(const NormBwdArgs& args, const Launch& launch) {
  return {args.dx, size_of(args.x.dtype) + size_of(args.dy.dtype), args.options, launch};
}

/// Whether 16-bit rows that are not plain are aligned alike in x, dy and dx, and in all the rows of a team.
inline bool is_ragged(const NormBwdArgs& args, const Tiling& tiling) {
  const auto is_like_dx = [&](const TensorView& view) {
    const auto distance = reinterpret_cast<intptr_t>(view.data) - reinterpret_cast<intptr_t>(args.dx.data);
    return size_of(view.dtype) == 2 && view.strides[1] == 1 && distance % kChunkBytes == 0 &&
           (view.strides[0] - args.dx.strides[0]) % kPackSize == 0;
  };
  const int64_t row_stride = int64_t{tiling.grid(0, tiling.most_groups()).blocks.y} * tiling.block.y;
  return !is_plain(args.dx) && is_like_dx(args.dx) && is_like_dx(args.x) && is_like_dx(args.dy) &&
         !args.dresidual_out.present() &&
         (!tiling.rows_differ_in_alignment || row_stride % kPackSize == 0 || row_stride >= tiling.rows);
}

template <class Sums>
void launch_backward(const NormBwdArgs& args, const Launch& launch, float2* means = nullptr) {
  const Tiling tiling = tiling_of(args, launch);
  Backward problem = Backward::of(args, tiling, launch);
  problem.means = means;
  int64_t groups = 0;
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    dispatch_size<2, 4>(args.dy.dtype, [&](auto dy_bytes) {
      constexpr int kBytes = decltype(bytes)::value;
      constexpr int kDyBytes = decltype(dy_bytes)::value;
      dispatch_plain<std::max(kBytes, kDyBytes)>(
          is_plain(args.x) && is_plain(args.dy) && is_plain(args.dx) &&
              (!args.dresidual_out.present() || is_plain(args.dresidual_out)),
          [&](auto plain) {
            auto* kernel = norm_backward_kernel<kBytes, kDyBytes, plain, Sums>;
            if constexpr (std::is_same_v<Sums, TeamSums>) {  // only then is the grid known beforehand
              if (is_ragged(args, tiling)) kernel = norm_backward_kernel<2, 2, true, Sums, true>;
            }
            groups = Sums::launch(kernel, tiling, launch, problem);
          });
    });
  });
  launch_column_sums(groups, launch, {problem.dgamma_partials, args.dgamma},
                     {problem.dbeta_partials, args.options.centered ? args.dbeta : TensorView{}});
}

}  // namespace karat::kernels::norm
