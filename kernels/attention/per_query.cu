#include "attention/per_query.cuh"

namespace karat::kernels::attention {
namespace {

constexpr int kThreads = DqPart::kPerTile * kWarpSize;
constexpr int kLanesPerQuery = 8;
constexpr int kTileFloats = DqPart::kPerTile * DqPart::kFloats;

struct QueryTensors {
  Input o;
  Strided dout, lse;
  bool o_is_like_dout;
  float d_factor;
};

/// This lane's share of dout . o.
__device__ __forceinline__ float partial_d(const QueryTensors& tensors, int sequence, int slot, int head,
                                           int dvo) {
  const int64_t o_start = tensors.o.index(sequence, slot, head);
  const int64_t dout_start = tensors.dout.index(sequence, slot, head);
  const int lane = static_cast<int>(threadIdx.x % kLanesPerQuery);
  float sum = 0;
  if (!tensors.o_is_like_dout) {
    const float scale_inv = tensors.o.scale_inv.get();
    for (int channel = lane; channel < dvo; channel += kLanesPerQuery) {
      const float o = tensors.o.load(o_start + channel * tensors.o.strides[kChannel]) * scale_inv;
      sum = fmaf(o, tensors.dout.load(dout_start + channel), sum);
    }
    return sum;
  }
#pragma unroll 2
  for (int first = lane * kPackSize; first < dvo; first += kLanesPerQuery * kPackSize) {
    const auto load = [&](const Strided& tensor, int64_t start) {
      return *reinterpret_cast<const Pack<2>*>(static_cast<const uint16_t*>(tensor.data) + start + first);
    };
    const Pack<2> o_bits = load(tensors.o, o_start);
    const Pack<2> dout_bits = load(tensors.dout, dout_start);
    const Floats o = widen(o_bits, tensors.dout.dtype);
    const Floats dout = widen(dout_bits, tensors.dout.dtype);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sum = fmaf(o[i], dout[i], sum);
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ Problem problem, PerQuery per_query,
                   const __grid_constant__ QueryTensors tensors) {
  const Tiling& tiling = per_query.tiling;
  for (int job = static_cast<int>(blockIdx.x); job < tiling.count * problem.h;
       job += static_cast<int>(gridDim.x)) {
    const int head = job % problem.h;
    const TilePlace place = tiling.place(problem.queries, job / problem.h);
    const Sequence sequence = problem.sequence(place.sequence);
    const int64_t entries = per_query.first_of_tile(head, job / problem.h);
    if (per_query.dq_sums != nullptr) {
      auto* sums = reinterpret_cast<float4*>(per_query.dq_sums + entries * (kTileFloats / tiling.rows));
      for (int i = static_cast<int>(threadIdx.x); i < kTileFloats / 4; i += kThreads) sums[i] = {};
    }
    for (int row = static_cast<int>(threadIdx.x / kLanesPerQuery); row < tiling.rows;
         row += kThreads / kLanesPerQuery) {
      const int query = place.first_row + row;
      const int slot = sequence.q.first_slot + query;
      const bool sees_keys = query >= 0 && !sequence.keys_of(query).empty();
      const float lse = sees_keys ? tensors.lse.at<float>(place.sequence, slot, head) : -INFINITY;
      float d = sees_keys ? partial_d(tensors, place.sequence, slot, head, problem.dvo) : 0;
#pragma unroll
      for (int distance = kLanesPerQuery / 2; distance > 0; distance /= 2)
        d += __shfl_xor_sync(kWholeWarp, d, distance);
      if (threadIdx.x % kLanesPerQuery != 0) continue;
      if (per_query.deltas.present() && query >= 0 && query < sequence.q.length)
        per_query.deltas.at<float>(place.sequence, slot, head) = d;
      const bool counts = lse > -INFINITY;
      per_query.minus_lse[entries + row] = counts ? -lse * (problem.lse_in_base_2 ? 1 : kLog2E) : -INFINITY;
      per_query.minus_d[entries + row] = counts ? -d * tensors.d_factor : 0;
    }
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 3)
    deliver_dq_kernel(const __grid_constant__ Problem problem, PerQuery per_query, Strided dq) {
  const Tiling& tiling = per_query.tiling;
  const int channels = kTileFloats / tiling.rows;
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  const DqPart part(warp, channels);
  for (int job = static_cast<int>(blockIdx.x); job < tiling.count * problem.h;
       job += static_cast<int>(gridDim.x)) {
    const int head = job % problem.h;
    const TilePlace place = tiling.place(problem.queries, job / problem.h);
    const Tokens tokens = problem.queries.tokens(place.sequence);
    const int first_row = place.first_row + part.query_box * DqPart::kBox + warp % 4 * kWarpRows;
    if (place.first_row < 0 || first_row >= tokens.length) continue;
    const float* source = per_query.dq_sums + per_query.first_of_tile(head, job / problem.h) * channels +
                          warp * DqPart::kFloats;
    float sums[DqPart::kFloats / kWarpSize];
#pragma unroll
    for (int j = 0; j < DqPart::kFloats / kWarpSize / 4; ++j) {
      const float* single = source + 4 * j * kWarpSize + lane_index();
      const float4 four =
          per_query.adds_singly
              ? float4{single[0], single[kWarpSize], single[2 * kWarpSize], single[3 * kWarpSize]}
              : reinterpret_cast<const float4*>(source)[j * kWarpSize + lane_index()];
      sums[4 * j] = four.x;
      sums[4 * j + 1] = four.y;
      sums[4 * j + 2] = four.z;
      sums[4 * j + 3] = four.w;
    }
    const int first_channel = part.channel_box * DqPart::kBox;
    const int64_t start = dq.index(place.sequence, tokens.first_slot + first_row, head, first_channel);
    const auto target_of = [&](int row) {
      return RowTarget{start + dq.index(0, row),
                       first_row + row < tokens.length ? problem.d - first_channel : 0};
    };
    store_rows<kDType>(dq, target_of, sums, {1, 1});
  }
}

Grid grid_for(const Problem& problem, const PerQuery& per_query, const Launch& launch) {
  return {blocks_for(per_query.tiling.count * problem.h, launch), kThreads};
}

}  // namespace

void prepare_queries(const Problem& problem, const PerQuery& per_query, const AttentionInput& o,
                     const TensorView& dout, const TensorView& lse, float d_factor, const Launch& launch) {
  const QueryTensors tensors = {.o = Input::of(o),
                                .dout = Strided::of(dout),
                                .lse = Strided::of(lse),
                                .o_is_like_dout = size_of(dout.dtype) == 2 && o.values.dtype == dout.dtype &&
                                                  has_aligned_rows(o.values),
                                .d_factor = d_factor};
  launch_kernel(prepare_kernel, grid_for(problem, per_query, launch), launch, problem, per_query, tensors);
}

void deliver_dq(const Problem& problem, const PerQuery& per_query, const TensorView& dq,
                const Launch& launch) {
  launch_kernel(dq.dtype == DType::f16 ? deliver_dq_kernel<DType::f16> : deliver_dq_kernel<DType::bf16>,
                grid_for(problem, per_query, launch), launch, problem, per_query, Strided::of(dq));
}

}  // namespace karat::kernels::attention
