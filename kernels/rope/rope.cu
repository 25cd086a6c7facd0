// rope. A thread takes 16 channels of one token, which are eight pairs or lie past rotary_dim. It finds their
// cosines and sines once and applies them to several heads. Angles are formed and reduced in f64, so the
// error does not grow with the position. With a norm, the lanes of a head add up their squares; if a warp
// cannot hold a head, a first kernel leaves its 1 / RMS in the workspace.
#include "karat/rope.h"

#include <numbers>

#include "common/divisor.cuh"
#include "common/strided.cuh"
#include "common/team.cuh"
#include "common/whole_packs.cuh"

namespace karat::kernels {
namespace {

constexpr int kChannels = 2 * kPackSize;
/// A thread has 128 bytes in flight.
template <int kBytes>
constexpr int kHeadsPerThread = 8 / kBytes;

struct Turn {
  Floats cosine, sine;
};

__device__ KARAT_NOINLINE float2 cosine_and_sine(double half_turns) {
  // Next to this constant, doubles are 2 apart, so adding it rounds to whole turns.
  constexpr double kWholeTurns = 0x1.8p53;
  const auto sine = [](double x) { return sinpif(static_cast<float>(x - (x + kWholeTurns - kWholeTurns))); };
  return {sine(half_turns + 0.5), sine(half_turns)};
}

class Turns {
 public:
  explicit Turns(const RopeArgs& args)
      : positions_(args.positions),
        table_(args.source == RopeSource::table ? args.cos_sin : args.angles),
        source_(args.source),
        pairs_(args.rotary_dim / 2),
        log2_decay_(-std::log2(double{args.theta}) / static_cast<double>(std::max<int64_t>(pairs_, 1))),
        decay_(std::exp2(log2_decay_)),
        slowed_(1 / double{args.factor}),
        ramp_slope_(args.context / (2 * std::numbers::pi) / (double{args.high} - args.low)),
        ramp_start_(-args.low / (double{args.high} - args.low)),
        sign_(args.inverse ? -1 : 1),
        position_rows_(args.sections ? 3 : 1),
        interleaves_(args.sections_interleaved) {
    if (args.sections) std::ranges::copy(*args.sections, sections_);
  }

  [[nodiscard]] __device__ int64_t position_of(int64_t token) const { return positions_.index(0, token); }

  /// Of the eight pairs from `first` on. `position` is position_of(token), whose load has had a head start.
  [[nodiscard]] __device__ __forceinline__ Turn of(int64_t token, int64_t position, int64_t first) const {
    Turn turn = {};
#pragma unroll 1
    for (int row = 0; row < position_rows_; ++row) {
      const unsigned takers = row == 0 ? 0xFF : pairs_of_row(row, first);
      const Turn found = at(row == 0 ? position : positions_.index(row, token), first);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if ((takers >> i & 1) == 0) continue;
        turn.cosine[i] = found.cosine[i];
        turn.sine[i] = sign_ * found.sine[i];
      }
    }
    return turn;
  }

 private:
  /// Bit i says whether pair first + i takes row 1 or 2 of the positions.
  [[nodiscard]] __device__ unsigned pairs_of_row(int row, int64_t first) const {
    const int64_t length = row == 1 ? sections_[1] : sections_[2];
    if (interleaves_) return bits_within(first, 0, 3 * length) & 0b1001001U << (row + 3 - first % 3) % 3;
    const int64_t start = sections_[0] + (row == 1 ? 0 : sections_[1]);
    return bits_within(first, start, start + length);
  }

  template <int kBytes>
  [[nodiscard]] __device__ __forceinline__ Turn from_table(int64_t position, int64_t first) const {
    const Line row = table_.line(position);
    const Pack<kBytes> cosine = load_pack<kBytes>(row, first);
    const Pack<kBytes> sine = load_pack<kBytes>(part_of<kBytes>(row, pairs_, pairs_), first);
    return {widen(cosine, table_.dtype), widen(sine, table_.dtype)};
  }

  [[nodiscard]] __device__ __forceinline__ Turn at(int64_t position, int64_t first) const {
    if (source_ == RopeSource::table) {
      return table_.dtype == DType::f32 ? from_table<4>(position, first) : from_table<2>(position, first);
    }
    const bool is_stored = source_ == RopeSource::angles;
    const Floats stored =
        is_stored ? widen(load_pack<4>(table_.line(position), first), DType::f32) : Floats{};
    double w = is_stored ? 0 : exp2(log2_decay_ * static_cast<double>(first));
    Turn turn;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i, w *= decay_) {
      const double share =
          source_ == RopeSource::llama3 ? fmin(fmax(w * ramp_slope_ + ramp_start_, 0.0), 1.0) : 0;
      const double angle =
          is_stored ? stored[i] : static_cast<double>(position) * w * (share + (1 - share) * slowed_);
      const float2 both = cosine_and_sine(angle * std::numbers::inv_pi);
      turn.cosine[i] = both.x;
      turn.sine[i] = both.y;
    }
    return turn;
  }

  Strided<2> positions_, table_;
  RopeSource source_;
  int64_t pairs_;
  double log2_decay_, decay_, slowed_, ramp_slope_, ramp_start_;
  float sign_;
  int position_rows_;
  bool interleaves_;
  int64_t sections_[3] = {};
};

/// q or k.
struct Side {
  Strided<3> x, y;
  Strided<1> gamma;
  int64_t heads;
  float* rsigma;  ///< [t, heads], with a norm over more than a warp holds
};

struct Rotation {
  Side q, k;
  Turns turns;
  int64_t rotary_dim;
  bool is_interleaved;
  bool is_whole;  ///< every pack that starts within a head
  float inverse_width, epsilon;
  int64_t rotating_lanes, q_groups;
  Divisor lanes;   ///< the threads of one head
  Divisor groups;  ///< of kHeadsPerThread heads, in one token
  int64_t items;
};

/// Where a thread's two packs start in a head, and the channel at which each is cut off.
struct Place {
  int64_t first[2], end[2];

  __device__ Place(const Rotation& p, int64_t lane) {
    const bool rotates = lane < p.rotating_lanes, has_halves = rotates && !p.is_interleaved;
    first[0] = rotates ? lane * (has_halves ? kPackSize : kChannels)
                       : p.rotary_dim + (lane - p.rotating_lanes) * kChannels;
    first[1] = first[0] + (has_halves ? p.rotary_dim / 2 : kPackSize);
    end[1] = rotates ? p.rotary_dim : p.q.x.length;
    end[0] = has_halves ? p.rotary_dim / 2 : end[1];
  }
};

template <bool kIsInterleaved>
__device__ __forceinline__ void rotate(Floats (&x)[2], const Turn& turn) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    float& m = kIsInterleaved ? x[i / 4][i % 4 * 2] : x[0][i];
    float& n = kIsInterleaved ? x[i / 4][i % 4 * 2 + 1] : x[1][i];
    const float rotated = m * turn.cosine[i] - n * turn.sine[i];
    n = n * turn.cosine[i] + m * turn.sine[i];
    m = rotated;
  }
}

/// The whole warp has to call it.
template <int kBytes>
__device__ __forceinline__ float rsigma_of(const Rotation& p, const Pack<kBytes> (&packs)[2]) {
  float squares = 0;
#pragma unroll
  for (const Pack<kBytes>& pack : packs) {
    const Floats x = widen(pack, p.q.x.dtype);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) squares += x[i] * x[i];
  }
  squares = warp_reduce(squares, Sum{}, static_cast<unsigned>(p.lanes.value()));
  return reciprocal_flushing(sqrtf(squares * p.inverse_width + p.epsilon));
}

template <int kBytes>
__global__ void __launch_bounds__(kItemThreads, 2) rope_kernel(const __grid_constant__ Rotation p) {
  constexpr int kHeads = kHeadsPerThread<kBytes>;
  const DType dtype = p.q.x.dtype;
  const bool has_norm = p.q.gamma.data != nullptr;
  for (int64_t item = first_item(); item - threadIdx.x % kWarpSize < p.items; item += item_stride()) {
    const auto [unit, lane] = p.lanes.into(item);
    const auto [token, group] = p.groups.into(unit);
    const Side& side = group < p.q_groups ? p.q : p.k;
    const int64_t first_head = (group < p.q_groups ? group : group - p.q_groups) * kHeads;
    const Place place(p, lane);
    const bool rotates = lane < p.rotating_lanes;
    const bool is_idle = item >= p.items || place.first[0] >= p.q.x.length ||
                         (!rotates && !has_norm && side.x.data == side.y.data);
    const int heads = is_idle ? 0 : static_cast<int>(std::min<int64_t>(side.heads - first_head, kHeads));
    const int64_t position = is_idle ? 0 : p.turns.position_of(token);

    Pack<kBytes> packs[kHeads][2] = {};
    char* x = side.x.address(token, first_head);
#pragma unroll
    for (int head = 0; head < kHeads; ++head, x += side.x.stride_bytes[1]) {
#pragma unroll
      for (int half = 0; half < 2 && head < heads; ++half)
        packs[head][half] =
            load_pack<kBytes>({x, side.x.step, place.end[half]}, place.first[half], p.is_whole);
    }
    const Turn turn = rotates && !is_idle ? p.turns.of(token, position, lane * kPackSize) : Turn{};

    char* y = side.y.address(token, first_head);
#pragma unroll
    for (int head = 0; head < kHeads; ++head, y += side.y.stride_bytes[1]) {
      float rsigma = has_norm && p.q.rsigma == nullptr ? rsigma_of(p, packs[head]) : 0;
      if (head >= heads) continue;
      Floats values[2] = {widen(packs[head][0], dtype), widen(packs[head][1], dtype)};
      if (has_norm) {
        if (side.rsigma != nullptr) rsigma = side.rsigma[token * side.heads + first_head + head];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Floats gamma =
              widen(load_pack<kBytes>(side.gamma.line(), place.first[half], p.is_whole), dtype);
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) values[half][i] = values[half][i] * rsigma * gamma[i];
        }
      }
      if (rotates) p.is_interleaved ? rotate<true>(values, turn) : rotate<false>(values, turn);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store_pack({y, side.y.step, place.end[half]}, place.first[half],
                   rotates || has_norm ? narrow<kBytes>(values[half], dtype) : packs[head][half], p.is_whole);
      }
    }
  }
}

__global__ void __launch_bounds__(kLargestTeam) rsigma_kernel(Side side, int64_t rows, float epsilon) {
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < rows;
       first += int64_t{gridDim.x} * blockDim.y) {
    const int64_t row = first + threadIdx.y;
    const auto [token, head] = divide(row, side.heads);
    float squares = 0;
    for (int64_t col = int64_t{threadIdx.x} * kPackSize; col < side.x.length && row < rows;
         col += int64_t{blockDim.x} * kPackSize) {
      const Floats x = load_floats(side.x.line(token, head), col, side.x.dtype);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) squares += x[i] * x[i];
    }
    squares = team_reduce(squares, Sum{}, 0, shared_memory<float>());
    if (threadIdx.x == 0 && row < rows)
      side.rsigma[row] = 1 / sqrtf(squares / static_cast<float>(side.x.length) + epsilon);
  }
}

int64_t heads_of(const TensorView& x) { return x.present() ? x.shape[1] : 0; }

int64_t lanes_per_head(const RopeArgs& args) {
  return ceil_div(args.rotary_dim, kChannels) + ceil_div(args.q.shape[2] - args.rotary_dim, kChannels);
}

size_t rsigma_bytes(const RopeArgs& args, const Launch& /*launch*/) {
  const bool is_needed = args.q_gamma.present() && lanes_per_head(args) > kWarpSize;
  return is_needed ? args.q.shape[0] * (heads_of(args.q) + heads_of(args.k)) * sizeof(float) : 0;
}

void run_portable(const RopeArgs& args, const Launch& launch) {
  const int64_t tokens = args.q.shape[0], d = args.q.shape[2];
  if (tokens == 0 || d == 0) return;
  const auto tensors = {args.q, args.q_out, args.k, args.k_out, args.q_gamma, args.k_gamma};
  const auto lanes = static_cast<uint64_t>(lanes_per_head(args));
  const bool shuffles = args.q_gamma.present() && lanes <= kWarpSize;
  Rotation p = {.q = {args.q, args.q_out, args.q_gamma, heads_of(args.q), nullptr},
                .k = {args.k, args.k_out, args.k_gamma, heads_of(args.k), nullptr},
                .turns = Turns(args),
                .rotary_dim = args.rotary_dim,
                .is_interleaved = args.style == RopeStyle::interleaved,
                .is_whole = args.rotary_dim % kChannels == 0 && d % kChannels == 0 &&
                            std::ranges::all_of(tensors, has_whole_packs),
                .inverse_width = 1 / static_cast<float>(d),
                .epsilon = args.epsilon,
                .rotating_lanes = ceil_div(args.rotary_dim, kChannels),
                .lanes = Divisor(static_cast<int64_t>(shuffles ? std::bit_ceil(lanes) : lanes))};
  if (rsigma_bytes(args, launch) > 0) {
    p.q.rsigma = static_cast<float*>(launch.workspace);
    p.k.rsigma = p.q.rsigma + tokens * p.q.heads;
    const dim3 block = team_block(ceil_div(d, kChannels));
    for (const Side& side : {p.q, p.k}) {
      const int64_t rows = tokens * side.heads;
      launch_kernel(rsigma_kernel, {blocks_for(ceil_div(rows, block.y), launch), block, kTeamScratchBytes},
                    launch, side, rows, args.epsilon);
    }
  }
  dispatch_size<2, 4>(args.q.dtype, [&](auto bytes) {
    p.q_groups = ceil_div(p.q.heads, kHeadsPerThread<bytes>);
    p.groups = Divisor(p.q_groups + ceil_div(p.k.heads, kHeadsPerThread<bytes>));
    p.items = tokens * p.groups.value() * p.lanes.value();
    launch_kernel(rope_kernel<bytes>, grid_of_items(p.items, launch), launch, p);
  });
}

}  // namespace

Kernels<RopeArgs> RopeArgs::kernels() {
  static constexpr Kernel<RopeArgs> kKernels[] = {
      {.name = "portable", .run = run_portable, .workspace_bytes = rsigma_bytes}};
  return kKernels;
}

}  // namespace karat::kernels
