// causal_conv1d. In `window`, a thread walks one pack of channels down a run of tokens, with the weights and
// the last tokens in registers. Each sequence's first run has threads of its own, which alone touch its
// state; the other runs lie on a fixed grid. `portable` has a thread for a few tokens of one channel, and a
// later kernel moves its states on.
#include <numbers>

#include "common/divisor.cuh"
#include "common/in_place.h"
#include "common/overlap.cuh"
#include "common/whole_packs.cuh"
#include "recurrent/sequences.cuh"

namespace karat::kernels {
namespace {

constexpr int kWindowBlocksPerSm = 2;
constexpr int kShortestRun = 4, kLongestRun = 64;

struct Convolution {
  Strided<2> x, y, weight;
  Strided<1> bias;
  Strided<3> state, state_out;
  SequenceTable sequences;
  int64_t tokens;
  bool silu;

  explicit Convolution(const CausalConv1dArgs& args)
      : x(args.x),
        y(args.y),
        weight(args.weight),
        bias(args.bias),
        state(args.sequences.state),
        state_out(args.sequences.state_out),
        sequences(args.sequences),
        tokens(args.x.shape[0]),
        silu(args.silu) {}

  /// All channels of a token, which may lie before its sequence. They are zeros if the line has no length.
  [[nodiscard]] __device__ Line input(const Sequence& sequence, int64_t token) const {
    if (token >= sequence.start) return x.line(token);
    const int64_t entry = state.length - (sequence.start - token);
    if (!sequence.has_state || entry < 0) return {x.data, 0, 0};
    return {state.address(sequence.slot, 0, entry), state.stride_bytes[1] / size_of(x.dtype), x.length};
  }
};

__device__ float silu(float x) {
  return x * reciprocal_flushing(1 + exp2_flushing(x * -std::numbers::log2e_v<float>));
}

__device__ __forceinline__ void write_sum(const Convolution& p, int64_t token, int64_t channel, float sum) {
  store_float(p.y.address(token, channel), 0, p.y.dtype, p.silu ? silu(sum) : sum);
}

/// The tokens that a thread of `portable` has.
constexpr int kRun = 8;

/// A run whose inputs are all in `x`. Each is read once for four taps.
template <DType kDType>
__device__ __forceinline__ void convolve_run(const Convolution& p, int64_t first, int64_t channel,
                                             float bias) {
  constexpr int kTaps = 4;
  float sums[kRun];
#pragma unroll
  for (float& sum : sums) sum = bias;
#pragma unroll 1
  for (int64_t tap = 0; tap < p.weight.length; tap += kTaps) {
    const auto taps = static_cast<int>(std::min<int64_t>(p.weight.length - tap, kTaps));
    const char *x = p.x.address(first - p.state.length + tap, channel),
               *weight = p.weight.address(channel, tap);
    float inputs[kRun + kTaps - 1], weights[kTaps];
#pragma unroll
    for (int i = 0; i < kRun + kTaps - 1; ++i, x += p.x.stride_bytes[0])
      inputs[i] = i < kRun || i < kRun + taps - 1 ? load_float(x, 0, kDType) : 0;
#pragma unroll
    for (int j = 0; j < kTaps; ++j, weight += p.weight.stride_bytes[1])
      weights[j] = j < taps ? load_float(weight, 0, kDType) : 0;
#pragma unroll
    for (int at = 0; at < kTaps * kRun && at / kRun < taps; ++at)
      sums[at % kRun] += weights[at / kRun] * inputs[at % kRun + at / kRun];
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) write_sum(p, first + i, channel, sums[i]);
}

__global__ void __launch_bounds__(kItemThreads) element_kernel(const __grid_constant__ Convolution p) {
  using enum DType;
  for (int64_t item = first_item(); item < ceil_div(p.tokens, kRun) * p.x.length; item += item_stride()) {
    const auto [run, channel] = divide(item, p.x.length);
    const int64_t first = run * kRun, end = std::min(first + kRun, p.tokens);
    const float bias = p.bias.data != nullptr ? p.bias.real(channel) : 0;
    Sequence sequence = p.sequences.holding(first);
    if (sequence.slot >= 0 && first - p.state.length >= sequence.start && first + kRun <= sequence.end) {
      p.x.dtype == f32   ? convolve_run<f32>(p, first, channel, bias)
      : p.x.dtype == f16 ? convolve_run<f16>(p, first, channel, bias)
                         : convolve_run<bf16>(p, first, channel, bias);
      continue;
    }
#pragma unroll 1
    for (int64_t token = first; token < end; ++token) {
      if (token >= sequence.end) sequence = p.sequences.holding(token);
      if (sequence.slot < 0) continue;
      float sum = bias;
#pragma unroll 1
      for (int64_t j = 0; j < p.weight.length; ++j) {
        const Line line = p.input(sequence, token - p.state.length + j);
        if (line.length > 0)
          sum += p.weight.real(channel, j) * load_float(line.start, channel * line.step, p.x.dtype);
      }
      write_sum(p, token, channel, sum);
    }
  }
}

/// The entries of a state, for one pack of channels.
template <int kBytes, int kEntries>
struct Entries {
  Pack<kBytes> packs[kEntries] = {};

  /// Where `is_by_channel`, a channel's entries lie side by side, so that a pack of channels is kEntries
  /// aligned packs in another order.
  __device__ __forceinline__ static Entries load(const Strided<3>& state, bool is_by_channel, int slot,
                                                 int64_t col) {
    Entries stored;
    char* first = state.address(slot, col);
#pragma unroll
    for (int j = 0; j < kEntries; ++j) {
      stored.packs[j] = is_by_channel ? whole_pack<kBytes>(first, int64_t{j} * kPackSize)
                                      : load_pack<kBytes>(line_of(state, first, j), 0);
    }
    return is_by_channel ? stored.transposed<kEntries, kPackSize>() : stored;
  }

  __device__ __forceinline__ void store(const Strided<3>& state, bool is_by_channel, int slot,
                                        int64_t col) const {
    const Entries stored = transposed<kPackSize, kEntries>();
    char* first = state.address(slot, col);
#pragma unroll
    for (int j = 0; j < kEntries; ++j) {
      if (is_by_channel) whole_pack<kBytes>(first, int64_t{j} * kPackSize) = stored.packs[j];
      if (!is_by_channel) store_pack(line_of(state, first, j), 0, packs[j]);
    }
  }

 private:
  __device__ __forceinline__ static Line line_of(const Strided<3>& state, char* first, int j) {
    return {first + j * state.stride_bytes[2], state.stride_bytes[1] / kBytes, kPackSize};
  }

  /// All elements, as a matrix of kRows by kCols, from those of its transpose.
  template <int kRows, int kCols>
  [[nodiscard]] __device__ __forceinline__ Entries transposed() const {
    constexpr int kBits = 8 * kBytes;
    Entries result;
#pragma unroll
    for (int to = 0; to < kRows * kCols; ++to) {
      const int from = to % kCols * kRows + to / kCols;
      const uint32_t word = packs[from / kPackSize].words[from % kPackSize * kBits / 32];
      result.packs[to / kPackSize].words[to % kPackSize * kBits / 32] |=
          (word >> from * kBits % 32 & ~0U >> (32 - kBits)) << to * kBits % 32;
    }
    return result;
  }
};

struct Runs {
  int length;  ///< at least w - 1
  bool is_by_channel;
  Divisor packs;
  int64_t later;  ///< how many lie on the grid
  int64_t items;
  Convolution convolution;
};

/// Writes the sequence's new state, and returns the old one.
template <int kBytes, int kEntries>
__device__ __forceinline__ Entries<kBytes, kEntries> exchange_state(const Runs& runs,
                                                                    const Sequence& sequence, int64_t col) {
  const Convolution& p = runs.convolution;
  Entries<kBytes, kEntries> before, after;
  const int length = sequence.end - sequence.start;
#pragma unroll
  for (int j = 0; j < kEntries; ++j) {
    if (length + j >= kEntries)
      after.packs[j] = whole_pack<kBytes>(p.x.address(sequence.end - kEntries + j), col);
  }
  if (sequence.has_state)
    before = Entries<kBytes, kEntries>::load(p.state, runs.is_by_channel, sequence.slot, col);
#pragma unroll
  for (int j = 0; j < kEntries; ++j) {
    if (length + j >= kEntries) continue;
    static_assert(kEntries <= 3, "a sequence that keeps an old entry has one or two tokens");
    const Pack<kBytes>&next = before.packs[std::min(j + 1, kEntries - 1)], &last = before.packs[kEntries - 1];
#pragma unroll
    for (int w = 0; w < 2 * kBytes; ++w)
      after.packs[j].words[w] = length == 1 ? next.words[w] : last.words[w];
  }
  after.store(p.state_out, runs.is_by_channel, sequence.slot, col);
  return before;
}

/// The tokens from `first` to `end` of one sequence. `load_earlier()` gives those before them, while these
/// are on their way.
template <int kBytes, int kTaps, class LoadEarlier>
__device__ __forceinline__ void convolve(const Convolution& p, int64_t first, int64_t end, int64_t col,
                                         const LoadEarlier& load_earlier) {
  constexpr int kBatch = 8 / kBytes;  // the tokens whose loads are in flight
  const DType dtype = p.x.dtype;
  Entries<kBytes, kTaps - 1> before;
  if constexpr (kBytes == 4) before = load_earlier();  // there are no registers for all at once
  char* x = p.x.address(first, col);
  char* y = p.y.address(first, col);
  auto left = static_cast<int>(end - first);
  Pack<kBytes> loaded[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u, x += p.x.stride_bytes[0]) {
    if (u < left) loaded[u] = whole_pack<kBytes>(x, 0);
  }
  Pack<kBytes> stored_weights[kTaps];  // channel by channel
#pragma unroll
  for (int j = 0; j < kTaps; ++j)
    stored_weights[j] = whole_pack<kBytes>(p.weight.address(col), int64_t{j} * kPackSize);
  const Pack<kBytes> stored_bias =
      p.bias.data != nullptr ? whole_pack<kBytes>(p.bias.data, col) : Pack<kBytes>{};
  if constexpr (kBytes == 2) before = load_earlier();
  Floats weights[kTaps];
#pragma unroll
  for (int j = 0; j < kTaps; ++j) weights[j] = widen(stored_weights[j], dtype);
  const Floats bias = widen(stored_bias, dtype);
  Floats window[kTaps];
#pragma unroll
  for (int j = 1; j < kTaps; ++j) window[j] = widen(before.packs[j - 1], dtype);

#pragma unroll 1
  for (; left > 0; left -= kBatch) {
#pragma unroll
    for (int u = 0; u < kBatch; ++u, x += p.x.stride_bytes[0], y += p.y.stride_bytes[0]) {
      if (u >= left) return;
#pragma unroll
      for (int j = 1; j < kTaps; ++j) window[j - 1] = window[j];
      window[kTaps - 1] = widen(loaded[u], dtype);
      if (u + kBatch < left) loaded[u] = whole_pack<kBytes>(x, 0);
      Floats sums = bias;
#pragma unroll
      for (int tap = 0; tap < kPackSize * kTaps; ++tap)
        sums[tap / kTaps] += weights[tap / kPackSize][tap % kPackSize] * window[tap % kTaps][tap / kTaps];
#pragma unroll
      for (int i = 0; i < kPackSize && p.silu; ++i) sums[i] = silu(sums[i]);
      whole_pack<kBytes>(y, 0) = narrow<kBytes>(sums, dtype);
    }
  }
}

template <int kBytes, int kTaps>
__global__ void __launch_bounds__(kItemThreads, kWindowBlocksPerSm)
    window_kernel(const __grid_constant__ Runs runs) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Convolution& p = runs.convolution;
  for (int64_t item = first_item(); item < runs.items; item += item_stride()) {
    const auto [run, pack] = runs.packs.into(item);
    // The runs of the grid come first, as they may be the longer ones. That of token 0 would be empty.
    const int64_t col = pack * kPackSize, on_grid = (run + 1) * runs.length, b = run - runs.later;
    const Sequence sequence = b >= 0 ? p.sequences.at(b) : p.sequences.holding(on_grid);
    const int64_t second_run = int64_t{sequence.start} + runs.length;
    const int64_t first = b >= 0 ? sequence.start : std::max(on_grid, second_run);
    const int64_t end = std::min<int64_t>(b >= 0 ? second_run : on_grid + runs.length, sequence.end);
    if (sequence.slot < 0 || first >= end) continue;
    convolve<kBytes, kTaps>(p, first, end, col, [&] {
      if (b >= 0) return exchange_state<kBytes, kTaps - 1>(runs, sequence, col);
      Entries<kBytes, kTaps - 1> before;
#pragma unroll
      for (int j = 0; j < kTaps - 1; ++j)
        before.packs[j] = whole_pack<kBytes>(p.x.address(first - (kTaps - 1) + j), col);
      return before;
    });
  }
}

/// A thread takes one channel of one sequence, oldest entry first, so it never reads what it has written.
template <class Bits>
__global__ void __launch_bounds__(kItemThreads) state_kernel(Convolution p) {
  for (int64_t item = first_item(); item < p.sequences.count() * p.x.length; item += item_stride()) {
    const auto [b, channel] = divide(item, p.x.length);
    const Sequence sequence = p.sequences.at(b);
    if (sequence.slot < 0 || sequence.start == sequence.end) continue;
#pragma unroll 1
    for (int64_t j = 0; j < p.state.length; ++j) {
      const Line line = p.input(sequence, sequence.end - p.state.length + j);
      p.state_out.at<Bits>(sequence.slot, channel, j) =
          line.length > 0 ? reinterpret_cast<const Bits*>(line.start)[channel * line.step] : 0;
    }
  }
}

const char* window_declines(const CausalConv1dArgs& args) {
  const int64_t taps = args.weight.shape[1];
  if (taps < 2 || taps > 4) return "it takes w from 2 to 4";
  const bool is_aligned = has_whole_packs(args.x) && has_whole_packs(args.y) && has_whole_packs(args.bias) &&
                          args.weight.is_dense() && reinterpret_cast<uintptr_t>(args.weight.data) % 16 == 0;
  return is_aligned ? nullptr
                    : "it takes channels that lie side by side in aligned packs of 8, and a dense weight";
}

bool is_by_channel(const TensorView& state) {
  const uintptr_t address_bits =
      reinterpret_cast<uintptr_t>(state.data) | state.strides[0] * size_of(state.dtype);
  return state.strides[2] == 1 && state.strides[1] == state.shape[2] && address_bits % 16 == 0;
}

void run_window(const CausalConv1dArgs& args, const Launch& launch) {
  copy_unless_in_place(args.sequences.state, args.sequences.state_out, launch);
  if (args.x.size() == 0) return;
  const Convolution p(args);
  const int64_t packs = p.x.length / kPackSize;
  // The longest runs that make whole waves of threads.
  const int64_t wave = int64_t{kItemThreads} * kWindowBlocksPerSm * usable_sms(launch);
  const int64_t in_waves = ceil_div(p.tokens * packs, wave * kLongestRun) * wave / packs;
  const int64_t on_grid = std::max({in_waves - p.sequences.count(), in_waves / 2, int64_t{1}});
  const auto length =
      static_cast<int>(std::clamp<int64_t>(ceil_div(p.tokens, on_grid), kShortestRun, kLongestRun));
  const int64_t later = (p.tokens - 1) / length;
  const Runs runs = {length,
                     is_by_channel(args.sequences.state) && is_by_channel(args.sequences.state_out),
                     Divisor(packs),
                     later,
                     (later + p.sequences.count()) * packs,
                     p};
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    const auto kernels =
        std::array{window_kernel<bytes, 2>, window_kernel<bytes, 3>, window_kernel<bytes, 4>};
    launch_overlapped(kernels.at(p.weight.length - 2), grid_of_items(runs.items, launch), launch, runs);
  });
}

void run_portable(const CausalConv1dArgs& args, const Launch& launch) {
  const Convolution p(args);
  launch_kernel(element_kernel, grid_of_items(ceil_div(p.tokens, kRun) * p.x.length, launch), launch, p);
  copy_unless_in_place(args.sequences.state, args.sequences.state_out, launch);
  launch_kernel(args.x.dtype == DType::f32 ? state_kernel<uint32_t> : state_kernel<uint16_t>,
                grid_of_items(p.sequences.count() * p.x.length, launch), launch, p);
}

}  // namespace

Kernels<CausalConv1dArgs> CausalConv1dArgs::kernels() {
  static constexpr Kernel<CausalConv1dArgs> kKernels[] = {
      {.name = "window",
       .run = run_window,
       .declines = window_declines,
       .where = "w=2,3,4 c%8=0 strides=any align=1 empty=true alias=true x.strides=padded x.align=16 "
                "y.strides=padded y.align=16 weight.strides=dense bias.strides=dense bias.align=16"},
      {.name = "portable", .run = run_portable}};
  return kKernels;
}

}  // namespace karat::kernels
