// moe_permute, as a stable counting sort, and moe_combine.
//
// In `portable`, a warp ranks the routes of one chunk among those to the same expert. The chunks' counts are
// added up for each expert, and the experts' padded sizes into `offsets`. That gives each route its row. In
// `one_pass` a chunk is a block's, and every block does that adding for itself. It also counts the other
// blocks' routes, if they are few. Last, a thread reads two packs of a token and writes them to each of its
// rows.
#include "common/divisor.cuh"
#include "common/overlap.cuh"
#include "common/scan.cuh"
#include "common/strided.cuh"
#include "common/whole_packs.cuh"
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
  Divisor align;
  int expert_offset;
  Chunks chunks;
  int* counts;  ///< [chunks + 1, e]: of each chunk, then of those before it; the last row has each expert's
                ///< total

  [[nodiscard]] __device__ int& of_route(const Strided<2>& tensor, int64_t route) const {
    const auto [token, choice] = divide(route, tensor.length);
    return tensor.at<int>(token, choice);
  }

  [[nodiscard]] __device__ const int* dense_ids() const { return &ids.at<int>(); }

  [[nodiscard]] __device__ int64_t padded(int64_t size) const {
    return align.into(size + align.value() - 1).quotient * align.value();
  }

  /// -1 for none.
  [[nodiscard]] __device__ int expert_named(int id) const {
    const unsigned expert = static_cast<unsigned>(id) - expert_offset;
    return id >= expert_offset && expert < experts ? static_cast<int>(expert) : -1;
  }

  __device__ void place(int64_t route, int expert, int row) const {
    of_route(row_of, route) = row;
    if (row < 0) return;
    order.at<int>(row) = static_cast<int>(route);
    if (const Quotient block = align.into(row); block.remainder == 0)
      block_expert.at<int>(block.quotient) = expert;
  }
};

/// The lanes of this warp that have the same expert, found bit by bit.
struct Peers {
  int earlier, count;

  __device__ Peers(int expert, unsigned experts) {
    unsigned lanes = kWholeWarp;
    for (unsigned bit = 1; bit <= experts; bit *= 2) {
      const bool is_set = ((expert + 1U) & bit) != 0;
      lanes &= __ballot_sync(kWholeWarp, is_set ? 1 : 0) ^ (is_set ? 0 : kWholeWarp);
    }
    count = std::popcount(lanes);
    earlier = std::popcount(lanes & ~(kWholeWarp << threadIdx.x % kWarpSize));
  }
  [[nodiscard]] __device__ bool is_last() const { return earlier + 1 == count; }
};

/// On an H100, counting more routes than these in every block takes longer than another kernel does.
constexpr int64_t kMostRoutesCountedByAll = 1 << 12;
constexpr int64_t kMostRoutesInOnePass = 1 << 18;

struct OnePass {
  Permutation permutation;
  unsigned pitch;         ///< of the counts of each block's routes; it divides the block. Or 0 without them.
  unsigned span;          ///< the threads of all blocks
  unsigned log2_padders;  ///< those that write one expert's padding
};

__global__ void __launch_bounds__(kLargestTeam) count_kernel(const __grid_constant__ OnePass pass) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Permutation& p = pass.permutation;
  int* counts = shared_memory<int>();
  const unsigned own = threadIdx.x;
  for (unsigned block = blockIdx.x; int64_t{block} * kLargestTeam < p.routes; block += gridDim.x) {
    const unsigned route = block * kLargestTeam + own;
    const int id = route < p.routes ? p.dense_ids()[route] : -1;
    counts[own] = 0;
    __syncthreads();
    if (const int expert = p.expert_named(id); expert >= 0) atomicAdd(&counts[expert], 1);
    __syncthreads();
    if (own < pass.pitch) p.counts[block * pass.pitch + own] = counts[own];
  }
}

struct OnePassMemory {
  int counts[2][kLargestTeam];  ///< of each expert, before the block's routes and from them on
  int starts[kLargestTeam], ends[kLargestTeam];   ///< of each expert's rows, without the padding
  int of_warps[kWarpSize];                        ///< the rows of each warp's experts
  uint32_t by_warp[kWarpSize / 4][kLargestTeam];  ///< a byte for each warp: its routes to each expert

  /// The routes to the expert in the warps before this one.
  [[nodiscard]] __device__ int before(unsigned warp, int expert) const {
    uint32_t bytes = 0;
#pragma unroll
    for (unsigned word = 0; word + 1 < kWarpSize / 4; ++word)
      bytes += word < warp / 4 ? by_warp[word][expert] : 0;
    const uint32_t last = by_warp[warp / 4][expert] & ~(~0U << warp % 4 * 8);
    const auto pairs = [](uint32_t x) { return (x & 0x00FF00FF) + (x >> 8 & 0x00FF00FF); };
    return static_cast<int>((pairs(bytes) + pairs(last)) * 0x10001 >> 16);
  }
};

/// Fills OnePassMemory::counts for the block whose routes start at `first`.
__device__ __forceinline__ void count_routes(const OnePass& pass, unsigned first, OnePassMemory& shared) {
  constexpr int kBatch = 8;
  const Permutation& p = pass.permutation;
  const auto routes = static_cast<unsigned>(p.routes);
  const bool has_counts = pass.pitch > 0;
  const int* source = has_counts ? p.counts : p.dense_ids();
  const unsigned end = has_counts ? ceil_div(routes, kLargestTeam) * pass.pitch : routes;
  const unsigned border = has_counts ? first / kLargestTeam * pass.pitch : first;
  int sums[2] = {};
  wait_for_previous_kernel();
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < end; at += kBatch * blockDim.x) {
    int loaded[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) loaded[u] = at + u * blockDim.x < end ? source[at + u * blockDim.x] : -1;
#pragma unroll
    for (int u = 0; u < kBatch && at + u * blockDim.x < end; ++u) {
      const bool is_before = at + u * blockDim.x < border;
      if (has_counts) {
        sums[0] += is_before ? loaded[u] : 0;
        sums[1] += is_before ? 0 : loaded[u];
      } else if (const int expert = p.expert_named(loaded[u]); expert >= 0) {
        atomicAdd(&shared.counts[is_before ? 0 : 1][expert], 1);
      }
    }
  }
#pragma unroll
  for (int side = 0; side < 2 && has_counts; ++side)
    atomicAdd(&shared.counts[side][threadIdx.x & (pass.pitch - 1)], sums[side]);
}

/// A thread has one route, and one expert or the end of the last.
__global__ void __launch_bounds__(kLargestTeam) one_pass_kernel(const __grid_constant__ OnePass pass) {
  if (pass.pitch == 0) wait_for_previous_kernel();  // else count_kernel has waited for the ids
  let_next_kernel_start();
  const Permutation& p = pass.permutation;
  OnePassMemory& shared = *shared_memory<OnePassMemory>();
  const unsigned own = threadIdx.x, warp = own / kWarpSize, lane = own % kWarpSize;
  const auto routes = static_cast<unsigned>(p.routes), experts = static_cast<unsigned>(p.experts);
  for (unsigned first = blockIdx.x * blockDim.x; first < pass.span; first += gridDim.x * blockDim.x) {
    const int id = first + own < routes ? p.dense_ids()[first + own] : -1;
    shared.counts[0][own] = shared.counts[1][own] = 0;
#pragma unroll
    for (auto& words : shared.by_warp) {
      if (own < experts) words[own] = 0;
    }
    __syncthreads();
    if (pass.pitch == 0) count_routes(pass, first, shared);
    const int expert = p.expert_named(id);
    const Peers peers(expert, experts);
    if (expert >= 0 && peers.is_last())
      reinterpret_cast<uint8_t*>(&shared.by_warp[warp / 4][expert])[warp % 4] = peers.count;
    if (pass.pitch > 0) count_routes(pass, first, shared);
    __syncthreads();
    const int size = shared.counts[0][own] + shared.counts[1][own];
    int start = 0;
    if (own - lane <= experts) {
      const auto padded = static_cast<int>(p.padded(size));
      start = warp_scan(padded) - padded;
      if (lane == kWarpSize - 1) shared.of_warps[warp] = start + padded;
    }
    const int rank = expert >= 0 ? shared.counts[0][expert] + shared.before(warp, expert) + peers.earlier : 0;
    __syncthreads();
    if (own <= experts) {
      for (unsigned other = 0; other < warp; ++other) start += shared.of_warps[other];
      shared.starts[own] = start;
      shared.ends[own] = start + size;
      if (first == 0) p.offsets.at<int>(own) = start;
    }
    __syncthreads();

    if (first + own < routes) p.place(first + own, expert, expert >= 0 ? shared.starts[expert] + rank : -1);
    if (const unsigned each = (first + own) >> pass.log2_padders; each < experts) {
      const unsigned step = 1U << pass.log2_padders, end = shared.starts[each + 1];
#pragma unroll 1
      for (unsigned at = shared.ends[each] + ((first + own) & (step - 1)); at < end; at += step)
        p.order.at<int>(at) = static_cast<int>(routes);
    }
  }
}

__global__ void __launch_bounds__(kItemThreads) rank_kernel(Permutation p) {
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  for (int64_t chunk = first_item() / kWarpSize; chunk < p.chunks.count; chunk += item_stride() / kWarpSize) {
    int* counts = p.counts + chunk * p.experts;
    for (int64_t expert = lane; expert < p.experts; expert += kWarpSize) counts[expert] = 0;
    const int64_t end = std::min((chunk + 1) * p.chunks.length, p.routes);
    for (int64_t route = chunk * p.chunks.length + lane; route - lane < end; route += kWarpSize) {
      const int expert = route < end ? p.expert_named(p.of_route(p.ids, route)) : -1;
      const Peers peers(expert, static_cast<unsigned>(p.experts));
      __syncwarp();  // the counts so far are written
      const int rank = expert >= 0 ? counts[expert] + peers.earlier : -1;
      __syncwarp();  // and read
      if (expert >= 0 && peers.is_last()) counts[expert] = rank + 1;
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
    const Prefix prefix = block_scan(static_cast<unsigned>(p.padded(size)), shared_memory<uint64_t>());
    if (expert <= p.experts) p.offsets.at<int>(expert) = static_cast<int>(total + prefix.before);
    total += prefix.total;
  }
}

/// The items are the routes, and then each expert's possible rows of padding.
__global__ void __launch_bounds__(kItemThreads) place_kernel(Permutation p) {
  for (int64_t item = first_item(); item < p.order.length; item += item_stride()) {
    if (item >= p.routes) {
      const auto [expert, extra] = divide(item - p.routes, p.align.value() - 1);
      const int64_t row = p.offsets.at<int>(expert) + p.counts[p.chunks.count * p.experts + expert] + extra;
      if (row < p.offsets.at<int>(expert + 1)) p.order.at<int>(row) = static_cast<int>(p.routes);
    } else if (const int expert = p.expert_named(p.of_route(p.ids, item)); expert >= 0) {
      const int in_earlier_chunks = p.counts[divide(item, p.chunks.length).quotient * p.experts + expert];
      p.place(item, expert, p.offsets.at<int>(expert) + in_earlier_chunks + p.of_route(p.row_of, item));
    }
  }
}

/// The rows of the tokens, and those that the routes name.
struct Rows {
  Strided<2> of_tokens, of_routes, row_of, weights;
  int64_t tokens, packs;
  bool is_whole;
  float factor = 1;
  bool is_by_route = false;  ///< whether a scattering thread has one route of its token, and not all

  Rows(const TensorView& by_token, const TensorView& routes, const TensorView& rows,
       const TensorView& factors = {})
      : of_tokens(by_token),
        of_routes(routes),
        row_of(rows),
        weights(factors),
        tokens(by_token.shape[0]),
        packs(ceil_div(by_token.shape[1], kPackSize)),
        is_whole(has_whole_packs(by_token) && has_whole_packs(routes)) {}
};

/// A thread's packs lie a row's share apart, and are in flight together.
constexpr int kScatteredPacks = 2;

template <int kBytes>
__global__ void __launch_bounds__(kItemThreads) scatter_kernel(Rows p) {
  let_next_kernel_start();
  const int64_t lanes = ceil_div(p.packs, kScatteredPacks);
  const int64_t choices = p.row_of.length, threads_per_lane = p.is_by_route ? choices : 1;
  for (int64_t item = first_item(); item < p.tokens * threads_per_lane * lanes; item += item_stride()) {
    const auto [unit, lane] = divide(item, lanes);
    const auto [token, first_choice] = p.is_by_route ? divide(unit, choices) : Quotient{unit, 0};
    const auto is_whole = [&, first = lane](int u) { return p.is_whole && first + u * lanes < p.packs; };
    Pack<kBytes> bits[kScatteredPacks];
#pragma unroll
    for (int u = 0; u < kScatteredPacks; ++u)
      bits[u] = load_pack<kBytes>(p.of_tokens.line(token), (lane + u * lanes) * kPackSize, is_whole(u));
    wait_for_previous_kernel();
#pragma unroll 1
    for (int64_t choice = first_choice; choice < choices; choice += threads_per_lane) {
      const int row = p.row_of.at<int>(token, choice);
#pragma unroll
      for (int u = 0; u < kScatteredPacks && row >= 0; ++u)
        store_pack(p.of_routes.line(row), (lane + u * lanes) * kPackSize, bits[u], is_whole(u));
    }
  }
}

/// The loads of kPacks packs in each of kBatch rows are in flight together.
template <int kBytes, bool kIsWhole, int kPacks, int kBatch>
__global__ void __launch_bounds__(kItemThreads, kIsWhole ? 4 : 2)
    combine_kernel(const __grid_constant__ Rows p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t lanes = p.packs / kPacks;
  for (int64_t item = first_item(); item < p.tokens * lanes; item += item_stride()) {
    const auto [token, lane] = divide(item, lanes);
    const char* row_of = p.row_of.address(token);
    const char* weight = p.weights.address(token);
    Floats sums[kPacks] = {};
#pragma unroll 1
    for (int64_t left = p.row_of.length; left > 0; left -= kBatch) {
      int rows[kBatch];
      float weights[kBatch];
      Pack<kBytes> loaded[kBatch][kPacks];
#pragma unroll
      for (int u = 0; u < kBatch;
           ++u, row_of += p.row_of.stride_bytes[1], weight += p.weights.stride_bytes[1]) {
        rows[u] = u < left ? *reinterpret_cast<const int*>(row_of) : -1;
        weights[u] = u < left ? *reinterpret_cast<const float*>(weight) : 0;
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
#pragma unroll
        for (int v = 0; v < kPacks && rows[u] >= 0; ++v)
          loaded[u][v] =
              load_pack<kBytes>(p.of_routes.line(rows[u]), (lane + v * lanes) * kPackSize, kIsWhole);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
#pragma unroll
        for (int v = 0; v < kPacks && rows[u] >= 0; ++v) {
          const Floats values = widen(loaded[u][v], p.of_routes.dtype);
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[v][i] += weights[u] * values[i];
        }
      }
    }
#pragma unroll
    for (int v = 0; v < kPacks; ++v) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[v][i] *= p.factor;
      store_pack(p.of_tokens.line(token), (lane + v * lanes) * kPackSize,
                 narrow<kBytes>(sums[v], p.of_tokens.dtype), kIsWhole);
    }
  }
}

size_t counts_bytes(const MoePermuteArgs& args, const Launch& /*launch*/) {
  return (Chunks(args).count + 1) * (args.offsets.shape[0] - 1) * sizeof(int);
}

Permutation permutation_of(const MoePermuteArgs& args, const Launch& launch) {
  // A single row needs no division.
  const auto flattened = [](const TensorView& view) {
    return view.is_dense() ? TensorView::dense(view.data, view.dtype, {view.size()}) : view;
  };
  return {.ids = flattened(args.ids),
          .row_of = flattened(args.row_of),
          .order = args.order,
          .offsets = args.offsets,
          .block_expert = args.block_expert,
          .routes = args.ids.size(),
          .experts = args.offsets.shape[0] - 1,
          .align = Divisor(args.align),
          .expert_offset = args.expert_offset,
          .chunks = Chunks(args),
          .counts = static_cast<int*>(launch.workspace)};
}

/// It reads x early, so one of this op's own kernels has to come before it.
void scatter(const MoePermuteArgs& args, const Launch& launch) {
  if (!args.x.present()) return;
  // FP8 goes in pairs where it can, as its packs are half the size.
  const bool in_pairs = size_of(args.x.dtype) == 1 && has_whole_packs(args.x) && has_whole_packs(args.y);
  const auto widest = [&](TensorView view) {
    if (!in_pairs) return view;
    view.dtype = DType::bf16;
    view.shape[1] /= 2;
    view.strides[0] /= 2;
    return view;
  };
  Rows rows(widest(args.x), widest(args.y), args.row_of);
  const int64_t lanes = ceil_div(rows.packs, kScatteredPacks), routes = args.ids.size();
  // A call that does not fill the GPU takes as long as one thread does.
  rows.is_by_route = routes * lanes <= int64_t{2} * kItemThreads * usable_sms(launch);
  const Grid grid = grid_of_items((rows.is_by_route ? routes : rows.tokens) * lanes, launch);
  dispatch_size<1, 2, 4>(rows.of_tokens.dtype,
                         [&](auto bytes) { launch_overlapped(scatter_kernel<bytes>, grid, launch, rows); });
}

const char* one_pass_declines(const MoePermuteArgs& args) {
  if (!args.ids.is_dense()) return "it takes dense ids";
  if (args.offsets.shape[0] > kLargestTeam) return "it takes up to 1023 experts";
  return args.ids.size() > kMostRoutesInOnePass ? "it takes up to 2^18 routes" : nullptr;
}

unsigned pitch_of_counts(const MoePermuteArgs& args) {
  return args.ids.size() > kMostRoutesCountedByAll
             ? std::bit_ceil(static_cast<unsigned>(args.offsets.shape[0] - 1))
             : 0;
}

size_t one_pass_bytes(const MoePermuteArgs& args, const Launch& /*launch*/) {
  return ceil_div(args.ids.size(), kLargestTeam) * pitch_of_counts(args) * sizeof(int);
}

void run_one_pass(const MoePermuteArgs& args, const Launch& launch) {
  const int64_t routes = args.ids.size(), experts = args.offsets.shape[0] - 1;
  const unsigned pitch = pitch_of_counts(args);
  // Few routes go to small blocks, since all that a block does takes issue slots of one SM.
  const int64_t wanted = pitch > 0 ? kLargestTeam : std::min<int64_t>(routes, kItemThreads);
  const unsigned threads = team_block(std::max({wanted, experts + 1, int64_t{kWarpSize}})).x;
  const int64_t padders = std::min<int64_t>(experts * (args.align - 1) / 8, kMostRoutesCountedByAll);
  const auto span =
      static_cast<unsigned>(std::max<int64_t>(ceil_div(std::max(routes, padders), threads), 1) * threads);
  const OnePass pass = {permutation_of(args, launch), pitch, span,
                        static_cast<unsigned>(std::bit_width(static_cast<uint64_t>(span / experts))) - 1};
  const unsigned blocks = blocks_for(span / threads, launch);
  if (pass.pitch > 0) launch_overlapped(count_kernel, {blocks, threads, threads * sizeof(int)}, launch, pass);
  launch_overlapped(one_pass_kernel, {blocks, threads, sizeof(OnePassMemory)}, launch, pass);
  scatter(args, launch);
}

void run_permute(const MoePermuteArgs& args, const Launch& launch) {
  const Permutation p = permutation_of(args, launch);
  launch_kernel(rank_kernel, grid_of_items(p.chunks.count * kWarpSize, launch), launch, p);
  launch_kernel(add_chunks_kernel, grid_of_items(p.experts * kWarpSize, launch), launch, p);
  launch_kernel(offsets_kernel,
                {1, team_block(std::max<int64_t>(p.experts + 1, kWarpSize)).x, kWarpSize * sizeof(uint64_t)},
                launch, p);
  launch_kernel(place_kernel, grid_of_items(p.order.length, launch), launch, p);
  scatter(args, launch);
}

/// With whole packs, a thread has 64 bytes in flight.
void run_combine(const MoeCombineArgs& args, const Launch& launch) {
  Rows rows(args.out, args.y, args.row_of, args.weights);
  rows.factor = args.factor;
  const auto run = [&](auto* kernel, int packs = 1) {
    launch_overlapped(kernel, grid_of_items(rows.tokens * rows.packs / packs, launch), launch, rows);
  };
  if (args.y.dtype == DType::f32)
    return run(rows.is_whole ? combine_kernel<4, true, 1, 2> : combine_kernel<4, false, 1, 1>);
  if (!rows.is_whole) return run(combine_kernel<2, false, 1, 1>);
  rows.row_of.length <= 2 && rows.packs % 2 == 0 ? run(combine_kernel<2, true, 2, 2>, 2)
                                                 : run(combine_kernel<2, true, 1, 4>);
}

}  // namespace

Kernels<MoePermuteArgs> MoePermuteArgs::kernels() {
  static constexpr Kernel<MoePermuteArgs> kKernels[] = {
      {.name = "one_pass",
       .run = run_one_pass,
       .declines = one_pass_declines,
       .workspace_bytes = one_pass_bytes,
       .where = "e<=1023 strides=any ids.strides=dense align=1 empty=true"},
      {.name = "portable", .run = run_permute, .workspace_bytes = counts_bytes}};
  return kKernels;
}

Kernels<MoeCombineArgs> MoeCombineArgs::kernels() {
  static constexpr Kernel<MoeCombineArgs> kKernels[] = {{.name = "portable", .run = run_combine}};
  return kKernels;
}

}  // namespace karat::kernels
