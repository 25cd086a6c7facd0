#include "attention/problem.cuh"

namespace karat::kernels::attention {
namespace {

constexpr int kThreads = 256;
/// The most blocks that share one stretch of padding.
constexpr int kMostBlocksPerGap = 32;

Side side_of(const Attention& attention, int64_t longest, int64_t slots, const TensorView& lengths,
             const TensorView& totals, const TensorView& offsets) {
  Side side = {.longest = static_cast<int>(std::min(longest, slots)),
               .slots = static_cast<int>(slots),
               .thd = attention.format == AttentionFormat::thd};
  if (side.thd) {
    side.lengths = Strided::of(totals);
    side.offsets = Strided::of(offsets.present() ? offsets : totals);
  } else if (has_padding_mask(attention)) {
    side.lengths = Strided::of(lengths);
  }
  return side;
}

/// The unused slots after a sequence. In thd, sequence -1 stands for those before the first.
__device__ Range gap_after(const Side& side, int sequence, int sequences) {
  const Tokens tokens = sequence >= 0 ? side.tokens(sequence) : Tokens{0, 0};
  const bool has_next = side.thd && sequence + 1 < sequences;
  return {tokens.first_slot + tokens.length, has_next ? side.tokens(sequence + 1).first_slot : side.slots};
}

/// `output` is cleared in words of type T, `words` to a head.
template <class T>
__global__ void clear_padding_kernel(Side side, int sequences, Strided output, int heads, int words,
                                     int blocks_per_gap) {
  const int first = side.thd ? -1 : 0;
  for (int64_t job = blockIdx.x; job < int64_t{sequences - first} * blocks_per_gap; job += gridDim.x) {
    const int sequence = first + static_cast<int>(job / blocks_per_gap);
    const Range gap = gap_after(side, sequence, sequences);
    const int64_t count = int64_t{gap.end - gap.begin} * heads * words;
    for (int64_t i = job % blocks_per_gap * kThreads + threadIdx.x; i < count;
         i += int64_t{blocks_per_gap} * kThreads) {
      const auto [row, word] = divide(i, words);
      const auto [slot, head] = divide(row, heads);
      output.at<T>(sequence, gap.begin + slot, head, word) = T{};
    }
  }
}

__global__ void begin_amax_kernel(unsigned* bits) { *bits = 0; }

}  // namespace

Problem Problem::of(const Attention& attention) {
  const Dims dims = Dims::of(attention);
  const auto [q, k, v] = unpack(attention.inputs, attention);
  const bool causal = attention.mask != AttentionMask::none && attention.mask != AttentionMask::padding;
  const float scale =
      attention.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(dims.d))));
  return {.b = static_cast<int>(dims.b),
          .h = static_cast<int>(dims.h),
          .hk = static_cast<int>(dims.hk),
          .d = static_cast<int>(dims.d),
          .dvo = static_cast<int>(dims.dvo),
          .group = static_cast<int>(dims.h / dims.hk),
          .queries = side_of(attention, dims.sq, dims.q_slots, attention.seqlens_q, attention.cu_seqlens_q,
                             attention.offsets_q),
          .keys = side_of(attention, dims.skv, dims.kv_slots, attention.seqlens_kv, attention.cu_seqlens_kv,
                          attention.offsets_kv),
          .q = Input::of(q),
          .k = Input::of(k),
          .v = Input::of(v),
          .reach_left = reach_of(attention.window_left),
          .reach_right = causal ? 0 : reach_of(attention.window_right),
          .bottom_right = causal ? attention.mask == AttentionMask::causal_bottom_right ||
                                       attention.mask == AttentionMask::padding_causal_bottom_right
                                 : attention.window_align == WindowAlign::bottom_right,
          .chunk = chunk_of(attention.chunk),
          .segment_ids_q = Strided::of(attention.segment_ids_q),
          .segment_ids_kv = Strided::of(attention.segment_ids_kv),
          .scale = scale,
          .bias_scale = attention.bias_type == AttentionBias::pre_scale ? scale : 1,
          .bias = attention.bias_type != AttentionBias::none ? Strided::of(attention.bias) : Strided{},
          .dropout = Dropout::of(attention, dims),
          .lse_in_base_2 = attention.lse_base == LseBase::two,
          .modifiers = Modifiers::of(modifiers_of(attention))};
}

void begin_output(const Problem& problem, const Side& side, const AttentionOutput& canonical_output,
                  const Launch& launch) {
  const TensorView& view = canonical_output.values;
  begin_amax(Amax::of(canonical_output.amax, view.dtype), launch);
  if (!side.ragged() || view.size() == 0) return;

  Strided output = Strided::of(view);
  const auto clear = [&](auto word) {
    const int64_t words = view.shape[kChannel] * size_of(view.dtype) / static_cast<int64_t>(sizeof word);
    // Many short sequences need no more than a block each.
    const int64_t words_per_sequence = view.size() / view.shape[kChannel] * words / std::max(problem.b, 1);
    const auto blocks_per_gap =
        static_cast<int>(std::min<int64_t>(words_per_sequence / kThreads + 1, kMostBlocksPerGap));
    launch_kernel(clear_padding_kernel<decltype(word)>,
                  {blocks_for((int64_t{problem.b} + 1) * blocks_per_gap, launch), kThreads}, launch, side,
                  problem.b, output, static_cast<int>(view.shape[kHead]), static_cast<int>(words),
                  blocks_per_gap);
  };
  if (has_aligned_rows(view)) {
    for (const Axis axis : {kSequence, kSlot, kHead}) output.strides[axis] /= 16 / size_of(view.dtype);
    return clear(uint4{});
  }
  if (size_of(view.dtype) == 4) return clear(uint32_t{});
  if (size_of(view.dtype) == 2) return clear(uint16_t{});
  clear(uint8_t{});
}

void begin_amax(const Amax& amax, const Launch& launch) {
  if (amax.bits != nullptr) launch_kernel(begin_amax_kernel, {.blocks = 1, .threads = 1}, launch, amax.bits);
}

}  // namespace karat::kernels::attention
