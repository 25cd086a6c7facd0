// Softmax forward on long lines, such as a vocabulary's logits. A cluster's blocks each hold a part of a line
// in shared memory, and exchange their maxima and sums, so memory is read once.
#include "common/held_line.cuh"
#include "common/overlap.cuh"
#include "sm90/barrier.cuh"
#include "softmax/forward.cuh"

namespace karat::kernels::softmax {
namespace {

constexpr int kLargestCluster = 8;
constexpr int kMostThreads = 512;
constexpr int kPacksPerThread = 4;
constexpr int kShortestLine = 8192;
/// More than this fill the GPU with a block to each, if that can hold one.
constexpr int kFewLines = 32;

/// Two mailboxes alternate. A block that sends to one again has heard from every block in the round between,
/// and those had read it by then.
struct alignas(16) Shared {
  struct Mailbox {
    float2 partials[kLargestCluster];
    sm90::Barrier full;
  };

  float scratch[kTeamScratchBytes / sizeof(float)];
  Mailbox boxes[2];
};

/// From the block's Partial to the line's. `round` counts the calls.
template <class SoftmaxLine>
__device__ __forceinline__ Partial join_cluster(const SoftmaxLine& line, const Partial& own, unsigned round) {
  auto& box = shared_memory<Shared>()->boxes[round % 2];
  if (threadIdx.x == 0) box.full.arrive_expecting(gridDim.x * sizeof(float2));
  if (threadIdx.x < gridDim.x)
    sm90::send_to_block(threadIdx.x, box.partials[blockIdx.x], {own.max, own.sum}, box.full);
  box.full.wait(round / 2 % 2);
  const unsigned rank = threadIdx.x % kLargestCluster;
  const float2 sent = rank < gridDim.x ? box.partials[rank] : float2{-INFINITY, 0};
  const float max = warp_reduce(sent.x, Max{}, kLargestCluster);
  return {max, warp_reduce(line.rescale(sent.y, sent.x, max), Sum{}, kLargestCluster)};
}

struct Held {
  Problem problem;
  int block_packs;  ///< of a line
};

/// blockIdx.x is the rank in the cluster.
template <int kBytes, Form kForm>
__global__ void __launch_bounds__(kMostThreads, 2)
    softmax_cluster_kernel(const __grid_constant__ Held given) {
  const Problem& problem = given.problem;
  const int block_packs = given.block_packs;
  let_next_kernel_start();
  using Line = SoftmaxLine<kBytes, kForm, int>;
  auto& shared = *shared_memory<Shared>();
  if (threadIdx.x < 2) shared.boxes[threadIdx.x].full.init(1);
  __syncwarp();
  sm90::publish_barriers();
  const int first = static_cast<int>(blockIdx.x) * block_packs;
  const auto held = [&](int p) -> Pack<kBytes>& {
    return reinterpret_cast<Pack<kBytes>*>(&shared + 1)[p - first];
  };
  unsigned round = 0;
  for (int64_t index = blockIdx.y; index < problem.layout.count(); index += gridDim.y, ++round) {
    const Line line(problem, index);
    const int end = std::min(first + block_packs, line.packs());
    const auto scores = [&](int p) { return line.scores(Pack<kBytes>(held(p)), p); };
    const auto for_each_pack = [&](const auto& body) {
#pragma unroll(Line::kPlain ? 4 : 1)
      for (int p = first + static_cast<int>(threadIdx.x); p < end; p += static_cast<int>(blockDim.x)) body(p);
    };
    wait_for_previous_kernel();
    for_each_pack([&](int p) {
      Line::kPlain ? fetch_aligned(held(p), line.x().address(p)) : fetch_pack(held(p), line.x(), p);
    });
    wait_for_packs();

    Partial own;
    for_each_pack([&](int p) { own.max = largest(scores(p), own.max); });
    for_each_pack([&](int p) { own.sum += line.sum_of_exp(scores(p), own.max); });
    const Partial whole = join_cluster(line, join_team(line, own, shared.scratch), round);
    const float inverse_sum = 1 / whole.sum;
    for_each_pack([&](int p) { line.store(scores(p), p, whole.max, inverse_sum); });
  }
}

size_t bytes_of(int64_t packs, const SoftmaxFwdArgs& args) {
  return packs * kPackSize * size_of(args.x.dtype);
}

}  // namespace

const char* cluster_declines(const SoftmaxFwdArgs& args) {
  if (device_info().compute_capability != 90) return "the GPU is not a Hopper";
  if (reduced_axis(args.axis) != 3) return "the axis is not the last";
  const LineLayout layout(args.x, args.axis, args.mask);
  if (layout.count() == 0 || layout.length() < kShortestLine) return "there is no line of 8192 elements";
  if (sizeof(Shared) + bytes_of(ceil_div(line_packs(args), kLargestCluster), args) > sm90::kSharedMemoryBytes)
    return "a line does not fit in the shared memory of 8 blocks";
  const bool is_short = bytes_of(line_packs(args), args) <= kLargestHeldBytes;
  return is_short && layout.count() > kFewLines ? "there are more than 32 lines, and a block holds one"
                                                : nullptr;
}

void run_cluster(const SoftmaxFwdArgs& args, const Launch& launch) {
  constexpr int64_t kMostClusters = 65535;
  const Problem problem = problem_of(args);
  const unsigned size = kLargestCluster;
  const int64_t most = launch.sm_cap > 0 ? std::max<int64_t>(usable_sms(launch) / size, 1) : kMostClusters;
  const auto block_packs = static_cast<int>(ceil_div(problem.packs, size));
  const Grid grid = {{size, static_cast<unsigned>(std::min(problem.layout.count(), most))},
                     team_block(std::clamp(ceil_div(block_packs, kPacksPerThread), 128, kMostThreads)),
                     sizeof(Shared) + bytes_of(block_packs, args)};
  dispatch_form(args, [&]<int kBytes, Form kForm>() {
    launch_overlapped(softmax_cluster_kernel<kBytes, kForm>, grid, launch, Held{problem, block_packs}, size);
  });
}

}  // namespace karat::kernels::softmax
