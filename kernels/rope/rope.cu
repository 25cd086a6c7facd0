// rope. In `packs`, a thread has the same pack of a few heads of one token, and puts them into shared memory.
// Meanwhile the token's threads find each pair's cosine and sine once. Then every channel becomes
// x * C + partner * S, wherever its partner lies. In `portable`, a team takes a head, pair by pair.
#include "common/divisor.cuh"
#include "common/overlap.cuh"
#include "common/team.cuh"
#include "common/whole_packs.cuh"
#include "rope/turns.cuh"

namespace karat::kernels {
namespace {

/// A thread has up to 128 bytes in flight.
template <int kBytes>
constexpr int kMostHeads = 16 / kBytes;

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

/// A block's threads are the packs of a head along x, runs of heads along y, and tokens along z.
struct Packs {
  int heads;  ///< in a run
  unsigned q_runs, q_heads, k_heads, pairs;
  Divisor parts;  ///< the blocks of one token
  int64_t tiles;
  Rotation rotation;
};

/// A thread's part of shared memory. Its size keeps neighbours on other banks.
template <int kBytes>
struct alignas(16) Seat {
  Pack<kBytes> packs[kMostHeads<kBytes>];
  float
      squares[kMostHeads<kBytes> + (kBytes == 2 ? 4 : 0)];  ///< of each pack; then a head's first has rsigma
};

/// Of a token's channels. The first of a pair has -S.
struct TokenTurns {
  float *cosines, *sines;
};

__device__ __forceinline__ unsigned rank_in_token() { return threadIdx.y * blockDim.x + threadIdx.x; }

/// The token's threads share its pairs. `position` is that of this thread's first.
template <bool kHasTable>
__device__ __forceinline__ void find_turns(const Packs& p, int64_t token, int position,
                                           const TokenTurns& to) {
  const Rotation& r = p.rotation;
  const unsigned team = blockDim.x * blockDim.y, rank = rank_in_token();
  const auto position_of = [&](unsigned pair) {
    return r.turns.has_one_position() || pair == rank ? position : r.turns.position_of(token, pair);
  };
  const auto put = [&](unsigned pair, float2 turn) {
    const unsigned m = r.is_interleaved ? 2 * pair : pair, n = m + (r.is_interleaved ? 1 : p.pairs);
    to.cosines[m] = to.cosines[n] = turn.x;
    to.sines[m] = -turn.y;
    to.sines[n] = turn.y;
  };
#pragma unroll 1
  for (unsigned pair = rank; pair < p.pairs; pair += kHasTable ? 2 * team : team) {
    if constexpr (kHasTable) {
      const unsigned other = pair + team < p.pairs ? pair + team : pair;
      float2 turns[2];
      r.turns.from_table({position_of(pair), position_of(other)}, {pair, other}, turns);
      put(pair, turns[0]);
      if (other != pair) put(other, turns[1]);
    } else {
      put(pair, r.turns.computed(position_of(pair), pair));
    }
  }
#pragma unroll 1
  for (unsigned i = 2 * p.pairs + rank; i < blockDim.x * kPackSize; i += team) {
    to.cosines[i] = 1;
    to.sines[i] = 0;
  }
}

/// Reads the other channel of each pair in this thread's pack, from a head whose packs lie kPitch bytes
/// apart. A channel past rotary_dim is its own partner.
template <int kBytes, unsigned kPitch>
class Partners {
 public:
  __device__ explicit Partners(const Packs& p)
      : swaps_(p.rotation.is_interleaved), is_one_pack_(swaps_ || p.pairs % kPackSize == 0) {
    const auto offset = [&](unsigned own) {
      const unsigned i = swaps_ || own >= 2 * p.pairs ? own : own < p.pairs ? own + p.pairs : own - p.pairs;
      return i / kPackSize * kPitch + i % kPackSize * kBytes;
    };
    offsets_[0] = offset(threadIdx.x * kPackSize);
    if (is_one_pack_) return;
#pragma unroll
    for (int i = 1; i < kPackSize; ++i) offsets_[i] = offset(threadIdx.x * kPackSize + i);
  }

  [[nodiscard]] __device__ __forceinline__ Pack<kBytes> in(const void* head) const {
    const char* start = static_cast<const char*>(head);
    Pack<kBytes> pack = {};
    if (is_one_pack_) {
      const auto whole = *reinterpret_cast<const Pack<kBytes>*>(start + offsets_[0]);
#pragma unroll
      for (int w = 0; w < 2 * kBytes; ++w) {
        const uint32_t word = whole.words[w];
        pack.words[w] = kBytes == 2 ? __funnelshift_l(word, word, swaps_ ? 16 : 0)
                        : swaps_    ? whole.words[w ^ 1]
                                    : word;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) read_element(pack, i, start + offsets_[i]);
    }
    return pack;
  }

 private:
  bool swaps_, is_one_pack_;
  unsigned offsets_[kPackSize] = {};
};

/// `head` is the seat of its first pack. The whole block has to call it.
template <int kBytes>
__device__ __forceinline__ void find_rsigmas(const Rotation& r, Seat<kBytes>* head, int heads) {
#pragma unroll 1
  for (unsigned u = threadIdx.x; u < static_cast<unsigned>(heads); u += blockDim.x) {
    float sum = 0;
#pragma unroll 8
    for (unsigned pack = 0; pack < blockDim.x; ++pack) sum += head[pack].squares[u];
    head->squares[u] = r.rsigma(sum);
  }
  __syncthreads();
}

template <DType kDType, int kBytes>
__device__ __forceinline__ void rotate(const Packs& p, const Side& side, const Seat<kBytes>* head,
                                       const TokenTurns& turns, int heads, char* y) {
  const bool has_norm = p.rotation.has_norm;
  Floats cosines = widen_as<DType::f32>(reinterpret_cast<Pack<4>*>(turns.cosines)[threadIdx.x]);
  Floats sines = widen_as<DType::f32>(reinterpret_cast<Pack<4>*>(turns.sines)[threadIdx.x]);
  if (has_norm) {
    const Floats gains =
        widen_as<kDType>(reinterpret_cast<const Pack<kBytes>*>(side.gamma.data)[threadIdx.x]);
    const Floats others = widen_as<kDType>(Partners<kBytes, sizeof(Pack<kBytes>)>(p).in(side.gamma.data));
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      cosines[i] *= gains[i];
      sines[i] = threadIdx.x * kPackSize + i < 2 * p.pairs ? sines[i] * others[i] : 0;
    }
  }
  // Of the pack, the words that change. The others keep their bits.
  const int words = static_cast<int>(2 * p.pairs - threadIdx.x * kPackSize) * kBytes / 4;
  const Partners<kBytes, sizeof(Seat<kBytes>)> partners(p);
  const int64_t stride = side.y.stride_bytes[1];
#pragma unroll 1
  for (int u = 0; u < heads; ++u, y += stride) {
    const Pack<kBytes> own = head[threadIdx.x].packs[u];
    Floats x = widen_as<kDType>(own), others = widen_as<kDType>(partners.in(&head->packs[u]));
    if (has_norm) {  // before the gains, or a product might overflow
      const float rsigma = head->squares[u];
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        x[i] *= rsigma;
        others[i] *= rsigma;
      }
    }
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) x[i] = x[i] * cosines[i] + others[i] * sines[i];
    Pack<kBytes> result = narrow_as<kDType, kBytes>(x);
#pragma unroll
    for (int w = 0; w < 2 * kBytes; ++w)
      result.words[w] = has_norm || w < words ? result.words[w] : own.words[w];
    whole_pack<kBytes>(y, 0) = result;
  }
}

template <DType kDType, int kBytes>
__global__ void __launch_bounds__(kItemThreads, 3) packs_kernel(const __grid_constant__ Packs p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Rotation& r = p.rotation;
  const unsigned team = blockDim.x * blockDim.y, channels = blockDim.x * kPackSize;
  Seat<kBytes>* head = shared_memory<Seat<kBytes>>() + (threadIdx.z * team + threadIdx.y * blockDim.x);
  float* cosines = reinterpret_cast<float*>(shared_memory<Seat<kBytes>>() + size_t{team} * blockDim.z) +
                   size_t{2} * threadIdx.z * channels;
  const TokenTurns turns = {cosines, cosines + channels};
  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const auto [first_token, part] = p.parts.into(tile);
    const int64_t token = first_token * blockDim.z + threadIdx.z;
    const unsigned run = static_cast<unsigned>(part) * blockDim.y + threadIdx.y;
    const bool is_token = token < r.tokens, is_of_q = run < p.q_runs;
    // The table's loads wait for this one, so it comes first.
    const int position = is_token ? r.turns.position_of(token, rank_in_token()) : 0;
    const Side& side = is_of_q ? r.q : r.k;
    const unsigned first_head = (is_of_q ? run : run - p.q_runs) * p.heads;
    const int heads =
        is_token ? std::min(static_cast<int>((is_of_q ? p.q_heads : p.k_heads) - first_head), p.heads) : 0;
    const unsigned own_byte = threadIdx.x * sizeof(Pack<kBytes>);
    Pack<kBytes> packs[kMostHeads<kBytes>] = {};
    char* x = side.x.address(token, first_head) + own_byte;
#pragma unroll
    for (int u = 0; u < kMostHeads<kBytes>; ++u, x += side.x.stride_bytes[1]) {
      if (u < heads) packs[u] = whole_pack<kBytes>(x, 0);
    }
    if (tile != blockIdx.x) __syncthreads();  // the last tile has been read
    if (is_token && r.turns.has_table()) find_turns<true>(p, token, position, turns);
    Seat<kBytes>& seat = head[threadIdx.x];
#pragma unroll
    for (int u = 0; u < kMostHeads<kBytes>; ++u) {
      if (u < p.heads) seat.packs[u] = packs[u];
    }
#pragma unroll
    for (int u = 0; u < kMostHeads<kBytes> && r.has_norm && u < p.heads; ++u) {
      const Floats values = widen_as<kDType>(packs[u]);
      float sum = 0;
#pragma unroll
      for (const float value : values.values) sum += value * value;
      seat.squares[u] = sum;
    }
    // Computing them takes the registers that the packs have just left.
    if (is_token && !r.turns.has_table()) find_turns<false>(p, token, position, turns);
    __syncthreads();
    if (r.has_norm) find_rsigmas(r, head, std::max(heads, 0));
    if (heads > 0) rotate<kDType>(p, side, head, turns, heads, side.y.address(token, first_head) + own_byte);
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

const char* packs_declines(const RopeArgs& args) {
  if (args.q.shape[2] > int64_t{kItemThreads} * kPackSize) return "it takes d up to 2048";
  if (args.q.shape[1] + (args.k.present() ? args.k.shape[1] : 0) > 1 << 30)
    return "it takes up to 2^30 heads";
  const auto tensors = {args.q, args.q_out, args.k, args.k_out, args.q_gamma, args.k_gamma};
  return std::ranges::all_of(tensors, has_whole_packs) ? nullptr
                                                       : "it takes heads that are made of aligned packs of 8";
}

void run_packs(const RopeArgs& args, const Launch& launch) {
  constexpr int64_t kMostTokens = 64;  // CUDA's limit along z
  const Rotation r(args);
  const bool keeps_the_rest = !r.has_norm && args.q.data == args.q_out.data && args.k.data == args.k_out.data;
  const int64_t packs = ceil_div(keeps_the_rest ? r.rotary_dim : r.d, kPackSize);
  if (r.tokens * r.heads * packs == 0) return;
  const bool is_wide = args.q.dtype == DType::f32;
  // A call that does not fill the GPU takes as long as one thread does, so it gets shorter runs.
  const int64_t longest =
      std::min<int64_t>(ceil_div(r.tokens * r.heads * packs, int64_t{kItemThreads} * usable_sms(launch)),
                        is_wide ? kMostHeads<4> : kMostHeads<2>);
  const int64_t k_heads = r.heads - r.q_heads, most = std::max(r.q_heads, k_heads);
  const int64_t heads = ceil_div(most, ceil_div(most, longest));
  const int64_t q_runs = ceil_div(r.q_heads, heads), runs = q_runs + ceil_div(k_heads, heads);
  const int64_t parts = ceil_div(runs, kItemThreads / packs), in_block = ceil_div(runs, parts);
  const int64_t team = packs * in_block;
  // Two tokens may leave less of the last warp idle.
  const int64_t fewest_tokens = team <= kItemThreads / 2 && team % kWarpSize != 0 ? 2 : 1;
  const int64_t tokens = std::clamp(kItemThreads / 2 / team, fewest_tokens, kMostTokens);
  const Packs p = {.heads = static_cast<int>(heads),
                   .q_runs = static_cast<unsigned>(q_runs),
                   .q_heads = static_cast<unsigned>(r.q_heads),
                   .k_heads = static_cast<unsigned>(k_heads),
                   .pairs = static_cast<unsigned>(r.rotary_dim / 2),
                   .parts = Divisor(parts),
                   .tiles = ceil_div(r.tokens, tokens) * parts,
                   .rotation = r};
  const Grid grid = {
      blocks_for(p.tiles, launch), dim3(packs, in_block, tokens),
      tokens * (team * (is_wide ? sizeof(Seat<4>) : sizeof(Seat<2>)) + 2 * packs * sizeof(Floats))};
  using enum DType;
  launch_overlapped(is_wide               ? packs_kernel<f32, 4>
                    : args.q.dtype == f16 ? packs_kernel<f16, 2>
                                          : packs_kernel<bf16, 2>,
                    grid, launch, p);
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
       .where = "d<=2048 d%8=0 strides=padded align=16 empty=true alias=true positions.strides=any "
                "positions.align=1 cos_sin.strides=any cos_sin.align=1 angles.strides=any angles.align=1"},
      {.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
