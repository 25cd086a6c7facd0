// Softmax forward on a few long lines, as in decoding, where a block to a line would leave most of the GPU
// idle.
//
// A block takes a part of a line. A first launch leaves each part's maximum and sum in the workspace, and a
// second joins them and writes. Each may start while the kernel before it runs, and waits only once it has
// its addresses.
#include "common/overlap.cuh"
#include "softmax/forward.cuh"

namespace karat::kernels::softmax {
namespace {

constexpr int kThreads = 256;
constexpr int kPacks = 2;  // of a thread
constexpr int64_t kShortestLine = 8192;
/// Every block reads all the partials of its line.
constexpr int64_t kLongestLine = 1 << 21;

struct Split {
  Problem problem;
  float2* partials;  ///< [lines, parts]
  unsigned parts;
  bool writes;
};

/// Each warp joins them all for itself.
template <class SoftmaxLine>
__device__ __forceinline__ Partial join_parts(const SoftmaxLine& line, const float2* partials,
                                              unsigned parts) {
  Partial own;
  for (unsigned part = threadIdx.x % kWarpSize; part < parts; part += kWarpSize) {
    const float2 other = partials[part];
    const float max = fmaxf(own.max, other.x);
    own = {max, line.rescale(own.sum, own.max, max) + line.rescale(other.y, other.x, max)};
  }
  const float max = warp_reduce(own.max, Max{});
  return {max, warp_reduce(line.rescale(own.sum, own.max, max), Sum{})};
}

template <int kBytes>
__global__ void __launch_bounds__(kThreads) softmax_split_kernel(const __grid_constant__ Split split) {
  let_next_kernel_start();
  const auto count = static_cast<unsigned>(split.problem.layout.count()) * split.parts;
  for (unsigned item = blockIdx.x; item < count; item += gridDim.x) {
    const unsigned index = item / split.parts, part = item % split.parts;
    const SoftmaxLine<kBytes, Form::general, int> line(split.problem, index);
    const auto pack = [&](int k) { return static_cast<int>((part * kPacks + k) * kThreads + threadIdx.x); };
    wait_for_previous_kernel();
    Pack<kBytes> bits[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; ++k) bits[k] = line.x().load(pack(k));

    if (split.writes) {
      const Partial whole = join_parts(line, split.partials + (item - part), split.parts);
      const float inverse_sum = 1 / whole.sum;
#pragma unroll
      for (int k = 0; k < kPacks; ++k)
        line.store(line.scores(bits[k], pack(k)), pack(k), whole.max, inverse_sum);
      continue;
    }
    Floats z[kPacks];
    Partial own;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      z[k] = line.scores(bits[k], pack(k));
      own.max = largest(z[k], own.max);
    }
#pragma unroll
    for (const Floats& scores : z) own.sum += line.sum_of_exp(scores, own.max);
    own = join_team(line, own, shared_memory<float>());
    if (threadIdx.x == 0) split.partials[item] = {own.max, own.sum};
  }
}

int64_t count_parts(const SoftmaxFwdArgs& args) {
  return ceil_div(line_packs(args), int64_t{kThreads} * kPacks);
}

}  // namespace

const char* split_declines(const SoftmaxFwdArgs& args) {
  const LineLayout layout(args.x, args.axis, args.mask);
  if (reduced_axis(args.axis) != 3) return "the axis is not the last";
  if (layout.length() < kShortestLine || layout.length() > kLongestLine)
    return "a line does not have from 8192 to 2^21 elements";
  if (scales_first(args)) return "the scores have to be scaled first";
  // A Hopper's clusters fill it from fewer lines on, and read them once.
  return layout.count() <= (device_info().compute_capability == 90 ? 16 : 64)
             ? nullptr
             : "there are enough lines to fill the GPU";
}

size_t split_workspace_bytes(const SoftmaxFwdArgs& args, const Launch& /*launch*/) {
  return LineLayout(args.x, args.axis, args.mask).count() * count_parts(args) * sizeof(float2);
}

void run_split(const SoftmaxFwdArgs& args, const Launch& launch) {
  Split split = {problem_of(args), static_cast<float2*>(launch.workspace),
                 static_cast<unsigned>(count_parts(args)), false};
  const Grid grid = {blocks_for(split.problem.layout.count() * split.parts, launch), kThreads,
                     kTeamScratchBytes};
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    launch_overlapped(softmax_split_kernel<bytes>, grid, launch, split);
    split.writes = true;
    launch_overlapped(softmax_split_kernel<bytes>, grid, launch, split);
  });
}

}  // namespace karat::kernels::softmax
