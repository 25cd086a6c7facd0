// paged_attention and mla_attention on mma.sync, one query at a time, bound by the bytes of the cache.
//
// A block takes up to 16 query heads of one KV head through its share of the tokens (shares.cuh). Its warps
// form teams, which take steps of 16 tokens in turn. Each has its own running softmax, so they meet only at
// the end of a job. A team is one warp, unless a head has over 128 channels. Then each warp loads and
// multiplies only its own 128, and they add up their dot products through shared memory.
//
// sm80_stages.cuh loads a warp's steps, and sm80_warp.cuh multiplies them.
#include "common/overlap.cuh"
#include "decode/sm80_warp.cuh"
#include "sm90/barrier.cuh"

namespace karat::kernels::decode {
namespace {

constexpr int kMostWarps = 8;

struct Params {
  PagedAttention problem;
  Sharing sharing;
  SmallDivisor tiles;  ///< of the heads of one group
  SmallDivisor kv_heads;
  unsigned count;  ///< of all tiles, times the shares
  unsigned team_size;
  SmallDivisor rows;
  bool prefetches;  ///< whether every row sees its sequence from the start of a row of the table
};

/// A warp's dot products for its team to read. Steps use the two in turn, which saves a barrier.
struct Exchange {
  float4 dots[2][2][kWarpSize];
};

/// A block's shared memory: each warp's stages, their listings, the scratch, and the exchanges of any teams.
template <class C>
class Shared {
  using Slot = typename C::Slot;

 public:
  static size_t bytes(int warps, unsigned team_size) {
    return warps * (C::kStages * (sizeof(Slot) + sizeof(Listing)) + (team_size > 1 ? sizeof(Exchange) : 0)) +
           sizeof(Share::Scratch);
  }

  __device__ Shared(unsigned warps, unsigned team_size)
      : warps_(warps),
        exchanges_(reinterpret_cast<Exchange*>(shared_memory<Slot>() + warps * C::kStages)),
        listings_(reinterpret_cast<Listing*>(exchanges_ + (team_size > 1 ? warps : 0))),
        scratch_(reinterpret_cast<Share::Scratch*>(listings_ + warps * C::kStages)) {}

  /// Of every warp.
  [[nodiscard]] __device__ Slot* slots(int stage) const { return shared_memory<Slot>() + stage * warps_; }
  [[nodiscard]] __device__ Listing* listings(int stage) const { return listings_ + stage * warps_; }
  [[nodiscard]] __device__ Exchange* exchanges() const { return exchanges_; }
  [[nodiscard]] __device__ Share::Scratch& scratch() const { return *scratch_; }

 private:
  unsigned warps_;
  Exchange* exchanges_;
  Listing* listings_;
  Share::Scratch* scratch_;
};

/// Every warp of the team adds them in the same order, and so gets the same softmax.
template <int kTeamSize>
__device__ __forceinline__ void add_over_team(Scores& dots, Exchange* of_team, const Role& role,
                                              unsigned turn) {
  const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int n = 0; n < 2; ++n)
    of_team[role.part].dots[turn][n][lane] = {dots[n][0], dots[n][1], dots[n][2], dots[n][3]};
  sm90::sync_named(static_cast<int>(1 + role.team), kTeamSize * kWarpSize);
#pragma unroll
  for (int i = 0; i < 2 * kTeamSize; ++i) {
    const float4 four = of_team[i / 2].dots[turn][i % 2][lane];
    const float parts[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int e = 0; e < 4; ++e) dots[i % 2][e] = i < 2 ? parts[e] : dots[i % 2][e] + parts[e];
  }
}

/// A warp joins all teams' results for one head, which is row `row` of each.
template <class C>
__device__ __forceinline__ void merge_head(const PagedAttention& problem, const Job& job,
                                           const typename C::Slot* slots, unsigned team_size, unsigned teams,
                                           unsigned row, unsigned head) {
  const unsigned lane = threadIdx.x % kWarpSize;
  Statistics own = {kLowestScore, 0};
  if (lane % kMostWarps < teams) own = slots[lane % kMostWarps * team_size].result.statistics[row];
  Statistics total = {warp_reduce(own.largest, Max{}, kMostWarps), 0};
  const float decay = fast_exp(own.largest - total.largest);
  total.sum = warp_reduce(own.sum * decay, Sum{}, kMostWarps);
  const int64_t index = problem.partial_index(job.slot, head);
  if (job.slot >= 0 && lane == 0) problem.statistics[index] = total;
  const float factor = job.slot >= 0 ? 1 : problem.finish(job.b, head, total, lane == 0);
  constexpr unsigned kMostTeams = C::kLatent ? kMostWarps / C::kLargestTeam : kMostWarps;
  float weights[kMostTeams];
#pragma unroll
  for (int team = 0; team < kMostTeams; ++team) weights[team] = __shfl_sync(kWholeWarp, decay, team);
#pragma unroll C::kLatent ? C::kLargestTeam : 1
  for (unsigned part = 0; part < team_size; ++part) {
    float4 sums = {};
#pragma unroll
    for (unsigned team = 0; team < kMostTeams; ++team) {
      const float* theirs = slots[team * team_size + part].result.sums[row] + 4 * lane % C::kDim;
      add_scaled(sums, weights[team], team < teams ? *reinterpret_cast<const float4*>(theirs) : float4{});
    }
    const unsigned p = part * C::kDim + 4 * lane;
    if (p >= problem.dvo) continue;
    if (job.slot >= 0) {
      reinterpret_cast<float4&>(problem.partial(index)[p]) = sums;
    } else {
      problem.store_four(job.b, head, p, sums, factor);
    }
  }
}

__device__ __forceinline__ void store_run(uint16_t* target, float2 sums, float factor, DType dtype) {
  *reinterpret_cast<uint32_t*>(target) = narrow_pair(sums.x * factor, sums.y * factor, dtype);
}

__device__ __forceinline__ void store_run(uint16_t* target, float4 sums, float factor, DType dtype) {
  *reinterpret_cast<uint2*>(target) = {narrow_pair(sums.x * factor, sums.y * factor, dtype),
                                       narrow_pair(sums.z * factor, sums.w * factor, dtype)};
}

/// A block's only team stores a lane's head from its registers.
template <class C>
__device__ __forceinline__ void store_head(const PagedAttention& problem, const Role& role, const Job& job,
                                           const Warp<C>& warp, const Statistics& total, unsigned head) {
  const bool is_first = role.part == 0 && threadIdx.x % 4 == 0;
  const int skipped = static_cast<int>(role.part) * C::kDim,
            channels = static_cast<int>(problem.dvo) - skipped;
  if (job.slot >= 0) {
    const int64_t index = problem.partial_index(job.slot, head);
    if (is_first) problem.statistics[index] = total;
    float* target = problem.partial(index) + skipped;
    warp.for_each_run([&](int p, auto sums) {
      if (p < channels) reinterpret_cast<decltype(sums)&>(target[p]) = sums;
    });
  } else {
    const float factor = problem.finish(job.b, head, total, is_first);
    uint16_t* target = problem.out.at<uint16_t>(job.b, head) + skipped;
    warp.for_each_run([&](int p, auto sums) {
      if (p < channels) store_run(target + p, sums, factor, C::kDType);
    });
  }
}

/// `slots` are the stages that the warps have just left.
template <class C>
__device__ __forceinline__ void finish_job(const PagedAttention& problem, const Role& role, const Job& job,
                                           Warp<C>& warp, typename C::Slot* slots, unsigned team_size) {
  const unsigned index = role.team * team_size + role.part, g = threadIdx.x % kWarpSize / 4;
  __syncwarp();  // every lane has left the stage
#pragma unroll 1
  for (int first = 0;; first += kMergedHeads, warp.move_up()) {
    const unsigned heads = min(role.heads - first, kMergedHeads);
    const Statistics total = warp.statistics();
    if (role.round == kStep && problem.stores_fours) {
      if (g < heads) store_head(problem, role, job, warp, total, role.first_head + first + g);
    } else {
      auto& result = slots[index].result;
      if (threadIdx.x % 4 == 0) result.statistics[g] = total;
      warp.for_each_run(
          [&](int p, auto sums) { reinterpret_cast<decltype(sums)&>(result.sums[g][p]) = sums; });
      __syncthreads();
#pragma unroll 1
      for (unsigned row = index; row < heads; row += blockDim.x / kWarpSize)
        merge_head<C>(problem, job, slots, team_size, role.round / kStep, row, role.first_head + first + row);
      __syncthreads();  // the results are overwritten next
    }
    if (first + kMergedHeads >= role.heads) return;
  }
}

/// Takes one tile of heads through some jobs. The table is read two laps of the ring ahead of the arithmetic.
template <class C>
__device__ __forceinline__ void attend(const Params& params, const Role& role, const Jobs& jobs,
                                       const Loader<C>& loader, const Shared<C>& shared, unsigned team_size) {
  const PagedAttention& problem = params.problem;
  const unsigned index = role.team * team_size + role.part;
  Walk ahead(jobs, role), walk(jobs, role);
#pragma unroll 1
  for (int stage = 0; stage < C::kStages; ++stage) {
    loader.look_up(ahead, shared.listings(stage)[index]);
    sm80::commit_copies();
  }
  Warp<C> warp(problem, role);
  unsigned turn = 0;
#pragma unroll 1
  for (int lead = C::kStages, stage = 0;; stage = stage + 1 < C::kStages ? stage + 1 : 0) {
    typename C::Stage& tiles = shared.slots(stage)[index].stage;
    Listing& listing = shared.listings(stage)[index];
    sm80::wait_for_copies<C::kStages - 1>();
    __syncwarp();  // every lane's copies have arrived
    if (lead > 0) {
      --lead;
    } else {
      walk.advance();
      if (walk.is_at_queries()) {
        warp.start(walk.job(), tiles);
      } else if (listing.existing != 0) {
        Scores x = {};
        warp.multiply_keys(x, tiles);
        if (team_size > 1)
          add_over_team<C::kLargestTeam>(x, shared.exchanges() + role.team * team_size, role, turn ^= 1);
        warp.softmax(x, tiles, listing.existing, static_cast<int>(walk.first_token() - walk.job().position));
        warp.add_values(x, tiles);
      }
      if (walk.ends_job()) {
        finish_job(problem, role, walk.job(), warp, shared.slots(stage), team_size);
        if (walk.is_done()) break;
      }
      __syncwarp();  // every lane has left the stage
    }
    loader.request(tiles, listing);
    __syncwarp();  // every lane has read the listing
    loader.look_up(ahead, listing);
    sm80::commit_copies();
  }
  sm80::wait_for_copies<0>();
  __syncthreads();  // other jobs may follow
}

/// The grid brings the start of the table into L2 while it waits for the lengths.
__device__ void prefetch_table(const PagedAttention& problem) {
  constexpr unsigned kEntries = 16;
  const PageTable& table = problem.table;
  if (blockIdx.x < problem.sequences &&
      threadIdx.x * kEntries < table.entry_tokens.into(table.capacity).quotient)
    sm80::prefetch_address(&table.entries.at<int>(blockIdx.x, threadIdx.x * kEntries));
}

/// Neighbouring blocks take the tiles of one group, so that all but one find the tokens in L2.
template <class C>
__global__ void __launch_bounds__(C::kWarpsPerSm* kWarpSize, 1)
    attention_kernel(const __grid_constant__ Params params) {
  const PagedAttention& problem = params.problem;
  let_next_kernel_start();
  prefetch_table(problem);
  const unsigned team_size = C::kLatent || params.team_size > 1 ? C::kLargestTeam : 1;
  const unsigned warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0), warps = blockDim.x / kWarpSize;
  const unsigned teams = team_size > 1 ? warps / C::kLargestTeam : warps;
  const unsigned team = team_size > 1 ? warp / C::kLargestTeam : warp;
  const Shared<C> shared(warps, team_size);
  const auto group = static_cast<unsigned>(problem.group);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < params.count; index += gridDim.x) {
    const auto [line, tile] = params.tiles.into(index);
    const auto [share_index, kv_head] = params.kv_heads.into(line);
    const unsigned first_in_group = tile * kHeadTile;
    const Role role = {.kv_head = kv_head,
                       .first_head = kv_head * group + first_in_group,
                       .heads = min(static_cast<int>(group - first_in_group), kHeadTile),
                       .team = team,
                       .part = warp - team * team_size,
                       .round = teams * kStep};
    const Loader<C> loader(problem, role);
    wait_for_previous_kernel();
    if (params.prefetches) {  // memory works on the first tokens while the blocks find their shares
      const auto [round, row] = params.rows.into(share_index);
      loader.prefetch(row, round * teams + team);
    }
    Share share(problem, share_index, params.sharing, shared.scratch());
#pragma unroll 1
    for (Jobs jobs; share.next(role.first_head == 0 && warp == 0, jobs);) {
      if (jobs.lanes != 0) attend<C>(params, role, jobs, loader, shared, team_size);
    }
  }
}

struct Instance {
  void (*kernel)(Params);
  size_t (*shared_bytes)(int warps, unsigned team_size);
  unsigned team_size;
  int warps_per_sm;
};

template <class C>
Instance instance_of(unsigned team_size) {
  return {attention_kernel<C>, Shared<C>::bytes, team_size, C::kWarpsPerSm};
}

template <DType kDType>
Instance instance_for(const PagedCall& call) {
  if (call.is_latent()) return instance_of<Config<kDType, 128, 2, true>>(4);
  const int64_t channels = std::max(call.k.shape[3], call.v.shape[3]);
  const bool has_codes = size_of(call.k.dtype) == 1;
  if (channels <= 64)
    return (has_codes ? instance_of<Config<kDType, 64, 1>> : instance_of<Config<kDType, 64, 2>>)(1);
  return (has_codes ? instance_of<Config<kDType, 128, 1>>
                    : instance_of<Config<kDType, 128, 2>>)(channels <= 128 ? 1 : 2);
}

/// Its numbers are from sweeps over models' shapes on an H100 and an H200.
struct Plan {
  Instance instance;
  int64_t tiles;  ///< of one group
  Sharing sharing = {};
  int warps;

  Plan(const PagedCall& call, const Launch& launch, int shared_bytes)
      : instance(call.q.dtype == DType::f16 ? instance_for<DType::f16>(call)
                                            : instance_for<DType::bf16>(call)),
        tiles(ceil_div(call.heads() / call.kv_heads(), kHeadTile)) {
    const int64_t group = call.heads() / call.kv_heads(), all_tiles = call.kv_heads() * tiles;
    const int64_t jobs = call.rows() * all_tiles, sms = usable_sms(launch);
    const int64_t resident = sms * instance.warps_per_sm;
    // Every block would have to find the sequence of each of a prefill's many rows.
    const bool may_cut = !call.is_varlen() || call.rows() <= 2 * sms;

    // About a job to a block. Fewer warps wait less for each other at its end, but leave more partial
    // results.
    const auto team_size = static_cast<int>(instance.team_size);
    warps = static_cast<int>(std::bit_floor(static_cast<uint64_t>(
        std::clamp<int64_t>(resident / jobs, std::max(team_size, may_cut ? 2 : 4), kMostWarps))));
    while (instance.shared_bytes(warps, instance.team_size) > static_cast<size_t>(shared_bytes)) warps /= 2;
    const unsigned teams = warps / team_size;

    // Cutting costs a second kernel, which takes as long as four rounds. Jobs that occupy much of the GPU
    // wait for memory anyway.
    const int64_t most_rounds = 9 * jobs * warps >= 4 * resident ? 16 : 5;
    sharing = {.shares = Sharing::count_shares(
                   call.rows(), std::max<int64_t>(sms * (instance.warps_per_sm / warps) / all_tiles, 1)),
               .gap = teams * (group > kMergedHeads ? 4 : 2),
               .shortest = std::max(teams, call.is_latent() ? 8U : 4U)};
    sharing.cuts = may_cut && call.most_keys() > most_rounds * teams * kStep &&
                   sharing.can_measure(call.rows(), call.most_keys());
  }
};

int hopper_shared_bytes() { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

size_t workspace_within(int shared_bytes, const PagedCall& call, const Launch& launch) {
  return PagedAttention::workspace_bytes(call,
                                         Plan(call, launch, shared_bytes).sharing.count_slots(call.rows()));
}

void run_within(int shared_bytes, const PagedCall& call, const Launch& launch) {
  const Plan plan(call, launch, shared_bytes);
  const int64_t shares = plan.sharing.cuts ? plan.sharing.shares.value() : 0;
  const Params params = {
      .problem = PagedAttention::of(call, plan.sharing.count_slots(call.rows()), launch),
      .sharing = plan.sharing,
      .tiles = SmallDivisor(plan.tiles),
      .kv_heads = SmallDivisor(call.kv_heads()),
      .count = static_cast<unsigned>(call.kv_heads() * plan.tiles * (shares > 0 ? shares : call.rows())),
      .team_size = plan.instance.team_size,
      .rows = SmallDivisor(call.rows()),
      .prefetches =
          !call.is_varlen() && !call.options.kv_indptr.present() && call.most_keys() == call.capacity()};
  launch_overlapped(plan.instance.kernel,
                    {blocks_for(params.count, launch), static_cast<unsigned>(plan.warps * kWarpSize),
                     plan.instance.shared_bytes(plan.warps, params.team_size)},
                    launch, params);
  if (shares > 0)
    merge_partials(params.problem, std::min(shares, call.most_keys() / (plan.sharing.shortest * kStep)),
                   launch);
}

}  // namespace

const char* mma_attention_declines(const PagedCall& call) {
  if (call.q.dtype == DType::f32) return "the dtype is neither f16 nor bf16";
  if (size_of(call.k.dtype) != size_of(call.v.dtype)) return "only one of K and V is quantized";
  if (call.out.size() == 0 || call.rows() * call.heads() > INT32_MAX)
    return "the output is empty, or has 2^31 heads";
  if (call.is_latent()) {
    if (call.k.shape[3] > 512 || call.kpe.shape[3] > 64) return "dc is above 512, or dr above 64";
  } else if (std::max(call.k.shape[3], call.v.shape[3]) > 256) {
    return "a head size is above 256";
  }
  const bool has_positions = call.is_latent() && call.kpe.shape[3] > 0;
  if (call.q.strides[2] != 1 || (has_positions && call.q_pe.strides[2] != 1))
    return "the last stride of q is not 1";
  if (!lines_are_aligned(call.k, 3) || !lines_are_aligned(call.v, 3) ||
      (has_positions && !lines_are_aligned(call.kpe, 3)))
    return "the pages need a unit last stride, and a base and pitches in multiples of 16 bytes";
  return nullptr;
}

const char* hopper_attention_declines(const PagedCall& call) {
  return device_info().compute_capability != 90 ? "the GPU is not a Hopper" : mma_attention_declines(call);
}

size_t mma_attention_workspace(const PagedCall& call, const Launch& launch) {
  return workspace_within(sm80::kSharedMemoryBytes, call, launch);
}

size_t hopper_attention_workspace(const PagedCall& call, const Launch& launch) {
  return workspace_within(hopper_shared_bytes(), call, launch);
}

void run_mma_attention(const PagedCall& call, const Launch& launch) {
  run_within(sm80::kSharedMemoryBytes, call, launch);
}

void run_hopper_attention(const PagedCall& call, const Launch& launch) {
  run_within(hopper_shared_bytes(), call, launch);
}

}  // namespace karat::kernels::decode
