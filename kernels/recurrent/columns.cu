// linear_recurrence, token by token, with the state in registers: the kernel for decoding.
//
// A team of lanes takes four columns of a state through its sequence. A lane holds 16 channels of each, in
// quads of four, so that either layout of the state moves in 16-byte pieces.
#include "common/in_place.h"
#include "common/team.cuh"
#include "recurrent/recurrence.cuh"

namespace karat::kernels {
namespace {

constexpr int kQuad = 4;
constexpr int kQuads = 4;  // of channels, in a lane
constexpr int kThreads = 128;
constexpr int64_t kLongestColumn = int64_t{kWarpSize} * kQuads * kQuad;

/// Four neighbouring elements as they are stored: 16-bit ones fill two words.
__device__ __forceinline__ uint4 load_quad(const char* source, DType dtype, bool is_inside) {
  uint4 bits = {};
  if (is_inside && dtype == DType::f32) bits = *reinterpret_cast<const uint4*>(source);
  if (is_inside && dtype != DType::f32) {
    const uint2 half = *reinterpret_cast<const uint2*>(source);
    bits.x = half.x;
    bits.y = half.y;
  }
  return bits;
}

__device__ __forceinline__ void widen_quad(uint4 bits, DType dtype, float (&values)[kQuad]) {
  const bool is_wide = dtype == DType::f32;
  const float2 low =
      is_wide ? float2{__uint_as_float(bits.x), __uint_as_float(bits.y)} : widen_pair(bits.x, dtype);
  const float2 high =
      is_wide ? float2{__uint_as_float(bits.z), __uint_as_float(bits.w)} : widen_pair(bits.y, dtype);
  values[0] = low.x;
  values[1] = low.y;
  values[2] = high.x;
  values[3] = high.y;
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

using Vector = float[kQuads][kQuad];

/// A lane's part of the state. Which of its two inner indices is the channel follows the layout.
template <bool kHasKLast>
struct Patch {
  float values[kQuads][kQuad][kQuad];

  __device__ __forceinline__ float& at(int u, int channel, int column) {
    return kHasKLast ? values[u][column][channel] : values[u][channel][column];
  }

  /// Calls `visit(quad, its address, whether it exists)`.
  template <class Visit>
  __device__ __forceinline__ void for_each_quad(const Strided<4>& state, char* column,
                                                const Channels& channels, const Visit& visit) {
#pragma unroll
    for (int u = 0; u < kQuads; ++u) {
      char* address = column + channels.of(u) * state.stride_bytes[3];
#pragma unroll
      for (int i = 0; i < kQuad; ++i, address += state.stride_bytes[kHasKLast ? 2 : 3])
        visit(values[u][i], address, channels.has(u));
    }
  }
};

struct Columns {
  Recurrence shared;
  unsigned team;  ///< the lanes of four columns
  int64_t warps_per_head;
};

/// The whole warp has to call it.
__device__ __forceinline__ void prepare_vector(const Columns& c, const uint4 (&bits)[kQuads], Vector& x) {
  float squares = 0;
#pragma unroll
  for (int u = 0; u < kQuads; ++u) {
    widen_quad(bits[u], c.shared.k.dtype, x[u]);
#pragma unroll
    for (const float each : x[u]) squares += each * each;
  }
  if (!c.shared.l2norm) return;
  const float factor = Recurrence::inverse_norm(warp_reduce(squares, Sum{}, c.team));
#pragma unroll
  for (int i = 0; i < kQuads * kQuad; ++i) x[i / kQuad][i % kQuad] *= factor;
}

template <bool kHasKLast>
__device__ __forceinline__ void project(const Columns& c, const Vector& x, Patch<kHasKLast>& state,
                                        float (&sums)[kQuad]) {
#pragma unroll
  for (int column = 0; column < kQuad; ++column) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kQuads * kQuad; ++i)
      sum += x[i / kQuad][i % kQuad] * state.at(i / kQuad, i % kQuad, column);
    sums[column] = warp_reduce(sum, Sum{}, c.team);
  }
}

template <bool kHasKLast>
__device__ __forceinline__ void step(const Columns& c, const Channels& channels, int64_t token, int64_t head,
                                     int64_t column, Patch<kHasKLast>& state) {
  const Recurrence& p = c.shared;
  const bool is_inside = column < p.v.length;
  const int64_t key_head = p.key_head(head);
  uint4 keys[kQuads], queries[kQuads];
#pragma unroll
  for (int u = 0; u < kQuads; ++u) {
    keys[u] = load_quad(p.k.address(token, key_head, channels.of(u)), p.k.dtype, channels.has(u));
    queries[u] = load_quad(p.q.address(token, key_head, channels.of(u)), p.q.dtype, channels.has(u));
  }
  const uint4 values = load_quad(p.v.address(token, head, column), p.v.dtype, is_inside);
  const float given_beta = p.beta.real(token, head);
  const float head_decay = p.decays_by_channel ? 0 : p.decay_of(p.g.at<float>(0, token, head), head);
#pragma unroll
  for (int u = 0; u < kQuads; ++u) {
    float decays[kQuad] = {head_decay, head_decay, head_decay, head_decay};
    if (p.decays_by_channel && channels.has(u)) {
      widen_quad(load_quad(p.g.address(token, head, channels.of(u)), DType::f32, true), DType::f32, decays);
#pragma unroll
      for (float& decay : decays) decay = p.decay_of(decay, head);
    }
#pragma unroll
    for (int i = 0; i < kQuad * kQuad; ++i) state.at(u, i / kQuad, i % kQuad) *= decays[i / kQuad];
  }

  Vector x;
  float v[kQuad], sums[kQuad] = {};
  widen_quad(values, p.v.dtype, v);
  prepare_vector(c, keys, x);
  if (p.is_delta) project(c, x, state, sums);
  const float beta = p.beta_of(given_beta);
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    const float written = beta * (v[j] - sums[j]);
#pragma unroll
    for (int i = 0; i < kQuads * kQuad; ++i)
      state.at(i / kQuad, i % kQuad, j) += x[i / kQuad][i % kQuad] * written;
  }
  prepare_vector(c, queries, x);
  project(c, x, state, sums);
#pragma unroll
  for (int j = 0; j < kQuad; ++j)
    sums[j] = sums[j] * p.scale + (p.skip.data != nullptr ? p.skip_of(head) * v[j] : 0);
  if (is_inside && channels.first == 0) store_quad(p.o.address(token, head, column), p.o.dtype, sums);
}

template <bool kHasKLast>
__global__ void __launch_bounds__(kThreads, 3) columns_kernel(const __grid_constant__ Columns c) {
  const Recurrence& p = c.shared;
  const unsigned lane = threadIdx.x % kWarpSize;
  const Channels channels = {static_cast<int>(lane % c.team * kQuad), static_cast<int>(c.team * kQuad),
                             static_cast<int>(p.k.length)};
  const int64_t warps = p.sequences.count() * p.hv * c.warps_per_head;
  for (int64_t warp = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize; warp < warps;
       warp += int64_t{gridDim.x} * (kThreads / kWarpSize)) {
    const auto [unit, part] = divide(warp, c.warps_per_head);
    const int64_t b = divide(unit, p.hv).quotient, head = unit - b * p.hv;
    const Sequence sequence = p.sequences.at(b);
    if (sequence.slot < 0 || sequence.start == sequence.end) continue;
    // A team past the last column takes part in the shuffles, on zeros.
    const int64_t column = (part * (kWarpSize / c.team) + lane / c.team) * kQuad;
    const bool is_inside = column < p.v.length, is_read = is_inside && sequence.has_state;
    Patch<kHasKLast> state;
    const auto load = [&](DType dtype) {  // with a constant dtype, no load waits for another
      state.for_each_quad(p.state, p.state.address(sequence.slot, head, column), channels,
                          [&](float (&quad)[kQuad], const char* source, bool exists) {
                            widen_quad(load_quad(source, dtype, exists && is_read), dtype, quad);
                          });
    };
    p.state.dtype == DType::f32 ? load(DType::f32) : load(DType::bf16);
    for (int64_t token = sequence.start; token < sequence.end; ++token)
      step(c, channels, token, head, column, state);
    const DType dtype = p.state.dtype == DType::f32 ? DType::f32 : DType::bf16;
    state.for_each_quad(p.state_out, p.state_out.address(sequence.slot, head, column), channels,
                        [&](const float (&quad)[kQuad], char* target, bool exists) {
                          if (exists && is_inside) store_quad(target, dtype, quad);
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
  const auto tensors = {args.q, args.k, args.v, args.o, args.sequences.state, args.sequences.state_out};
  const bool is_aligned =
      std::ranges::all_of(tensors, has_whole_quads) && (args.g.rank == 2 || has_whole_quads(args.g));
  return is_aligned ? nullptr : "it takes rows that are made of aligned runs of four elements";
}

void run_columns(const LinearRecurrenceArgs& args, const Launch& launch) {
  copy_unless_in_place(args.sequences.state, args.sequences.state_out, launch);
  const unsigned team = team_block(ceil_div(args.k.shape[2], int64_t{kQuads} * kQuad)).x;
  const Columns c = {Recurrence(args), team, ceil_div(args.v.shape[2] / kQuad * team, kWarpSize)};
  const int64_t threads = c.shared.sequences.count() * c.shared.hv * c.warps_per_head * kWarpSize;
  launch_kernel(args.state_has_k_last ? columns_kernel<true> : columns_kernel<false>,
                {blocks_for(ceil_div(threads, kThreads), launch), kThreads}, launch, c);
}

}  // namespace karat::kernels
