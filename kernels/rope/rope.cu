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
  int heads;       ///< in a run
  int64_t q_runs;  ///< those of k follow
  Divisor parts;   ///< the blocks of one token
  int64_t tiles;
  Rotation rotation;
};

/// A thread's places in shared memory.
template <int kBytes>
struct Seat {
  Pack<kBytes>* head;  ///< the start of its first one; the next is a block's threads further on
  float *cosines, *sines;  ///< of its token's channels. The first of a pair has -S.
  float* squares;          ///< like `head`, but one more apart
  unsigned threads;

  __device__ explicit Seat(const Packs& p) : threads(blockDim.x * blockDim.y * blockDim.z) {
    const unsigned first = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x, channels = blockDim.x * kPackSize;
    auto* turns = reinterpret_cast<float*>(shared_memory<Pack<kBytes>>() + size_t{threads} * p.heads);
    head = shared_memory<Pack<kBytes>>() + first;
    cosines = turns + size_t{2} * threadIdx.z * channels;
    sines = cosines + channels;
    squares = turns + size_t{2} * blockDim.z * channels + first;
  }

  static size_t bytes(const Packs& p, dim3 block) {
    const size_t threads = size_t{block.x} * block.y * block.z;
    return threads * p.heads * sizeof(Pack<kBytes>) + size_t{2} * block.z * block.x * sizeof(Floats) +
           (p.rotation.has_norm ? (threads + 1) * p.heads * sizeof(float) : 0);
  }
};

/// The token's threads share its pairs. `position` is that of this thread's first.
template <bool kHasTable>
__device__ __forceinline__ void find_turns(const Rotation& r, int64_t token, int position, float* cosines,
                                           float* sines) {
  const auto pairs = static_cast<int>(r.rotary_dim / 2), team = static_cast<int>(blockDim.x * blockDim.y);
  const auto rank = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  const auto position_of = [&](int pair) {
    return pair == rank || r.turns.has_one_position() ? position : r.turns.position_of(token, pair);
  };
  const auto put = [&](int pair, float2 turn) {
    const int m = r.is_interleaved ? 2 * pair : pair, n = m + (r.is_interleaved ? 1 : pairs);
    cosines[m] = cosines[n] = turn.x;
    sines[m] = -turn.y;
    sines[n] = turn.y;
  };
#pragma unroll 1
  for (int pair = rank; pair < pairs; pair += kHasTable ? 2 * team : team) {
    if constexpr (kHasTable) {
      const int other = pair + team < pairs ? pair + team : pair;
      float2 turns[2];
      r.turns.from_table({position_of(pair), position_of(other)}, {pair, other}, turns);
      put(pair, turns[0]);
      put(other, turns[1]);
    } else {
      put(pair, r.turns.computed(position_of(pair), pair));
    }
  }
#pragma unroll 1
  for (int i = 2 * pairs + rank; i < static_cast<int>(blockDim.x) * kPackSize; i += team) {
    cosines[i] = 1;
    sines[i] = 0;
  }
}

/// The other channel of each pair in this thread's pack of a head. One past rotary_dim is its own partner.
template <int kBytes>
__device__ __forceinline__ Pack<kBytes> partners(const Rotation& r, const Pack<kBytes>* head,
                                                 const Pack<kBytes>& own) {
  const auto half = static_cast<int>(r.rotary_dim / 2), first = static_cast<int>(threadIdx.x * kPackSize);
  const auto partner = [&](int i) { return i < half ? i + half : i < 2 * half ? i - half : i; };
  Pack<kBytes> pack = {};
  if (r.is_interleaved) {
#pragma unroll
    for (int w = 0; w < 2 * kBytes; ++w)
      pack.words[w] = kBytes == 4 ? own.words[w ^ 1] : own.words[w] << 16 | own.words[w] >> 16;
  } else if (half % kPackSize == 0) {
    pack = head[partner(first) / kPackSize];
  } else {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      read_element(pack, i, reinterpret_cast<const char*>(head) + int64_t{partner(first + i)} * kBytes);
  }
  return pack;
}

/// Leaves each head's rsigma in the first of its squares. The whole block has to call it.
template <int kBytes>
__device__ __forceinline__ void find_rsigmas(const Rotation& r, const Seat<kBytes>& seat, int heads) {
#pragma unroll 1
  for (unsigned u = threadIdx.x; u < static_cast<unsigned>(heads); u += blockDim.x) {
    float* squares = seat.squares + size_t{u} * (seat.threads + 1);
    float sum = 0;
#pragma unroll 8
    for (unsigned pack = 0; pack < blockDim.x; ++pack) sum += squares[pack];
    squares[0] = r.rsigma(sum);
  }
  __syncthreads();
}

template <int kBytes>
__device__ __forceinline__ void rotate(const Rotation& r, const Side& side, const Seat<kBytes>& seat, int heads,
                                       char* y) {
  const DType dtype = r.q.x.dtype;
  const auto own_floats = [](float* all) {
    return widen(reinterpret_cast<Pack<4>*>(all)[threadIdx.x], DType::f32);
  };
  Floats cosines = own_floats(seat.cosines), sines = own_floats(seat.sines);
  if (r.has_norm) {
    const auto* gamma = reinterpret_cast<const Pack<kBytes>*>(side.gamma.data);
    const Pack<kBytes> own = gamma[threadIdx.x];
    const Floats gains = widen(own, dtype), others = widen(partners(r, gamma, own), dtype);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      cosines[i] *= gains[i];
      sines[i] *= others[i];
    }
  }
  // Of the pack, the words that change. The others keep their bits.
  const int words =
      r.has_norm ? 2 * kBytes : static_cast<int>(r.rotary_dim - threadIdx.x * kPackSize) * kBytes / 4;
  const Pack<kBytes>* head = seat.head;
#pragma unroll 1
  for (int u = 0; u < heads; ++u, head += seat.threads, y += side.y.stride_bytes[1]) {
    Pack<kBytes> own = head[threadIdx.x];
    Floats x = widen(own, dtype), others = widen(partners(r, head, own), dtype);
    if (r.has_norm) {
      const float rsigma = seat.squares[u * (seat.threads + 1)];
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        x[i] *= rsigma;
        others[i] *= rsigma;
      }
    }
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) x[i] = x[i] * cosines[i] + others[i] * sines[i];
    const Pack<kBytes> rotated = narrow<kBytes>(x, dtype);
#pragma unroll
    for (int w = 0; w < 2 * kBytes; ++w) own.words[w] = w < words ? rotated.words[w] : own.words[w];
    whole_pack<kBytes>(y, 0) = own;
  }
}

template <int kBytes>
__global__ void __launch_bounds__(kItemThreads, 3) packs_kernel(const __grid_constant__ Packs p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Rotation& r = p.rotation;
  const Seat<kBytes> seat(p);
  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const auto [first_token, part] = p.parts.into(tile);
    const int64_t token = first_token * blockDim.z + threadIdx.z, run = part * blockDim.y + threadIdx.y;
    const bool is_token = token < r.tokens, is_of_q = run < p.q_runs;
    // The table's loads wait for this one, so it comes first.
    const int position = is_token ? r.turns.position_of(token, threadIdx.y * blockDim.x + threadIdx.x) : 0;
    const Side& side = is_of_q ? r.q : r.k;
    const int64_t first_head = (is_of_q ? run : run - p.q_runs) * p.heads;
    const int64_t heads_left = (is_of_q ? r.q_heads : r.heads - r.q_heads) - first_head;
    const int heads = is_token ? static_cast<int>(std::clamp<int64_t>(heads_left, 0, p.heads)) : 0;
    const int64_t own_byte = int64_t{threadIdx.x} * sizeof(Pack<kBytes>);
    Pack<kBytes> packs[kMostHeads<kBytes>] = {};
    char* x = side.x.address(token, first_head) + own_byte;
#pragma unroll
    for (int u = 0; u < kMostHeads<kBytes>; ++u, x += side.x.stride_bytes[1]) {
      if (u < heads) packs[u] = whole_pack<kBytes>(x, 0);
    }
    if (tile != blockIdx.x) __syncthreads();  // the last tile has been read
    if (is_token && r.turns.has_table()) find_turns<true>(r, token, position, seat.cosines, seat.sines);
#pragma unroll
    for (int u = 0; u < kMostHeads<kBytes>; ++u) {
      if (u < heads) seat.head[u * seat.threads + threadIdx.x] = packs[u];
    }
    // Computing them takes the registers that the packs have just left.
    if (is_token && !r.turns.has_table()) find_turns<false>(r, token, position, seat.cosines, seat.sines);
#pragma unroll 1
    for (int u = 0; u < heads && r.has_norm; ++u) {
      float sum = 0;
      const Floats values = widen(seat.head[u * seat.threads + threadIdx.x], r.q.x.dtype);
#pragma unroll
      for (const float value : values.values) sum += value * value;
      seat.squares[u * (seat.threads + 1) + threadIdx.x] = sum;
    }
    __syncthreads();
    if (r.has_norm) find_rsigmas(r, seat, heads);
    if (heads > 0) rotate(r, side, seat, heads, side.y.address(token, first_head) + own_byte);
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
  dispatch_size<2, 4>(args.q.dtype, [&](auto bytes) {
    // A call that does not fill the GPU takes as long as one thread does, so it gets shorter runs.
    int64_t longest = std::min<int64_t>(
        ceil_div(r.tokens * r.heads * packs, int64_t{2} * kItemThreads * usable_sms(launch)), kMostHeads<bytes>);
    if (getenv("HEADS")) longest = atoi(getenv("HEADS"));  // KNOB
    const int64_t most = std::max(r.q_heads, r.heads - r.q_heads);
    const int64_t heads = ceil_div(most, ceil_div(most, longest));
    const int64_t q_runs = ceil_div(r.q_heads, heads), runs = q_runs + ceil_div(r.heads - r.q_heads, heads);
    const int64_t parts = ceil_div(runs, kItemThreads / packs), in_block = ceil_div(runs, parts);
    int64_t tokens = std::clamp<int64_t>(kItemThreads / 2 / (packs * in_block), 1, kMostTokens);
    // Two tokens may leave less of the last warp idle.
    if (const int64_t team = packs * in_block; tokens == 1 && team <= kItemThreads / 2 && team % kWarpSize != 0) tokens = 2;
    if (getenv("TOKENS")) tokens = std::clamp<int64_t>(atoi(getenv("TOKENS")) / (packs * in_block), 1, kMostTokens);  // KNOB
    const dim3 block(packs, in_block, tokens);
    const Packs p = {static_cast<int>(heads), q_runs, Divisor(parts), ceil_div(r.tokens, tokens) * parts, r};
    launch_overlapped(packs_kernel<bytes>, {blocks_for(p.tiles, launch), block, Seat<bytes>::bytes(p, block)},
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
       .where = "d<=2048 d%8=0 strides=padded align=16 empty=true alias=true positions.strides=any "
                "positions.align=1 cos_sin.strides=any cos_sin.align=1 angles.strides=any angles.align=1"},
      {.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
