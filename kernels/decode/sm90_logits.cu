// The indexer logits for Hopper, dense and paged.
//
// A warpgroup keeps a few queries in shared memory, one wgmma column per head, and their weights in
// registers. It walks a part of their keys in tiles of 64, one wgmma row per key, so that the sum over heads
// stays within four lanes. That sum takes about as long as the product.
//
//   few rows   a block is one warpgroup of 64 or 128 columns, and three or four share a multiprocessor
//   many rows  a block is two warpgroups of 256 columns on the same keys. Named barriers make them take turns
//              on the tensor cores, so that one multiplies while the other sums.
//
// Thread 0 loads keys and scales by TMA into a ring of stages; a stage's `full` barrier waits for it and for
// the bytes. It refills a stage during its own wgmmas, once a barrier has shown that every warp has left it.
//
// Shared memory: 128 bytes per column, and five or eight stages of 8.25 KiB.
#include "decode/logits.cuh"
#include "sm90/wgmma.cuh"

namespace karat::kernels::decode {
namespace {

using namespace sm90;

constexpr int kTileKeys = 64;

/// A warpgroup's kColumns are kHeadsPerQuery for each query. A wgmma covers a slice of 128 at most, so that
/// one slice is summed while the next is multiplied: on an H100 at 4096 x 8192 that is 5% faster than one of
/// 256.
template <int kHeadsPerQuery, int kColumns>
struct Config {
  static constexpr int kWarpgroups = kColumns == 256 ? 2 : 1;
  static constexpr int kStages = kWarpgroups == 2 ? 8 : 5;
  static constexpr int kHeads = kHeadsPerQuery;
  static constexpr int kQueries = kColumns / kHeads;
  static constexpr int kWidth = std::min(kColumns, 128);
  static constexpr int kSlices = kColumns / kWidth;
  static constexpr int kSliceQueries = kWidth / kHeads;
  static constexpr int kPairs = ceil_div(kSliceQueries, 2);
  static constexpr int kBlocksPerSm = kWarpgroups == 2 ? 1 : kColumns == 128 ? 3 : 4;

  struct Shared {
    alignas(1024) char queries[kWarpgroups][kColumns * kSwizzleBytes];
    char keys[kStages][kTileKeys * kSwizzleBytes];
    float scales[kStages][kTileKeys];
    alignas(8) float weights[kWarpgroups][kQueries][kHeads];
    Barrier full[kStages];
  };
  static_assert(kSlices <= 2);
  static_assert(kBlocksPerSm * (sizeof(Shared) + 1024) <= kSharedMemoryBytes + 1024);
};

struct Problem : Logits {
  CUtensorMap key_map, scale_map;
  unsigned groups;  ///< of queries, per sequence
  unsigned parts;   ///< per group
  unsigned jobs;
  uint32_t column_stride_bytes;  ///< of logits; 32 bits make an address one instruction
};

/// A warpgroup's queries, and its block's part of their keys.
struct Job {
  int warpgroup, sequence, first_row, part;
  int first_key = 0;
  int end_key = 0;

  [[nodiscard]] __device__ int64_t line(const Logits& problem, int query) const {
    return sequence * problem.rows + first_row + query;
  }
};

/// Later rows go first, since under a causal window they have the most keys.
template <class C>
__device__ __forceinline__ Job find_job(const Problem& problem, unsigned index, int warpgroup) {
  constexpr int kRows = C::kWarpgroups * C::kQueries;
  const unsigned group = index / problem.parts;
  const int first_row = static_cast<int>(problem.groups - 1 - group % problem.groups) * kRows;
  Job job = {.warpgroup = warpgroup,
             .sequence = static_cast<int>(group / problem.groups),
             .first_row = first_row + warpgroup * C::kQueries,
             .part = static_cast<int>(index % problem.parts)};
  const Window window = problem.window(job.sequence, first_row + threadIdx.x % kRows);
  const unsigned end = ceil_div(__reduce_max_sync(kWholeWarp, window.end), kTileKeys);
  if (end == 0) return job;
  const unsigned first = __reduce_min_sync(kWholeWarp, window.end > 0 ? window.start : INT32_MAX) / kTileKeys;
  const unsigned tiles = ceil_div(end - first, problem.parts);
  job.first_key = static_cast<int>(std::min(first + job.part * tiles, end)) * kTileKeys;
  job.end_key = static_cast<int>(std::min(first + (job.part + 1) * tiles, end)) * kTileKeys;
  return job;
}

/// The parts of a group share the columns outside its windows.
__device__ __forceinline__ void clean(const Problem& problem, const Job& job, int queries) {
  const int64_t first = int64_t{job.part} * kWarpgroupSize + threadIdx.x % kWarpgroupSize;
  const int64_t step = int64_t{problem.parts} * kWarpgroupSize;
#pragma unroll 1
  for (int query = 0; query < queries && job.first_row + query < problem.rows; ++query) {
    const Window window = problem.window(job.sequence, job.first_row + query);
    const int64_t line = job.line(problem, query);
    const int64_t length = window.end - window.start;
#pragma unroll 1
    for (int64_t i = first; i < problem.columns - length; i += step)
      *problem.logits.at<float>(line, i < window.start - window.shift ? i : i + length) = -INFINITY;
  }
}

/// Zeros stand for the queries, heads and elements that do not exist.
template <class C>
__device__ __forceinline__ void stage_queries(const Problem& problem, const Job& job,
                                              typename C::Shared& shared) {
  constexpr int kColumns = C::kQueries * C::kHeads;
  const int thread = static_cast<int>(threadIdx.x) % kWarpgroupSize;
  const int queries = static_cast<int>(problem.rows) - job.first_row;
  const int heads = static_cast<int>(problem.heads);
#pragma unroll
  for (int first = 0; first < kColumns; first += kWarpgroupSize) {
    const int query = (first + thread) / C::kHeads;
    const int head = thread % C::kHeads;
    if (query >= C::kQueries) break;
    shared.weights[job.warpgroup][query][head] =
        query < queries && head < heads ? __ldg(problem.weights.at<float>(job.line(problem, query), head))
                                        : 0;
  }
  const int byte = thread % 8 * 16;
  const char* source = problem.q.at(job.sequence, job.first_row, thread / 8) + byte;
  const int heads_left = byte < problem.head_dim ? heads - thread / 8 : 0;
  char* staged = shared.queries[job.warpgroup] + swizzled_offset(thread / 8, byte);
#pragma unroll
  for (int column = 0; column < kColumns; column += kWarpgroupSize / 8) {
    const int query = column / C::kHeads;
    const int head = column % C::kHeads;
    const char* address = source + query * problem.q.stride_bytes[1] + head * problem.q.stride_bytes[2];
    *reinterpret_cast<uint4*>(staged + column * kSwizzleBytes) =
        query < queries && head < heads_left ? __ldg(reinterpret_cast<const uint4*>(address)) : uint4{};
  }
  fence_for_async_reads();
}

/// Thread 0's position in the keys. It reads the block table a tile ahead, so that no load waits for it.
template <class C>
struct Loader {
  RingPosition<C::kStages> ring;
  int key, column, slot, page;

  __device__ __forceinline__ void start(const Problem& problem, const Job& job) {
    key = job.first_key;
    column = key / static_cast<int>(problem.page_size.value());
    slot = key % static_cast<int>(problem.page_size.value());
    page = problem.page(job.sequence, column);
  }

  __device__ __forceinline__ void load_next(const Problem& problem, const Job& job,
                                            typename C::Shared& shared) {
    if (key >= job.end_key) return;
    Barrier& full = shared.full[ring.stage];
    full.arrive_expecting(sizeof shared.keys[0] + sizeof shared.scales[0]);
    load_box(shared.keys[ring.stage], problem.key_map, {page, slot, 0}, full);
    load_box(shared.scales[ring.stage], problem.scale_map, {page, slot}, full);
    ring.advance();
    key += kTileKeys;
    slot += kTileKeys;
    if (slot < static_cast<int>(problem.page_size.value()) || key >= job.end_key) return;
    slot = 0;
    page = problem.page(job.sequence, ++column);
  }
};

/// The lanes of a quad hold parts of the sums for two keys and every query. Lane t ends up with the whole sum
/// for key t % 2 and, of each pair of queries, number t / 2.
template <class C>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const Problem& problem, const Job& job) {
#pragma unroll
    for (int i = 0; i < C::kSlices * C::kPairs; ++i) {
      const int in_slice = i % C::kPairs * 2 + t_ / 2;
      const int query = i / C::kPairs * C::kSliceQueries + in_slice;
      const Window window =
          in_slice < C::kSliceQueries ? problem.window(job.sequence, job.first_row + query) : Window{};
      outputs_[i] = {problem.logits.at(job.line(problem, query), -window.shift), window.start, window.end};
    }
  }

  __device__ __forceinline__ void take_weights(const float (&staged)[C::kQueries][C::kHeads]) {
#pragma unroll
    for (int query = 0; query < C::kQueries; ++query) {
#pragma unroll
      for (int i = 0; i < C::kHeads / 4; ++i) weights_[query][i] = staged[query][i / 2 * 8 + 2 * t_ + i % 2];
    }
  }

  /// The row of a tile whose results this lane stores.
  [[nodiscard]] __device__ int row() const {
    return static_cast<int>(threadIdx.x / kWarpSize % 4 * 16 + threadIdx.x % kWarpSize / 4) + t_ % 2 * 8;
  }

  __device__ __forceinline__ void store(int slice, const float (&dots)[C::kWidth / 2], int key, float scale,
                                        uint32_t stride_bytes) const {
    float sums[C::kSliceQueries];
#pragma unroll
    for (int query = 0; query < C::kSliceQueries; ++query) {
      float of_key[2] = {};
#pragma unroll
      for (int i = 0; i < C::kHeads / 2; ++i) {
        of_key[i / 2 % 2] =
            fmaf(rectify(dots[query * C::kHeads / 2 + i]),
                 weights_[slice * C::kSliceQueries + query][i / 4 * 2 + i % 2], of_key[i / 2 % 2]);
      }
      sums[query] = keep_one_of(of_key[0], of_key[1], 1);
    }
#pragma unroll
    for (int pair = 0; pair < C::kPairs; ++pair) {
      const float sum = keep_one_of(sums[2 * pair], sums[std::min(2 * pair + 1, C::kSliceQueries - 1)], 2);
      const Output& output = outputs_[slice * C::kPairs + pair];
      if (key >= output.start && key < output.end)
        *reinterpret_cast<float*>(output.of_key_0 + uint64_t{static_cast<uint32_t>(key)} * stride_bytes) =
            sum * scale;
    }
  }

 private:
  struct Output {
    char* of_key_0;
    int start, end;
  };

  /// Adds up over the two lanes that differ in `bit`: the lower gets both their `a`, the upper both their
  /// `b`.
  [[nodiscard]] __device__ __forceinline__ float keep_one_of(float a, float b, int bit) const {
    const bool is_upper = (t_ & bit) != 0;
    return (is_upper ? b : a) + __shfl_xor_sync(kWholeWarp, is_upper ? a : b, bit);
  }

  const int t_ = static_cast<int>(threadIdx.x) % 4;
  float weights_[C::kQueries][C::kHeads / 4];
  Output outputs_[C::kSlices * C::kPairs];
};

__device__ inline void wait_for_turn(int warpgroup) { sync_named(1 + warpgroup, 2 * kWarpgroupSize); }
__device__ inline void pass_turn(int warpgroup) { arrive_named(2 - warpgroup, 2 * kWarpgroupSize); }

template <class C>
__device__ __forceinline__ void multiply(float (&dots)[C::kSlices][C::kWidth / 2], const char* keys,
                                         const char* queries, int warpgroup) {
  const uint64_t a = tile_descriptor(shared_address(keys), 0);
  const uint64_t b = tile_descriptor(shared_address(queries), 0);
  if constexpr (C::kWarpgroups == 2) wait_for_turn(warpgroup);
  wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < C::kSlices; ++slice) {
#pragma unroll
    for (int byte = 0; byte < kSwizzleBytes; byte += 32) {
      wgmma<DType::e4m3, Major::k, Major::k>(dots[slice], a + byte / 16,
                                             b + (slice * C::kWidth * kSwizzleBytes + byte) / 16, byte);
    }
    wgmma_commit();
  }
  if constexpr (C::kWarpgroups == 2) pass_turn(warpgroup);
}

template <class C>
__global__ void __launch_bounds__(C::kWarpgroups* kWarpgroupSize, C::kBlocksPerSm)
    logits_kernel(const __grid_constant__ Problem problem) {
  auto& shared = *shared_memory<typename C::Shared>();
  if (threadIdx.x == 0) {
    prefetch_tensor_map(problem.key_map);
    prefetch_tensor_map(problem.scale_map);
    for (Barrier& full : shared.full) full.init(1);
    fence_for_async_reads();
  }
  // The shuffle tells the compiler that the value is the same across the warp, so descriptors stay uniform.
  const int warpgroup =
      C::kWarpgroups == 2 ? __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x) / kWarpgroupSize, 0) : 0;
  if (warpgroup == 1) pass_turn(warpgroup);
  RingPosition<C::kStages> ring;
  Loader<C> loader = {};
  for (unsigned index = blockIdx.x; index < problem.jobs; index += gridDim.x) {
    const Job job = find_job<C>(problem, index, warpgroup);
    if (problem.cleans) clean(problem, job, C::kQueries);
    if (job.first_key >= job.end_key) continue;
    __syncthreads();  // every warp has left the job before
    if (threadIdx.x == 0) {
      loader.start(problem, job);
#pragma unroll 1
      for (int stage = 0; stage < C::kStages - C::kWarpgroups; ++stage)
        loader.load_next(problem, job, shared);
    }
    stage_queries<C>(problem, job, shared);
    Scorer<C> scorer(problem, job);
    __syncthreads();
    scorer.take_weights(shared.weights[warpgroup]);
#pragma unroll 1
    for (int first = job.first_key; first < job.end_key; first += kTileKeys, ring.advance()) {
      float dots[C::kSlices][C::kWidth / 2];
      shared.full[ring.stage].wait(ring.parity);
      const float scale = shared.scales[ring.stage][scorer.row()];
      multiply<C>(dots, shared.keys[ring.stage], shared.queries[warpgroup], warpgroup);
      // Every warp has now left the stage kWarpgroups tiles back: with two warpgroups, the turn showed that.
      if constexpr (C::kWarpgroups == 1) __syncthreads();
      if (threadIdx.x == 0) loader.load_next(problem, job, shared);
      __syncwarp();
#pragma unroll
      for (int slice = 0; slice < C::kSlices; ++slice) {
        slice + 1 < C::kSlices ? wgmma_wait<1>() : wgmma_wait<0>();
        pin(dots[slice]);
        scorer.store(slice, dots[slice], first + scorer.row(), scale, problem.column_stride_bytes);
      }
    }
  }
  if (C::kWarpgroups == 2 && warpgroup == 0) wait_for_turn(warpgroup);  // leaves no barrier half full
}

/// The first `rank` axes of [pages, page_size, head_dim]. A lone page has no pitch, so it is given one.
TensorView view_of(const Logits& problem, const Operand& operand, int rank) {
  TensorView view = {.data = operand.data,
                     .dtype = operand.dtype,
                     .rank = rank,
                     .shape = {problem.pages, problem.page_size.value(), problem.head_dim}};
  for (int axis = 0; axis < rank; ++axis)
    view.strides[axis] = operand.stride_bytes[axis] / size_of(operand.dtype);
  if (view.shape[1] == 1) view.strides[1] = rank == 2 ? 1 : kSwizzleBytes;
  if (problem.pages == 1) view.strides[0] = ceil_div(view.shape[1] * view.strides[1], 16) * 16;
  return view;
}

template <class C>
void launch_as(const Logits& logits, const Launch& launch) {
  const int64_t groups = ceil_div(logits.rows, C::kWarpgroups * C::kQueries);
  const int64_t parts =
      parts_per_sequence(logits.sequences * groups, logits.columns, usable_sms(launch) * C::kBlocksPerSm);
  const Problem problem = {logits,
                           make_tensor_map(view_of(logits, logits.keys, 3), {1, kTileKeys, kSwizzleBytes}),
                           make_tensor_map(view_of(logits, logits.scales, 2), {1, kTileKeys}),
                           static_cast<unsigned>(groups),
                           static_cast<unsigned>(parts),
                           static_cast<unsigned>(logits.sequences * groups * parts),
                           static_cast<uint32_t>(logits.logits.stride_bytes[1])};
  launch_kernel(
      logits_kernel<C>,
      {blocks_for(problem.jobs, launch), C::kWarpgroups * kWarpgroupSize, sizeof(typename C::Shared)}, launch,
      problem);
}

template <int kHeads>
void launch_by_rows(const Logits& problem, const Launch& launch) {
  const int64_t columns = problem.rows * kHeads;
  if (columns <= 64) return launch_as<Config<kHeads, std::max(kHeads, 64)>>(problem, launch);
  if (columns <= 256) return launch_as<Config<kHeads, 128>>(problem, launch);
  launch_as<Config<kHeads, 256>>(problem, launch);
}

}  // namespace

const char* hopper_logits_declines(const Logits& problem) {
  if (device_info().compute_capability != 90) return "the GPU is not a Hopper";
  const int64_t lines = problem.sequences * problem.rows;
  if (lines == 0 || problem.columns == 0 || problem.pages == 0 || problem.most_keys == 0)
    return "there is no query or no key";
  if (std::max(lines, problem.most_keys) > INT32_MAX - 1024) return "there are 2^31 queries or keys";
  if (static_cast<uint64_t>(problem.logits.stride_bytes[1]) > UINT32_MAX)
    return "the last stride of logits is negative, or 2^30 or more";
  if (problem.heads < 1 || problem.heads > 128) return "heads is not from 1 to 128";
  if (problem.head_dim < 16 || problem.head_dim > kSwizzleBytes || problem.head_dim % 16 != 0)
    return "head_dim is not a multiple of 16 up to 128";
  if (problem.block_tables.data != nullptr && problem.page_size.value() % kTileKeys != 0)
    return "page_size is not a multiple of 64";
  const int64_t* q_strides = problem.q.stride_bytes;
  if (q_strides[3] != 1 ||
      (reinterpret_cast<intptr_t>(problem.q.data) | q_strides[0] | q_strides[1] | q_strides[2]) % 16 != 0 ||
      !tma_can_address(view_of(problem, problem.keys, 3)) ||
      !tma_can_address(view_of(problem, problem.scales, 2))) {
    return "q, the keys and their scales need a unit last stride, and a base and pitches in multiples of 16 "
           "bytes";
  }
  return nullptr;
}

void run_hopper_logits(const Logits& problem, const Launch& launch) {
  if (problem.heads <= 32) return launch_by_rows<32>(problem, launch);
  if (problem.heads <= 64) return launch_by_rows<64>(problem, launch);
  launch_by_rows<128>(problem, launch);
}

}  // namespace karat::kernels::decode
