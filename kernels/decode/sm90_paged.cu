// Paged prefill and MLA: the Hopper forward of attention_fwd, with a loader that follows a page table.
//
// Pages may be as small as one token, which is too little for TMA. So the whole first warpgroup loads, by
// cp.async: each warp takes a quarter of a tile's rows, a lane looks up one of those, and eight lanes copy
// each of its boxes. Rows that do not exist become zeros. Only where pages are whole runs of kBoxRows tokens
// do full tiles of keys and values come by TMA. A stage's `full` barrier waits for all 128 threads. The query
// heads of a group share every tile, so a decoding sequence reads its keys once.
//
// In MLA a tile is 64 rows, and its 512 sums do not fit one warpgroup. Both compute the same scores, and each
// adds up half the values, which it finds in the tile of keys. Its decoding takes jobs from sm90_shares.cuh.
#include "attention/merge.cuh"
#include "attention/sm90_forward.cuh"
#include "attention/staging.cuh"
#include "decode/sm90_shares.cuh"
#include "sm80/tile.cuh"

namespace karat::kernels::attention {
namespace {

using decode::PagedCall;

constexpr int kLoaders = sm90::kWarpgroupSize;
constexpr int kLoadersBarrier = 4;  ///< after those of Turns
constexpr int kBoxRows = 16;
constexpr int kLatentChannels = 512;
constexpr int kPositionalChannels = kBoxChannels;

struct PagedParams {
  CUtensorMap k, v;
  bool has_boxes;  ///< whether those maps are there
  Work work;       ///< its k and v are [kv_head, page, slot, channel]
  ForwardResults results;
  decode::PageTable table;
  Strided q_pe, kpe;
  int dr;
  bool is_sparse;
};

struct LatentParams : PagedParams {
  SharedResults results;  ///< in place of the base's
  Shares shares;
};

template <bool kLatent>
using ParamsOf = std::conditional_t<kLatent, LatentParams, PagedParams>;

__device__ const char* vector_at(const Strided& tensor, unsigned i0, unsigned i1, unsigned i2) {
  return reinterpret_cast<const char*>(&tensor.at<uint16_t>(i0, i1, i2));
}

/// The row of a tile that this lane looks up, if it is below kRows.
template <int kRows>
__device__ int own_row() {
  return lane_index() < kRows / 4 ? static_cast<int>(threadIdx.x) / kWarpSize * (kRows / 4) + lane_index()
                                  : kRows;
}

/// Starts the copies of kBoxes boxes. Each lane gives where its row's `channels` lie, or null.
template <int kFirstBox, int kBoxes, int kRows, int kChannels>
__device__ __forceinline__ void gather(Tile<kRows, kChannels>& tile, const char* own, int channels) {
  static_assert(kRows <= kLoaders);
  const unsigned thread = unhoisted(threadIdx.x);
  const auto byte = static_cast<int>(thread % 8 * 16);
  const unsigned first_row = thread / kWarpSize * (kRows / 4);
#pragma unroll
  for (int pass = 0; pass < kRows / 16; ++pass) {
    const unsigned row = 4 * pass + thread % kWarpSize / 8;
    const auto source = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), static_cast<int>(row));
    const int bytes = source != 0 ? 2 * channels - byte : 0;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      sm80::copy_whole_chunk(tile.boxes[kFirstBox + box] + (first_row + row) * sm90::kSwizzleBytes +
                                 (byte ^ (first_row + row) % 8 * 16),
                             reinterpret_cast<const char*>(source) + byte + box * sm90::kSwizzleBytes,
                             box * sm90::kSwizzleBytes < bytes);
    }
  }
}

/// The first warpgroup. All its threads make every call.
template <DType kDType, Shape kShape>
class PagedLoader {
 public:
  __device__ PagedLoader(const ParamsOf<kShape.latent>& params, ForwardShared<kDType, kShape>& shared)
      : params_(params),
        problem_(params.work.problem),
        shared_(shared),
        queries_(shared.control.resident),
        keys_(shared.control.first),
        values_(shared.control.second) {}

  __device__ __forceinline__ void run(JobList list) {
    int round = 0;
    for (int count = 0;; ++count) {
      // Every consumer has left the job that was in this place, and every loader the one before.
      Job& job = shared_.control.jobs[count % Control<kShape>::kJobs];
      if (threadIdx.x == 0) take_job(job, round, list);
      sm90::sync_named(kLoadersBarrier, kLoaders);
      if (job.steps == 0) break;
      if constexpr (kShape.latent) {
        if (params_.shares.sharing.cuts) params_.shares.set_sums(job);
      }
      load(job);
    }
    hand_over_job(queries_.acquire());
    sm80::commit_copies();
    sm80::wait_for_copies<0>();
  }

 private:
  /// The block's next job that has rows, or one without steps.
  __device__ __forceinline__ void take_job(Job& job, int& round, JobList& list) const {
    const Work& work = params_.work;
    const auto sequence_of = [&](int sequence) {
      return problem_.sequence(problem_.queries.tokens(sequence), params_.table.tokens(sequence));
    };
    if constexpr (kShape.latent) {
      if (params_.shares.sharing.cuts) return params_.shares.take_job(job, list, kShape.columns, sequence_of);
    }
    for (job.steps = 0; job.steps == 0; ++round) {
      const int index = round > 0 && work.taken != nullptr
                            ? static_cast<int>(gridDim.x + atomicAdd(work.taken, 1U))
                            : index_in_round(round);
      if (index >= work.schedule.jobs) return;
      job = work.schedule.job<true>(problem_, index, sequence_of);
    }
  }

  __device__ void hand_over_job(int stage) {
    Barrier& full = shared_.control.resident.full[stage];
    full.arrive_after_copies();
    if (threadIdx.x == 0) full.arrive();  // which publishes the job
  }

  /// `locate(tensor)` is where this lane's row lies in that tensor.
  template <int kRows, class Locate>
  __device__ __forceinline__ void gather_vectors(Tile<kRows, kShape.channels>& tile, const Strided& main,
                                                 const Strided& positional, const Locate& locate) const {
    constexpr int kBoxes = (kShape.latent ? kLatentChannels : kShape.channels) / kBoxChannels;
    gather<0, kBoxes>(tile, locate(main), problem_.d);
    if constexpr (kShape.latent) gather<kBoxes, 1>(tile, locate(positional), params_.dr);
  }

  __device__ __forceinline__ void load_queries(const Job& job) {
    const int stage = queries_.acquire();
    const Packing& packing = params_.work.schedule.division.packing;
    const int row = own_row<kShape.rows()>();
    const int query = job.first_row + packing.query_of(row);
    const bool exists = row < packing.rows && query < job.band.q.length;
    gather_vectors(shared_.q[stage][0], problem_.q, params_.q_pe, [&](const Strided& tensor) {
      return exists ? vector_at(tensor, job.sequence, job.band.q.first_slot + query,
                                job.head + packing.head_of(row))
                    : nullptr;
    });
    hand_over_job(stage);
  }

  /// Where this lane's token of a step lies. `entry` is negative if there is none.
  struct Token {
    int entry;
    unsigned within;
  };

  [[nodiscard]] __device__ __forceinline__ const char* locate(const Strided& pages, unsigned kv_head,
                                                              Token token) const {
    const decode::Place place = params_.table.place(std::max(token.entry, 0), token.within);
    return token.entry >= 0 ? vector_at(pages, kv_head, place.page, place.slot) : nullptr;
  }

  /// Loads a full tile by TMA. The lanes that look up the first row of a box load it.
  template <int kChannels>
  __device__ __forceinline__ void load_boxes(Tile<kShape.columns, kChannels>& tile, Barrier& full,
                                             const CUtensorMap& map, int kv_head, Token token) const {
    const int row = own_row<kShape.columns>();
    if (row == kShape.columns || row % kBoxRows != 0) return full.arrive();
    full.arrive_expecting(sizeof tile / (kShape.columns / kBoxRows));
#pragma unroll
    for (int box = 0; box < tile.kBoxes; ++box) {
      sm90::load_box(tile.boxes[box] + row * sm90::kSwizzleBytes, map,
                     {kv_head, token.entry, static_cast<int>(token.within), box * kBoxChannels}, full);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Token look_up(const Job& job, int first_key) const {
    const int row = own_row<kShape.columns>();
    const auto [entry, within] = params_.table.look_up(job.sequence, job.band.kv.first_slot, first_key + row);
    return {row < kShape.columns && first_key + row < job.band.kv.length ? __ldg(entry) : -1, within};
  }

  [[nodiscard]] __device__ bool comes_in_boxes(const Job& job, int first_key) const {
    return !kShape.latent && params_.has_boxes && first_key + kShape.columns <= job.band.kv.length;
  }

  __device__ __forceinline__ void load_keys(const Job& job, int kv_head, int first_key, Token token) {
    const int stage = keys_.acquire();
    Barrier& full = shared_.control.first.full[stage];
    if (comes_in_boxes(job, first_key)) return load_boxes(shared_.k[stage], full, params_.k, kv_head, token);
    gather_vectors(shared_.k[stage], problem_.k, params_.kpe,
                   [&](const Strided& pages) { return locate(pages, kv_head, token); });
    if constexpr (kShape.latent) {
      if (const int row = own_row<kShape.columns>(); params_.is_sparse && row < kShape.columns) {
        sm80::copy_float(reinterpret_cast<float*>(shared_.entries[stage])[row],
                         params_.table.look_up(job.sequence, job.band.kv.first_slot, first_key + row).entry,
                         first_key + row < job.band.kv.length);
      }
    }
    full.arrive_after_copies();
  }

  __device__ __forceinline__ void load_values(const Job& job, int kv_head, int first_key, Token token) {
    if constexpr (!kShape.latent) {
      const int stage = values_.acquire();
      Barrier& full = shared_.control.second.full[stage];
      if (comes_in_boxes(job, first_key))
        return load_boxes(shared_.v[stage], full, params_.v, kv_head, token);
      gather<0, kShape.value_channels / kBoxChannels>(shared_.v[stage], locate(problem_.v, kv_head, token),
                                                      problem_.dvo);
      full.arrive_after_copies();
    }
  }

  /// In the order in which the consumers need the tiles, with the table read a step ahead.
  __device__ __forceinline__ void load(const Job& job) {
    const int kv_head = params_.work.schedule.group.into(job.head).quotient;
    // Without chained jobs the queries' stage is the last to come free, so some keys go first.
    const int queries_step = kShape.chains_jobs() ? 0 : std::min(job.steps, kShape.latent ? 2 : 1);
    Token previous = {}, token = look_up(job, job.first_column);
#pragma unroll 1
    for (int step = 0; step <= job.steps; ++step) {
      const int first_key = job.first_column + step * kShape.columns;
      if (step == queries_step) load_queries(job);
      if (step < job.steps) load_keys(job, kv_head, first_key, token);
      const Token next = look_up(job, first_key + kShape.columns);
      if (step > 0) load_values(job, kv_head, first_key - kShape.columns, previous);
      previous = token;
      token = next;
    }
  }

  const ParamsOf<kShape.latent>& params_;
  const Problem& problem_;
  ForwardShared<kDType, kShape>& shared_;
  Writer<kShape.resident_stages> queries_;
  Writer<kShape.first_stages> keys_;
  Writer<kShape.second_stages> values_;
};

template <DType kDType, class Config, class Params>
__global__ void __launch_bounds__(Config::kThreads, 1) paged_kernel(const __grid_constant__ Params params) {
  constexpr Shape kShape = Config::kShape;
  auto& shared = *shared_memory<ForwardShared<kDType, kShape>>();
  let_next_kernel_start();
  JobList list;
  if constexpr (kShape.latent) {
    if (params.shares.sharing.cuts) list = params.shares.list_jobs(*shared_memory<decode::Share::Scratch>());
  }
  shared.control.init(kLoaders + 1, kLoaders, kLoaders);
  split_roles<kShape>([&] { PagedLoader<kDType, kShape>(params, shared).run(list); },
                      [&](int warp) { compute_forward<kDType, kShape>(params, shared, warp); });
}

struct Instance {
  int rows;
  int channels;  ///< what a step costs, as a head size
  void (*launch)(const LatentParams&, const Problem&, const Division&, unsigned* counter, const Launch&);
};

template <DType kDType, Shape kShape>
void launch_paged(const LatentParams& given, const Problem& problem, const Division& division,
                  unsigned* counter, const Launch& launch) {
  using Shared = ForwardShared<kDType, kShape>;
  ParamsOf<kShape.latent> params = given;
  const auto kernel = paged_kernel<kDType, ShapeType<kShape>, decltype(params)>;
  const Shares& shares = given.shares;
  if (!shares.sharing.cuts)
    return launch_jobs<kShape, Shared>(kernel, params, problem, false, division, counter, launch);
  params.work = {problem, Schedule::of(problem, false, kShape.rows(), kShape.columns, division), nullptr};
  launch_kernel(kernel, {shares.tiles * shares.sharing.shares.value(), kShape.threads(), sizeof(Shared)},
                launch, params);
}

template <DType kDType, Shape kShape>
constexpr Instance kInstance = {kShape.rows(), kShape.channels + (kShape.latent ? kShape.value_channels : 0),
                                launch_paged<kDType, kShape>};

// The loaders take registers from the consumers, which therefore have fewer columns at 256.
constexpr Shape kPaged64 = {.channels = 64,
                            .columns = 128,
                            .first_stages = 4,
                            .second_stages = 4,
                            .resident_stages = 2,
                            .paged = true};
constexpr Shape kPaged128 = {.channels = 128,
                             .columns = 128,
                             .first_stages = 3,
                             .second_stages = 3,
                             .paged = true,
                             .rows_in_registers = true};
constexpr Shape kPaged256 = {
    .channels = 256, .columns = 64, .first_stages = 2, .second_stages = 2, .paged = true};
// The consumers hold two stages at a time, so short steps leave two more for loads in flight.
constexpr Shape kLatent = {.channels = kLatentChannels + kPositionalChannels,
                           .columns = 32,
                           .first_stages = 4,
                           .second_stages = 1,
                           .value_channels = kLatentChannels / 2,
                           .paged = true,
                           .latent = true};

template <DType kDType>
Instance instance_for(const PagedCall& call) {
  if (call.is_latent()) return kInstance<kDType, kLatent>;
  const int64_t channels = std::max(call.k.shape[3], call.v.shape[3]);
  if (channels <= 64) return kInstance<kDType, kPaged64>;
  return channels <= 128 ? kInstance<kDType, kPaged128> : kInstance<kDType, kPaged256>;
}

/// [rows, heads, channels] as a canonical view. Without cu_seqlens_q, each row is a sequence.
TensorView by_sequence(const PagedCall& call, const TensorView& rows) {
  TensorView view = canonical(AttentionInput{.values = rows}, AttentionFormat::thd).values;
  if (call.is_varlen()) return view;
  std::swap(view.shape[kSequence], view.shape[kSlot]);
  std::swap(view.strides[kSequence], view.strides[kSlot]);
  return view;
}

Problem problem_of(const PagedCall& call) {
  const PagedOptions& options = call.options;
  const auto narrow = [](int64_t count) { return static_cast<int>(count); };
  const Strided totals = Strided::of(options.cu_seqlens_q);
  const int rows = call.is_varlen() ? narrow(call.rows()) : 1;
  const int capacity = narrow(call.capacity());
  return {.b = narrow(call.sequences()),
          .h = narrow(call.heads()),
          .hk = narrow(call.kv_heads()),
          .d = narrow(call.k.shape[3]),
          .dvo = narrow(call.v.shape[3]),
          .group = narrow(call.heads() / call.kv_heads()),
          .queries = {rows, rows, call.is_varlen(), totals, totals},
          .keys = {capacity, capacity, false, decode::PageTable::of(call).lengths},
          .q = Input::of({.values = by_sequence(call, call.q)}),
          .k = Input::of({.values = call.k}),
          .v = Input::of({.values = call.v}),
          .reach_left = Problem::reach_of(options.window_left),
          .reach_right = options.causal && call.is_varlen() ? 0 : INT32_MAX,
          .bottom_right = true,
          .chunk = Problem::chunk_of(options.chunk),
          .scale = call.scale,
          .dropout = {.kept_factor = 1},
          .lse_in_base_2 = options.lse_base == LseBase::two,
          .modifiers = Modifiers::of(call.modifiers())};
}

/// A call's tensors and workspace.
struct Plan {
  Problem problem;
  Instance instance;
  Division division;
  Workspace workspace;
  unsigned* counter = workspace.take<unsigned>(1);
  Results whole, parts;
  Shares shares = {};

  Plan(const PagedCall& call, const Launch& launch)
      : problem(problem_of(call)),
        instance(call.q.dtype == DType::f16 ? instance_for<DType::f16>(call)
                                            : instance_for<DType::bf16>(call)),
        division(divide_paged(problem, instance.rows, instance.channels, usable_sms(launch))),
        workspace(launch.workspace) {
    TensorView lse = call.options.lse;
    if (!lse.present())
      lse = TensorView::dense(workspace.take<float>(call.rows() * call.heads()), DType::f32,
                              {call.rows(), call.heads()});
    lse.shape[2] = lse.strides[2] = 1;
    whole = parts = {by_sequence(call, call.out), by_sequence(call, lse)};
    if (call.is_latent() && !call.is_varlen() && !call.is_sparse()) share_out(call, usable_sms(launch));
    if (division.parts == 1) return;
    parts = {workspace.take_like(whole.o, DType::f32, division.parts),
             workspace.take_like(whole.lse, DType::f32, division.parts)};
  }

 private:
  void share_out(const PagedCall& call, int sms) {
    const int tiles = problem.h / division.packing.heads;
    if (tiles > sms || call.most_keys() <= 512) return;
    const decode::Sharing sharing = {.cuts = true,
                                     .shares = decode::Sharing::count_shares(call.rows(), sms / tiles),
                                     .gap = 8,
                                     .shortest = 8};
    if (!sharing.can_measure(call.rows(), call.most_keys())) return;
    const int64_t slots = sharing.count_slots(call.rows());
    auto* partials =
        workspace.take<char>(static_cast<int64_t>(decode::PagedAttention::workspace_bytes(call, slots)));
    shares = {sharing,
              tiles,
              division.packing.heads,
              slots,
              workspace.take<decode::Job>(tiles * slots),
              decode::PagedAttention::of(call, slots, {.workspace = partials})};
    division.parts = 1;
  }
};

}  // namespace
}  // namespace karat::kernels::attention

namespace karat::kernels::decode {

using namespace attention;

const char* hopper_tiles_decline(const PagedCall& call) {
  if (device_info().compute_capability != 90) return "the GPU is not a Hopper";
  if (call.q.dtype == DType::f32 || call.k.dtype != call.q.dtype || call.v.dtype != call.q.dtype)
    return "the queries and the cache are not all f16 or all bf16";
  if (call.is_latent()) {
    if (call.k.shape[3] > kLatentChannels || call.kpe.shape[3] > kPositionalChannels)
      return "dc is above 512, or dr above 64";
  } else {
    if (!call.is_varlen()) return "there is no cu_seqlens_q";
    if (std::max(call.k.shape[3], call.v.shape[3]) > kLargestHeadSize) return "a head size is above 256";
  }
  if (call.out.size() == 0 || call.sequences() == 0) return "there are no queries";
  if (call.capacity() > 1 << 30 || call.rows() + call.sequences() >= (1 << 30) / call.heads())
    return "there are 2^30 tokens or heads or more";
  const auto is_aligned = [](const TensorView& view) { return view.size() == 0 || has_aligned_rows(view); };
  const bool has_aligned_vectors =
      is_aligned(by_sequence(call, call.q)) && is_aligned(by_sequence(call, call.out)) &&
      is_aligned(call.k) && is_aligned(call.v) &&
      (!call.is_latent() || (is_aligned(by_sequence(call, call.q_pe)) && is_aligned(call.kpe)));
  return has_aligned_vectors ? nullptr : "a tensor's vectors are not whole, aligned 16-byte words";
}

size_t hopper_tiles_workspace(const PagedCall& call, const Launch& launch) {
  return Plan(call, launch).workspace.bytes();
}

void run_hopper_tiles(const PagedCall& call, const Launch& launch) {
  const Plan plan(call, launch);
  PagedParams params = {
      .results = ForwardResults::of(plan.problem, {.q = call.q, .o = {plan.parts.o}, .lse = plan.parts.lse}),
      .table = PageTable::of(call),
      .is_sparse = call.is_sparse()};
  if (call.is_latent()) {
    params.q_pe = Strided::of(by_sequence(call, call.q_pe));
    params.kpe = Strided::of(call.kpe);
    params.dr = static_cast<int>(call.kpe.shape[3]);
  } else if (!call.is_sparse() && call.k.size() > 0 && call.k.shape[2] % kBoxRows == 0 &&
             is_addressable(call.k) && is_addressable(call.v)) {
    params.k = make_token_map(call.k, kBoxRows, kBoxRows);
    params.v = make_token_map(call.v, kBoxRows, kBoxRows);
    params.has_boxes = true;
  }
  const Shares& shares = plan.shares;
  const ForwardResults partial = shares.sharing.cuts ? shares.partial_results() : ForwardResults{};
  plan.instance.launch({params, {params.results, partial}, shares}, plan.problem, plan.division, plan.counter,
                       launch);
  if (shares.sharing.cuts)
    merge_partials(shares.problem, shares.sharing.shares.value(), launch, 1 / shares.problem.lse_factor);
  if (plan.division.parts > 1) merge_parts(plan.problem, plan.parts, plan.whole, launch);
}

}  // namespace karat::kernels::decode
