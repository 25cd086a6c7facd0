// The Hopper forward. A job is a tile of queries; keys are the first stream and values the second.
//
// In each step a warpgroup starts Q K^T for this step and P V for the one before, hands the tensor cores on,
// and runs this step's softmax. Where jobs are chained, the step before may be the last of another job, which
// is then stored. P stays in registers. sm90_pipeline.cuh has the roles and barriers.
//
// FP8 tensor cores keep too few bits for a long sum, so there each step's P V is added to the sums in f32.
// That pays at 128 channels. At 64 the softmax sets the pace, and at 256 no registers are left for it, so
// there only Q K^T is in FP8.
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

template <DType kDType, Shape kShape>
inline constexpr DType kValueType = kShape.widens_values ? DType::f16 : kDType;

template <DType kDType, Shape kShape, bool kLatent = kShape.latent>
struct ForwardShared : BiasStages<kShape, false> {
  static constexpr int kPacked = kDType == DType::e4m3 ? 2 : 1;
  static constexpr bool kHasFp8Values = kValueType<kDType, kShape> == DType::e4m3;
  static_assert(!kHasFp8Values ||
                (kShape.columns == ValueTiles::kSide && kShape.channels == ValueTiles::kSide));

  using Values = Tile<kShape.columns, kShape.value_channels / (kHasFp8Values ? 2 : 1)>;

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
  constexpr int kPacked = ForwardShared<kDType, kShape>::kPacked;
  Writer keys(control.first);
  Writer values(control.second);
  // Masking replaces whatever scores Q and K give past the end of a sequence, so only V needs cleaning.
  loader.template for_each_job<false, kPacked>(shared.q, &params.q, problem.queries, [&](const Job& job) {
    const int kv_head = params.work.schedule.group.into(job.head).quotient;
    const auto load_values = [&](auto& tile, Barrier& full, int column) {
      if constexpr (kValueType<kDType, kShape> == DType::e4m3) {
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
        loader.template load<false, kPacked>(shared.k[stage], full, params.k, problem.keys, job.sequence,
                                             kv_head, job.band.kv, column);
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
  Weights<kDType, kShape.columns> weights = {};
  float sums[kShape.value_channels / 2] = {};
  int accumulate = 0;

  /// Forgets the sums.
  __device__ __forceinline__ void restart() { accumulate = 0; }
  /// Takes a step's weights, once the product before is complete.
  __device__ __forceinline__ void prepare(const float (&p)[kShape.columns / 2], const RunningSoftmax& softmax,
                                          bool is_first) {
    weights.set(p);
    if (is_first) return;
    accumulate = 1;
    softmax.rescale(sums);
    sm90::pin(sums);
  }
  template <class Values>
  __device__ __forceinline__ void start(const Values& v) {
    start_sums(sums, weights, v, accumulate);
  }
  __device__ __forceinline__ void complete() { finish<0>(sums); }
};

template <Shape kShape>
struct WeightedValues<DType::e4m3, kShape> {
  Weights<DType::e4m3, kShape.columns / 2> weights = {};
  float sums[kShape.value_channels / 2] = {};
  float partial[kShape.value_channels / 2];
  float rescales[2] = {};

  __device__ __forceinline__ void restart() {
#pragma unroll
    for (float& sum : sums) sum = 0;
  }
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

/// Turns the dot products of a tile that hides nothing into weights with a soft cap, if a polynomial will do.
/// Its instructions then run between the exponentials.
template <int kFewest, int kCount>
__device__ __forceinline__ bool try_capped_softmax(const Tanh& tanh, float factor, float (&dots)[kCount],
                                                   const Extremes& extremes, RunningSoftmax& softmax,
                                                   float headroom) {
  const int highest[2] = {highest_in_row(extremes.highest[0]), highest_in_row(extremes.highest[1])};
  return tanh.try_polynomial<kFewest, 3>(
      extremes, (highest[0] | highest[1]) >= 0, [&](const auto& polynomial) {
        const auto score = polynomial(factor);
        softmax.update_with(
            dots,
            {score(__int_as_float(highest[0]), -headroom), score(__int_as_float(highest[1]), -headroom)},
            [&](float dot, int /*h*/, float plus) { return score(dot, plus); });
      });
}

/// The same with ALiBi, if the tile is far from the diagonal. Its instructions then run between the maxima.
template <int kCount>
__device__ __forceinline__ bool try_sloped_softmax(const Alibi& alibi, int column, float factor,
                                                   float (&dots)[kCount], RunningSoftmax& softmax,
                                                   float headroom) {
  if (!alibi.is_far(column, 2 * kCount)) return false;
  float shifts[2];
  alibi.add_from_middle(dots, column, shifts);
  softmax.update(dots, factor, headroom, {shifts[0] * factor, shifts[1] * factor});
  return true;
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
  const float headroom = params.results.headroom;
  constexpr bool kLacksRegisters =
      kDType == DType::e4m3 || (kShape.paged ? kShape.rows_in_registers : kShape.modifies);
  constexpr bool kChains = kShape.chains_jobs();
  RunningSoftmax softmax;
  WeightedValues<kValueType<kDType, kShape>, kShape> o;

  for (unsigned count = 0;; ++count) {
    const auto& q = shared.q[queries.wait()][0];
    const Job& job = control.jobs[count % control.kJobs];
    const int steps = uniform(job.steps);
    if (steps == 0 && (!kChains || count == 0)) return;
    const int warp = kLacksRegisters ? unhoisted(tile_warp) : tile_warp;
    WarpScores<kDType, kShape.columns, kShape.general, false, kShape.modifies> scorer(
        problem, job, warp, dot_factor, kShape.general ? Packing{} : division.packing);
    scorer.make_uniform();
    int column = uniform(job.first_column);
    const int last_column = column + (steps - 1) * kShape.columns;

    Weights<kDType, kShape.channels> held_q;
    if constexpr (kShape.rows_in_registers) {
      held_q.load(q, warp * kWarpRows);
      queries.release();
    }
    const auto start_scores = [&](float (&scores)[kShape.columns / 2], const auto& k) {
      if constexpr (kShape.rows_in_registers) {
        start_dots(scores, held_q, k);
      } else {
        start_dots<kDType>(scores, q,
                           kShape.modifies && kShape.channels > 128 ? unhoisted(group_row) : group_row, k);
      }
    };
    // `is_gathered` tiles come by cp.async, which is not in wgmma's proxy.
    const auto start_both = [&](float (&scores)[kShape.columns / 2], int stage, bool is_gathered) {
      if (is_gathered) {
        values.wait();  // so that one fence, outside the turn, serves both
        sm90::fence_for_async_reads();
      }
      turns.take();
      start_scores(scores, shared.k[stage]);
      o.start(shared.values(values.wait(), first_channel));
      turns.pass();
    };
    constexpr bool kHoldsAlibi = !kShape.general && !kShape.paged;  // the others lack the registers
    const Alibi held_alibi =
        kHoldsAlibi && scorer.has_slopes() && steps > 0 ? scorer.alibi(job.head) : Alibi{};
    const auto alibi = [&] { return kHoldsAlibi ? held_alibi : scorer.alibi(job.head); };
    // For when the scores' wgmmas have been started. A job's first step is not worth the code of shortcuts.
    const auto weigh = [&](float (&scores)[kShape.columns / 2], int stage, auto is_first) {
      typename decltype(scorer)::Bits kept = 0;
      if constexpr (kShape.general) kept = scorer.kept_bits(job.head, column);
      finish<is_first && !kChains ? 0 : 1>(scores);
      if constexpr (kShape.general) {
        if (scorer.caps()) scorer.tanh().apply(scores);
        shared.bias[stage].apply(scorer, scores, params.bias, warp, job.head, column);
        __syncwarp();  // every lane has read the bias
      }
      if constexpr (kShape.latent) {
        keys.skip();  // the stage is released as values
      } else {
        keys.release();
      }
      if (!kShape.rows_in_registers && column == last_column) queries.release();
      if (!kShape.general && (scorer.is_on_edge(column) || scorer.caps() || scorer.has_slopes())) {
        const bool has_shortcut =
            kShape.modifies && !kShape.latent && !is_first && !scorer.is_on_edge(column);
        if (scorer.caps()) {
          const Extremes extremes = scorer.find_extremes(scores, column);
          if (has_shortcut && !scorer.has_slopes() &&
              try_capped_softmax<kShape.paged ? 3 : 2>(scorer.tanh(), scorer.factor(), scores, extremes,
                                                       softmax, headroom))
            return sm90::pin(scores);
          scorer.tanh().template apply<kShape.paged ? 4 : 3>(scores, extremes);
        } else if (has_shortcut &&
                   try_sloped_softmax(alibi(), column, scorer.factor(), scores, softmax, headroom)) {
          return sm90::pin(scores);
        }
        scorer.apply_with(scores, column, [&] {
          if (scorer.has_slopes()) alibi().add(scores, column);
        });
      }
      if constexpr (kShape.latent) {
        if (params.is_sparse) shared.hide_unlisted(scores, stage);
      }
      softmax.update(scores, scorer.factor(), headroom);
      if (kShape.general && problem.dropout.active) drop(scores, kept);
      sm90::pin(scores);
    };
    float factors[2] = {};
    const auto end_softmax = [&](const Job& ended) {
      finish_softmax(problem, division, params.results, ended, warp, softmax, factors, first_channel == 0);
    };
    const auto store = [&](const Job& ended) {
      values.release();
      if constexpr (kDType != DType::e4m3) {
        store_o<kDType>(problem, division, params.results, ended, warp, o.sums, factors, first_channel);
      } else if (params.results.o.dtype == DType::e4m3) {
        store_e4m3_o(problem, division, params.results, ended, warp, o.sums, factors);
      } else if (params.results.o.dtype == DType::f16) {
        store_o<DType::f16>(problem, division, params.results, ended, warp, o.sums, factors);
      } else {
        store_o<DType::bf16>(problem, division, params.results, ended, warp, o.sums, factors);
      }
    };

    if constexpr (kChains) {
      float scores[kShape.columns / 2];
      // A block's first P V and last Q K^T are for nothing.
      const Job& previous = control.jobs[(count - 1) % control.kJobs];
      const int stage = steps > 0 ? keys.wait() : 0;
      start_both(scores, stage, kShape.paged);
      if (count > 0) end_softmax(previous);
      softmax = {};
      if (steps > 0) {
        weigh(scores, stage, std::true_type{});
      } else {
        finish<1>(scores);
      }
      o.complete();
      sm90::pin(scores);
      o.prepare(scores, softmax, true);
      if (count > 0) store(previous);
      if (steps == 0) return;
    } else {
      float scores[kShape.columns / 2];
      const int stage = keys.wait();
      if constexpr (kShape.paged) sm90::fence_for_async_reads();
      start_scores(scores, shared.k[stage]);
      softmax = {};
      weigh(scores, stage, std::true_type{});
      o.prepare(scores, softmax, true);
    }
    o.restart();
#pragma unroll 1
    while (column != last_column) {
      column += kShape.columns;
      float scores[kShape.columns / 2];
      const int stage = keys.wait();
      bool is_gathered = false;
      if constexpr (kShape.paged)
        is_gathered = !params.has_boxes || column + kShape.columns > job.band.kv.length;
      start_both(scores, stage, is_gathered);
      weigh(scores, stage, std::false_type{});
      if (kShape.waits_after_softmax) values.stop_hoisting();
      o.complete();
      values.release();
      o.prepare(scores, softmax, false);
    }
    if constexpr (!kChains) {
      const int stage = values.wait();
      if constexpr (kShape.paged && !kShape.latent) sm90::fence_for_async_reads();
      o.start(shared.values(stage, first_channel));
      end_softmax(job);
      o.complete();
      store(job);
    }
  }
}

template <DType kDType, class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  constexpr Shape kShape = Config::kShape;
  auto& shared = *shared_memory<ForwardShared<kDType, kShape>>();
  let_next_kernel_start();
  if (threadIdx.x == kWarpSize) {
    for (const CUtensorMap* map : {&params.q, &params.k, &params.v}) sm90::prefetch_tensor_map(*map);
  }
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
  if constexpr (kValueType<kDType, kShape> == DType::e4m3)
    transpose_values(problem, tensors.value_tiles, launch);
  launch_jobs<kShape, ForwardShared<kDType, kShape>>(forward_kernel<kDType, ShapeType<kShape>>, params,
                                                     problem, false, tensors.division, tensors.counter,
                                                     launch);
}

}  // namespace karat::kernels::attention
