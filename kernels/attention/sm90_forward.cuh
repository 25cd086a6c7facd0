// The Hopper forward. A job is a tile of queries; keys are the first stream and values the second.
//
// In each step a warpgroup starts Q K^T for this step and P V for the one before, hands the tensor cores on,
// and runs this step's softmax. P stays in registers. sm90_pipeline.cuh has the roles and barriers.
//
// FP8 tensor cores keep too few bits for a long sum, so there each step's P V is added to the sums in f32.
#pragma once

#include "attention/sm90_bias.cuh"
#include "attention/sm90_fp8.cuh"
#include "common/overlap.cuh"

namespace karat::kernels::attention {

struct ForwardParams {
  CUtensorMap q, k, v;
  BiasMap bias;
  ValueTiles value_tiles;
  Work work;
  ForwardResults results;
};

template <DType kDType, Shape kShape, bool kLatent = kShape.latent>
struct ForwardShared : BiasStages<kShape, false> {
  static constexpr bool kIsFp8 = kDType == DType::e4m3;
  static constexpr int kPacked = kIsFp8 ? 2 : 1;
  static_assert(!kIsFp8 || (kShape.columns == ValueTiles::kSide && kShape.channels == ValueTiles::kSide));

  using Values = Tile<kShape.columns, kShape.value_channels / kPacked>;

  Tile<kShape.rows(), kShape.channels / kPacked> q[kShape.resident_stages][1];
  Tile<kShape.columns, kShape.channels / kPacked> k[kShape.first_stages];
  Values v[kShape.second_stages];
  Control<kShape> control;

  __device__ auto& values_ring() { return control.second; }
  __device__ const Values& values(int stage, int /*first_channel*/) const { return v[stage]; }
};

/// The values of a latent instance lie within its keys.
template <DType kDType, Shape kShape>
struct ForwardShared<kDType, kShape, true> {
  using Values = Tile<kShape.columns, kShape.value_channels>;

  Tile<kShape.rows(), kShape.channels> q[kShape.resident_stages][1];
  Tile<kShape.columns, kShape.channels> k[kShape.first_stages];
  int2 entries[kShape.first_stages]
              [kShape.columns / 2];  ///< the table's, for each key; negative ones are hidden
  Control<kShape> control;

  __device__ auto& values_ring() { return control.first; }
  __device__ const Values& values(int stage, int first_channel) const {
    return reinterpret_cast<const Values&>(k[stage].boxes[first_channel / kBoxChannels]);
  }

  __device__ __forceinline__ void hide_unlisted(float (&scores)[kShape.columns / 2], int stage) const {
#pragma unroll
    for (int i = 0; i < kShape.columns / 2; i += 2) {
      const int2 pair = entries[stage][column_of(i) / 2];
      scores[i] = pair.x < 0 ? -INFINITY : scores[i];
      scores[i + 1] = pair.y < 0 ? -INFINITY : scores[i + 1];
    }
  }
};

template <DType kDType, Shape kShape>
__device__ __forceinline__ void load_forward(const ForwardParams& params,
                                             ForwardShared<kDType, kShape>& shared) {
  const Problem& problem = params.work.problem;
  auto& control = shared.control;
  Loader<kShape> loader(params.work, control);
  Writer keys(control.first);
  Writer values(control.second);
  // Masking replaces whatever scores Q and K give past the end of a sequence, so only V needs cleaning.
  loader.template for_each_job<false>(shared.q, &params.q, problem.queries, [&](const Job& job) {
    const int kv_head = job.head / problem.group;
    const auto load_values = [&](auto& tile, Barrier& full, int column) {
      if constexpr (kDType == DType::e4m3) {
        if (lane_index() != 0) return;
        const int first_tile = params.value_tiles.tiling.first_tile(problem.keys, job.sequence);
        full.arrive_expecting(sizeof tile);
        sm90::load_bytes(&tile, params.value_tiles.at(kv_head, first_tile + column / kShape.columns),
                         sizeof tile, full);
      } else {
        loader.template load<true>(tile, full, params.v, problem.keys, job.sequence, kv_head, job.band.kv,
                                   column);
      }
    };
#pragma unroll 1
    for (int step = 0; step <= job.steps; ++step) {
      const int column = job.first_column + step * kShape.columns;
      if (step < job.steps) {
        const int stage = keys.acquire();
        Barrier& full = control.first.full[stage];
        loader.template load<false>(shared.k[stage], full, params.k, problem.keys, job.sequence, kv_head,
                                    job.band.kv, column);
        if constexpr (kShape.general) shared.bias[stage].load(params.bias, job, job.head, column, full);
      }
      if (step > 0) {
        const int stage = values.acquire();
        load_values(shared.v[stage], control.second.full[stage], column - kShape.columns);
      }
    }
  });
}

/// A warp's rows of P V so far, and the weights that join them next.
template <DType kDType, Shape kShape>
struct WeightedValues {
  Weights<kDType, kShape.columns> weights;
  float sums[kShape.value_channels / 2] = {};

  /// Takes a step's weights, once the product before is complete.
  __device__ __forceinline__ void prepare(const float (&p)[kShape.columns / 2], const RunningSoftmax& softmax,
                                          bool is_first) {
    weights.set(p);
    if (!is_first) softmax.rescale(sums);
    sm90::pin(sums);
  }
  template <class Values>
  __device__ __forceinline__ void start(const Values& v) {
    start_sums(sums, weights, v);
  }
  __device__ __forceinline__ void complete() { finish<0>(sums); }
};

template <Shape kShape>
struct WeightedValues<DType::e4m3, kShape> {
  Weights<DType::e4m3, kShape.columns / 2> weights;
  float sums[kShape.value_channels / 2] = {};
  float partial[kShape.value_channels / 2];
  float rescales[2];

  __device__ __forceinline__ void prepare(const float (&p)[kShape.columns / 2], const RunningSoftmax& softmax,
                                          bool /*is_first*/) {
    set_e4m3(weights, p);
    rescales[0] = softmax.rescales[0];
    rescales[1] = softmax.rescales[1];
  }
  template <class Values>
  __device__ __forceinline__ void start(const Values& v) {
    start_dots(partial, weights, v);
  }
  __device__ __forceinline__ void complete() {
    finish<0>(partial);
#pragma unroll
    for (int i = 0; i < kShape.value_channels / 2; ++i)
      sums[i] = fmaf(sums[i], rescales[i % 4 / 2], partial[i]);
    sm90::pin(sums);
  }
};

/// Waits for a stage that wgmma is about to read. cp.async, which fills a paged one, is not in its proxy.
template <bool kPaged, int kStages>
__device__ __forceinline__ int wait_for_operand(Reader<kStages>& reader) {
  const int stage = reader.wait();
  if constexpr (kPaged) sm90::fence_for_async_reads();
  return stage;
}

template <DType kDType, Shape kShape, class Params>
__device__ __forceinline__ void compute_forward(const Params& params, ForwardShared<kDType, kShape>& shared,
                                                int consumer_warp) {
  const Problem& problem = params.work.problem;
  auto& control = shared.control;
  Reader queries(control.resident);
  Reader keys(control.first);
  Reader values(shared.values_ring());
  const Turns<kShape> turns(consumer_warp / 4);
  const int tile_warp = kShape.latent ? consumer_warp % 4 : consumer_warp;
  const int first_channel = kShape.latent ? consumer_warp / 4 * kShape.value_channels : 0;
  const int group_row = tile_warp / 4 * kGroupRows;
  const Division& division = params.work.schedule.division;
  const float dot_factor = problem.dot_scale() * kLog2E;

  for (int count = 0;; ++count) {
    const auto& q = shared.q[queries.wait()][0];
    const Job& job = control.jobs[count % control.kJobs];
    const int steps = uniform(job.steps);
    if (steps == 0) return;
    const int warp = kShape.modifies && !kShape.paged ? unhoisted(tile_warp) : tile_warp;
    WarpScores<kDType, kShape.columns, kShape.general, false, kShape.modifies> scorer(
        problem, job, warp, dot_factor, kShape.general ? Packing{} : division.packing);
    scorer.make_uniform();
    int column = uniform(job.first_column);
    const int last_column = column + (steps - 1) * kShape.columns;
    RunningSoftmax softmax;
    WeightedValues<kDType, kShape> o;

    Weights<kDType, kShape.channels> held_q;
    if constexpr (kShape.rows_in_registers) held_q.load(q, warp * kWarpRows);
    const auto start_scores = [&](float (&scores)[kShape.columns / 2], const auto& k) {
      if constexpr (kShape.rows_in_registers) {
        start_dots(scores, held_q, k);
      } else {
        start_dots<kDType>(scores, q,
                           kShape.modifies && kShape.channels > 128 ? unhoisted(group_row) : group_row, k);
      }
    };
    // For when the scores' wgmmas, and kPending more, have been started.
    const auto weigh = [&](float (&scores)[kShape.columns / 2], int stage, auto pending) {
      const auto kept = kShape.general ? scorer.kept_bits(job.head, column) : 0;
      finish<pending>(scores);
      if constexpr (kShape.general) {
        if (scorer.caps()) scorer.cap(scores, column);
        shared.bias[stage].apply(scorer, scores, params.bias, warp, job.head, column);
        __syncwarp();  // every lane has read the bias
      }
      if constexpr (kShape.latent) {
        keys.skip();  // the stage is released as values
      } else {
        keys.release();
      }
      if (column == (kShape.rows_in_registers ? job.first_column : last_column)) queries.release();
      if constexpr (!kShape.general) {
        if (scorer.caps()) scorer.cap(scores, column);
        scorer.apply(scores, job.head, column);
      }
      if constexpr (kShape.latent) {
        if (params.is_sparse) shared.hide_unlisted(scores, stage);
      }
      softmax.update(scores, scorer.factor(), params.results.headroom);
      if (kShape.general && problem.dropout.active) drop(scores, kept);
      sm90::pin(scores);
    };

    {
      float scores[kShape.columns / 2];
      const int stage = wait_for_operand<kShape.paged>(keys);
      start_scores(scores, shared.k[stage]);
      weigh(scores, stage, std::integral_constant<int, 0>{});
      o.prepare(scores, softmax, true);
    }
#pragma unroll 1
    while (column != last_column) {
      column += kShape.columns;
      float scores[kShape.columns / 2];
      if constexpr (kShape.paged) values.wait();  // so that one fence, outside the turn, serves both
      const int stage = wait_for_operand<kShape.paged>(keys);
      turns.take();
      start_scores(scores, shared.k[stage]);
      o.start(shared.values(wait_for_operand < kShape.paged && !kShape.latent > (values), first_channel));
      turns.pass();
      weigh(scores, stage, std::integral_constant<int, 1>{});
      if (kShape.waits_after_softmax) values.stop_hoisting();
      o.complete();
      values.release();
      o.prepare(scores, softmax, false);
    }
    o.start(shared.values(wait_for_operand < kShape.paged && !kShape.latent > (values), first_channel));
    float factors[2];
    finish_softmax(problem, division, params.results, job, warp, softmax, factors, first_channel == 0);
    o.complete();
    values.release();
    if constexpr (kDType != DType::e4m3) {
      store_o<kDType>(problem, division, params.results, job, warp, o.sums, factors, first_channel);
    } else if (params.results.o.dtype == DType::e4m3) {
      store_e4m3_o(problem, division, params.results, job, warp, o.sums, factors);
    } else if (params.results.o.dtype == DType::f16) {
      store_o<DType::f16>(problem, division, params.results, job, warp, o.sums, factors);
    } else {
      store_o<DType::bf16>(problem, division, params.results, job, warp, o.sums, factors);
    }
  }
}

template <DType kDType, class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  constexpr Shape kShape = Config::kShape;
  auto& shared = *shared_memory<ForwardShared<kDType, kShape>>();
  let_next_kernel_start();
  shared.control.init(1, kShape.general ? 2 : 1);
  split_roles<kShape>([&] { load_forward(params, shared); },
                      [&](int warp) { compute_forward<kDType>(params, shared, warp); });
}

template <DType kDType, Shape kShape>
void launch_forward(const Problem& problem, const ForwardTensors& tensors, const Launch& launch) {
  ForwardParams params = {.q = make_token_map(tensors.q, kShape.rows(), tensors.division.packing.heads),
                          .k = make_token_map(tensors.k, kShape.columns),
                          .v = make_token_map(tensors.v, kShape.columns),
                          .bias = BiasMap::of(tensors.bias, kShape.rows()),
                          .value_tiles = tensors.value_tiles,
                          .results = ForwardResults::of(problem, tensors)};
  if constexpr (kDType == DType::e4m3) transpose_values(problem, tensors.value_tiles, launch);
  launch_jobs<kShape, ForwardShared<kDType, kShape>>(forward_kernel<kDType, ShapeType<kShape>>, params,
                                                     problem, false, tensors.division, tensors.counter,
                                                     launch);
}

}  // namespace karat::kernels::attention
