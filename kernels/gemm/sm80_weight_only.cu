// weight_only_gemm for few rows, bound by the bytes of the codes.
//
// A block has 16 rows of d and some strips of 32 columns. A team is a warp for each strip, so its warps read
// `a` once between them. The teams take chunks of 128 terms in turn, each through its own ring of stages,
// which four further warps fill. On a Hopper two blocks may share a tile, which can then be wider. At the end
// all teams' sums are added in a fixed order.
//
// The weights are mma.sync's A. Lane 4g + t reads words of columns 4g to 4g + 3, and row g of `a` for the
// same eight terms; the order of terms within a multiply does not matter as long as both agree. A code
// becomes a 16-bit number exactly, so the sum of a run of terms is scaled in f32.
//
// It reads k8 in place. Other packings, and tensors that are not aligned, are repacked first.
#include <optional>

#include "common/convert.cuh"
#include "common/held.cuh"
#include "common/overlap.cuh"
#include "common/small_divisor.cuh"
#include "gemm/weight_only.h"
#include "gemm/workspace.h"
#include "sm80/tile.cuh"
#include "sm80/warp_mma.cuh"
#include "sm90/tma.cuh"

namespace karat::kernels {
namespace {

constexpr int kTileRows = 16, kWarpCols = 32;
constexpr int kStepTerms = 32, kChunkSteps = 4, kChunkTerms = kStepTerms * kChunkSteps;
constexpr int kMostWarps = 16, kLoadingWarps = 4, kMostStrips = 8, kMostStages = 3;
/// Each further tile of rows reads the codes again, from L2.
constexpr int kMostRows = 128;

/// A stage has a box of codes for each strip, two boxes of `a`, and each strip's runs. Boxes are swizzled.
constexpr int kBoxAlignment = 1024;
constexpr int kCodeBoxBytes = kChunkTerms / kCodesPerWord * sm90::kSwizzleBytes;

/// A run of terms is a chunk or a step, and lies in one group.
struct alignas(128) Run {
  uint2 scales[kWarpCols / 4];
  uint32_t zeros[kWarpCols / 4];
};

struct WarpSums {
  float4 rows[kTileRows][kWarpCols / 4 + 1];  // the padding spreads the rows over the banks
};

/// How the work is cut, and a block's shared memory: the teams' rings, which later hold the warps' sums; what
/// the cluster sends; and the barriers of that and of each stage.
struct Plan {
  int strips, teams;  ///< in a block
  int blocks;         ///< in a cluster
  int halves;         ///< of 8 rows, in a tile
  int stages, stage_bytes;
  int runs_offset;                ///< in a stage
  int inbox_offset, inbox_fours;  ///< from each block
  int barrier_offset;

  [[nodiscard]] int shared_bytes() const {
    return barrier_offset + (1 + 2 * kMostWarps * kMostStages) * int{sizeof(sm90::Barrier)};
  }
};

struct Problem {
  CUtensorMap code_map, a_map;
  bool has_maps;
  bool stores_fours;  ///< whether d is 16-bit, in whole and aligned fours
  Plan plan;
  SmallDivisor runs_per_group, row_tiles, strips;
  unsigned tiles;
  int64_t code_pitch, scale_pitch, zero_pitch;  ///< in bytes
  Matrix a, d;
  Weights w;
};

/// A block's place in d and among the terms. Its teams take neighbouring chunks in each round.
struct Tile {
  int first_row, rows, first_col;
  int first_term, round_terms;

  __device__ Tile(const Problem& p, unsigned index, int rank) {
    const auto [across, down] = p.row_tiles.into(index);
    first_row = static_cast<int>(down * kTileRows);
    rows = min(static_cast<int>(p.a.rows) - first_row, kTileRows);
    first_col = static_cast<int>(across) * p.plan.strips * kWarpCols;
    first_term = rank * kChunkTerms;
    round_terms = p.plan.teams * p.plan.blocks * kChunkTerms;
  }
};

/// What follows from it stays where it is, since registers are too few to hold it from one tile to the next.
__device__ int lane() { return static_cast<int>(held(threadIdx.x) % kWarpSize); }

template <class T>
__device__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory<char>() + offset);
}

__device__ int a_boxes(const Plan& plan) { return plan.strips * kCodeBoxBytes; }

/// `full` waits for each lane of a loading warp, and for its boxes; `empty` for each warp of the team.
struct StageBarriers {
  sm90::Barrier full, empty;
};

/// Stage s of team t is number s * teams + t.
__device__ StageBarriers& barriers_of(const Plan& plan, int stage) {
  return shared_at<StageBarriers>(plan.barrier_offset + int{sizeof(sm90::Barrier)})[stage];
}

__device__ __forceinline__ void wait(sm90::Barrier& barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  barrier.wait(parity);
#else
  while (!barrier.test(parity)) continue;
#endif
}

/// A place in the rings, which all teams go through alike.
struct Lap {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(const Plan& plan) {
    const bool wraps = stage + 1 == plan.stages;
    stage = wraps ? 0 : stage + 1;
    parity ^= wraps ? 1 : 0;
  }
};

/// A loading warp. Boxes come by TMA where they can, and else by cp.async, as the runs always do. Zeros stand
/// for all beyond n and k, and for absent zero points.
template <int kRuns>
class Loader {
 public:
  __device__ Loader(const Problem& p, const Tile& tile) : p_(p), plan_(p.plan), tile_(tile) {
    // Each lane copies one word of a Run.
    const bool is_scale = lane() < 16;
    const int shift = is_scale ? 1 : p.w.zero.dtype == DType::i32 ? 3 : 2;  // from words to columns
    const int across = lane() % 16 << shift, col = tile.first_col + across;
    const bool has_word = (is_scale || p.w.zero.data != nullptr) && across < kWarpCols;
    word_cols_ = has_word ? static_cast<int>(p.w.n) - col : 0;
    word_pitch_ = is_scale ? p.scale_pitch : p.zero_pitch;
    strip_bytes_ = 4 * kWarpCols >> shift;
    word_ = static_cast<const char*>(is_scale ? p.w.scale.data : p.w.zero.data) + int64_t{4} * (col >> shift);
  }

  __device__ __forceinline__ void request(int stage, int term) const {
    const int start = stage * plan_.stage_bytes;
    sm90::Barrier& full = barriers_of(plan_, stage).full;
#if __CUDA_ARCH__ >= 900
    if (p_.has_maps) {
      load_boxes(start, term, full);
    } else
#endif
    {
      copy_boxes(start, term);
    }
    copy_runs(start, term);
    full.arrive_after_copies();
  }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ void load_boxes(int start, int term, sm90::Barrier& full) const {
    if (!sm90::is_elected()) return;
    full.arrive_expecting(plan_.runs_offset);
    sm90::load_box(shared_at<char>(start), p_.code_map, {tile_.first_col / kWarpCols, term >> 3, 0}, full);
    sm90::load_box(shared_at<char>(start + a_boxes(plan_)), p_.a_map, {term >> 6, tile_.first_row, 0}, full);
  }
#endif

  __device__ __forceinline__ void copy_boxes(int start, int first_term) const {
    const int own = lane(), byte = own % 8 * 16, k = static_cast<int>(p_.w.k);
    const int col = tile_.first_col + own % 8 * 4, term = first_term + own / 8 * kCodesPerWord;
    const char* codes =
        static_cast<const char*>(p_.w.code.data) + (term >> 3) * p_.code_pitch + int64_t{4} * col;
#pragma unroll 1
    for (int strip = 0; strip < plan_.strips; ++strip, codes += sm90::kSwizzleBytes) {
      const int terms = col + strip * kWarpCols < static_cast<int>(p_.w.n) ? k - term : 0;
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        sm80::copy_whole_chunk(
            shared_at<char>(start + strip * kCodeBoxBytes + sm90::swizzled_offset(4 * step + own / 8, byte)),
            codes + 4 * step * p_.code_pitch, step * kStepTerms < terms);
      }
    }
    const int box = start + a_boxes(plan_) + own % 16 / 8 * plan_.halves * kBoxAlignment;
    const int a_term = first_term + own % 16 * kCodesPerWord, rows = a_term < k ? tile_.rows - own / 16 : 0;
    const char* terms = p_.a.row(tile_.first_row + own / 16).start + int64_t{2} * a_term;
#pragma unroll 1
    for (int half = 0; half < plan_.halves; ++half) {
#pragma unroll
      for (int row = 0; row < 8; row += 2, terms += 2 * p_.a.row_bytes) {
        sm80::copy_whole_chunk(
            shared_at<char>(box + half * kBoxAlignment + sm90::swizzled_offset(row + own / 16, byte)), terms,
            8 * half + row < rows);
      }
    }
  }

  __device__ __forceinline__ void copy_runs(int start, int first_term) const {
    constexpr int kRunTerms = kChunkTerms / kRuns;
    const char* sources[kRuns];
    int cols[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const unsigned term = first_term + run * kRunTerms;
      sources[run] = word_ + p_.runs_per_group.into(term / kRunTerms).quotient * word_pitch_;
      cols[run] = term < static_cast<unsigned>(p_.w.k) ? word_cols_ : 0;
    }
    Run* target = shared_at<Run>(start + word_at_);
#pragma unroll 1
    for (int strip = 0; strip < plan_.strips; ++strip, target += kRuns) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        sm80::copy_float(*reinterpret_cast<float*>(target + run), sources[run],
                         strip * kWarpCols < cols[run]);
        sources[run] += strip_bytes_;
      }
    }
  }

  const Problem& p_;
  const Plan& plan_;
  const Tile& tile_;
  const char* word_;
  int64_t word_pitch_;
  int word_cols_;  ///< from this lane's word to n, if it has one
  int strip_bytes_;
  int word_at_ = plan_.runs_offset + lane() * int{sizeof(float)};
};

/// Turns one column's codes into 16-bit numbers. As the last bits of kOrigin, a code adds itself to that.
template <DType kDType>
class Codes {
  using Pair = std::conditional_t<kDType == DType::f16, __half2, __nv_bfloat162>;
  static constexpr uint32_t kOrigin = kDType == DType::f16 ? 0x64006400 : 0x43004300;
  /// An f16 also has room for a code four bits higher up, which saves a shift.
  static constexpr uint32_t kHighOrigin = 0x54005400;

 public:
  /// `zeros` has one to a byte.
  __device__ Codes(uint32_t zeros, int col) {
    zero_ = __byte_perm(zeros, kOrigin, 0x5050 + col * 0x0101);
    high_zero_ = zero_ * 16 + (kHighOrigin - kOrigin * 16);
  }

  /// Nibbles i and i + 4, less the zero.
  [[nodiscard]] __device__ __forceinline__ uint32_t pair(uint32_t word, int i) const {
    if (kDType == DType::f16 && i % 2 == 1)
      return less(word >> 4 * (i - 1), 0x00F000F0, kHighOrigin, high_zero_);
    return less(word >> 4 * i, 0x000F000F, kOrigin, zero_);
  }

 private:
  __device__ __forceinline__ static uint32_t less(uint32_t word, uint32_t mask, uint32_t origin,
                                                  uint32_t zero) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(word), "r"(mask), "r"(origin));
    const Pair difference = __hsub2(reinterpret_cast<const Pair&>(bits), reinterpret_cast<const Pair&>(zero));
    return reinterpret_cast<const uint32_t&>(difference);
  }

  uint32_t zero_, high_zero_;
};

/// One lane's sums.
template <DType kDType, int kRuns>
class Multiplier {
 public:
  __device__ Multiplier(const Problem& p, int strip) : p_(p) {
    const int g = spread(lane() / 4), t = lane() % 4;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      codes_at_[odd] = held(strip * kCodeBoxBytes + sm90::swizzled_offset(4 * odd + t, 16 * g));
      terms_at_[odd] = held(a_boxes(p.plan) + sm90::swizzled_offset(g, 16 * (4 * odd + t)));
    }
    const int runs = p.plan.runs_offset + strip * kRuns * int{sizeof(Run)};
    const bool has_packed_zeros = p.w.zero.dtype == DType::i32;
    scales_at_ = held(runs + g * int{sizeof(uint2)});
    zeros_at_ =
        held(runs + int{sizeof(Run::scales)} + (has_packed_zeros ? g / 2 : g) * int{sizeof(uint32_t)});
    zeros_order_ = held(!has_packed_zeros ? 0x3210 : g % 2 == 0 ? 0x5140 : 0x7362);
    zeros_mask_ = held(has_packed_zeros ? 0x0F0F0F0F : ~0U);
    zeros_offset_ = held((p.w.zero.data != nullptr ? p.w.zero_offset : 8) * 0x01010101);
  }

  template <int kHalves>
  __device__ __forceinline__ void add(int stage) {
#pragma unroll(kHalves > 1 ? 2 : kRuns)  // for lack of registers
    for (int run = 0; run < kRuns; ++run) {
      const int run_at = stage + run * int{sizeof(Run)};
      const uint32_t zeros = zeros_of(shared_at<uint32_t>(run_at + zeros_at_));
      const Codes<kDType> cols[4] = {{zeros, 0}, {zeros, 1}, {zeros, 2}, {zeros, 3}};
      float partial[kHalves][8] = {};
#pragma unroll
      for (int step = run * kRunSteps; step < (run + 1) * kRunSteps; ++step) {
        uint4 a[kHalves];
#pragma unroll
        for (int half = 0; half < kHalves; ++half)
          a[half] =
              *shared_at<uint4>(stage + terms_at_[step % 2] + (step / 2 * kHalves + half) * kBoxAlignment);
        add_step(partial, *shared_at<uint4>(stage + codes_at_[step % 2] + step / 2 * kBoxAlignment), a, cols);
      }
      // Only q4_0 has f16 scales beside bf16.
      const DType scale_dtype = kDType == DType::f16 || kRuns == 1 ? kDType : p_.w.scale.dtype;
      const uint2 four = *shared_at<uint2>(run_at + scales_at_);
      const float2 low = widen_pair(four.x, scale_dtype), high = widen_pair(four.y, scale_dtype);
      const float scales[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i)
        sums_[i / 8][i % 8] = fmaf(scales[i % 8 / 2], partial[i / 8][i % 8], sums_[i / 8][i % 8]);
    }
  }

  __device__ __forceinline__ void write(WarpSums& sums) const {
    const int own = lane();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& half = sums_[i / 2];
      sums.rows[i / 2 * 8 + spread(own % 4 * 2 + i % 2)][spread(own / 4)] = {
          half[i % 2], half[2 + i % 2], half[4 + i % 2], half[6 + i % 2]};
    }
  }

 private:
  static constexpr int kRunSteps = kChunkSteps / kRuns;

  /// Lanes that read together take rows and columns four apart, which the swizzle puts in other banks.
  __device__ static int spread(int g) { return g % 2 * 4 + g / 2; }

  /// One to a byte.
  [[nodiscard]] __device__ __forceinline__ uint32_t zeros_of(const uint32_t* word) const {
    return (__byte_perm(*word, *word >> 4, zeros_order_) & zeros_mask_) + zeros_offset_;
  }

  /// Multiply `part` has the terms 2 * part + (0, 4, 1, 5) of each lane's eight.
  template <int kHalves>
  __device__ __forceinline__ static void add_step(float (&partial)[kHalves][8], const uint4 codes,
                                                  const uint4 (&a)[kHalves], const Codes<kDType> (&cols)[4]) {
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
      for (int col = 0; col < 4; col += 2) {
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[i] = cols[col + i % 2].pair(words[col + i % 2], 2 * part + i / 2);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const uint32_t low = part == 0 ? a[half].x : a[half].y, high = part == 0 ? a[half].z : a[half].w;
          sm80::mma<kDType>(partial[half] + 2 * col, weights,
                            {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)});
        }
      }
    }
  }

  const Problem& p_;
  int codes_at_[2], terms_at_[2];  ///< in even and odd steps
  int scales_at_, zeros_at_;
  uint32_t zeros_order_, zeros_mask_, zeros_offset_;
  float sums_[2][8] = {};  ///< [8 rows][2 * column + row % 2]
};

/// Team t has chunk t * blocks + rank of each round.
__device__ int first_term_of(const Plan& plan, const Tile& tile, int team) {
  return tile.first_term + team * plan.blocks * kChunkTerms;
}

/// Loading warp `warp` serves every fourth team. A team without a chunk in the last round gets an empty
/// stage, which keeps all rings in step.
template <int kRuns>
__device__ __forceinline__ void load_tile(const Problem& p, const Tile& tile, int warp, Lap& lap) {
  const Plan& plan = p.plan;
  const Loader<kRuns> loader(p, tile);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int round = 0; round < static_cast<int>(p.w.k); round += tile.round_terms, lap.advance(plan)) {
#pragma unroll 1
    for (int team = warp; team < plan.teams; team += kLoadingWarps) {
      const int stage = lap.stage * plan.teams + team, term = round + first_term_of(plan, tile, team);
      StageBarriers& barriers = barriers_of(plan, stage);
      wait(barriers.empty, lap.parity ^ 1);
      __syncwarp();
      if (term < static_cast<int>(p.w.k)) {
        loader.request(stage, term);
      } else {
        barriers.full.arrive();
        if (p.has_maps && lane() == 0) barriers.full.arrive();
      }
    }
  }
  sm80::commit_copies();
  sm80::wait_for_copies<0>();
}

template <int kHalves, class Multiplier>
__device__ __forceinline__ void multiply_tile(const Problem& p, const Tile& tile, int team, Lap& lap,
                                              Multiplier& multiplier) {
  const Plan& plan = p.plan;
  const int first_term = first_term_of(plan, tile, team);
  const bool is_first_lane = lane() == 0;
#pragma unroll 1
  for (int left = static_cast<int>(p.w.k); left > 0; left -= tile.round_terms, lap.advance(plan)) {
    const int stage = lap.stage * plan.teams + team;
    StageBarriers& barriers = barriers_of(plan, stage);
    wait(barriers.full, lap.parity);
    if (first_term < left) multiplier.template add<kHalves>(stage * plan.stage_bytes);
    __syncwarp();
    if (is_first_lane) barriers.empty.arrive();
  }
}

/// A multiplying warp's part in the end of a tile.
struct Place {
  int strip, team;
  int first_row, rows, first_col;
};

__device__ __forceinline__ float4 add_up(const float4* first, int count, int stride) {
  float4 sums = {};
#pragma unroll 4
  for (int i = 0; i < count; ++i, first += stride) {
    const float4 part = *first;
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  return sums;
}

// At the end a lane has four columns of its strip, in each row that this calls `body` with.
template <class Body>
__device__ __forceinline__ void for_own_rows(const Plan& plan, const Place& place, const Body& body) {
#pragma unroll 1
  for (int row = 4 * place.team + lane() / 8; row < place.rows; row += 4 * plan.teams) body(row);
}

__device__ __forceinline__ float4 add_teams(const Plan& plan, int strip, int row) {
  return add_up(&shared_memory<WarpSums>()[strip].rows[row][lane() % 8], plan.teams,
                plan.strips * int{sizeof(WarpSums) / sizeof(float4)});
}

__device__ __forceinline__ void store(const Problem& p, const Place& place, int row, float4 sums) {
  const int first = place.first_col + lane() % 8 * 4;
  char* target = p.d.row(place.first_row + row).start;
  if (p.stores_fours && first < p.d.cols) {
    reinterpret_cast<uint2*>(target)[first / 4] = {narrow_pair(sums.x, sums.y, p.d.dtype),
                                                   narrow_pair(sums.z, sums.w, p.d.dtype)};
    return;
  }
#pragma unroll 1
  for (int col = first; col < first + 4 && col < p.d.cols; ++col) {
    store_float(target, col * p.d.step, p.d.dtype, sums.x);
    sums = {sums.y, sums.z, sums.w, 0};
  }
}

#if __CUDA_ARCH__ >= 900

/// The blocks of a cluster finish the strips' rows in turn, for which all send their sums. A block's wait
/// keeps it alive until they have.
class ClusterSum {
 public:
  __device__ ClusterSum(const Plan& plan, int rank)
      : plan_(plan), rank_(rank), landed_(*shared_at<sm90::Barrier>(plan.barrier_offset)) {
    if (plan.blocks == 1) return;
    if (threadIdx.x == 0) landed_.init(1);
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ __forceinline__ void finish(const Problem& p, const Place& place) {
    const int shift = __ffs(plan_.blocks) - 1;
    const auto line = [&](int row) { return place.strip * place.rows + row; };
    const auto owner = [&](int row) { return line(row) & (plan_.blocks - 1); };
    const auto inbox = [&](int row) {
      return shared_at<float4>(plan_.inbox_offset) + (line(row) >> shift) * 8 + lane() % 8;
    };
    asm volatile("barrier.cluster.wait;" ::: "memory");
    const int own_lines = (plan_.strips * place.rows + plan_.blocks - 1 - rank_) >> shift;
    if ((place.strip | place.team | lane()) == 0)
      landed_.arrive_expecting(plan_.blocks * own_lines * 8 * sizeof(float4));
    for_own_rows(p.plan, place, [&](int row) {
      sm90::send_to_block(owner(row), inbox(row)[rank_ * plan_.inbox_fours],
                          add_teams(plan_, place.strip, row), landed_);
    });
    for_own_rows(p.plan, place, [&](int row) {
      if (owner(row) != rank_) return;
      landed_.wait(0);
      store(p, place, row, add_up(inbox(row), plan_.blocks, plan_.inbox_fours));
    });
  }

 private:
  const Plan& plan_;
  int rank_;
  sm90::Barrier& landed_;
};

#endif

/// The loading warps come first. A cluster has only one tile.
template <DType kDType, int kRuns>
__global__ void __launch_bounds__((kLoadingWarps + kMostWarps) * kWarpSize, 1)
    streaming_product_kernel(const __grid_constant__ Problem p) {
  const Plan& plan = p.plan;
  let_next_kernel_start();
  const int warp = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / kWarpSize), 0);
  const int shift = __ffs(plan.blocks) - 1;
  const auto rank = static_cast<int>(blockIdx.x) & (plan.blocks - 1);
  if (warp < plan.teams && lane() == 0) {
#pragma unroll 1
    for (int stage = warp; stage < plan.stages * plan.teams; stage += plan.teams) {
      barriers_of(plan, stage).full.init(kWarpSize + (p.has_maps ? 1 : 0));
      barriers_of(plan, stage).empty.init(plan.strips);
    }
  }
#if __CUDA_ARCH__ >= 900
  if (p.has_maps && warp == plan.teams && sm90::is_elected()) {
    sm90::prefetch_tensor_map(p.code_map);
    sm90::prefetch_tensor_map(p.a_map);
  }
  ClusterSum cluster(plan, rank);
#endif
  Lap lap;
#pragma unroll 1
  for (unsigned index = blockIdx.x >> shift; index < p.tiles; index += gridDim.x >> shift) {
    __syncthreads();  // the barriers are ready, and the sums of the tile before have been read
    const Tile tile(p, index, rank);
    if (warp < kLoadingWarps) {
      load_tile<kRuns>(p, tile, warp, lap);
      continue;
    }
    const auto [team, strip] = p.strips.into(held(warp) - kLoadingWarps);
    const Place place = {static_cast<int>(strip), static_cast<int>(team), tile.first_row, tile.rows,
                         tile.first_col + static_cast<int>(strip) * kWarpCols};
    Multiplier<kDType, kRuns> multiplier(p, place.strip);
    plan.halves > 1 ? multiply_tile<2>(p, tile, place.team, lap, multiplier)
                    : multiply_tile<1>(p, tile, place.team, lap, multiplier);
    const int threads = plan.strips * plan.teams * kWarpSize;
    sm90::sync_named(1, threads);  // every team has left its ring
    multiplier.write(shared_memory<WarpSums>()[warp - kLoadingWarps]);
    sm90::sync_named(1, threads);
#if __CUDA_ARCH__ >= 900
    if (plan.blocks > 1) return cluster.finish(p, place);
#endif
    for_own_rows(plan, place, [&](int row) { store(p, place, row, add_teams(plan, place.strip, row)); });
#if __CUDA_ARCH__ >= 900
    if (index + (gridDim.x >> shift) < p.tiles) sm90::fence_for_async_reads();
#endif
  }
}

int64_t pitch_of(const Stack& stack) { return stack.rows > 1 ? stack.row_stride * size_of(stack.dtype) : 0; }

/// Whether each four columns are contiguous and aligned.
bool has_quads(const Stack& stack) {
  return stack.col_stride == 1 &&
         (reinterpret_cast<uintptr_t>(stack.data) | pitch_of(stack)) % (int64_t{4} * size_of(stack.dtype)) ==
             0;
}

bool is_readable(const Weights& w) {
  const bool has_zeros =
      w.zero.data == nullptr || (w.zero.dtype == DType::u8 ? has_quads(w.zero) : w.zero.col_stride == 1);
  return w.packing == WeightPacking::k8 && w.n % 4 == 0 && has_quads(w.code) && has_quads(w.scale) &&
         has_zeros;
}

/// The weights as the kernel reads them: in place, or in the workspace.
Weights placed(const Weights& w, Workspace& workspace) {
  if (is_readable(w)) return w;
  const int64_t pitch = ceil_div(w.n, kWarpCols) * kWarpCols;
  const auto take = [&](DType dtype, int64_t rows) {
    return Stack{workspace.take<char>(rows * pitch * size_of(dtype)), dtype, rows, w.n, 0, pitch, 1};
  };
  return {.code = take(DType::i32, w.words_down()),
          .scale = take(w.packing == WeightPacking::q4_0 ? DType::f16 : w.scale.dtype, w.groups()),
          .zero = w.zero.data != nullptr ? take(DType::u8, w.groups()) : Stack{},
          .packing = WeightPacking::k8,
          .n = w.n,
          .k = w.k,
          .group = w.group};
}

const char* declines(const WeightOnlyGemmArgs& args) {
  const Weights w = Weights::of(args);
  if (args.d.size() == 0 || w.k == 0) return "the product is empty";
  if (args.a.shape[0] > kMostRows) return "a has more than 128 rows";
  if (args.group_index.present()) return "a group_index leaves no runs of terms that share a scale";
  if (w.group < w.k && w.group % kStepTerms != 0) return "group is no multiple of 32";
  if (w.k % kCodesPerWord != 0 || !lines_are_aligned(args.a, 1))
    return "the rows of a are not whole, aligned packs";
  return std::max(w.n, w.k) > 1 << 30 ? "n or k is beyond 2^30" : nullptr;
}

size_t repacked_bytes(const WeightOnlyGemmArgs& args, const Launch& /*launch*/) {
  Workspace workspace(nullptr);
  placed(Weights::of(args), workspace);
  return workspace.used();
}

/// What the choice of a plan depends on.
struct Sizes {
  int rows;  ///< in a tile
  int64_t row_tiles, strips, chunks;
  int runs;  ///< in a chunk
  int sms, shared_bytes;
  bool has_maps;

  [[nodiscard]] int64_t tiles(const Plan& plan) const { return row_tiles * ceil_div(strips, plan.strips); }

  [[nodiscard]] int64_t rounds(const Plan& plan) const { return ceil_div(chunks, plan.teams * plan.blocks); }

  /// With as many stages as fit and can be used.
  [[nodiscard]] Plan plan(int block_strips, int teams, int blocks) const {
    const int halves = ceil_div(rows, 8);
    const int runs_offset = block_strips * kCodeBoxBytes + 2 * halves * kBoxAlignment;
    const int runs_bytes = block_strips * runs * int{sizeof(Run)};
    Plan plan = {.strips = block_strips,
                 .teams = teams,
                 .blocks = blocks,
                 .halves = halves,
                 .stage_bytes = runs_offset + ceil_div(runs_bytes, kBoxAlignment) * kBoxAlignment,
                 .runs_offset = runs_offset,
                 .inbox_fours = blocks > 1 ? ceil_div(block_strips * rows, blocks) * 8 : 0};
    const int inbox_bytes = blocks * plan.inbox_fours * int{sizeof(float4)};
    const int fitting = (shared_bytes - plan.shared_bytes() - inbox_bytes) / (teams * plan.stage_bytes);
    plan.stages = static_cast<int>(std::min<int64_t>({fitting, kMostStages, rounds(plan)}));
    plan.inbox_offset =
        plan.teams * std::max(plan.stages * plan.stage_bytes, block_strips * int{sizeof(WarpSums)});
    plan.barrier_offset = plan.inbox_offset + inbox_bytes;
    return plan;
  }

  /// In cycles of a Hopper. A round waits for the arithmetic, for the loading warps, or for L2.
  [[nodiscard]] int64_t time(const Plan& plan) const {
    const int request = has_maps ? 500 : 500 + 240 * plan.strips + 150 * plan.halves;
    const int round =
        std::max({250 + 340 * ceil_div(plan.strips * plan.teams, 4),
                  request * ceil_div(plan.teams, kLoadingWarps), plan.teams * plan.stage_bytes / 48});
    return ceil_div(tiles(plan) * plan.blocks, sms) * (2500 + rounds(plan) * round) +
           (plan.blocks > 1 ? 1500 : 0);
  }
};

/// Clusters of more than two blocks leave multiprocessors idle.
Plan choose_plan(const Sizes& sizes, bool has_clusters) {
  Plan best = sizes.plan(1, 1, 1);
  for (int blocks = 1; blocks <= (has_clusters ? 2 : 1); ++blocks) {
    for (int strips = 1; strips <= std::min<int64_t>(kMostStrips, sizes.strips); ++strips) {
      for (int teams = 1; teams * strips <= kMostWarps; ++teams) {
        const Plan plan = sizes.plan(strips, teams, blocks);
        if (plan.stages < std::min<int64_t>(sizes.rounds(plan), 2)) break;
        if (blocks > 1 && sizes.tiles(plan) * blocks > sizes.sms) break;
        if (sizes.time(plan) < sizes.time(best)) best = plan;
      }
    }
  }
  return best;
}

/// A matrix as [boxes across, rows, a box's row], if TMA can address it so.
std::optional<TensorView> in_boxes(const void* data, DType dtype, int64_t rows, int64_t cols,
                                   int64_t stride) {
  const int width = sm90::kSwizzleBytes / size_of(dtype);
  TensorView view = TensorView::dense(data, dtype, {cols / width, rows, width});
  view.strides = {width, rows > 1 ? stride : cols, 1};
  return cols % width == 0 && sm90::tma_can_address(view) ? std::optional(view) : std::nullopt;
}

void run_streaming(const WeightOnlyGemmArgs& args, const Launch& launch) {
  const Weights given = Weights::of(args);
  Workspace workspace(launch.workspace);
  const Weights w = placed(given, workspace);
  if (workspace.used() > 0 && args.steps != Steps::multiply) repack_weights(given, w, launch);
  if (args.steps == Steps::prepare) return;

  const bool has_long_runs = (w.group >= w.k || w.group % kChunkTerms == 0) && w.scale.dtype == args.a.dtype;
  const bool is_f16 = args.a.dtype == DType::f16;
  const auto kernel =
      has_long_runs
          ? (is_f16 ? streaming_product_kernel<DType::f16, 1> : streaming_product_kernel<DType::bf16, 1>)
      : is_f16 ? streaming_product_kernel<DType::f16, kChunkSteps>
               : streaming_product_kernel<DType::bf16, kChunkSteps>;
  cudaFuncAttributes compiled;
  check_cuda(cudaFuncGetAttributes(&compiled, kernel), "querying a kernel");
  const bool is_hopper = compiled.ptxVersion >= 90 && device_info().compute_capability == 90;
  const auto codes = in_boxes(w.code.data, DType::i32, w.words_down(), w.n, w.code.row_stride);
  const auto a = in_boxes(args.a.data, args.a.dtype, args.a.shape[0], w.k, args.a.strides[0]);
  const bool has_maps = is_hopper && codes.has_value() && a.has_value();
  const Sizes sizes = {.rows = static_cast<int>(std::min<int64_t>(args.a.shape[0], kTileRows)),
                       .row_tiles = ceil_div(args.a.shape[0], kTileRows),
                       .strips = ceil_div(w.n, kWarpCols),
                       .chunks = ceil_div(w.k, kChunkTerms),
                       .runs = has_long_runs ? 1 : kChunkSteps,
                       .sms = usable_sms(launch),
                       .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                       .has_maps = has_maps};
  const Plan plan = choose_plan(sizes, is_hopper);
  const Problem problem = {
      .code_map = has_maps
                      ? sm90::make_tensor_map(*codes, {plan.strips, kChunkTerms / kCodesPerWord, kWarpCols})
                      : CUtensorMap{},
      .a_map = has_maps ? sm90::make_tensor_map(*a, {2, 8 * plan.halves, kChunkTerms / 2}) : CUtensorMap{},
      .has_maps = has_maps,
      .stores_fours = size_of(args.d.dtype) == 2 && w.n % 4 == 0 && lines_are_aligned(args.d, 1),
      .plan = plan,
      .runs_per_group = SmallDivisor(ceil_div(w.group, kChunkTerms / sizes.runs)),
      .row_tiles = SmallDivisor(sizes.row_tiles),
      .strips = SmallDivisor(plan.strips),
      .tiles = static_cast<unsigned>(sizes.tiles(plan)),
      .code_pitch = pitch_of(w.code),
      .scale_pitch = pitch_of(w.scale),
      .zero_pitch = pitch_of(w.zero),
      .a = Matrix::of(args.a),
      .d = Matrix::of(args.d),
      .w = w};
  launch_overlapped(kernel,
                    {blocks_for(int64_t{problem.tiles} * plan.blocks, launch),
                     static_cast<unsigned>((kLoadingWarps + plan.strips * plan.teams) * kWarpSize),
                     static_cast<size_t>(plan.shared_bytes())},
                    launch, problem, plan.blocks > 1 ? plan.blocks : 0);
}

}  // namespace

Kernel<WeightOnlyGemmArgs> streaming_kernel() {
  return {.name = "mma_streaming",
          .run = run_streaming,
          .declines = declines,
          .workspace_bytes = repacked_bytes,
          .where = "m<=128 k%8=0 strides=any align=1 a.strides=padded a.align=16"};
}

}  // namespace karat::kernels
