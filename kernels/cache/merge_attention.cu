// merge_attention. A thread takes one or two packs of one query through the parts, with a running maximum and
// sum. Where the queries are few, lanes of a warp take the parts in turn, and join their sums.
#include <numbers>

#include "common/divisor.cuh"
#include "common/overlap.cuh"
#include "common/strided.cuh"
#include "common/whole_packs.cuh"
#include "karat/cache.h"

namespace karat::kernels {
namespace {

struct Merge {
  Strided<4> o_parts;
  Strided<3> lse_parts, o;
  Strided<2> lse;
  int64_t parts;
  Divisor lanes, heads;
  int64_t items;
  unsigned log2_sharers;  ///< the lanes of one item
  float to_base_2, from_base_2;
  bool plus_inf_is_empty;
};

/// Gives each lane of an item the results of all, which lie `nearest` lanes apart.
__device__ __forceinline__ void join(unsigned nearest, float to_base_2, float& max, float& total,
                                     Floats& sums) {
  const auto of_lane = [](float x, unsigned distance) {
    return __shfl_xor_sync(kWholeWarp, x, static_cast<int>(distance));
  };
  const float own = max;
  for (unsigned distance = nearest; distance < kWarpSize; distance *= 2)
    max = fmaxf(max, of_lane(max, distance));
  const float kept = own == max ? 1 : exp2f((own - max) * to_base_2);
  total *= kept;
#pragma unroll
  for (float& sum : sums.values) sum *= kept;
#pragma unroll 1
  for (unsigned distance = nearest; distance < kWarpSize; distance *= 2) {
    total += of_lane(total, distance);
#pragma unroll
    for (float& sum : sums.values) sum += of_lane(sum, distance);
  }
}

/// The loads of kPacks packs in each of kBatch parts are in flight together.
template <int kBytes, bool kIsWhole, int kPacks, int kBatch>
__global__ void __launch_bounds__(kItemThreads, kIsWhole&& kPacks == 1 ? 4 : 3)
    merge_kernel(const __grid_constant__ Merge p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned in_warp = kWarpSize >> p.log2_sharers, own = threadIdx.x % kWarpSize;  // its items, and lane
  const unsigned sharer = own >> (5 - p.log2_sharers);
  for (int64_t first = (first_item() - own) >> p.log2_sharers; first < p.items;
       first += item_stride() >> p.log2_sharers) {
    const int64_t item = first + (own & (in_warp - 1));
    const auto [row, lane] = p.lanes.into(item);
    const auto [token, head] = p.heads.into(row);
    const int64_t col = lane * kPackSize, pitch = p.lanes.value() * kPackSize;
    Line line = p.o_parts.line(sharer, token, head);
    const char* part_lse = p.lse_parts.address(sharer, token, head);
    float max = -INFINITY, total = 0;
    Floats sums[kPacks] = {};
#pragma unroll 1
    for (int64_t left = item < p.items ? ((p.parts - 1 - sharer) >> p.log2_sharers) + 1 : 0; left > 0;
         left -= kBatch) {
      Pack<kBytes> loaded[kBatch][kPacks];
      float lse[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        lse[u] = -INFINITY;
        if (u >= left) continue;
        lse[u] = *reinterpret_cast<const float*>(part_lse);
#pragma unroll
        for (int v = 0; v < kPacks; ++v) loaded[u][v] = load_pack<kBytes>(line, col + v * pitch, kIsWhole);
        part_lse += p.lse_parts.stride_bytes[0] << p.log2_sharers;
        line.start += p.o_parts.stride_bytes[0] << p.log2_sharers;
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (lse[u] == -INFINITY || (p.plus_inf_is_empty && lse[u] == INFINITY)) continue;
        const float smaller = exp2f(-fabsf(lse[u] - max) * p.to_base_2);
        const float kept = lse[u] > max ? smaller : 1, weight = lse[u] > max ? 1 : smaller;
#pragma unroll
        for (int v = 0; v < kPacks; ++v) {
          const Floats values = widen(loaded[u][v], p.o.dtype);
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[v][i] = sums[v][i] * kept + weight * values[i];
        }
        total = total * kept + weight;
        max = fmaxf(max, lse[u]);
      }
    }
    if (kPacks == 1 && p.log2_sharers > 0) join(in_warp, p.to_base_2, max, total, sums[0]);
    if (sharer > 0 || item >= p.items) continue;
    const float reciprocal = total == 0 ? 0 : reciprocal_flushing(total);
#pragma unroll
    for (int v = 0; v < kPacks; ++v) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[v][i] *= reciprocal;
      store_pack(p.o.line(token, head), col + v * pitch, narrow<kBytes>(sums[v], p.o.dtype), kIsWhole);
    }
    if (lane == 0) p.lse.at<float>(token, head) = max + log2f(total) * p.from_base_2;
  }
}

template <int kBytes, bool kIsWhole, int kPacks, int kBatch>
void launch_merge(const MergeAttentionArgs& args, const Launch& launch) {
  constexpr int kWidth = kPacks * kPackSize;
  const int64_t d = args.o.shape[2];
  const int64_t lanes = std::max<int64_t>(ceil_div(d, kWidth), 1);  // lse is written at d = 0 too
  // Lanes share an item until they fill the GPU, each has one batch, or their packs no longer fill a sector.
  const int64_t items = args.lse.size() * lanes, fill = int64_t{4} * kItemThreads * usable_sms(launch);
  const int64_t most =
      std::min<int64_t>(ceil_div(args.o_parts.shape[0], kBatch), kPacks == 1 ? 8 * kBytes : 1);
  const int64_t sharers =
      std::clamp<int64_t>(fill / std::max<int64_t>(items, 1), 1, std::max<int64_t>(most, 1));
  const Merge p = {.o_parts = args.o_parts,
                   .lse_parts = args.lse_parts,
                   .o = args.o,
                   .lse = args.lse,
                   .parts = args.o_parts.shape[0],
                   .lanes = Divisor(lanes),
                   .heads = Divisor(args.o.shape[1]),
                   .items = items,
                   .log2_sharers = static_cast<unsigned>(std::bit_width(static_cast<uint64_t>(sharers))) - 1,
                   .to_base_2 = args.lse_is_base_2 ? 1 : std::numbers::log2e_v<float>,
                   .from_base_2 = args.lse_is_base_2 ? 1 : std::numbers::ln2_v<float>,
                   .plus_inf_is_empty = args.plus_inf_is_empty};
  launch_overlapped(merge_kernel<kBytes, kIsWhole, kPacks, kBatch>,
                    grid_of_items(items << p.log2_sharers, launch), launch, p);
}

/// With whole packs, a thread has 64 bytes in flight.
void run_portable(const MergeAttentionArgs& args, const Launch& launch) {
  const int64_t d = args.o.shape[2];
  const bool is_whole = d > 0 && has_whole_packs(args.o_parts) && has_whole_packs(args.o);
  if (args.o.dtype == DType::f32)
    return is_whole ? launch_merge<4, true, 1, 2>(args, launch) : launch_merge<4, false, 1, 1>(args, launch);
  if (!is_whole) return launch_merge<2, false, 1, 1>(args, launch);
  const bool takes_two_packs = args.o_parts.shape[0] <= 4 && d / kPackSize % 2 == 0;
  takes_two_packs ? launch_merge<2, true, 2, 2>(args, launch) : launch_merge<2, true, 1, 4>(args, launch);
}

}  // namespace

Kernels<MergeAttentionArgs> MergeAttentionArgs::kernels() {
  static constexpr Kernel<MergeAttentionArgs> kKernels[] = {{.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
