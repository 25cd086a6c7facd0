// linear_recurrence, token by token, with the state in registers: the kernel for decoding.
//
// A block takes some columns of a state through its sequence. For each token its warps first share the work
// on q, k and the gates. A team of lanes has four columns. A lane holds 16 channels of each, in quads of
// four, so that either layout of the state moves in 16-byte pieces.
#include "common/divisor.cuh"
#include "common/in_place.h"
#include "common/overlap.cuh"
#include "common/team.cuh"
#include "recurrent/recurrence.cuh"

namespace karat::kernels {
namespace {

constexpr int kQuad = 4;
constexpr int kQuads = 4;  // of channels, in a lane
constexpr int kThreads = 128, kBlocksPerSm = 3;
constexpr int64_t kLongestColumn = int64_t{kWarpSize} * kQuads * kQuad;

/// Four neighbouring elements of an f32 or bf16 state, as they are stored: the latter fill the first two.
__device__ __forceinline__ void load_quad(const char* source, DType dtype, bool is_inside,
                                          float (&quad)[kQuad]) {
  float4 bits = {};
  if (is_inside && dtype == DType::f32) bits = *reinterpret_cast<const float4*>(source);
  if (is_inside && dtype != DType::f32) {
    const float2 half = *reinterpret_cast<const float2*>(source);
    bits = {half.x, half.y};
  }
  quad[0] = bits.x;
  quad[1] = bits.y;
  quad[2] = bits.z;
  quad[3] = bits.w;
}

__device__ __forceinline__ void widen_quad(float (&quad)[kQuad]) {
  const float2 low = widen_pair(__float_as_uint(quad[0]), DType::bf16);
  const float2 high = widen_pair(__float_as_uint(quad[1]), DType::bf16);
  quad[0] = low.x;
  quad[1] = low.y;
  quad[2] = high.x;
  quad[3] = high.y;
}

__device__ __forceinline__ void store_quad(char* target, DType dtype, const float (&values)[kQuad]) {
  if (dtype == DType::f32) {
    *reinterpret_cast<float4*>(target) = {values[0], values[1], values[2], values[3]};
  } else {
    *reinterpret_cast<uint2*>(target) = {narrow_pair(values[0], values[1], dtype),
                                         narrow_pair(values[2], values[3], dtype)};
  }
}

/// A lane's channels: every team-th quad.
struct Channels {
  int first, pitch, count;

  [[nodiscard]] __device__ int of(int u) const { return first + u * pitch; }
  [[nodiscard]] __device__ bool has(int u) const { return of(u) < count; }
};

/// A lane's part of the state. Which of its two inner indices is the channel follows the layout.
template <bool kHasKLast>
struct Patch {
  float values[kQuads][kQuad][kQuad];

  __device__ __forceinline__ float& at(int u, int channel, int column) {
    return kHasKLast ? values[u][column][channel] : values[u][channel][column];
  }

  /// Calls `visit(quad, its address, whether it exists)`.
  template <class Visit>
  __device__ __forceinline__ void for_each_quad(const Strided<4>& state, char* first,
                                                const Channels& channels, const Visit& visit) {
#pragma unroll
    for (int u = 0; u < kQuads; ++u, first += channels.pitch * state.stride_bytes[3]) {
      char* address = first;
#pragma unroll
      for (int i = 0; i < kQuad; ++i, address += state.stride_bytes[kHasKLast ? 2 : 3])
        visit(values[u][i], address, channels.has(u));
    }
  }
};

struct Columns {
  unsigned team;     ///< the lanes of four columns
  unsigned columns;  ///< of a block
  Divisor blocks_per_head, heads;
  int64_t items;
  Recurrence shared;
};

/// Channels from dk on are zeros.
struct alignas(16) Token {
  float vectors[2][kLongestColumn];  ///< k and q
  float decays[kLongestColumn];
  float values[kThreads * kQuad];  ///< the block's columns
  float beta;

  [[nodiscard]] __device__ __forceinline__ static float4 quad(const float* array, int first) {
    return *reinterpret_cast<const float4*>(array + first);
  }
};

constexpr unsigned kJobs = 4;

/// A warp's job is k, q, the decays, or v and beta.
__device__ __forceinline__ void do_job(const Columns& c, unsigned job, int64_t token, int64_t head,
                                       int64_t first_column, Token& shared) {
  const Recurrence& p = c.shared;
  const unsigned lane = threadIdx.x % kWarpSize;
  const Strided<3>& source = job == 0 ? p.k : job == 1 ? p.q : job == 2 ? p.g : p.v;
  float* target = job < 2 ? shared.vectors[job] : job == 2 ? shared.decays : shared.values;
  const bool is_one_decay = job == 2 && !p.decays_by_channel;
  const char* start =
      is_one_decay ? p.g.address(0, token, head)
                   : source.address(token, job < 2 ? p.key_head(head) : head, job == 3 ? first_column : 0);
  const int64_t step = is_one_decay ? 0 : source.stride_bytes[2],
                length = job == 3 ? p.v.length - first_column : p.k.length;
  const unsigned count = job == 3 ? c.columns : c.team * kQuads * kQuad;
  const float beta = job == 3 ? p.beta.real(token, head) : 0;
  float squares = 0;
#pragma unroll 1
  for (unsigned first = lane * kQuad; first < count; first += kWarpSize * kQuad) {
    float x[kQuad] = {};
    const auto read = [&](DType dtype) {  // with a constant dtype, no load waits for another
#pragma unroll
      for (int i = 0; i < kQuad && first < length; ++i)
        x[i] = load_float(start + (first + i) * step, 0, dtype);
    };
    source.dtype == DType::f32   ? read(DType::f32)
    : source.dtype == DType::f16 ? read(DType::f16)
                                 : read(DType::bf16);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (job == 2) x[i] = is_one_decay && i > 0 ? x[0] : p.decay_of(x[i], head);
      squares += x[i] * x[i];
    }
    *reinterpret_cast<float4*>(target + first) = {x[0], x[1], x[2], x[3]};
  }
  if (job < 2) {
    const float factor = p.l2norm ? Recurrence::inverse_norm(warp_reduce(squares, Sum{})) : 1;
    for (unsigned i = lane * kQuad; i < count && p.l2norm; i += kWarpSize * kQuad) {
      const float4 x = Token::quad(target, static_cast<int>(i));
      *reinterpret_cast<float4*>(target + i) = {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
    }
  }
  if (job == 3 && lane == 0) shared.beta = p.beta_of(beta);
}

__device__ __forceinline__ void prepare(const Columns& c, int64_t token, int64_t head, int64_t first_column,
                                        Token& shared) {
  unsigned job = threadIdx.x / kWarpSize;
#pragma unroll 1
  do {
    do_job(c, job, token, head, first_column, shared);
    job += blockDim.x / kWarpSize;
  } while (job < kJobs);
}

/// Neighbouring lanes have neighbouring quads of the state, so which lanes make a team follows the layout.
template <bool kHasKLast>
struct Seat {
  unsigned team, teams;  ///< the lanes of one, and how many a warp has

  [[nodiscard]] __device__ unsigned rank() const {
    return kHasKLast ? threadIdx.x % team : threadIdx.x % kWarpSize / teams;
  }
  [[nodiscard]] __device__ unsigned team_in_block() const {
    return kHasKLast ? threadIdx.x / team : threadIdx.x / kWarpSize * teams + threadIdx.x % teams;
  }
  __device__ __forceinline__ void add_up(float (&sums)[kQuad]) const {
#pragma unroll 1
    for (unsigned distance = kHasKLast ? 1 : teams; distance < (kHasKLast ? team : kWarpSize);
         distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, static_cast<int>(distance));
    }
  }
};

/// Calls `visit(element of the state, its column, the vector's element for its channel)`.
template <bool kHasKLast, class Visit>
__device__ __forceinline__ void with_vector(Patch<kHasKLast>& state, const Channels& channels,
                                            const float* vector, const Visit& visit) {
#pragma unroll
  for (int u = 0; u < kQuads; ++u) {
    const float4 quad = Token::quad(vector, channels.of(u));
    const float x[kQuad] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < kQuad * kQuad; ++i) visit(state.at(u, i / kQuad, i % kQuad), i % kQuad, x[i / kQuad]);
  }
}

template <bool kHasKLast>
__device__ __forceinline__ void step(const Recurrence& p, const Token& token, const Seat<kHasKLast>& seat,
                                     const Channels& channels, const float (&v)[kQuad],
                                     Patch<kHasKLast>& state, float (&o)[kQuad]) {
  float written[kQuad] = {};
  with_vector(state, channels, token.decays, [](float& s, int, float decay) { s *= decay; });
  if (p.is_delta) {
    with_vector(state, channels, token.vectors[0], [&](float s, int j, float k) { written[j] += k * s; });
    seat.add_up(written);
  }
#pragma unroll
  for (int j = 0; j < kQuad; ++j) written[j] = token.beta * (v[j] - written[j]);
  with_vector(state, channels, token.vectors[0], [&](float& s, int j, float k) { s += k * written[j]; });
  with_vector(state, channels, token.vectors[1], [&](float s, int j, float q) { o[j] += q * s; });
  seat.add_up(o);
}

template <bool kHasKLast, DType kStateType>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) columns_kernel(const __grid_constant__ Columns c) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Recurrence& p = c.shared;
  Token& shared = *shared_memory<Token>();
  const Seat<kHasKLast> seat = {c.team, kWarpSize / c.team};
  const Channels channels = {static_cast<int>(seat.rank() * kQuad), static_cast<int>(c.team * kQuad),
                             static_cast<int>(p.k.length)};
  const int own_column = static_cast<int>(seat.team_in_block() * kQuad);
  for (int64_t item = blockIdx.x; item < c.items; item += gridDim.x) {
    const auto [unit, part] = c.blocks_per_head.into(item);
    const auto [b, head] = c.heads.into(unit);
    const Sequence sequence = p.sequences.at(b);
    if (sequence.slot < 0 || sequence.start == sequence.end) continue;
    // A team past the last column takes part in the shuffles, on zeros.
    const int64_t first_column = part * c.columns, column = first_column + own_column;
    const bool is_inside = column < p.v.length, is_read = is_inside && sequence.has_state;
    Patch<kHasKLast> state;
    state.for_each_quad(p.state, p.state.address(sequence.slot, head, column, channels.first), channels,
                        [&](float (&quad)[kQuad], const char* source, bool exists) {
                          load_quad(source, kStateType, exists && is_read, quad);
                        });
    // Outside the loop, and before any use of the state, so that the first token's loads do not wait for it.
    prepare(c, sequence.start, head, first_column, shared);
#pragma unroll
    for (int at = 0; at < kQuads * kQuad && kStateType != DType::f32; ++at)
      widen_quad(state.values[at / kQuad][at % kQuad]);
#pragma unroll 1
    for (int token = sequence.start; token < sequence.end; ++token) {
      if (token > sequence.start) prepare(c, token, head, first_column, shared);
      __syncthreads();
      const float4 values = Token::quad(shared.values, own_column);
      const float v[kQuad] = {values.x, values.y, values.z, values.w};
      float o[kQuad] = {};
      step(p, shared, seat, channels, v, state, o);
      __syncthreads();  // the next token overwrites this one
#pragma unroll
      for (int j = 0; j < kQuad; ++j)
        o[j] = o[j] * p.scale + (p.skip.data != nullptr ? p.skip_of(head) * v[j] : 0);
      if (is_inside && channels.first == 0) store_quad(p.o.address(token, head, column), p.o.dtype, o);
    }
    state.for_each_quad(p.state_out, p.state_out.address(sequence.slot, head, column, channels.first),
                        channels, [&](const float (&quad)[kQuad], char* target, bool exists) {
                          if (exists && is_inside) store_quad(target, kStateType, quad);
                        });
  }
}

bool has_whole_quads(const TensorView& view) {
  auto address_bits = reinterpret_cast<uintptr_t>(view.data);
  for (int axis = 0; axis + 1 < view.rank; ++axis)
    address_bits |= view.shape[axis] > 1 ? view.strides[axis] * size_of(view.dtype) : 0;
  return view.strides[view.rank - 1] == 1 && view.shape[view.rank - 1] % kQuad == 0 &&
         address_bits % (kQuad * static_cast<uintptr_t>(size_of(view.dtype))) == 0;
}

}  // namespace

const char* columns_declines(const LinearRecurrenceArgs& args) {
  if (args.k.shape[2] > kLongestColumn) return "it takes dk up to 512";
  const auto tensors = {args.o, args.sequences.state, args.sequences.state_out};
  const bool is_aligned = args.k.shape[2] % kQuad == 0 && std::ranges::all_of(tensors, has_whole_quads);
  return is_aligned ? nullptr
                    : "it takes dk%4=0, and rows of o and the state in aligned runs of four elements";
}

void run_columns(const LinearRecurrenceArgs& args, const Launch& launch) {
  using enum DType;
  copy_unless_in_place(args.sequences.state, args.sequences.state_out, launch);
  const unsigned team = team_block(ceil_div(args.k.shape[2], int64_t{kQuads} * kQuad)).x;
  const int64_t lanes = args.v.shape[2] / kQuad * team,
                units = args.sequences.slots.shape[0] * args.v.shape[1];
  if (lanes == 0) return;
  const int64_t parts = ceil_div(lanes, kThreads);
  // Small states take fewer warps, so that more blocks fit on an SM; but those share the jobs on a token.
  const bool fills_gpu = units * parts > int64_t{kBlocksPerSm} * usable_sms(launch);
  const auto threads =
      static_cast<unsigned>(fills_gpu ? ceil_div(lanes, parts * kWarpSize) * kWarpSize : kThreads);
  const Columns c = {.team = team,
                     .columns = threads / team * kQuad,
                     .blocks_per_head = Divisor(parts),
                     .heads = Divisor(args.v.shape[1]),
                     .items = units * parts,
                     .shared = Recurrence(args)};
  const bool is_wide = args.sequences.state.dtype == f32;
  launch_overlapped(args.state_has_k_last
                        ? (is_wide ? columns_kernel<true, f32> : columns_kernel<true, bf16>)
                        : (is_wide ? columns_kernel<false, f32> : columns_kernel<false, bf16>),
                    {blocks_for(c.items, launch), threads, sizeof(Token)}, launch, c);
}

}  // namespace karat::kernels
