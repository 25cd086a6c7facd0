// scale_layout. A block takes 32 columns of one group. Each thread reads eight k blocks of its column at a
// time, a whole sector when k is contiguous, and a warp's stores are contiguous along mn.
#include "common/pack.cuh"
#include "karat/block_scale.h"

namespace karat::kernels {
namespace {

constexpr int kBytesPerWord = 4;
constexpr int kMostWarps = 8;

/// The first rows of a group in the k-grouped format.
struct GroupStart {
  int64_t scale_row;
  int64_t out_row;
};

/// A tensor of words as [group, k, mn].
struct Words {
  uint32_t* data;
  int64_t group_stride, k_stride, mn_stride;
  int64_t k_extent;

  static Words of(const TensorView& view, int k_axis, int mn_axis) {
    return {.data = static_cast<uint32_t*>(view.data),
            .group_stride = view.rank == 3 ? view.strides[0] : 0,
            .k_stride = view.strides[k_axis],
            .mn_stride = view.strides[mn_axis],
            .k_extent = view.shape[k_axis]};
  }

  [[nodiscard]] __device__ uint32_t* at(int64_t group, int64_t k, int64_t mn) const {
    return data + group * group_stride + k * k_stride + mn * mn_stride;
  }
};

struct Problem {
  Words scale, out;
  const GroupStart* starts;  ///< one more than the groups; null unless the format is k-grouped
  int64_t groups, mn, block_mn;
  bool is_packed;
};

__device__ int64_t inclusive_warp_sum(int64_t value) {
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x >= distance) value += earlier;
  }
  return value;
}

/// One warp.
__global__ void group_starts_kernel(const int32_t* sizes, int64_t stride, int64_t groups, int64_t block_k,
                                    GroupStart* starts) {
  GroupStart total = {};
  if (threadIdx.x == 0) starts[0] = total;
  for (int64_t e = threadIdx.x; e - threadIdx.x < groups; e += kWarpSize) {
    const int64_t kb = e < groups && sizes[e * stride] > 0 ? (sizes[e * stride] - 1) / block_k + 1 : 0;
    const GroupStart next = {.scale_row = total.scale_row + inclusive_warp_sum(kb),
                             .out_row = total.out_row + inclusive_warp_sum(ceil_div(kb, kBytesPerWord))};
    if (e < groups) starts[e + 1] = next;
    total = {.scale_row = __shfl_sync(kWholeWarp, next.scale_row, kWarpSize - 1),
             .out_row = __shfl_sync(kWholeWarp, next.out_row, kWarpSize - 1)};
  }
}

/// Moves column i of group e.
__device__ void move_column(const Problem& p, int64_t e, int64_t i) {
  const GroupStart start = p.starts != nullptr ? p.starts[e] : GroupStart{};
  // Group sizes that break the rules give wrong results, but no access outside the tensors.
  const int64_t end =
      p.starts != nullptr ? std::min(p.starts[e + 1].scale_row, p.scale.k_extent) : p.scale.k_extent;
  const Line line = {
      .start = reinterpret_cast<char*>(p.scale.at(e, start.scale_row, divide(i, p.block_mn).quotient)),
      .step = p.scale.k_stride,
      .length = end - start.scale_row};
  for (int64_t first = int64_t{threadIdx.y} * kPackSize; first < line.length;
       first += int64_t{blockDim.y} * kPackSize) {
    const Pack<4> scales = load_pack<4>(line, first);
    uint32_t exponents = 0;
#pragma unroll
    for (int t = 0; t < kPackSize; ++t) {
      if (!p.is_packed && first + t < line.length) *p.out.at(e, first + t, i) = scales.words[t];
      exponents = exponents >> 8 | scales.words[t] >> 23 << 24;
      if (t % kBytesPerWord != kBytesPerWord - 1 || !p.is_packed) continue;
      const int64_t word = first / kBytesPerWord + t / kBytesPerWord;
      if (word * kBytesPerWord < line.length && start.out_row + word < p.out.k_extent)
        *p.out.at(e, start.out_row + word, i) = exponents;
    }
  }
}

__global__ void __launch_bounds__(kMostWarps* kWarpSize) scale_layout_kernel(Problem p) {
  const int64_t across = ceil_div(p.mn, kWarpSize);
  for (int64_t tile = blockIdx.x; tile < p.groups * across; tile += gridDim.x) {
    const Quotient place = divide(tile, across);
    const int64_t i = place.remainder * kWarpSize + threadIdx.x;
    if (i < p.mn) move_column(p, place.quotient, i);
  }
}

size_t starts_bytes(const ScaleLayoutArgs& args, const Launch& /*launch*/) {
  return args.is_grouped() ? (args.group_sizes.size() + 1) * sizeof(GroupStart) : 0;
}

void run_portable(const ScaleLayoutArgs& args, const Launch& launch) {
  const bool is_grouped = args.is_grouped();
  auto* starts = is_grouped ? static_cast<GroupStart*>(launch.workspace) : nullptr;
  const Problem p = {.scale = Words::of(args.scale, is_grouped ? 0 : 2, 1),
                     .out = Words::of(args.out, args.out.rank - 2, args.out.rank - 1),
                     .starts = starts,
                     .groups = is_grouped ? args.group_sizes.size() : args.scale.shape[0],
                     .mn = args.mn,
                     .block_mn = args.block_mn,
                     .is_packed = args.format != ScaleFormat::mn_major};
  if (args.out.size() == 0 || p.groups == 0) return;
  if (is_grouped) {
    launch_kernel(group_starts_kernel, {.blocks = 1, .threads = kWarpSize}, launch,
                  static_cast<const int32_t*>(args.group_sizes.data), args.group_sizes.strides[0], p.groups,
                  args.block_k, starts);
  }
  const int64_t packs = ceil_div(p.scale.k_extent, kPackSize * (is_grouped ? p.groups : 1));
  const Grid grid = {
      .blocks = blocks_for(p.groups * ceil_div(p.mn, kWarpSize), launch),
      .threads = {kWarpSize, static_cast<unsigned>(std::clamp<int64_t>(packs, 1, kMostWarps))}};
  launch_kernel(scale_layout_kernel, grid, launch, p);
}

}  // namespace

Kernels<ScaleLayoutArgs> ScaleLayoutArgs::kernels() {
  static constexpr Kernel<ScaleLayoutArgs> kKernels[] = {
      {.name = "portable", .run = run_portable, .workspace_bytes = starts_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
