// moe_route. A warp takes a token and keeps its scores as keys, in shared memory if they fit. Each choice is
// the largest (key, index) below the one before, so no expert comes twice, whatever the logits hold. For many
// choices the warp sorts all experts in the workspace instead.
#include "common/largest.cuh"
#include "common/sort.cuh"
#include "common/strided.cuh"
#include "karat/moe.h"

namespace karat::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int64_t kMostSharedKeys = 3072;  // of one warp
constexpr int64_t kMostSingleChoices = 64;

struct Routing {
  Strided<2> logits, ids, weights;
  Strided<1> bias;
  int64_t tokens;
  Scoring scoring;
  unsigned experts, groups, groups_kept, group_top;
  bool renormalize;
  float epsilon, factor;
  uint64_t* ranks;         ///< [t, e], for many choices
  uint32_t* spilled_keys;  ///< [t, e + groups], if shared memory is too small
};

class Scores {
 public:
  __device__ Scores(const Routing& p, int64_t token) : p_(p), token_(token) {
    if (p.scoring != Scoring::softmax) return;
    for (unsigned j = threadIdx.x; j < p.experts; j += kWarpSize) max_ = fmaxf(max_, p.logits.real(token, j));
    max_ = warp_reduce(max_, Max{});
    float total = 0;
    for (unsigned j = threadIdx.x; j < p.experts; j += kWarpSize)
      total += expf(p.logits.real(token, j) - max_);
    reciprocal_ = reciprocal_flushing(warp_reduce(total, Sum{}));
  }

  [[nodiscard]] __device__ float of(unsigned expert) const {
    const float x = p_.logits.real(token_, expert);
    if (p_.scoring == Scoring::softmax) return expf(x - max_) * reciprocal_;
    if (p_.scoring == Scoring::sigmoid) return reciprocal_flushing(1 + expf(-x));
    return sqrtf(x > 20 ? x : log1pf(expf(x)));
  }

 private:
  const Routing& p_;
  int64_t token_;
  float max_ = -INFINITY, reciprocal_ = 1;
};

__device__ void drop_groups(const Routing& p, uint32_t* keys) {
  const unsigned size = p.experts / p.groups;
  uint32_t* group_keys = keys + p.experts;
  for (unsigned g = threadIdx.x; g < p.groups; g += kWarpSize) {
    float sum = 0;
    uint64_t rank = kAboveAll;
    for (unsigned taken = 0; taken < p.group_top; ++taken) {
      rank = largest_below(rank, keys, g * size, (g + 1) * size, 1);
      sum += value_of_key(rank >> 32);
    }
    group_keys[g] = key_of_score(sum);
  }
  __syncwarp();
  uint64_t last = kAboveAll;
  for (unsigned kept = 0; kept < p.groups_kept; ++kept) last = warp_largest_below(last, group_keys, p.groups);
  for (unsigned j = threadIdx.x; j < p.experts; j += kWarpSize) {
    if (ranked(group_keys[j / size], j / size) < last) keys[j] = 0;
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 8) route_kernel(const __grid_constant__ Routing p) {
  const int64_t room = int64_t{p.experts} + p.groups, k = p.ids.length;
  for (int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.y; token < p.tokens;
       token += int64_t{gridDim.x} * kWarps) {
    uint32_t* keys = p.spilled_keys != nullptr ? p.spilled_keys + token * room
                                               : shared_memory<uint32_t>() + threadIdx.y * room;
    const Scores scores(p, token);
    for (unsigned j = threadIdx.x; j < p.experts; j += kWarpSize)
      keys[j] = key_of_score(scores.of(j) + (p.bias.data != nullptr ? p.bias.at<float>(j) : 0));
    __syncwarp();
    if (p.groups_kept < p.groups) drop_groups(p, keys);

    // A lane owns every 32nd choice.
    if (p.ranks != nullptr) {
      uint64_t* ranks = p.ranks + token * p.experts;
      for (unsigned j = threadIdx.x; j < p.experts; j += kWarpSize) ranks[j] = ranked(keys[j], j);
      sort_descending(ranks, p.experts, [] { __syncwarp(); });
      for (int64_t choice = threadIdx.x; choice < k; choice += kWarpSize)
        p.ids.at<uint32_t>(token, choice) = index_of(ranks[choice]);
    } else {
      uint64_t rank = kAboveAll;
      for (int64_t choice = 0; choice < k; ++choice) {
        rank = warp_largest_below(rank, keys, p.experts);
        if (choice % kWarpSize == threadIdx.x) p.ids.at<uint32_t>(token, choice) = index_of(rank);
      }
    }
    float total = 0;
    for (int64_t choice = threadIdx.x; choice < k; choice += kWarpSize)
      total += p.weights.at<float>(token, choice) = scores.of(p.ids.at<uint32_t>(token, choice));
    const float divisor = p.renormalize ? warp_reduce(total, Sum{}) + p.epsilon : 1;
    for (int64_t choice = threadIdx.x; choice < k; choice += kWarpSize)
      p.weights.at<float>(token, choice) = p.weights.at<float>(token, choice) / divisor * p.factor;
    __syncwarp();  // the next token overwrites the keys
  }
}

int64_t keys_per_token(const MoeRouteArgs& args) { return args.logits.shape[1] + args.groups; }

int64_t count_ranks(const MoeRouteArgs& args) {
  return args.ids.shape[1] > kMostSingleChoices ? args.logits.size() : 0;
}

/// The ranks, and then the keys.
size_t spilled_bytes(const MoeRouteArgs& args, const Launch& /*launch*/) {
  const int64_t keys =
      keys_per_token(args) > kMostSharedKeys ? args.logits.shape[0] * keys_per_token(args) : 0;
  return count_ranks(args) * sizeof(uint64_t) + keys * sizeof(uint32_t);
}

void run_portable(const MoeRouteArgs& args, const Launch& launch) {
  const bool spills = keys_per_token(args) > kMostSharedKeys;
  auto* ranks = static_cast<uint64_t*>(launch.workspace);
  const Routing p = {
      .logits = args.logits,
      .ids = args.ids,
      .weights = args.weights,
      .bias = args.bias,
      .tokens = args.logits.shape[0],
      .scoring = args.scoring,
      .experts = static_cast<unsigned>(args.logits.shape[1]),
      .groups = static_cast<unsigned>(args.groups),
      .groups_kept = static_cast<unsigned>(args.groups_kept),
      .group_top = static_cast<unsigned>(args.group_top),
      .renormalize = args.renormalize,
      .epsilon = args.epsilon,
      .factor = args.factor,
      .ranks = count_ranks(args) > 0 ? ranks : nullptr,
      .spilled_keys = spills ? reinterpret_cast<uint32_t*>(ranks + count_ranks(args)) : nullptr};
  const Grid grid = {.blocks = blocks_for(ceil_div(p.tokens, kWarps), launch),
                     .threads = {kWarpSize, kWarps},
                     .shared_bytes = spills ? 0 : kWarps * keys_per_token(args) * sizeof(uint32_t)};
  launch_kernel(route_kernel, grid, launch, p);
}

}  // namespace

Kernels<MoeRouteArgs> MoeRouteArgs::kernels() {
  static constexpr Kernel<MoeRouteArgs> kKernels[] = {
      {.name = "portable", .run = run_portable, .workspace_bytes = spilled_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
