// What the forward softmax kernels share: a line's scores and results, and the choice of a form.
#pragma once

#include "common/convert.cuh"
#include "common/team.cuh"
#include "softmax/lines.cuh"

namespace karat::kernels::softmax {

inline constexpr float kLog2e = 1.4426950408889634F;
inline constexpr float kMaskFill = -10000;

/// The plain forms are for unmasked lines of whole, aligned packs. Without checks their loops unroll, and
/// 16-bit elements need that to keep up with memory.
enum class Form : uint8_t { general, scales_first, plain_f16, plain_bf16 };

/// A score is x, or x * scale in Form::scales_first; y is proportional to 2^((score - max) *
/// to_exponent). An ordinary positive scale keeps the order of the scores, so it can wait and join log2(e).
struct Problem {
  LineLayout layout;
  LineTensor x, y, mask;
  int64_t packs;  ///< per line
  DType dtype;
  float scale;
  float to_exponent;
  bool fills_hidden;
  float empty_value;
};

/// One team's line, by packs. A team without a line gets an empty one and still takes part in the reductions.
template <int kBytes, Form kForm, class Index>
class SoftmaxLine {
  static constexpr bool kScalesFirst = kForm == Form::scales_first;

 public:
  static constexpr bool kPlain = kForm == Form::plain_f16 || kForm == Form::plain_bf16;

  __device__ SoftmaxLine(const Problem& problem, int64_t line) : problem_(problem) {
    const bool exists = line < problem.layout.count();
    const auto length = static_cast<Index>(exists ? problem.layout.length() : 0);
    const LinePosition at = problem.layout.position(exists ? line : 0);
    const int first = kPlain ? 0 : first_pack_start<kBytes>(problem.y.line(at, length));
    x_ = {problem.x.line(at, length), first};
    y_ = {problem.y.line(at, length), first};
    if (problem.mask.data != nullptr) mask_ = problem.mask.line(at, length);
    range_ = problem.layout.visible(at, length);
    if (problem.mask.data == nullptr && range_.begin < range_.end) {
      visible_packs_ =
          PackRange<Index>::within(first, static_cast<Index>(range_.begin), static_cast<Index>(range_.end));
    }
  }

  [[nodiscard]] __device__ const PackedLine<kBytes, Index>& x() const { return x_; }
  [[nodiscard]] __device__ Index packs() const {
    return x_.line().length > 0 ? static_cast<Index>(problem_.packs) : 0;
  }

  [[nodiscard]] __device__ __forceinline__ Floats scores(const Pack<kBytes>& bits, Index p) const {
    Floats z = widen(bits, dtype());
    if constexpr (kScalesFirst) {
#pragma unroll
      for (float& value : z.values)
        value = __fmul_rn(value, problem_.scale);  // fused with z - m, it would miss m
    }
    if (kPlain || visible_packs_.contains(p)) return z;
    const unsigned visible = visible_bits(x_.start(p));
    const unsigned filled =
        kScalesFirst && problem_.fills_hidden ? bits_within(x_.start(p), 0, x_.line().length) : 0;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if ((visible >> i & 1) == 0) z[i] = (filled >> i & 1) != 0 ? kMaskFill : -INFINITY;
    }
    return z;
  }

  /// The sum is at least 1 in the end, so terms below the normal range do not matter. A maximum of -infinity
  /// means that nothing is visible yet.
  [[nodiscard]] __device__ __forceinline__ float sum_of_exp(const Floats& z, float max) const {
    const float reference = max == -INFINITY ? 0 : max;
    float sum = 0;
#pragma unroll
    for (const float value : z.values) sum += exp2_flushing((value - reference) * problem_.to_exponent);
    return sum;
  }

  /// Moves a sum of exponentials from one maximum to a larger one.
  [[nodiscard]] __device__ float rescale(float sum, float from, float to) const {
    return from == to ? sum : sum * exp2_flushing((from - to) * problem_.to_exponent);
  }

  __device__ __forceinline__ void store(Floats z, Index p, float max, float inverse_sum) const {
    if ((!kPlain && max == -INFINITY) || (kScalesFirst && problem_.fills_hidden && max == kMaskFill)) {
#pragma unroll
      for (float& value : z.values) value = problem_.empty_value;
    } else {
#pragma unroll
      for (float& value : z.values) value = probability(value - max, inverse_sum);
    }
    if (!kPlain) return y_.store(p, narrow<kBytes>(z, dtype()));
    *y_.address(p) = narrow<kBytes>(z, dtype());
  }

 private:
  [[nodiscard]] __device__ DType dtype() const {
    return !kPlain ? problem_.dtype : kForm == Form::plain_f16 ? DType::f16 : DType::bf16;
  }

  /// The subnormals of bf16 end at 2^-133, so lifting the exponent by 9 lets the one-instruction exp2 reach
  /// them.
  [[nodiscard]] __device__ float probability(float below_max, float inverse_sum) const {
    if constexpr (kBytes == 4) return exp2f(below_max * problem_.to_exponent) * inverse_sum;
    return exp2_flushing(fmaf(below_max, problem_.to_exponent, 9)) * (inverse_sum * 0x1p-9F);
  }

  [[nodiscard]] __device__ __forceinline__ unsigned visible_bits(int64_t first) const {
    const unsigned visible = bits_within(first, range_.begin, range_.end);
    if (problem_.mask.data == nullptr) return visible;
    const Pack<1> bytes = load_pack<1>(mask_, first);
    // The product gathers the low bits of four bytes in its top byte.
    const auto gather = [](uint32_t word) { return (word & 0x01010101) * 0x01020408 >> 24; };
    return visible & ~(gather(bytes.words[0]) | gather(bytes.words[1]) << 4);
  }

  const Problem& problem_;
  PackedLine<kBytes, Index> x_, y_;
  Line mask_{};
  VisibleRange range_;
  PackRange<Index> visible_packs_;
};

__device__ __forceinline__ float largest(const Floats& z, float max) {
#pragma unroll
  for (const float value : z.values) max = fmaxf(max, value);
  return max;
}

/// Of some of a line's scores: their maximum, and their sum of exponentials from it.
struct Partial {
  float max = -INFINITY;
  float sum = 0;
};

/// The whole block has to call it.
template <class SoftmaxLine>
__device__ __forceinline__ Partial join_team(const SoftmaxLine& line, const Partial& own, float* scratch) {
  const float max = team_reduce(own.max, Max{}, -INFINITY, scratch);
  return {max, team_reduce(line.rescale(own.sum, own.max, max), Sum{}, 0, scratch)};
}

inline bool fills_hidden(const SoftmaxFwdArgs& args) {
  return args.mask == SoftmaxMask::tensor && args.mask_fill == MaskFill::minus_10000;
}

/// Outside these scales, x - max could overflow or underflow where the scaled scores do not.
inline bool scales_first(const SoftmaxFwdArgs& args) {
  return fills_hidden(args) || args.scale < 0x1p-20F || args.scale > 0x1p20F;
}

inline int64_t line_packs(const SoftmaxFwdArgs& args) {
  return packs_per_line(args.y, reduced_axis(args.axis), args.y.shape[reduced_axis(args.axis)]);
}

inline bool is_plain(const SoftmaxFwdArgs& args) {
  const int axis = reduced_axis(args.axis);
  return args.mask == SoftmaxMask::none && !scales_first(args) && args.x.shape[axis] % kPackSize == 0 &&
         lines_are_aligned(args.x, axis) && lines_are_aligned(args.y, axis);
}

/// Calls `body<kBytes, kForm>()`.
template <class Body>
void dispatch_form(const SoftmaxFwdArgs& args, const Body& body) {
  if (is_plain(args) && args.x.dtype == DType::f16) return body.template operator()<2, Form::plain_f16>();
  if (is_plain(args) && args.x.dtype == DType::bf16) return body.template operator()<2, Form::plain_bf16>();
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    if (scales_first(args)) return body.template operator()<decltype(bytes)::value, Form::scales_first>();
    body.template operator()<decltype(bytes)::value, Form::general>();
  });
}

inline Problem problem_of(const SoftmaxFwdArgs& args) {
  const LineLayout layout(args.x, args.axis, args.mask);
  const bool is_uniform = args.empty_row == EmptyRow::uniform && !fills_hidden(args);
  return {.layout = layout,
          .x = LineTensor::of(args.x, args.axis, layout.length()),
          .y = LineTensor::of(args.y, args.axis, layout.length()),
          .mask = args.mask == SoftmaxMask::tensor
                      ? LineTensor::of(args.mask_tensor, args.axis, layout.length())
                      : LineTensor{},
          .packs = line_packs(args),
          .dtype = args.x.dtype,
          .scale = args.scale,
          .to_exponent = scales_first(args) ? kLog2e : args.scale * kLog2e,
          .fills_hidden = fills_hidden(args),
          .empty_value = is_uniform ? 1 / static_cast<float>(layout.length()) : 0};
}

const char* split_declines(const SoftmaxFwdArgs& args);
size_t split_workspace_bytes(const SoftmaxFwdArgs& args, const Launch& launch);
void run_split(const SoftmaxFwdArgs& args, const Launch& launch);

const char* cluster_declines(const SoftmaxFwdArgs& args);
void run_cluster(const SoftmaxFwdArgs& args, const Launch& launch);

}  // namespace karat::kernels::softmax
