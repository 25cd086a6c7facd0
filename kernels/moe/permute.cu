// moe_permute, as a stable counting sort, and moe_combine.
//
// A warp ranks the routes of one chunk among those to the same expert. The chunks' counts are added up for
// each expert, and the experts' padded sizes into `offsets`. That gives each route its row. Last, a thread
// reads one pack of a token and writes it to each of its rows.
#include "common/scan.cuh"
#include "common/strided.cuh"
#include "karat/moe.h"

namespace karat::kernels {
namespace {

constexpr int64_t kShortestChunk = 128, kMostChunks = 1024, kMostCounts = 1 << 20;

struct Chunks {
  int64_t length, count;

  explicit Chunks(const MoePermuteArgs& args) {
    const int64_t most = std::clamp<int64_t>(kMostCounts / args.offsets.shape[0], 1, kMostChunks);
    length = std::max(kShortestChunk, ceil_div(args.ids.size(), most));
    count = ceil_div(args.ids.size(), length);
  }
};

struct Permutation {
  Strided<2> ids, row_of;
  Strided<1> order, offsets, block_expert;
  int64_t routes, experts;
  int align;
  Chunks chunks;
  int* counts;  ///< [chunks + 1, e]: of each chunk, then of those before it; the last row has each expert's
                ///< total

  [[nodiscard]] __device__ int& of_route(const Strided<2>& tensor, int64_t route) const {
    const auto [token, choice] = divide(route, tensor.length);
    return tensor.at<int>(token, choice);
  }
};

__global__ void __launch_bounds__(kItemThreads) rank_kernel(Permutation p) {
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  for (int64_t chunk = first_item() / kWarpSize; chunk < p.chunks.count; chunk += item_stride() / kWarpSize) {
    int* counts = p.counts + chunk * p.experts;
    for (int64_t expert = lane; expert < p.experts; expert += kWarpSize) counts[expert] = 0;
    const int64_t end = std::min((chunk + 1) * p.chunks.length, p.routes);
    for (int64_t route = chunk * p.chunks.length + lane; route - lane < end; route += kWarpSize) {
      const int expert = route < end ? p.of_route(p.ids, route) : -1;
      int earlier = 0, peers = 0;
#pragma unroll
      for (int other = 0; other < kWarpSize; ++other) {
        const int is_peer = __shfl_sync(kWholeWarp, expert, other) == expert ? 1 : 0;
        peers += is_peer;
        if (other < lane) earlier += is_peer;
      }
      __syncwarp();  // the counts so far are written
      const int rank = expert >= 0 ? counts[expert] + earlier : -1;
      __syncwarp();  // and read
      if (expert >= 0 && earlier + 1 == peers) counts[expert] = rank + 1;
      if (route < end) p.of_route(p.row_of, route) = rank;
    }
  }
}

/// A warp takes an expert.
__global__ void __launch_bounds__(kItemThreads) add_chunks_kernel(Permutation p) {
  const unsigned lane = threadIdx.x % kWarpSize;
  for (int64_t expert = first_item() / kWarpSize; expert < p.experts; expert += item_stride() / kWarpSize) {
    uint64_t total = 0;
    for (int64_t chunk = lane; chunk - lane <= p.chunks.count; chunk += kWarpSize) {
      const uint64_t own = chunk < p.chunks.count ? p.counts[chunk * p.experts + expert] : 0;
      const uint64_t so_far = total + warp_scan(own);
      if (chunk <= p.chunks.count) p.counts[chunk * p.experts + expert] = static_cast<int>(so_far - own);
      total = __shfl_sync(kWholeWarp, so_far, kWarpSize - 1);
    }
  }
}

__global__ void __launch_bounds__(kLargestTeam) offsets_kernel(Permutation p) {
  uint64_t total = 0;
  for (int64_t expert = threadIdx.x; expert - threadIdx.x <= p.experts; expert += blockDim.x) {
    const int64_t size = expert < p.experts ? p.counts[p.chunks.count * p.experts + expert] : 0;
    const Prefix prefix = block_scan(ceil_div(size, p.align) * p.align, shared_memory<uint64_t>());
    if (expert <= p.experts) p.offsets.at<int>(expert) = static_cast<int>(total + prefix.before);
    total += prefix.total;
  }
}

/// The items are the routes, and then each expert's possible rows of padding.
__global__ void __launch_bounds__(kItemThreads) place_kernel(Permutation p) {
  for (int64_t item = first_item(); item < p.order.length; item += item_stride()) {
    if (item >= p.routes) {
      const auto [expert, extra] = divide(item - p.routes, p.align - 1);
      const int64_t row = p.offsets.at<int>(expert) + p.counts[p.chunks.count * p.experts + expert] + extra;
      if (row < p.offsets.at<int>(expert + 1)) p.order.at<int>(row) = static_cast<int>(p.routes);
    } else if (const int expert = p.of_route(p.ids, item); expert >= 0) {
      const int row = p.of_route(p.row_of, item) +=
          p.offsets.at<int>(expert) + p.counts[divide(item, p.chunks.length).quotient * p.experts + expert];
      p.order.at<int>(row) = static_cast<int>(item);
      if (row % p.align == 0) p.block_expert.at<int>(row / p.align) = expert;
    }
  }
}

/// The rows of the tokens, and those that the routes name.
struct Rows {
  Strided<2> of_tokens, of_routes, row_of, weights;
  int64_t packs, items;

  Rows(const TensorView& tokens, const TensorView& routes, const TensorView& rows,
       const TensorView& factors = {})
      : of_tokens(tokens),
        of_routes(routes),
        row_of(rows),
        weights(factors),
        packs(ceil_div(tokens.shape[1], kPackSize)),
        items(tokens.shape[0] * packs) {}
};

template <int kBytes>
__global__ void __launch_bounds__(kItemThreads) scatter_kernel(Rows p) {
  for (int64_t item = first_item(); item < p.items; item += item_stride()) {
    const auto [token, pack] = divide(item, p.packs);
    const Pack<kBytes> bits = load_pack<kBytes>(p.of_tokens.line(token), pack * kPackSize);
#pragma unroll 1
    for (int64_t choice = 0; choice < p.row_of.length; ++choice) {
      if (const int row = p.row_of.at<int>(token, choice); row >= 0)
        store_pack(p.of_routes.line(row), pack * kPackSize, bits);
    }
  }
}

template <int kBytes>
__global__ void __launch_bounds__(kItemThreads) combine_kernel(Rows p, float factor) {
  constexpr int kBatch = 8 / kBytes;  // the rows whose loads are in flight together
  for (int64_t item = first_item(); item < p.items; item += item_stride()) {
    const auto [token, pack] = divide(item, p.packs);
    Floats sums = {};
    for (int64_t first = 0; first < p.row_of.length; first += kBatch) {
      int rows[kBatch];
      Pack<kBytes> loaded[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u)
        rows[u] = first + u < p.row_of.length ? p.row_of.at<int>(token, first + u) : -1;
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (rows[u] >= 0) loaded[u] = load_pack<kBytes>(p.of_routes.line(rows[u]), pack * kPackSize);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (rows[u] < 0) continue;
        const float weight = p.weights.at<float>(token, first + u);
        const Floats values = widen(loaded[u], p.of_routes.dtype);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) sums[i] += weight * values[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i] *= factor;
    store_pack(p.of_tokens.line(token), pack * kPackSize, narrow<kBytes>(sums, p.of_tokens.dtype));
  }
}

size_t counts_bytes(const MoePermuteArgs& args, const Launch& /*launch*/) {
  return (Chunks(args).count + 1) * (args.offsets.shape[0] - 1) * sizeof(int);
}

void run_permute(const MoePermuteArgs& args, const Launch& launch) {
  const Permutation p = {.ids = args.ids,
                         .row_of = args.row_of,
                         .order = args.order,
                         .offsets = args.offsets,
                         .block_expert = args.block_expert,
                         .routes = args.ids.size(),
                         .experts = args.offsets.shape[0] - 1,
                         .align = args.align,
                         .chunks = Chunks(args),
                         .counts = static_cast<int*>(launch.workspace)};
  launch_kernel(rank_kernel, grid_of_items(p.chunks.count * kWarpSize, launch), launch, p);
  launch_kernel(add_chunks_kernel, grid_of_items(p.experts * kWarpSize, launch), launch, p);
  launch_kernel(offsets_kernel,
                {1, team_block(std::max<int64_t>(p.experts + 1, kWarpSize)).x, kWarpSize * sizeof(uint64_t)},
                launch, p);
  launch_kernel(place_kernel, grid_of_items(p.order.length, launch), launch, p);
  if (!args.x.present()) return;
  const Rows rows(args.x, args.y, args.row_of);
  dispatch_size<1, 2, 4>(args.x.dtype, [&](auto bytes) {
    launch_kernel(scatter_kernel<bytes>, grid_of_items(rows.items, launch), launch, rows);
  });
}

void run_combine(const MoeCombineArgs& args, const Launch& launch) {
  const Rows rows(args.out, args.y, args.row_of, args.weights);
  dispatch_size<2, 4>(args.y.dtype, [&](auto bytes) {
    launch_kernel(combine_kernel<bytes>, grid_of_items(rows.items, launch), launch, rows, args.factor);
  });
}

}  // namespace

Kernels<MoePermuteArgs> MoePermuteArgs::kernels() {
  static constexpr Kernel<MoePermuteArgs> kKernels[] = {
      {.name = "portable", .run = run_permute, .workspace_bytes = counts_bytes}};
  return kKernels;
}

Kernels<MoeCombineArgs> MoeCombineArgs::kernels() {
  static constexpr Kernel<MoeCombineArgs> kKernels[] = {{.name = "portable", .run = run_combine}};
  return kKernels;
}

}  // namespace karat::kernels
