// Cross-entropy. Forward, a team reads a row once and keeps a running maximum and sum; few rows are cut into
// parts, to fill the GPU. Backward is element-wise. One block joins the parts, adds up the losses and counts
// the labelled rows, in a fixed order.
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
constexpr int kPartsPerLane = 4;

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
  /// The same with one reciprocal for two elements, so a NaN spoils both. The special function unit is what
  /// limits the forward.
  [[nodiscard]] __device__ __forceinline__ Floats units_in_pairs(Floats x) const {
    if (!(options.soft_cap > 0)) return x;
    const auto denominator = [&](float each) {
      return 1 + exp2_flushing(each * tanh_factor > 60 ? 60 : each * tanh_factor);
    };
#pragma unroll
    for (int i = 0; i < kPackSize; i += 2) {
      const float first = denominator(x[i]), second = denominator(x[i + 1]);
      const float both = -2 * reciprocal_flushing(first * second);
      x[i] = fmaf(both, second, 1);
      x[i + 1] = fmaf(both, first, 1);
    }
    return x;
  }
};

/// Of the scores that a thread has seen, or those of a part of a row.
struct alignas(16) Running {
  float max = -INFINITY;  ///< in units
  float powers = 0;
  float scores = 0;  ///< scaled first, as their sum in units may overflow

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

/// Of some rows.
struct alignas(8) Total {
  float loss = 0, labelled = 0;

  __device__ void add(const Total& other) {
    loss += other.loss;
    labelled += other.labelled;
  }
};

struct Forward {
  Rows rows;
  int64_t parts;
  int part_packs;
  Running* of_parts;  ///< [n, parts], if there are several
  Total* of_blocks;   ///< else, with a reduction
  unsigned blocks;
};

/// A row's label, and the logit there. It is not looked at until the row is done.
struct Label {
  bool is_given = false;
  uint32_t logit_bits = 0;

  Label() = default;
  __device__ Label(const Rows& p, int64_t row) {
    const int64_t label = p.labels.index(row);
    is_given = label != p.options.ignore_index;
    if (is_given && p.logits.dtype == DType::f32) logit_bits = p.logits.at<uint32_t>(row, label);
    if (is_given && p.logits.dtype != DType::f32) logit_bits = p.logits.at<uint16_t>(row, label);
  }
};

/// Writes the row's lse, and without a reduction its loss.
__device__ Total finish_row(const Rows& p, int64_t row, const Running& seen, const Label& label) {
  const float lse = p.lse.at<float>(row) = seen.max * p.unit + logf(seen.powers);
  const float smoothing = p.options.smoothing;
  const float logit = p.logits.dtype == DType::f32 ? __uint_as_float(label.logit_bits)
                                                   : widen_pair(label.logit_bits, p.logits.dtype).x;
  float loss = lse - __fmul_rn(p.unit, p.units(logit));
  if (smoothing > 0)
    loss = (1 - smoothing) * loss + smoothing * (lse - seen.scores / static_cast<float>(p.logits.length));
  loss = label.is_given ? loss + p.options.z_loss * lse * lse : 0;
  if (p.options.reduction == Reduction::none) p.loss.at<float>(row) = loss;
  return {loss, label.is_given ? 1.0F : 0.0F};
}

/// The first thread gets the block's sum.
__device__ Total block_total(Total own) {
  Total* of_warps = shared_memory<Total>() + kWarpSize;  // past the teams' scratch
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const auto in_warp = [](Total x) {
    return Total{warp_reduce(x.loss, Sum{}), warp_reduce(x.labelled, Sum{})};
  };
  own = in_warp(own);
  if (thread % kWarpSize == 0) of_warps[thread / kWarpSize] = own;
  __syncthreads();
  if (thread >= kWarpSize) return {};
  return in_warp(thread * kWarpSize < blockDim.x * blockDim.y ? of_warps[thread] : Total{});
}

constexpr size_t kScratchBytes = size_t{2} * kWarpSize * sizeof(Total);

/// This thread's share of `count` packs. Each load is under way while the others' packs are added, and the
/// first ones during `meanwhile()`.
template <int kBytes, class Meanwhile>
__device__ __forceinline__ void add_packs(const Rows& p, const Pack<kBytes>* packs, int count, Running& seen,
                                          const Meanwhile& meanwhile) {
  constexpr int kBatch = kUnroll<kBytes>;
  const auto pitch = static_cast<int>(blockDim.x);
  int left = count - static_cast<int>(threadIdx.x);
  packs += threadIdx.x;
  Pack<kBytes> loaded[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u, packs += pitch) {
    if (u * pitch < left) loaded[u] = *packs;
  }
  meanwhile();
  while (left > 0) {
#pragma unroll
    for (int u = 0; u < kBatch; ++u, packs += pitch, left -= pitch) {
      if (left <= 0) return;
      const Floats x = widen(loaded[u], p.logits.dtype);
      if (kBatch * pitch < left) loaded[u] = *packs;
      seen.add(p.units_in_pairs(x).values, p.unit, p.options.smoothing > 0);
    }
  }
}

template <int kBytes>
__global__ void __launch_bounds__(kLargestRowTeam, 4) forward_kernel(const __grid_constant__ Forward f) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Rows& p = f.rows;
  const bool smooths = p.options.smoothing > 0;
  const int64_t classes = p.logits.length, teams = p.count * f.parts;
  Total total;
  for (int64_t top = int64_t{blockIdx.x} * blockDim.y; top < teams; top += int64_t{gridDim.x} * blockDim.y) {
    const auto [row, part] = divide(std::min<int64_t>(top + threadIdx.y, teams - 1), f.parts);
    const Line line = p.logits.line(row);
    // The row is some elements, whole packs, and the rest.
    const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(line.start) % 16 / kBytes, classes);
    const int64_t packs = line.step == 1 ? (classes - head) / kPackSize : 0, first = part * f.part_packs;
    Running seen;
    Label label;
    add_packs(p, &whole_pack<kBytes>(line.start, head) + first,
              static_cast<int>(std::clamp<int64_t>(packs - first, 0, f.part_packs)), seen,
              [&, at = row, of = part] {
                if (f.parts == 1 && threadIdx.x == 0) label = Label(p, at);
#pragma unroll 1
                for (int64_t i = of * blockDim.x + threadIdx.x; i < classes - packs * kPackSize;
                     i += f.parts * blockDim.x)
                  seen.add({p.units(p.logits.real(at, i < head ? i : i + packs * kPackSize))}, p.unit,
                           smooths);
              });
    auto* scratch = shared_memory<float>();
    seen.raise_to(team_reduce(seen.max, Max{}, -INFINITY, scratch), p.unit * kLog2e);
    seen.powers = team_reduce(seen.powers, Sum{}, 0, scratch);
    if (smooths) seen.scores = team_reduce(seen.scores, Sum{}, 0, scratch);
    if (threadIdx.x != 0 || top + threadIdx.y >= teams) continue;
    if (f.parts == 1) total.add(finish_row(p, row, seen, label));
    if (f.parts > 1) f.of_parts[top + threadIdx.y] = seen;
  }
  if (f.of_blocks == nullptr) return;
  total = block_total(total);
  if (threadIdx.x + threadIdx.y == 0) f.of_blocks[blockIdx.x] = total;
}

/// A team of blockDim.x lanes takes a row, and each lane some of its parts.
__device__ Total join_parts(const Forward& f) {
  const Rows& p = f.rows;
  Total total;
  for (int64_t row = threadIdx.y; row - threadIdx.y < p.count; row += blockDim.y) {
    const bool writes = row < p.count && threadIdx.x == 0;
    const Label label = writes ? Label(p, row) : Label();
    wait_for_previous_kernel();
    Running parts[kPartsPerLane], all;
#pragma unroll
    for (int u = 0; u < kPartsPerLane; ++u) {
      const int64_t part = threadIdx.x * kPartsPerLane + u;
      if (part < f.parts && row < p.count) parts[u] = f.of_parts[row * f.parts + part];
    }
#pragma unroll
    for (const Running& part : parts) all.max = fmaxf(all.max, part.max);
    all.max = warp_reduce(all.max, Max{}, blockDim.x);
#pragma unroll
    for (Running& part : parts) {
      part.raise_to(all.max, p.unit * kLog2e);
      all.powers += part.powers;
      all.scores += part.scores;
    }
    all.powers = warp_reduce(all.powers, Sum{}, blockDim.x);
    all.scores = warp_reduce(all.scores, Sum{}, blockDim.x);
    if (writes) total.add(finish_row(p, row, all, label));
  }
  return total;
}

__global__ void __launch_bounds__(kLargestTeam) finish_kernel(const __grid_constant__ Forward f) {
  let_next_kernel_start();
  const Reduction reduction = f.rows.options.reduction;
  Total total;
  if (f.parts > 1) total = join_parts(f);
  wait_for_previous_kernel();
#pragma unroll 4
  for (unsigned block = threadIdx.y; block < f.blocks; block += blockDim.y) total.add(f.of_blocks[block]);
  if (reduction == Reduction::none) return;
  total = block_total(total);
  if (threadIdx.x + threadIdx.y == 0)
    f.rows.loss.at<float>() = reduction == Reduction::mean ? total.loss / total.labelled : total.loss;
}

struct Count {
  Rows rows;
  float* result;
};

template <class Index>
__device__ __forceinline__ int count_labelled(const Rows& p) {
  constexpr int kBatch = 8;
  int labelled = 0;
#pragma unroll 1
  for (int64_t first = threadIdx.x; first < p.count; first += int64_t{kBatch} * blockDim.x) {
    Index labels[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      labels[u] = p.labels.at<Index>(std::min(first + int64_t{u} * blockDim.x, p.count - 1));
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      labelled += first + int64_t{u} * blockDim.x < p.count && labels[u] != p.options.ignore_index ? 1 : 0;
  }
  return labelled;
}

__global__ void __launch_bounds__(kLargestTeam) count_kernel(const __grid_constant__ Count c) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int own =
      c.rows.labels.dtype == DType::i64 ? count_labelled<int64_t>(c.rows) : count_labelled<int>(c.rows);
  const float labelled = block_total({0, static_cast<float>(own)}).labelled;
  if (threadIdx.x == 0) *c.result = labelled;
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
  if (b.labelled == nullptr) wait_for_previous_kernel();  // else count_kernel has waited for the inputs
  let_next_kernel_start();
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
    count = std::max(count, ceil_div(all, int64_t{1} << 30));  // which are counted in 32 bits
    packs = ceil_div(all, count * kPackSize) * kPackSize;
  }
};

struct ForwardPlan {
  Parts parts;
  Grid grid;
  int64_t kept_parts, kept_blocks;

  ForwardPlan(const CrossEntropyFwdArgs& args, const Launch& launch) : parts(args.logits) {
    const int64_t teams = args.logits.shape[0] * parts.count;
    // Joining a team's sums costs as much as a few packs do, so a thread takes more where the GPU stays full.
    const int64_t row_bytes = args.logits.shape[1] * size_of(args.logits.dtype);
    const auto thread_bytes = static_cast<int64_t>(std::bit_floor(
        std::clamp<uint64_t>(row_bytes * args.logits.shape[0] / (kWave * kLargestRowTeam), 128, 512)));
    const int64_t threads = parts.count > 1 ? kLargestRowTeam : ceil_div(row_bytes, thread_bytes);
    const dim3 block = team_block(std::min<int64_t>(threads, kLargestRowTeam));
    grid = {blocks_for(ceil_div(teams, block.y), launch), block, kScratchBytes};
    kept_parts = parts.count > 1 ? teams : 0;
    kept_blocks = parts.count == 1 && args.options.reduction != Reduction::none ? grid.blocks.x : 0;
  }
};

size_t forward_bytes(const CrossEntropyFwdArgs& args, const Launch& launch) {
  const ForwardPlan plan(args, launch);
  return plan.kept_parts * sizeof(Running) + plan.kept_blocks * sizeof(Total);
}

void run_forward(const CrossEntropyFwdArgs& args, const Launch& launch) {
  const ForwardPlan plan(args, launch);
  const Forward f = {.rows = Rows(args, args.loss),
                     .parts = plan.parts.count,
                     .part_packs = static_cast<int>(plan.parts.packs),
                     .of_parts = static_cast<Running*>(launch.workspace),
                     .of_blocks = plan.kept_blocks > 0 ? static_cast<Total*>(launch.workspace) : nullptr,
                     .blocks = static_cast<unsigned>(plan.kept_blocks)};
  dispatch_size<2, 4>(args.logits.dtype,
                      [&](auto bytes) { launch_overlapped(forward_kernel<bytes>, plan.grid, launch, f); });
  if (args.options.reduction == Reduction::none && plan.kept_parts == 0) return;
  const unsigned lanes =
      plan.kept_parts > 0 ? std::bit_ceil(static_cast<unsigned>(ceil_div(f.parts, kPartsPerLane))) : 1;
  const int64_t threads = plan.kept_parts > 0 ? f.rows.count * lanes : plan.kept_blocks / 4;
  const dim3 block = {lanes, team_block(std::max<int64_t>(threads, kWarpSize)).x / lanes};
  launch_overlapped(finish_kernel, {1, block, kScratchBytes}, launch, f);
}

size_t count_bytes(const CrossEntropyBwdArgs& args, const Launch& /*launch*/) {
  return args.options.reduction == Reduction::mean ? sizeof(float) : 0;
}

void run_backward(const CrossEntropyBwdArgs& args, const Launch& launch) {
  const Rows rows(args, args.dloss);
  float* labelled = count_bytes(args, launch) > 0 ? static_cast<float*>(launch.workspace) : nullptr;
  if (labelled != nullptr) {
    launch_overlapped(count_kernel,
                      {1, team_block(std::max<int64_t>(rows.count / 4, kWarpSize)).x, kScratchBytes}, launch,
                      Count{rows, labelled});
  }
  dispatch_size<2, 4>(args.logits.dtype, [&](auto bytes) {
    const int64_t threads = ceil_div(packs_per_line(args.dx, 1, rows.logits.length), kUnroll<bytes>);
    const dim3 block = team_block(std::min<int64_t>(threads, kItemThreads));
    const Backward b = {rows, args.dx, labelled, ceil_div(threads, block.x)};
    const Grid grid = {blocks_for(ceil_div(rows.count * b.tiles_per_row, block.y), launch), block};
    launch_overlapped(backward_kernel<bytes>, grid, launch, b);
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
