// paged_attention on mma.sync, bound by the bytes of the cache.
//
// A block of four warps takes up to 8 query heads of one KV head through its share of the tokens
// (shares.cuh). The warps take steps of 16 tokens in turn. Each has its own running softmax and its own ring
// of stages, filled by cp.async, so they meet only at the end. A sum may take its terms in any order:
// each lane reads whole packs of a row into its mma fragments, and q and the result follow the order that
// this gives.
//
//   scores  = q K^T     lane 4g + t: head g, tokens 2t, 2t+1, 2t+8 and 2t+9, which is a B operand as it
//   stands sums^T += V^T p^T   lane 4g + t: heads 2t and 2t+1, the columns of packs g, g+8, ...
//
// Over an 8-bit cache the second product is in tf32: p times V's scale needs the range of f32.
//
// A stage is 8.5 KiB at 256 bytes per row. A ring has three, or as many as the limit on shared memory allows.
#include "common/overlap.cuh"
#include "decode/shares.cuh"
#include "sm80/copies.cuh"
#include "sm80/fp8_mma.cuh"

namespace karat::kernels::decode {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kHeadTile = 8;
constexpr int kMostStages = 3;
constexpr unsigned kStep = 16;
constexpr unsigned kRound = kWarps * kStep;

constexpr int padded_head_dim(int64_t head_dim) { return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256; }

constexpr int blocks_per_sm(int row_bytes) { return std::min(512 / row_bytes, 4); }

/// Some heads against a range of tokens.
struct Job : TokenRange {
  unsigned kv_head, first_head;
  int heads;
  Keys keys;  ///< within which the range lies
};

/// A block's place in its work.
struct Progress {
  unsigned next_index = 0;  ///< of a tile of heads and a share
  Share<kRound> share;
  Job job = {};
  bool is_done = false;
};

template <DType kType, int kDim, int kElementBytes>
struct Config {
  static constexpr DType kDType = kType;
  static constexpr int kBytes = kElementBytes;
  static constexpr int kRowBytes = kDim * kElementBytes;
  static constexpr int kKeyPacks = kDim / (4 * kPackSize);    ///< per lane and token
  static constexpr int kValuePacks = kDim / (8 * kPackSize);  ///< per lane and token

  /// A step's 16 tokens of K, then of V. The 16 bytes after a row's packs spread the rows over the banks.
  struct Stage {
    struct alignas(16) Row {
      Pack<kBytes> packs[kRowBytes / sizeof(Pack<kBytes>)];
      float scale;
      float distance;  ///< from the query; negative if there is no such token
    } rows[2 * kStep];
  };
  struct Result {
    Statistics statistics[kHeadTile];
    float sums[kHeadTile][kDim + 1];
  };
  /// Stage s of warp w is slots[kWarps * s + w]. A launch leaves out those beyond its rings.
  struct Shared {
    Progress progress;  ///< registers are too few to hold it through a job
    union Slot {
      Stage stage;
      Result result;
    } slots[kMostStages * kWarps];
  };
};

/// Before sm_89, widen() takes ten times the instructions.
template <DType kDType>
__device__ __forceinline__ Floats widen_fp8(const Pack<1>& codes) {
  Pack<2> halves;
#pragma unroll
  for (int i = 0; i < 4; ++i) halves.words[i] = sm80::widen_to_f16<kDType>(codes.words[i / 2], i % 2);
  return widen_as<DType::f16>(halves);
}

__device__ __forceinline__ Floats widen_codes(const Pack<1>& pack, DType dtype) {
  if (dtype == DType::e4m3) return widen_fp8<DType::e4m3>(pack);
  if (dtype == DType::e5m2) return widen_fp8<DType::e5m2>(pack);
  Floats floats;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    // As the lowest byte of the f32 2^23, a code plus 128 adds itself to it. That avoids the slow I2F.
    const uint32_t biased = __byte_perm(pack.words[i / 4] ^ 0x80808080, 0x4B000000, 0x7440 + i % 4);
    floats[i] = __uint_as_float(biased) - (0x1p23F + 128);
  }
  return floats;
}

/// Fills a warp's stages. Lane i follows row i of a stage through the block table, which it reads a step
/// ahead.
template <class C>
class Loader {
 public:
  __device__ Loader(const PagedAttention& problem, const Job& job, unsigned first)
      : problem_(problem), job_(job), first_(first) {
    look_up();
  }

  /// Zeros stand for the tokens beyond the range or not listed, and the elements beyond the head size.
  __device__ __forceinline__ void request(typename C::Stage& stage) {
    if (first_ < job_.end) {
      constexpr int kChunks = C::kRowBytes / 16;
      const bool exists = entry_ >= 0;
      const unsigned existing = __ballot_sync(kWholeWarp, exists);
      const Place place = problem_.table.place(std::max(entry_, 0), within_);
      const auto own_row = reinterpret_cast<uintptr_t>(locate(problem_.k_pages, problem_.v_pages, place));
      const int byte = static_cast<int>(lane_ % kChunks) * 16;
      const auto bytes_of = [&](int64_t width) {
        return std::clamp(static_cast<int>(width) * C::kBytes - byte, 0, 16);
      };
#pragma unroll
      for (int pass = 0; pass < kChunks; ++pass) {
        const unsigned row = pass * (kWarpSize / kChunks) + lane_ / kChunks;
        const auto* source =
            reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, own_row, static_cast<int>(row)));
        const int bytes = bytes_of(pass < kChunks / 2 ? problem_.head_dim : problem_.dvo);
        sm80::copy_chunk(reinterpret_cast<char*>(stage.rows[row].packs) + byte, source + byte,
                         (existing >> row & 1) != 0 ? bytes : 0);
      }
      if constexpr (C::kBytes == 1)
        sm80::copy_float(stage.rows[lane_].scale, locate(problem_.k_scale, problem_.v_scale, place), exists);
      const int ahead = static_cast<int>(first_ + lane_ % kStep) - job_.keys.position;
      stage.rows[lane_].distance = exists ? fabsf(static_cast<float>(ahead)) : -1;
      first_ += kRound;
      look_up();
    }
    sm80::commit_copies();
  }

 private:
  __device__ __forceinline__ void look_up() {
    const unsigned token = first_ + lane_ % kStep;
    const Keys& keys = job_.keys;
    const auto [entry, within] = problem_.table.look_up(keys.sequence, keys.first_entry, keys.first + token);
    within_ = within;
    entry_ = token < job_.end ? __ldg(entry) : -1;
  }
  [[nodiscard]] __device__ const char* locate(const Operand& k, const Operand& v, Place place) const {
    return lane_ < kStep ? k.at(job_.kv_head, place.page, place.slot)
                         : v.at(job_.kv_head, place.page, place.slot);
  }

  const PagedAttention& problem_;
  const Job& job_;
  const unsigned lane_ = threadIdx.x % kWarpSize;
  unsigned first_;
  int entry_ = -1;
  unsigned within_ = 0;
};

/// One warp's registers and the parts of its step.
template <class C>
struct Warp {
  using Stage = typename C::Stage;

  const PagedAttention& problem;
  const int g = static_cast<int>(threadIdx.x) % kWarpSize / 4;
  const int t = static_cast<int>(threadIdx.x) % 4;
  Pack<2> queries[C::kKeyPacks] = {};  ///< packs t, t + 4, ... of head g
  float sums[C::kValuePacks][4][4] = {};
  Statistics total = {kLowestScore, 0};  ///< of head g; the sum is over this lane's tokens
  float slope = 0;                       ///< of head g

  /// The place in a step of this lane's score i.
  [[nodiscard]] __device__ int token(int i) const { return 2 * t + i % 2 + i / 2 * 8; }

  __device__ __forceinline__ void load_queries(const Job& job) {
    if (g < job.heads && job.keys.count > 0)
      slope = problem.modifiers.slope(job.keys.sequence, job.first_head + g);
    const auto* source = problem.q.at<uint16_t>(job.b, job.first_head + g) + t * kPackSize;
    const int elements = g < job.heads ? static_cast<int>(problem.head_dim) - t * kPackSize : 0;
#pragma unroll
    for (int i = 0; i < C::kKeyPacks * kPackSize; ++i) {
      const int p = i / kPackSize * 4 * kPackSize + i % kPackSize;
      queries[i / kPackSize].words[i % kPackSize / 2] |= (p < elements ? uint32_t{__ldg(source + p)} : 0)
                                                         << i % 2 * 16;
    }
  }

  /// The 8 heads are the upper rows of A, and zeros the lower.
  __device__ __forceinline__ void multiply_keys(float (&dots)[4], const Stage& stage) const {
    float halves[2][4] = {};
#pragma unroll
    for (int j = 0; j < C::kKeyPacks; ++j) {
      const Pack<2>& q = queries[j];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pack<C::kBytes> stored = stage.rows[8 * half + g].packs[4 * j + t];
        Pack<2> k;
        if constexpr (C::kBytes == 1) {
          k = narrow_as<C::kDType, 2>(widen_codes(stored, problem.k_pages.dtype));  // exact
        } else {
          k = stored;
        }
        sm80::mma<C::kDType>(halves[half], {q.words[0], 0, q.words[1], 0}, {k.words[0], k.words[1]});
        sm80::mma<C::kDType>(halves[half], {q.words[2], 0, q.words[3], 0}, {k.words[2], k.words[3]});
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) dots[i] = halves[i / 2][i % 2];
  }

  /// Turns dot products into the weights of V, and brings the sums to the new maximum.
  __device__ __forceinline__ void softmax(float (&x)[4], const Stage& stage) {
    float largest = total.largest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (C::kBytes == 1) x[i] *= stage.rows[token(i)].scale;
      const float distance = stage.rows[token(i)].distance;
      x[i] = distance >= 0 ? problem.score(x[i], slope, distance) : -INFINITY;
      largest = fmaxf(largest, x[i]);
    }
    if (__any_sync(kWholeWarp, largest > total.largest) != 0) {
      largest = warp_reduce(largest, Max{}, 4);
      const float decay = expf(total.largest - largest);
      total = {largest, total.sum * decay};
      const float decays[2] = {__shfl_sync(kWholeWarp, decay, 8 * t),
                               __shfl_sync(kWholeWarp, decay, 8 * t + 4)};
#pragma unroll
      for (int i = 0; i < C::kValuePacks * 16; ++i) sums[i / 16][i / 4 % 4][i % 4] *= decays[i % 2];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = expf(x[i] - total.largest);
      total.sum += x[i];
      if constexpr (C::kBytes == 1) x[i] *= stage.rows[kStep + token(i)].scale;
    }
  }

  /// Rows g and g + 8 of sums[j][w] are elements 2w and 2w + 1 of pack 8j + g.
  __device__ __forceinline__ void add_values(const float (&p)[4], const Stage& stage) {
#pragma unroll
    for (int j = 0; j < C::kValuePacks; ++j) {
      Pack<C::kBytes> v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] = stage.rows[kStep + token(i)].packs[8 * j + g];
      if constexpr (C::kBytes == 1) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const Pack<4> a = narrow_as<DType::f32, 4>(widen_codes(v[i], problem.v_pages.dtype));
          const Pack<4> b = narrow_as<DType::f32, 4>(widen_codes(v[i + 1], problem.v_pages.dtype));
#pragma unroll
          for (int w = 0; w < 4; ++w) {
            sm80::mma<DType::f32>(sums[j][w],
                                  {a.words[2 * w], a.words[2 * w + 1], b.words[2 * w], b.words[2 * w + 1]},
                                  {sm80::round_to_tf32(p[i]), sm80::round_to_tf32(p[i + 1])});
          }
        }
      } else {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const auto lows = [&](int i) { return __byte_perm(v[i].words[w], v[i + 1].words[w], 0x5410); };
          const auto highs = [&](int i) { return __byte_perm(v[i].words[w], v[i + 1].words[w], 0x7632); };
          sm80::mma<C::kDType>(sums[j][w], {lows(0), highs(0), lows(2), highs(2)},
                               {narrow_pair(p[0], p[1], C::kDType), narrow_pair(p[2], p[3], C::kDType)});
        }
      }
    }
  }

  __device__ __forceinline__ void hand_over(typename C::Result& result) {
    total.sum = warp_reduce(total.sum, Sum{}, 4);
    if (t == 0) result.statistics[g] = total;
#pragma unroll
    for (int i = 0; i < C::kValuePacks * 16; ++i)
      result.sums[2 * t + i % 2][(i / 16 * 8 + g) * kPackSize + i % 16 / 2] = sums[i / 16][i / 4 % 4][i % 4];
  }
};

template <class C>
__device__ __forceinline__ void merge_warps(const PagedAttention& problem, const Job& job,
                                            const typename C::Shared::Slot* shared) {
  for (int head = static_cast<int>(threadIdx.x) / kWarpSize; head < job.heads; head += kWarps) {
    Statistics total = {kLowestScore, 0};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      total.largest = fmaxf(total.largest, shared[warp].result.statistics[head].largest);
    float decays[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      decays[warp] = expf(shared[warp].result.statistics[head].largest - total.largest);
      total.sum = fmaf(decays[warp], shared[warp].result.statistics[head].sum, total.sum);
    }
    const int64_t index = problem.partial_index(job.slot, job.first_head + head);
    if (job.slot >= 0 && threadIdx.x % kWarpSize == 0) problem.statistics[index] = total;
    const float denominator =
        job.slot >= 0 ? 1 : problem.finish(job.b, job.first_head + head, total, threadIdx.x % kWarpSize == 0);
#pragma unroll 1
    for (int p = static_cast<int>(threadIdx.x) % kWarpSize; p < problem.dvo; p += kWarpSize) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp)
        sum = fmaf(decays[warp], shared[warp].result.sums[head][p], sum);
      if (job.slot >= 0) {
        problem.partials[index * problem.dvo + p] = sum;
      } else {
        problem.store(job.b, job.first_head + head, p, sum / denominator);
      }
    }
  }
}

template <class C>
__device__ __forceinline__ void attend(const PagedAttention& problem, const Job& job, int stages) {
  auto* slots = shared_memory<typename C::Shared>()->slots;
  const unsigned warp_index = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const auto ring = [&](int stage) -> auto& { return slots[kWarps * stage + warp_index].stage; };
  unsigned first = job.first + warp_index * kStep;
  Loader<C> loader(problem, job, first);
  Warp<C> warp{problem};
  warp.load_queries(job);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) loader.request(ring(stage));
#pragma unroll 1
  for (int stage = 0; first < job.end; first += kRound, stage = stage + 1 < stages ? stage + 1 : 0) {
    sm80::wait_for_copies<kMostStages - 1>();
    if (stages < 3) sm80::wait_for_copies<1>();
    if (stages < 2) sm80::wait_for_copies<0>();
    __syncwarp();  // every lane's copies have arrived
    float x[4];
    warp.multiply_keys(x, ring(stage));
    warp.softmax(x, ring(stage));
    warp.add_values(x, ring(stage));
    __syncwarp();  // every lane has left the stage
    loader.request(ring(stage));
  }
  warp.hand_over(slots[warp_index].result);
  __syncthreads();
  merge_warps<C>(problem, job, slots);
}

/// A job is a tile of heads and a share of the tokens.
struct Jobs {
  unsigned count;
  int shares;  ///< 0 if every sequence is one, uncut
};

/// The whole warp calls it. Neighbouring blocks take the head tiles of one share, so that all but one find it
/// in L2.
__device__ __forceinline__ Progress advance(Progress at, const PagedAttention& problem, const Jobs& jobs) {
  const auto tiles = static_cast<unsigned>(ceil_div(problem.group, kHeadTile));
  const auto kv_heads = static_cast<unsigned>(problem.kv_heads);
  while (!at.share.next(problem, jobs.shares > 0 && at.job.first_head == 0 && threadIdx.x == 0, at.job)) {
    const unsigned index = at.next_index;
    if (index >= jobs.count) return {.is_done = true};
    at.next_index += gridDim.x;
    at.share = {problem, static_cast<int>(index / tiles / kv_heads), jobs.shares};
    const unsigned first_in_group = index % tiles * kHeadTile;
    at.job.kv_head = index / tiles % kv_heads;
    at.job.first_head = at.job.kv_head * static_cast<unsigned>(problem.group) + first_in_group;
    at.job.heads = static_cast<int>(std::min(problem.group - first_in_group, int64_t{kHeadTile}));
  }
  at.job.keys = problem.keys_of(at.job.b);
  return at;
}

template <class C>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(C::kRowBytes))
    attention_kernel(const __grid_constant__ PagedAttention problem, Jobs jobs, int stages) {
  let_next_kernel_start();
  Progress& progress = shared_memory<typename C::Shared>()->progress;
  if (threadIdx.x == 0) progress = {.next_index = blockIdx.x};
  for (;;) {
    __syncthreads();  // the job before has been merged
    if (threadIdx.x < kWarpSize) {
      const Progress next = advance(progress, problem, jobs);
      __syncwarp();
      if (threadIdx.x == 0) progress = next;
    }
    __syncthreads();
    if (progress.is_done) return;
    attend<C>(problem, progress.job, stages);
  }
}

int64_t count_head_tiles(const PagedCall& call) {
  return call.kv_heads() * ceil_div(call.heads() / call.kv_heads(), kHeadTile);
}

Jobs choose_jobs(const PagedCall& call, const Launch& launch) {
  const int64_t tiles = count_head_tiles(call);
  const int row_bytes = padded_head_dim(std::max(call.k.shape[3], call.v.shape[3])) * size_of(call.k.dtype);
  const int64_t resident = int64_t{usable_sms(launch)} * blocks_per_sm(row_bytes);
  // Cutting costs a second kernel, which short sequences do not repay. Every block would have to find the
  // sequence of each of a prefill's many rows.
  const bool cuts = call.most_keys() > (5 * call.rows() * tiles >= resident ? 1024 : 512) &&
                    (!call.is_varlen() || call.rows() <= resident);
  const int64_t shares = cuts ? std::max<int64_t>(resident / tiles, 1) : 0;
  return {static_cast<unsigned>(tiles * (cuts ? shares : call.rows())), static_cast<int>(shares)};
}

int64_t count_slots(const PagedCall& call, const Jobs& jobs) {
  return jobs.shares > 0 ? Share<kRound>::count_slots(call.rows(), jobs.shares) : 0;
}

template <class C>
void launch_as(const PagedAttention& problem, const Jobs& jobs, int shared_bytes, const Launch& launch) {
  constexpr int kRingBytes = kWarps * sizeof(typename C::Shared::Slot);
  constexpr int kOtherBytes = sizeof(typename C::Shared) - sizeof(C::Shared::slots);
  static_assert(kOtherBytes + kRingBytes <= sm80::kSharedMemoryBytes);
  const int stages = std::min((shared_bytes - kOtherBytes) / kRingBytes, kMostStages);
  launch_kernel(
      attention_kernel<C>,
      {blocks_for(jobs.count, launch), kThreads, static_cast<size_t>(kOtherBytes + stages * kRingBytes)},
      launch, problem, jobs, stages);
}

template <DType kDType>
void launch_by_size(const PagedAttention& problem, const Jobs& jobs, int shared_bytes, const Launch& launch) {
  dispatch_size<1, 2>(problem.k_pages.dtype, [&](auto bytes) {
    constexpr int kBytes = decltype(bytes)::value;
    const int head_dim = padded_head_dim(std::max(problem.head_dim, problem.dvo));
    if (head_dim == 64) return launch_as<Config<kDType, 64, kBytes>>(problem, jobs, shared_bytes, launch);
    if (head_dim == 128) return launch_as<Config<kDType, 128, kBytes>>(problem, jobs, shared_bytes, launch);
    launch_as<Config<kDType, 256, kBytes>>(problem, jobs, shared_bytes, launch);
  });
}

void run_within(int shared_bytes, const PagedCall& call, const Launch& launch) {
  const Jobs jobs = choose_jobs(call, launch);
  const PagedAttention problem = PagedAttention::of(call, count_slots(call, jobs), launch);
  (call.q.dtype == DType::f16 ? launch_by_size<DType::f16>
                              : launch_by_size<DType::bf16>)(problem, jobs, shared_bytes, launch);
  if (jobs.shares == 0) return;
  // A long sequence among short ones has more ranges than the mean.
  const int64_t mean_ranges = std::min(jobs.shares / problem.rows, call.most_keys() / (2 * kRound));
  merge_partials(problem, std::max<int64_t>(mean_ranges, 8), launch);
}

}  // namespace

const char* mma_attention_declines(const PagedCall& call) {
  if (call.q.dtype == DType::f32) return "the dtype is neither f16 nor bf16";
  if (size_of(call.k.dtype) != size_of(call.v.dtype)) return "only one of K and V is quantized";
  if (call.out.size() == 0 || call.rows() * call.heads() > INT32_MAX)
    return "the output is empty, or has 2^31 heads";
  if (std::max(call.k.shape[3], call.v.shape[3]) > 256) return "a head size is above 256";
  if (call.q.strides[2] != 1) return "the last stride of q is not 1";
  if (!lines_are_aligned(call.k, 3) || !lines_are_aligned(call.v, 3))
    return "the pages need a unit last stride, and a base and pitches in multiples of 16 bytes";
  return nullptr;
}

const char* hopper_attention_declines(const PagedCall& call) {
  return device_info().compute_capability != 90 ? "the GPU is not a Hopper" : mma_attention_declines(call);
}

size_t mma_attention_workspace(const PagedCall& call, const Launch& launch) {
  return PagedAttention::workspace_bytes(call, count_slots(call, choose_jobs(call, launch)));
}

void run_mma_attention(const PagedCall& call, const Launch& launch) {
  run_within(sm80::kSharedMemoryBytes, call, launch);
}

void run_hopper_attention(const PagedCall& call, const Launch& launch) {
  run_within(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), call, launch);
}

}  // namespace karat::kernels::decode
