// The forward on mma.sync, and its instances. A job is a tile of queries.
//
// In a step, V arrives during Q K^T, and the next K during the softmax and P V. P stays in registers.
#include "attention/forward.cuh"
#include "attention/sm80_tiles.cuh"
#include "attention/staging.cuh"
#include "common/overlap.cuh"

namespace karat::kernels::attention {
namespace mma {
namespace {

struct ForwardParams {
  Problem problem;
  Schedule schedule;
  Strided q, k, v;
  ForwardResults results;
};

template <Shape kShape>
struct ForwardShared {
  Tile<kShape.rows(), kShape.channels> q;
  Tile<kShape.columns, kShape.channels> k, v;
  SharedJob job;
  float dot_factor;  ///< takes a dot product to a score in base 2
};

/// Row by row, since several heads may share the tile.
template <Shape kShape>
__device__ __forceinline__ void start_queries(const ForwardParams& params, ForwardShared<kShape>& shared) {
  const Job& job = shared.job;
  const Packing& packing = params.schedule.division.packing;
#pragma unroll 1
  for (int row = sm80::Source::own_row(); row < kShape.rows(); row += kShape.threads() / 8) {
    const int query = job.first_row + packing.query_of(row);
    const int64_t index =
        params.q.index(job.sequence, job.band.q.first_slot + query, job.head + packing.head_of(row));
#pragma unroll
    for (int box = 0; box < 2 * kShape.channels; box += sm80::kBoxBytes) {
      const int byte = box + sm80::Source::own_byte();
      sm80::copy_whole_chunk(shared.q.at(row, byte),
                             static_cast<const char*>(params.q.data) + 2 * index + byte,
                             query < job.band.q.length && byte < 2 * params.problem.d);
    }
  }
}

template <DType kDType, Shape kShape>
__device__ __forceinline__ void attend(const ForwardParams& params, ForwardShared<kShape>& shared) {
  constexpr int kSlabs = kShape.slabs;
  const Problem& problem = params.problem;
  const Division& division = params.schedule.division;
  const SharedJob& job = shared.job;
  const auto start = [&](auto& tile, const Strided& tensor, int channels, int column) {
    tile.template start_copy<kShape.threads()>(
        tokens_from(tensor, channels, job.sequence, job.kv_head, job.band.kv, column));
  };
  start_queries(params, shared);
  start(shared.k, params.k, problem.d, job.first_column);

  const int first_slab = uniform(warp_index()) * kSlabs;
  const bool has_rows = uniform(ResultRow::of(job, division, first_slab * kWarpRows).exists);
  const float& dot_factor = shared.dot_factor;
  const auto scorer = [&](int slab) {
    return WarpScores<kDType, kShape.columns, kShape.general, false>(
        problem, job, first_slab + slab, dot_factor, kShape.general ? Packing{} : division.packing);
  };
  RunningSoftmax softmax[kSlabs];
  float sums[kSlabs][kShape.channels / 2] = {};
#pragma unroll 1
  for (int column = job.first_column; column < job.end_column; column += kShape.columns) {
    float scores[kSlabs][kShape.columns / 2];
    wait_for_block();
    start(shared.v, params.v, problem.dvo, column);
    if (has_rows) take_dots<kDType>(scores, shared.q, shared.k);
    wait_for_block();
    if (column + kShape.columns < job.end_column)
      start(shared.k, params.k, problem.d, column + kShape.columns);
    if (!has_rows) continue;

    if (kShape.general || !(dot_factor > 0) || job.hides_any(column, kShape.columns)) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (scorer(slab).caps()) scorer(slab).template cap<4>(scores[slab], column);
        scorer(slab).apply(scores[slab], job.head, column);
      }
    }
    Weights<kDType, kSlabs, kShape.columns> weights;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      softmax[slab].update(scores[slab], scorer(slab).factor(), params.results.headroom);
      softmax[slab].rescale(sums[slab]);
      if constexpr (kShape.general) drop(scores[slab], scorer(slab).kept_bits(job.head, column));
      weights.set(slab, scores[slab]);
    }
    weights.add_sums(sums, shared.v);
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    float factors[2];
    finish_softmax(problem, division, params.results, job, first_slab + slab, softmax[slab], factors);
    store_o<kDType>(problem, division, params.results, job, first_slab + slab, sums[slab], factors);
  }
}

template <DType kDType, class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = *shared_memory<ForwardShared<Config::kShape>>();
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.dot_factor = params.problem.dot_scale() * kLog2E;
  for_each_job(params.problem, params.schedule, shared.job, [&] { attend<kDType>(params, shared); });
}

template <DType kDType, Shape kShape>
void launch_forward(const Problem& problem, const ForwardTensors& tensors, const Launch& launch) {
  static_assert(sizeof(ForwardShared<kShape>) <= sm80::kSharedMemoryBytes);
  const ForwardParams params = {
      .problem = problem,
      .schedule = Schedule::of(problem, false, kShape.rows(), kShape.columns, tensors.division),
      .q = Strided::of(tensors.q),
      .k = Strided::of(tensors.k),
      .v = Strided::of(tensors.v),
      .results = ForwardResults::of(problem, tensors)};
  launch_kernel(forward_kernel<kDType, ShapeType<kShape>>,
                {blocks_for(params.schedule.jobs, launch), kShape.threads(), sizeof(ForwardShared<kShape>)},
                launch, params);
}

template <DType kDType, Shape kShape>
constexpr ForwardInstance kInstance = {.rows = kShape.rows(),
                                       .channels = kShape.channels,
                                       .general = kShape.general,
                                       .launch = launch_forward<kDType, kShape>,
                                       .blocks_per_sm = 2};

// Channels, columns, warps and slabs. On an H100 at length 4096, half the columns are 10 to 20% slower.
constexpr Shape kPlain64 = {64, 128, 4, 2};
constexpr Shape kPlain96 = {96, 64, 4, 2};
constexpr Shape kPlain128 = {128, 64, 4, 2};
constexpr Shape kPlain192 = {192, 64, 4, 1};
constexpr Shape kPlain256 = {256, 64, 4, 1};
constexpr Shape kGeneral64 = {64, 64, 4, 1, true};
constexpr Shape kGeneral128 = {128, 64, 4, 1, true};
constexpr Shape kGeneral256 = {256, 32, 4, 1, true};

template <DType kDType>
ForwardInstance instance_for(const Problem& problem) {
  constexpr ForwardInstance kInstances[] = {kInstance<kDType, kPlain64>,    kInstance<kDType, kPlain96>,
                                            kInstance<kDType, kPlain128>,   kInstance<kDType, kPlain192>,
                                            kInstance<kDType, kPlain256>,   kInstance<kDType, kGeneral64>,
                                            kInstance<kDType, kGeneral128>, kInstance<kDType, kGeneral256>};
  return *std::find_if(std::begin(kInstances), std::end(kInstances), [&](const ForwardInstance& instance) {
    return instance.general == has_extras(problem) && instance.channels >= std::max(problem.d, problem.dvo);
  });
}

}  // namespace
}  // namespace mma

ForwardInstance mma_forward(const Problem& problem, int /*sms*/) {
  if (operand_dtype(problem.q.dtype) == DType::f16) return mma::instance_for<DType::f16>(problem);
  return mma::instance_for<DType::bf16>(problem);
}

}  // namespace karat::kernels::attention
