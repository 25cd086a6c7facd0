// The backward on mma.sync, and its instances. One kernel makes every pass, with queries and keys changing
// places:
//
//   pass             resident rows   first, second stream   products in a step
//   dq               Q, dO           K, V                   dP, S, dQ += dS K
//   dk, dv, dk_dv    K, V            Q, dO                  dP^T, S^T, dV += P^T dO, dK += dS^T Q (as needed)
//   all              K, V            Q, dO                  the same, and dS K, added to dQ in global memory
//
// A step starts with the stream whose buffer came free earlier in the step before, and the other stream
// arrives during that product. In `all`, dS^T takes the place of dO on its way to the last product.
#include "attention/backward.cuh"
#include "attention/sm80_tiles.cuh"
#include "attention/staging.cuh"

namespace karat::kernels::attention {
namespace mma {
namespace {

struct BackwardParams {
  Problem problem;
  Schedule schedule;
  Strided resident[2], first, second;
  PerQuery per_query;
  BackwardResults results;
  int members;  ///< the query heads of a job over keys
};

template <Shape kShape, Pass kPass>
struct BackwardShared {
  Tile<kShape.rows(), kShape.channels> resident[needs_ds(kPass) ? 2 : 1];
  Tile<kShape.columns, kShape.channels> first;
  union {
    Tile<kShape.columns, kShape.channels> second;
    Tile<kPass == Pass::all ? kShape.rows() : 1, kShape.columns> ds;
  };
  alignas(16) float minus_lse[kShape.columns], minus_d[kShape.columns];
  SharedJob job;
};

/// A step of a job.
struct Step {
  int head;  ///< of the queries
  int column;
};

/// Starts the copies of a job's tiles.
template <Shape kShape, Pass kPass>
struct Loader {
  static constexpr bool kRowsAreKeys = rows_are_keys(kPass);

  const BackwardParams& params;
  BackwardShared<kShape, kPass>& shared;

  __device__ __forceinline__ void start_rows() const {
    const SharedJob& job = shared.job;
#pragma unroll 1
    for (int i = 0; i < (needs_ds(kPass) ? 2 : 1); ++i) {
      shared.resident[i].template start_copy<kShape.threads()>(
          tokens_from(params.resident[i], i == 0 ? params.problem.d : params.problem.dvo, job.sequence,
                      job.head, job.band.q, job.first_row));
    }
  }

  template <bool kIsFirst>
  __device__ __forceinline__ void start_columns(Step step) const {
    const SharedJob& job = shared.job;
    const int head = kRowsAreKeys ? step.head : job.kv_head;
    int channels = kIsFirst ? params.problem.d : params.problem.dvo;
    // It never holds, but keeps ptxas from hoisting the copies' conditions, which would spill.
    if (kShape.channels == 192 && job.sequence < 0) channels = 0;
    (kIsFirst ? shared.first : shared.second)
        .template start_copy<kShape.threads()>(tokens_from(kIsFirst ? params.first : params.second, channels,
                                                           job.sequence, head, job.band.kv, step.column));
  }

  /// The lse and D of a step's queries, if those are its columns.
  __device__ __forceinline__ void start_numbers(Step step) const {
    const auto own = static_cast<int>(threadIdx.x / 2 * 4);
    if (!kRowsAreKeys || own >= kShape.columns) return;
    const bool is_lse = threadIdx.x % 2 == 0;
    const int64_t entry =
        params.per_query.first_of(params.problem, shared.job.sequence, step.head) + step.column + own;
    sm80::copy_chunk((is_lse ? shared.minus_lse : shared.minus_d) + own,
                     (is_lse ? params.per_query.minus_lse : params.per_query.minus_d) + entry, 16);
  }
};

/// The channels of dq_sums. A tile holds zeros up to there.
constexpr int dq_channels(const Shape& shape) {
  return ceil_div(shape.channels, DqPart::kBox) * DqPart::kBox;
}

/// Adds a warp's part of dS K to dq_sums: 16 queries by some channels, from dS^T and K in shared memory.
template <DType kDType, Shape kShape>
__device__ __forceinline__ void add_to_dq(const BackwardParams& params,
                                          const BackwardShared<kShape, Pass::all>& shared, Step step) {
  constexpr int kDown = kShape.columns / kWarpRows;
  constexpr int kSpan = dq_channels(kShape) * kDown / kShape.warps;
  static_assert(DqPart::kBox % kSpan == 0 &&
                (kShape.channels == DqPart::kBox || kShape.columns == DqPart::kBox));
  const unsigned slab = threadIdx.x / kWarpSize % kDown;
  const unsigned first_channel = threadIdx.x / kWarpSize / kDown * kSpan;
  float sums[kSpan / 2] = {};
#pragma unroll
  for (int key = 0; key < kShape.rows(); key += 16) {
    uint32_t a[4];
    shared.ds.template window<true>(0, 2 * kWarpRows * slab).read_a(a, key, 0);
#pragma unroll
    for (int channel = 0; channel < kSpan; channel += 16) {
      uint32_t b[2][2];
      shared.resident[0].template window<true>(0, 2 * first_channel).read_b(b, key, 2 * channel);
      sm80::mma<kDType>(sums + channel / 2, a, b[0]);
      sm80::mma<kDType>(sums + channel / 2 + 4, a, b[1]);
    }
  }
  const int64_t entry =
      params.per_query.first_of(params.problem, shared.job.sequence, step.head) + step.column;
  float* target = params.per_query.dq_sums + entry * dq_channels(kShape) +
                  (first_channel / DqPart::kBox * kDown + slab) * DqPart::kFloats +
                  first_channel % DqPart::kBox * kWarpRows + lane_index();
#pragma unroll
  for (int i = 0; i < kSpan / 2; ++i) atomicAdd(target + i * kWarpSize, sums[i]);
}

template <DType kDType, Shape kShape, Pass kPass>
__device__ __forceinline__ void differentiate(const BackwardParams& params,
                                              BackwardShared<kShape, kPass>& shared) {
  constexpr bool kRowsAreKeys = rows_are_keys(kPass);
  constexpr bool kDs = needs_ds(kPass);
  constexpr bool kDv = makes_dv(kPass);
  constexpr bool kFirstLeads = kPass == Pass::dv || kPass == Pass::all;
  constexpr int kSlabs = kShape.slabs;
  constexpr int kCount = kShape.columns / 2;
  const Problem& problem = params.problem;
  const SharedJob& job = shared.job;
  const Loader<kShape, kPass> loader = {params, shared};
  const int members = kRowsAreKeys ? params.members : 1;
  Step step = {job.result_head * members, job.first_column};
  loader.start_rows();
  loader.template start_columns<kFirstLeads>(step);

  const int first_slab = warp_index() * kSlabs;
  const auto scorer = [&](int slab) {
    return WarpScores<kDType, kShape.columns, kShape.general, kRowsAreKeys>(problem, job, first_slab + slab,
                                                                            problem.scale * kLog2E);
  };
  QueryNumbers<kRowsAreKeys> minus_lse[kSlabs], minus_d[kSlabs];
  if constexpr (!kRowsAreKeys) {
    const int64_t entries = params.per_query.first_of(problem, job.sequence, job.head);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int row =
          std::min(job.first_row + (first_slab + i / 2) * kWarpRows + row_of(2 * i), job.band.q.length - 1);
      minus_lse[i / 2].of_rows[i % 2] = params.per_query.minus_lse[entries + row];
      minus_d[i / 2].of_rows[i % 2] = params.per_query.minus_d[entries + row];
    }
  }
  float ds_sums[kSlabs][kShape.channels / 2] = {};
  float dv_sums[kSlabs][kShape.channels / 2] = {};

  const auto following = [&](Step now) {
    const bool wraps = now.column + kShape.columns == job.end_column;
    return wraps ? Step{now.head + 1, job.first_column} : Step{now.head, now.column + kShape.columns};
  };
  const auto exists = [&](Step some) { return some.head < (job.result_head + 1) * members; };
  const auto start_next = [&] {
    if (const Step next = following(step); exists(next)) loader.template start_columns<kFirstLeads>(next);
  };
#pragma unroll 1
  do {
    float p[kSlabs][kCount], ds[kSlabs][kCount];
    wait_for_block();
    loader.template start_columns<!kFirstLeads>(step);
    loader.start_numbers(step);
    if constexpr (kFirstLeads) take_dots<kDType>(p, shared.resident[0], shared.first);
    if constexpr (!kFirstLeads) take_dots<kDType>(ds, shared.resident[1], shared.second);
    wait_for_block();
    if constexpr (!kDs || !kDv) start_next();
    if constexpr (!kFirstLeads) take_dots<kDType>(p, shared.resident[0], shared.first);
    // What takes dS to the gradient of the dot products, in a general instance.
    float ds_factors[kSlabs][kCount];
    if constexpr (kShape.general) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const auto own = scorer(slab);
        if (own.caps()) own.template cap<4>(p[slab], step.column);
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          ds_factors[slab][i] = late_scale(problem) * (own.caps() ? Tanh::slope(p[slab][i]) : 1);
      }
    }
    if (kShape.general || !(problem.scale > 0) || job.hides_any(step.column, kShape.columns)) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) scorer(slab).apply(p[slab], step.head, step.column);
    }
    if constexpr (kFirstLeads && kDs) take_dots<kDType>(ds, shared.resident[1], shared.second);

    Weights<kDType, kSlabs, kShape.columns> p_weights, ds_weights;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      uint32_t kept = 0;
      if constexpr (kShape.general) kept = scorer(slab).kept_bits(step.head, step.column);
      scores_to_p(p[slab], scorer(slab).factor(), minus_lse[slab], shared.minus_lse);
      if constexpr (kDs) {
        if constexpr (kShape.general) drop(ds[slab], kept);
        dp_to_ds(
            ds[slab], [&](int i) { return p[slab][i]; },
            kShape.general ? problem.dropout.kept_factor * early_scale(problem) : problem.scale,
            minus_d[slab], shared.minus_d);
        if constexpr (kShape.general && kPass == Pass::dq) {
          if (params.results.dbias.present())
            add_to_dbias(params.results, job, scorer(slab), step.column, p[slab], ds[slab], step.head);
        }
        if constexpr (kShape.general) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) ds[slab][i] *= ds_factors[slab][i];
        }
        ds_weights.set(slab, ds[slab]);
      }
      if constexpr (kShape.general) drop(p[slab], kept);
      p_weights.set(slab, p[slab]);
    }

    if constexpr (kDv) p_weights.add_sums(dv_sums, shared.second);
    if constexpr (kDv && kDs) __syncthreads();  // the second stream's buffer is free
    if constexpr (kPass == Pass::dk_dv) start_next();
    if constexpr (kPass == Pass::all) ds_weights.store(shared.ds);
    if constexpr (kDs) ds_weights.add_sums(ds_sums, shared.first);
    if constexpr (kPass == Pass::all) {
      __syncthreads();  // so is the first's, and dS is whole
      start_next();
      add_to_dq<kDType>(params, shared, step);
    }
    step = following(step);
  } while (exists(step));

#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if constexpr (kDs)
      store_gradient<kDType>(params.results.from_ds, job, first_slab + slab, ds_sums[slab], problem.d, 1);
    if constexpr (kDv)
      store_gradient<kDType>(params.results.dv, job, first_slab + slab, dv_sums[slab], problem.dvo,
                             kShape.general ? problem.dropout.kept_factor : 1);
  }
}

template <DType kDType, class Config, Pass kPass>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = *shared_memory<BackwardShared<Config::kShape, kPass>>();
  for_each_job(params.problem, params.schedule, shared.job, [&] { differentiate<kDType>(params, shared); });
}

template <DType kDType, Shape kShape, Pass kPass>
void launch_pass(const Problem& problem, const BackwardTensors& tensors, const Launch& launch) {
  using Shared = BackwardShared<kShape, kPass>;
  static_assert(sizeof(Shared) <= sm80::kSharedMemoryBytes);
  constexpr bool kKeys = rows_are_keys(kPass);
  const BackwardParams params = {
      .problem = problem,
      .schedule =
          Schedule::of(problem, kKeys, kShape.rows(), kShape.columns, kKeys ? tensors.division : Division{}),
      .resident = {Strided::of(kKeys ? tensors.k : tensors.q), Strided::of(kKeys ? tensors.v : tensors.dout)},
      .first = Strided::of(kKeys ? tensors.q : tensors.k),
      .second = Strided::of(kKeys ? tensors.dout : tensors.v),
      .per_query = tensors.per_query,
      .results = BackwardResults::of(tensors, kPass),
      .members = problem.group / tensors.division.parts};
  launch_kernel(backward_kernel<kDType, ShapeType<kShape>, kPass>,
                {blocks_for(params.schedule.jobs, launch), kShape.threads(), sizeof(Shared)}, launch, params);
}

struct PassShape {
  Pass pass;
  Shape shape;
};

/// The last pass is over keys.
template <DType kDType, PassShape... kPasses>
Recipe recipe() {
  constexpr PassShape kLast = std::array{kPasses...}.back();
  constexpr int kDqChannels = dq_channels(kLast.shape);
  constexpr bool kAddsDq = kLast.pass == Pass::all;
  return {.launch_passes =
              [](const Problem& problem, const BackwardTensors& tensors, const Launch& launch) {
                (launch_pass<kDType, kPasses.shape, kPasses.pass>(problem, tensors, launch), ...);
              },
          .query_tile = kAddsDq ? DqPart::kPerTile * DqPart::kFloats / kDqChannels : 64,
          .key_tile = kLast.shape.rows(),
          .channels = kLast.shape.channels,
          .dq_channels = kAddsDq ? kDqChannels : 0,
          .adds_singly = true};
}

// Channels, columns, warps and slabs. Registers limit the columns, and shared memory the rows.
constexpr PassShape kAll64 = {Pass::all, {64, 32, 4, 2}};
constexpr PassShape kAll96 = {Pass::all, {96, 64, 8, 1}};
constexpr PassShape kAll128 = {Pass::all, {128, 64, 8, 1}};
constexpr PassShape kDq64 = {Pass::dq, {64, 64, 4, 2}};
constexpr PassShape kDkDv64 = {Pass::dk_dv, {64, 32, 4, 2}};
constexpr PassShape kDq128 = {Pass::dq, {128, 32, 4, 2}};
constexpr PassShape kDkDv128 = {Pass::dk_dv, {128, 64, 4, 1}};
constexpr PassShape kDq192 = {Pass::dq, {192, 32, 4, 1}};
constexpr PassShape kDkDv192 = {Pass::dk_dv, {192, 32, 4, 1}};
constexpr PassShape kDq256 = {Pass::dq, {256, 32, 4, 1}};
constexpr PassShape kDk256 = {Pass::dk, {256, 32, 4, 1}};
constexpr PassShape kDv256 = {Pass::dv, {256, 64, 4, 1}};

constexpr PassShape general(Pass pass, int channels) { return {pass, {channels, 32, 4, 1, true}}; }

template <DType kDType>
Recipe recipe_for(const Problem& problem, bool in_one_pass) {
  const int channels = std::max(problem.d, problem.dvo);
  if (has_extras(problem)) {
    if (channels <= 64) return recipe<kDType, general(Pass::dq, 64), general(Pass::dk_dv, 64)>();
    if (channels <= 128) return recipe<kDType, general(Pass::dq, 128), general(Pass::dk_dv, 128)>();
    return recipe<kDType, general(Pass::dq, 256), general(Pass::dk, 256), general(Pass::dv, 256)>();
  }
  if (channels <= 64) return in_one_pass ? recipe<kDType, kAll64>() : recipe<kDType, kDq64, kDkDv64>();
  if (channels <= 96 && in_one_pass) return recipe<kDType, kAll96>();
  if (channels <= 128) return in_one_pass ? recipe<kDType, kAll128>() : recipe<kDType, kDq128, kDkDv128>();
  if (channels <= 192) return recipe<kDType, kDq192, kDkDv192>();
  return recipe<kDType, kDq256, kDk256, kDv256>();
}

}  // namespace
}  // namespace mma

Recipe mma_backward(const Problem& problem, bool in_one_pass) {
  if (problem.q.dtype == DType::f16) return mma::recipe_for<DType::f16>(problem, in_one_pass);
  return mma::recipe_for<DType::bf16>(problem, in_one_pass);
}

}  // namespace karat::kernels::attention
