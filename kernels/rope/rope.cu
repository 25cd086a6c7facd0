// rope. In `packs`, a team takes a token: it starts to load its heads, finds each pair's cosine and sine
// once, and shares them. A thread has 16 channels of a head, which are eight pairs or lie past rotary_dim,
// and with a norm the lanes of a head add up their squares. In `portable`, a team takes a head, pair by pair.
#include "common/divisor.cuh"
#include "common/overlap.cuh"
#include "common/team.cuh"
#include "common/whole_packs.cuh"
#include "rope/turns.cuh"

namespace karat::kernels {
namespace {

constexpr int kChannels = 2 * kPackSize;
constexpr int kLargestTokenTeam = 128;
constexpr int kThreadsAt96Registers = 320;

/// A thread has 128 bytes in flight.
template <int kBytes>
constexpr int kHeadsPerThread = 8 / kBytes;

/// q or k.
struct Side {
  Strided<3> x, y;
  Strided<1> gamma;
};

struct Rotation {
  int64_t tokens, q_heads, heads;  ///< k's heads are counted after q's
  int64_t d, rotary_dim;
  bool is_interleaved, has_norm;
  float epsilon;
  Side q, k;
  Turns turns;

  explicit Rotation(const RopeArgs& args)
      : tokens(args.q.shape[0]),
        q_heads(args.q.shape[1]),
        heads(q_heads + (args.k.present() ? args.k.shape[1] : 0)),
        d(args.q.shape[2]),
        rotary_dim(args.rotary_dim),
        is_interleaved(args.style == RopeStyle::interleaved),
        has_norm(args.q_gamma.present()),
        epsilon(args.epsilon),
        q{args.q, args.q_out, args.q_gamma},
        k{args.k, args.k_out, args.k_gamma},
        turns(args) {}

  [[nodiscard]] __device__ const Side& side_of(int64_t head) const { return head < q_heads ? q : k; }
  [[nodiscard]] __device__ int64_t within_side(int64_t head) const {
    return head < q_heads ? head : head - q_heads;
  }
  [[nodiscard]] __device__ float rsigma(float squares) const {
    return reciprocal_flushing(sqrtf(squares * reciprocal_flushing(static_cast<float>(d)) + epsilon));
  }
};

struct Packs {
  int rotating_lanes, log2_lanes;  ///< the threads of one head
  Divisor parts;                   ///< the teams of one token
  int64_t tiles;
  int heads_per_thread;
  int64_t q_groups;  ///< of so many heads; those of k follow
  Rotation rotation;
};

/// Where a thread's two packs start in a head, and the channel at which each is cut off. Neighbouring lanes
/// have neighbouring packs.
struct Place {
  int first[2], end[2];
  bool rotates;

  __device__ Place(const Packs& p, int lane) : rotates(lane < p.rotating_lanes) {
    const auto rotary_dim = static_cast<int>(p.rotation.rotary_dim), d = static_cast<int>(p.rotation.d);
    const bool has_halves = rotates && !p.rotation.is_interleaved;
    const int lanes = rotates ? p.rotating_lanes : ceil_div(d - rotary_dim, kChannels);
    const int rank = rotates ? lane : lane - p.rotating_lanes;
    first[0] = rank >= lanes ? d : (rotates ? 0 : rotary_dim) + rank * kPackSize;
    first[1] = first[0] + (has_halves ? rotary_dim / 2 : lanes * kPackSize);
    end[1] = rotates ? rotary_dim : d;
    end[0] = has_halves ? rotary_dim / 2 : end[1];
  }
};

/// Eight pairs' cosines and sines.
struct alignas(16) Turn {
  float2 pairs[kPackSize];
  float4 padding;  ///< which keeps the lanes of a head on different banks
};

template <bool kIsInterleaved>
__device__ __forceinline__ void rotate(Floats (&x)[2], const Turn& shared_turn) {
  const Turn turn = shared_turn;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    float& m = kIsInterleaved ? x[i / 4][i % 4 * 2] : x[0][i];
    float& n = kIsInterleaved ? x[i / 4][i % 4 * 2 + 1] : x[1][i];
    const float rotated = m * turn.pairs[i].x - n * turn.pairs[i].y;
    n = n * turn.pairs[i].x + m * turn.pairs[i].y;
    m = rotated;
  }
}

/// The whole warp has to call it.
template <int kBytes, bool kIsWhole>
__device__ __forceinline__ void normalize(const Packs& p, const Place& place, bool is_inside,
                                          const Line& gamma, Floats (&x)[2]) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kChannels; ++i)
    squares += x[i / kPackSize][i % kPackSize] * x[i / kPackSize][i % kPackSize];
  const float rsigma = p.rotation.rsigma(warp_reduce(squares, Sum{}, 1U << p.log2_lanes));
#pragma unroll
  for (int half = 0; half < 2 && is_inside; ++half) {
    const Floats gains = widen(load_pack<kBytes>(gamma, place.first[half], kIsWhole), p.rotation.q.x.dtype);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) x[half][i] = x[half][i] * rsigma * gains[i];
  }
}

template <int kBytes, bool kIsWhole>
__global__ void __launch_bounds__(kIsWhole ? kThreadsAt96Registers : 2 * kLargestTokenTeam, 2)
    packs_kernel(const __grid_constant__ Packs p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  constexpr int kHeads = kHeadsPerThread<kBytes>;
  const Rotation& r = p.rotation;
  const DType dtype = r.q.x.dtype;
  const int lane = static_cast<int>(threadIdx.x & ((1U << p.log2_lanes) - 1));
  const Place place(p, lane);
  Turn* turns = shared_memory<Turn>() + size_t{threadIdx.y} * p.rotating_lanes;
  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const auto [group, part] = p.parts.into(tile);
    const int64_t token = group * blockDim.y + threadIdx.y;
    const auto pair_at = [&](unsigned at) {
      const unsigned owner = at / kPackSize, i = at % kPackSize;
      return r.is_interleaved ? (i / 4 * p.rotating_lanes + owner) * 4 + i % 4 : at;
    };
    // The table's load has to wait for this one, so it comes first.
    int position = token < r.tokens ? r.turns.position_of(token, pair_at(threadIdx.x)) : 0;
    const int64_t heads_group = (part * blockDim.x + threadIdx.x) >> p.log2_lanes;
    const bool is_of_q = heads_group < p.q_groups;
    const Side& side = is_of_q ? r.q : r.k;
    const int64_t first_head = (is_of_q ? heads_group : heads_group - p.q_groups) * p.heads_per_thread;
    const bool changes = place.rotates || r.has_norm;
    const bool is_idle =
        token >= r.tokens || place.first[0] >= place.end[0] || (!changes && side.x.data == side.y.data);
    const int64_t heads_left = (is_of_q ? r.q_heads : r.heads - r.q_heads) - first_head;
    const int heads = is_idle ? 0 : static_cast<int>(std::min<int64_t>(heads_left, p.heads_per_thread));
    Pack<kBytes> packs[kHeads][2] = {};
    char* x = side.x.address(token, first_head);
#pragma unroll
    for (int u = 0; u < kHeads; ++u, x += side.x.stride_bytes[1]) {
#pragma unroll
      for (int half = 0; half < 2 && u < heads; ++half)
        packs[u][half] = load_pack<kBytes>({x, side.x.step, place.end[half]}, place.first[half], kIsWhole);
    }
    if (tile != blockIdx.x) __syncthreads();  // the last token's turns have been read
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < p.rotating_lanes * unsigned{kPackSize}; at += blockDim.x) {
      const unsigned pair = pair_at(at);
      const bool exists = token < r.tokens && pair < r.rotary_dim / 2;
      if (exists && at != threadIdx.x) position = r.turns.position_of(token, pair);
      turns[at / kPackSize].pairs[at % kPackSize] = exists ? r.turns.at(position, pair) : float2{};
    }
    __syncthreads();

    char* y = side.y.address(token, first_head);
#pragma unroll
    for (int u = 0; u < kHeads && u < p.heads_per_thread; ++u, y += side.y.stride_bytes[1]) {
      Floats values[2] = {widen(packs[u][0], dtype), widen(packs[u][1], dtype)};
      if (r.has_norm) normalize<kBytes, kIsWhole>(p, place, u < heads, side.gamma.line(), values);
      if (u >= heads) continue;
      if (place.rotates)
        r.is_interleaved ? rotate<true>(values, turns[lane]) : rotate<false>(values, turns[lane]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (changes) packs[u][half] = narrow<kBytes>(values[half], dtype);
        store_pack({y, side.y.step, place.end[half]}, place.first[half], packs[u][half], kIsWhole);
      }
    }
  }
}

template <class Bits>
__global__ void __launch_bounds__(kItemThreads) pairs_kernel(const __grid_constant__ Rotation r) {
  const int64_t rows = r.tokens * r.heads, pairs = r.rotary_dim / 2;
  for (int64_t top = int64_t{blockIdx.x} * blockDim.y; top < rows; top += int64_t{gridDim.x} * blockDim.y) {
    const Quotient row = divide(std::min<int64_t>(top + threadIdx.y, rows - 1), r.heads);
    const int64_t token = row.quotient, head = r.within_side(row.remainder);
    const Side& side = r.side_of(row.remainder);
    const int64_t first = top + threadIdx.y < rows ? threadIdx.x : r.d;
    float rsigma = 0;
    if (r.has_norm) {
#pragma unroll 1
      for (int64_t i = first; i < r.d; i += blockDim.x)
        rsigma += side.x.real(token, head, i) * side.x.real(token, head, i);
      rsigma = r.rsigma(team_reduce(rsigma, Sum{}, 0, shared_memory<float>()));
    }
    const auto read = [&](int64_t i) {
      return r.has_norm ? side.x.real(token, head, i) * rsigma * side.gamma.real(i)
                        : side.x.real(token, head, i);
    };
    const auto write = [&](int64_t i, float value) {
      store_float(side.y.address(token, head, i), 0, side.y.dtype, value);
    };
    for (int64_t pair = first; pair < pairs; pair += blockDim.x) {
      const int64_t m = r.is_interleaved ? 2 * pair : pair, n = m + (r.is_interleaved ? 1 : pairs);
      const float x_m = read(m), x_n = read(n);
      const float2 turn = r.turns.at(r.turns.position_of(token, pair), pair);
      write(m, x_m * turn.x - x_n * turn.y);
      write(n, x_n * turn.x + x_m * turn.y);
    }
#pragma unroll 1
    for (int64_t i = r.rotary_dim + first; i < r.d; i += blockDim.x) {
      if (r.has_norm) write(i, read(i));
      if (!r.has_norm) side.y.at<Bits>(token, head, i) = side.x.at<Bits>(token, head, i);
    }
  }
}

int64_t lanes_per_head(const RopeArgs& args) {
  return ceil_div(args.rotary_dim, kChannels) + ceil_div(args.q.shape[2] - args.rotary_dim, kChannels);
}

const char* packs_declines(const RopeArgs& args) {
  return lanes_per_head(args) > kWarpSize ? "it takes heads of up to 32 runs of 16 channels" : nullptr;
}

void run_packs(const RopeArgs& args, const Launch& launch) {
  const Rotation r(args);
  if (r.tokens * r.heads * r.d == 0) return;
  const auto tensors = {args.q, args.q_out, args.k, args.k_out, args.q_gamma, args.k_gamma};
  const bool is_whole =
      r.rotary_dim % kChannels == 0 && r.d % kChannels == 0 && std::ranges::all_of(tensors, has_whole_packs);
  const auto rotating_lanes = static_cast<int>(ceil_div(r.rotary_dim, kChannels));
  const auto log2_lanes = static_cast<int>(std::bit_width(static_cast<uint64_t>(lanes_per_head(args) - 1)));
  dispatch_size<2, 4>(args.q.dtype, [&](auto bytes) {
    // A call that does not fill the GPU takes as long as one thread does.
    const int64_t fill = int64_t{usable_sms(launch)} * 2 * kThreadsAt96Registers;
    auto heads = static_cast<int>(std::min<int64_t>(
        std::bit_ceil(static_cast<uint64_t>(ceil_div(r.tokens * r.heads << log2_lanes, fill))), kHeadsPerThread<bytes>));
    if (getenv("HEADS")) heads = atoi(getenv("HEADS"));  // KNOB
    const int64_t q_groups = ceil_div(r.q_heads, heads);
    const int64_t threads = (q_groups + ceil_div(r.heads - r.q_heads, heads)) << log2_lanes;
    const int64_t parts = ceil_div(threads, kLargestTokenTeam);
    // A team may end in the middle of a warp, but no head does, and no block.
    const int64_t unit =
        threads < 16 ? std::bit_ceil(static_cast<unsigned>(threads)) : std::max(1 << log2_lanes, 16);
    const auto team = static_cast<unsigned>(ceil_div(ceil_div(threads, parts), unit) * unit);
    const dim3 block = {team, std::max(std::bit_floor(kLargestTokenTeam / team), 2U)};
    const Packs p = {rotating_lanes, log2_lanes, Divisor(parts), ceil_div(r.tokens, block.y) * parts,
heads, q_groups, r};
    launch_overlapped(is_whole ? packs_kernel<bytes, true> : packs_kernel<bytes, false>,
                  {blocks_for(p.tiles, launch), block, size_t{block.y} * rotating_lanes * sizeof(Turn)},
                  launch, p);
  });
}

void run_portable(const RopeArgs& args, const Launch& launch) {
  const Rotation r(args);
  if (r.d == 0) return;
  const dim3 block = team_block(std::min<int64_t>(r.d / 8, kItemThreads));
  launch_kernel(args.q.dtype == DType::f32 ? pairs_kernel<uint32_t> : pairs_kernel<uint16_t>,
                {blocks_for(ceil_div(r.tokens * r.heads, block.y), launch), block, kTeamScratchBytes}, launch,
                r);
}

}  // namespace

Kernels<RopeArgs> RopeArgs::kernels() {
  static constexpr Kernel<RopeArgs> kKernels[] = {
      {.name = "packs",
       .run = run_packs,
       .declines = packs_declines,
       .where = "d<=512 strides=any align=1 empty=true alias=true"},
      {.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
