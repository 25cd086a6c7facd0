// Cross-entropy. Forward, a team reads a row once and keeps a running maximum and sum; few rows are cut into
// parts, to fill the GPU. Backward is element-wise. One block joins the parts, adds up the rows' losses and
// counts the labelled rows, in a fixed order.
#include <numbers>

#include "common/overlap.cuh"
#include "common/strided.cuh"
#include "common/team.cuh"
#include "common/whole_packs.cuh"
#include "karat/loss.h"

namespace karat::kernels {
namespace {

constexpr float kLog2e = std::numbers::log2e_v<float>;
constexpr int kLargestRowTeam = 256;
/// The teams that a large GPU holds at once.
constexpr int64_t kWave = 528, kMostParts = 32;

/// A thread has 64 bytes in flight.
template <int kBytes>
constexpr int kUnroll = 8 / kBytes;

struct Rows {
  Strided<2> logits;
  Strided<1> labels, lse, loss;  ///< backward, `loss` is its gradient
  CrossEntropy options;
  int64_t count;
  /// z = unit * units(x).
  float unit, tanh_factor;

  template <class Args>
  Rows(const Args& args, const TensorView& losses)
      : logits(args.logits),
        labels(args.labels),
        lse(args.lse),
        loss(losses),
        options(args.options),
        count(args.logits.shape[0]),
        unit(options.soft_cap > 0 ? options.soft_cap : options.logit_scale),
        tanh_factor(static_cast<float>(2 * std::numbers::log2e * options.logit_scale / unit)) {}

  [[nodiscard]] __device__ __forceinline__ float units(float x) const {
    return options.soft_cap > 0 ? 1 - 2 * reciprocal_flushing(1 + exp2_flushing(x * tanh_factor)) : x;
  }
  [[nodiscard]] __device__ __forceinline__ Floats units(Floats x) const {
    if (!(options.soft_cap > 0)) return x;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) x[i] = units(x[i]);
    return x;
  }
};

/// Of the scores that a thread has seen, or those of a part of a row.
struct alignas(16) Running {
  float max = -INFINITY;  ///< in units
  float powers = 0;
  float scores = 0;  ///< scaled first, as their sum in units may overflow
  float at_label = 0;

  template <int kCount>
  __device__ __forceinline__ void add(const float (&x)[kCount], float unit, bool needs_scores) {
    const float log2_unit = unit * kLog2e;
    float largest = max, sums[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest = fmaxf(largest, x[i]);
    raise_to(largest, log2_unit);
    const float offset = max == -INFINITY ? 0 : max;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i % 2] += exp2_flushing((x[i] - offset) * log2_unit);
    powers += sums[0] + sums[1];
    if (!needs_scores) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += unit * x[i];
    scores += sum;
  }

  __device__ __forceinline__ void raise_to(float largest, float log2_unit) {
    if (largest > max) powers *= exp2_flushing((max - largest) * log2_unit);
    max = largest;
  }
};

struct Forward {
  Rows rows;
  int64_t parts, part_packs;
  Running* of_parts;  ///< [n, parts], if there are several
  float* total;       ///< with a reduction
};

/// Writes the row's lse and loss, and returns the loss.
__device__ float finish_row(const Rows& p, int64_t row, const Running& seen, bool is_labelled) {
  const float lse = p.lse.at<float>(row) = seen.max * p.unit + logf(seen.powers);
  const float smoothing = p.options.smoothing;
  float loss = lse - seen.at_label;
  if (smoothing > 0)
    loss = (1 - smoothing) * loss + smoothing * (lse - seen.scores / static_cast<float>(p.logits.length));
  return p.loss.at<float>(row) = is_labelled ? loss + p.options.z_loss * lse * lse : 0;
}

/// This thread's share of `count` packs. Each load is under way while the others' packs are added.
template <int kBytes>
__device__ __forceinline__ void add_packs(const Rows& p, const Pack<kBytes>* packs, int64_t count,
                                          Running& seen) {
  constexpr int kBatch = kUnroll<kBytes>;
  const int64_t pitch = blockDim.x;
  int64_t left = count - threadIdx.x;
  packs += threadIdx.x;
  Pack<kBytes> loaded[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u, packs += pitch) {
    if (u * pitch < left) loaded[u] = *packs;
  }
  while (left > 0) {
#pragma unroll
    for (int u = 0; u < kBatch; ++u, packs += pitch, left -= pitch) {
      if (left <= 0) return;
      const Floats x = widen(loaded[u], p.logits.dtype);
      if (kBatch * pitch < left) loaded[u] = *packs;
      seen.add(p.units(x).values, p.unit, p.options.smoothing > 0);
    }
  }
}

template <int kBytes>
__global__ void __launch_bounds__(kLargestRowTeam, 4) forward_kernel(const __grid_constant__ Forward f) {
  let_next_kernel_start();
  const Rows& p = f.rows;
  const bool smooths = p.options.smoothing > 0;
  const int64_t classes = p.logits.length, teams = p.count * f.parts;
  for (int64_t top = int64_t{blockIdx.x} * blockDim.y; top < teams; top += int64_t{gridDim.x} * blockDim.y) {
    const auto [row, part] = divide(std::min<int64_t>(top + threadIdx.y, teams - 1), f.parts);
    const Line line = p.logits.line(row);
    const int64_t label = p.labels.index(row);
    // The row is some elements, whole packs, and the rest.
    const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(line.start) % 16 / kBytes, classes);
    const int64_t packs = line.step == 1 ? (classes - head) / kPackSize : 0, first = part * f.part_packs;
    Running seen;
    add_packs(p, &whole_pack<kBytes>(line.start, head) + first, std::min(packs - first, f.part_packs), seen);
#pragma unroll 1
    for (int64_t i = part * blockDim.x + threadIdx.x; i < classes - packs * kPackSize;
         i += f.parts * blockDim.x)
      seen.add({p.units(p.logits.real(row, i < head ? i : i + packs * kPackSize))}, p.unit, smooths);
    const bool is_labelled = label != p.options.ignore_index;
    const float at_label = is_labelled && part == 0 && threadIdx.x == 0 ? p.logits.real(row, label) : 0;
    auto* scratch = shared_memory<float>();
    seen.raise_to(team_reduce(seen.max, Max{}, -INFINITY, scratch), p.unit * kLog2e);
    seen.powers = team_reduce(seen.powers, Sum{}, 0, scratch);
    if (smooths) seen.scores = team_reduce(seen.scores, Sum{}, 0, scratch);
    if (threadIdx.x != 0 || top + threadIdx.y >= teams) continue;
    seen.at_label = p.unit * p.units(at_label);
    if (f.parts == 1) finish_row(p, row, seen, is_labelled);
    if (f.parts > 1) f.of_parts[top + threadIdx.y] = seen;
  }
}

__device__ Running join(const Running* parts, int64_t count, float log2_unit) {
  Running all = parts[0];
#pragma unroll 8
  for (int64_t i = 1; i < count; ++i) {
    Running part = parts[i];
    all.raise_to(fmaxf(all.max, part.max), log2_unit);
    part.raise_to(all.max, log2_unit);
    all.powers += part.powers;
    all.scores += part.scores;
  }
  return all;
}

__device__ float count_labelled(const Rows& p) {
  float labelled = 0;
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < p.count; row += blockDim.x)
    labelled += p.labels.index(row) != p.options.ignore_index ? 1.0F : 0.0F;
  return team_reduce(labelled, Sum{}, 0, shared_memory<float>());
}

__global__ void __launch_bounds__(kLargestTeam) finish_kernel(const __grid_constant__ Forward f) {
  const Rows& p = f.rows;
  const float divisor = p.options.reduction == Reduction::mean ? count_labelled(p) : 1;
  wait_for_previous_kernel();
  float total = 0;
  for (int64_t row = threadIdx.x; row < p.count; row += blockDim.x) {
    total += f.parts == 1 ? p.loss.at<float>(row)
                          : finish_row(p, row, join(f.of_parts + row * f.parts, f.parts, p.unit * kLog2e),
                                       p.labels.index(row) != p.options.ignore_index);
  }
  if (f.total == nullptr) return;
  total = team_reduce(total, Sum{}, 0, shared_memory<float>());
  if (threadIdx.x == 0) *f.total = total / divisor;
}

__global__ void __launch_bounds__(kLargestTeam) count_kernel(Rows p, float* result) {
  let_next_kernel_start();
  const float labelled = count_labelled(p);
  if (threadIdx.x == 0) *result = labelled;
}

Grid one_block(int64_t rows) {
  return {1, team_block(std::max<int64_t>(rows, kWarpSize)).x, kTeamScratchBytes};
}

/// What all of a row's gradient shares.
struct RowGradient {
  int64_t label;
  float lse, of_probability, uniform, dloss;

  __device__ RowGradient(const Rows& p, int64_t row, const float* labelled)
      : label(p.labels.index(row)),
        lse(p.lse.at<float>(row)),
        of_probability(1 + 2 * p.options.z_loss * lse),
        uniform(p.options.smoothing / static_cast<float>(p.logits.length)),
        dloss(p.loss.at<float>(p.options.reduction == Reduction::none ? row : 0)) {
    if (labelled != nullptr) dloss /= *labelled;
  }

  [[nodiscard]] __device__ __forceinline__ Floats of(const Rows& p, const Floats& x, int64_t col) const {
    const Floats units = p.units(x);
    const int hot = label >= col && label < col + kPackSize ? static_cast<int>(label - col) : -1;
    const float at_label = uniform + (1 - p.options.smoothing);
    Floats dx;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      dx[i] = exp2f((units[i] * p.unit - lse) * kLog2e) * of_probability - (i == hot ? at_label : uniform);
      if (p.options.soft_cap > 0) dx[i] *= 1 - units[i] * units[i];
      dx[i] = dx[i] * dloss * p.options.logit_scale;
    }
    return dx;
  }
};

struct Backward {
  Rows rows;
  Strided<2> dx;
  const float* labelled;  ///< the count of such rows, for a mean
  int64_t tiles_per_row;
};

/// A team takes kUnroll packs for each of its threads, from one row.
template <int kBytes>
__global__ void __launch_bounds__(kItemThreads, 4) backward_kernel(const __grid_constant__ Backward b) {
  const Rows& p = b.rows;
  const int64_t pitch = int64_t{blockDim.x} * kPackSize;
  for (int64_t tile = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; tile < p.count * b.tiles_per_row;
       tile += int64_t{gridDim.x} * blockDim.y) {
    const auto [row, part] = divide(tile, b.tiles_per_row);
    const Line logits = p.logits.line(row), dx = b.dx.line(row);
    const int64_t col =
        first_pack_start<kBytes>(dx) + part * kUnroll<kBytes> * pitch + int64_t{threadIdx.x} * kPackSize;
    const bool is_whole = is_whole_and_aligned<kBytes>(logits, col) &&
                          is_whole_and_aligned<kBytes>(dx, col) &&
                          col + (kUnroll<kBytes> - 1) * pitch + kPackSize <= dx.length;
    Pack<kBytes> packs[kUnroll<kBytes>];
#pragma unroll
    for (int u = 0; u < kUnroll<kBytes>; ++u) packs[u] = load_pack<kBytes>(logits, col + u * pitch, is_whole);
    if (b.labelled != nullptr) wait_for_previous_kernel();
    const RowGradient gradient(p, row, b.labelled);
#pragma unroll
    for (int u = 0; u < kUnroll<kBytes>; ++u) {
      const Floats values = gradient.label == p.options.ignore_index
                                ? Floats{}
                                : gradient.of(p, widen(packs[u], b.dx.dtype), col + u * pitch);
      store_pack(dx, col + u * pitch, narrow<kBytes>(values, b.dx.dtype), is_whole);
    }
  }
}

/// How the rows are cut: few into one wave of teams, and more into enough waves to even out.
struct Parts {
  int64_t packs, count;

  explicit Parts(const TensorView& logits) {
    const int64_t rows = std::max<int64_t>(logits.shape[0], 1), all = ceil_div(logits.shape[1], kPackSize);
    const int64_t wanted = 2 * rows <= kWave ? kWave / rows : ceil_div(4 * kWave, rows);
    const int64_t fewest_packs = int64_t{kLargestRowTeam} * 8 / size_of(logits.dtype);  // one round of loads
    count = std::clamp<int64_t>(all / fewest_packs, 1, std::min(wanted, kMostParts));
    packs = ceil_div(all, count * kPackSize) * kPackSize;
  }
  [[nodiscard]] int64_t kept(int64_t rows) const { return count > 1 ? rows * count : 0; }
};

/// The parts, and then the rows' losses for a reduction.
size_t forward_bytes(const CrossEntropyFwdArgs& args, const Launch& /*launch*/) {
  const int64_t rows = args.logits.shape[0];
  return Parts(args.logits).kept(rows) * sizeof(Running) +
         (args.options.reduction == Reduction::none ? 0 : (rows + 1) * sizeof(float));
}

void run_forward(const CrossEntropyFwdArgs& args, const Launch& launch) {
  const bool reduces = args.options.reduction != Reduction::none;
  const int64_t rows = args.logits.shape[0];
  const Parts parts(args.logits);
  auto* of_parts = static_cast<Running*>(launch.workspace);
  const Forward f = {
      .rows = Rows(args,
                   reduces ? TensorView::dense(of_parts + parts.kept(rows), DType::f32, {rows}) : args.loss),
      .parts = parts.count,
      .part_packs = parts.packs,
      .of_parts = of_parts,
      .total = reduces ? static_cast<float*>(args.loss.data) : nullptr};
  const int64_t threads = ceil_div(args.logits.shape[1] * size_of(args.logits.dtype), 128);
  const dim3 block = team_block(std::min<int64_t>(threads, kLargestRowTeam));
  const Grid grid = {blocks_for(ceil_div(rows * parts.count, block.y), launch), block, kTeamScratchBytes};
  dispatch_size<2, 4>(args.logits.dtype,
                      [&](auto bytes) { launch_kernel(forward_kernel<bytes>, grid, launch, f); });
  if (reduces || parts.count > 1) launch_overlapped(finish_kernel, one_block(rows), launch, f);
}

size_t count_bytes(const CrossEntropyBwdArgs& args, const Launch& /*launch*/) {
  return args.options.reduction == Reduction::mean ? sizeof(float) : 0;
}

void run_backward(const CrossEntropyBwdArgs& args, const Launch& launch) {
  const Rows rows(args, args.dloss);
  float* labelled = count_bytes(args, launch) > 0 ? static_cast<float*>(launch.workspace) : nullptr;
  if (labelled != nullptr) launch_kernel(count_kernel, one_block(rows.count), launch, rows, labelled);
  dispatch_size<2, 4>(args.logits.dtype, [&](auto bytes) {
    const int64_t threads = ceil_div(packs_per_line(args.dx, 1, rows.logits.length), kUnroll<bytes>);
    const dim3 block = team_block(std::min<int64_t>(threads, kItemThreads));
    const Backward b = {rows, args.dx, labelled, ceil_div(threads, block.x)};
    const Grid grid = {blocks_for(ceil_div(rows.count * b.tiles_per_row, block.y), launch), block};
    labelled != nullptr ? launch_overlapped(backward_kernel<bytes>, grid, launch, b)
                        : launch_kernel(backward_kernel<bytes>, grid, launch, b);
  });
}

}  // namespace

Kernels<CrossEntropyFwdArgs> CrossEntropyFwdArgs::kernels() {
  static constexpr Kernel<CrossEntropyFwdArgs> kKernels[] = {
      {.name = "online", .run = run_forward, .workspace_bytes = forward_bytes}};
  return kKernels;
}

Kernels<CrossEntropyBwdArgs> CrossEntropyBwdArgs::kernels() {
  static constexpr Kernel<CrossEntropyBwdArgs> kKernels[] = {
      {.name = "portable", .run = run_backward, .workspace_bytes = count_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
