// block_quantize, per block:   s = rule(max |x|)      q = rn_out(clamp(rn_f32(x * rn_f32(1 / s))))
// block_dequantize:            x = rn_out(rn_f32(q * s))
// Every step is one correctly rounded f32 operation, which makes both ops bit-exact.
#include "reference/ops/block/block.h"
#include "reference/ops/cast/fp8_output.h"

namespace karat {
namespace {

/// One per block; NaN where the block is not finite.
Array<double> block_scales(const Case& c, const Tensor& x) {
  const ScaleBlocks blocks(c);
  const double qmax = format_of(c.dtype("out_dtype")).largest;
  const double floor = c.real("amax_floor");
  const bool is_mx = c.is("scale_rule", "mx");
  const bool rounds_up = c.is("scale_rule", "pow2_up");
  const auto scale_for = [&](double amax) {
    if (std::isinf(amax)) return kNaN;
    if (is_mx) return power_of_two(std::clamp(exponent_of(amax) - exponent_of(qmax), -127, 127));
    const double scale = rn_f32(std::max(amax, floor) / qmax);
    const double power = power_of_two(exponent_of(scale));
    return rounds_up && power < scale ? 2 * power : scale;
  };
  Array<double> scales(count_elements(blocks.shape()));
  const int64_t count = std::ssize(scales);
  parallel_for(count, x.size() / std::max<int64_t>(count, 1),
               [&](int64_t block) { scales[block] = scale_for(blocks.amax(x, block)); });
  return scales;
}

/// The nearest value of the format, ties to the smaller magnitude, and never -0.
double round_ties_to_zero(const Format& format, double y) {
  const double step = ulp(format, y);
  const double magnitude = std::ceil(std::abs(y) / step - 0.5) * step;
  return magnitude > 0 ? std::copysign(magnitude, y) : 0;
}

/// The scale of each element's block.
template <class Scales>
Doubles scales_of(const Scales& scales, const ScaleBlocks& blocks, const Lines& lines) {
  Doubles each(lines.count(), lines.length);
  lines.for_each([&](int64_t i, int64_t at) { each(i) = scales[blocks.block_of(at)]; });
  return each;
}

/// The elements are `values(lines)`: exactly, or to within `relative` if that is not 0. A NaN is unspecified.
void expect(Expectation& expected, double relative, const std::function<Doubles(const Lines&)>& values) {
  expected.overflow = Overflow::saturate;
  expected.add_states();
  if (relative > 0) {
    expected.make_bounded();
  } else {
    expected.make_exact();
  }
  for_each_patch(1, expected.size(), [&](const Lines& lines) {
    const Doubles patch = values(lines);
    if (relative == 0) store(patch, lines, expected.bits, Overflow::saturate);
    lines.for_each([&](int64_t i, int64_t at) {
      if (std::isnan(patch(i))) expected.state[at] = State::unspecified;
      if (relative == 0) return;
      expected.value[at] = patch(i);
      expected.bound[at] = std::abs(patch(i)) * relative;
    });
  });
}

}  // namespace

void block_quantize_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& x = inputs.at("x");
  const ScaleBlocks blocks(c);
  const Array<double> scales = block_scales(c, x);
  const Format& format = format_of(c.dtype("out_dtype"));
  // The amax rule divides twice, by numbers that are not powers of two, so approximate division shows there.
  const bool is_approximate = model.allows(Allowance::fast_math) && c.is("scale_rule", "amax");
  const double division = is_approximate ? model.function() + model.unit() : 0;
  const bool ties_to_zero = c.is("tie", "zero") && !is_approximate;

  expect(expected.at("scale"), division, [&](const Lines& run) -> Doubles {
    return Eigen::Map<const Doubles>(&scales[run.starts.front()], 1, run.length);
  });
  expect(expected.at("q"), 3 * division, [&](const Lines& lines) -> Doubles {
    const Doubles y = rn_f32(load(x, lines) * rn_f32(scales_of(scales, blocks, lines).inverse()));
    return y.unaryExpr([&](double each) {
      return ties_to_zero && !std::isnan(each) ? round_ties_to_zero(format, each) : each;
    });
  });
  excuse_flushed(expected.at("scale"), model, [&](int64_t block) { return is_f32_subnormal(scales[block]); });
  excuse_flushed(expected.at("q"), model, [&](int64_t i) {
    return is_f32_subnormal(x[i]) || is_f32_subnormal(scales[blocks.block_of(i)]);
  });
}

void block_dequantize_reference(const Case& c, const Tensors& inputs, const Model& model,
                                Expected& expected) {
  const Tensor& q = inputs.at("q");
  const Tensor& scale = inputs.at("scale");
  const ScaleBlocks blocks(c);
  Tensor& x = expected.at("x").make_exact();
  for_each_patch(1, x.size(), [&](const Lines& lines) {
    store(rn_f32(load(q, lines) * scales_of(scale, blocks, lines)), lines, x);
  });
  excuse_flushed(expected.at("x"), model, [&](int64_t i) {
    const double s = scale[blocks.block_of(i)];
    return is_f32_subnormal(s) || is_f32_subnormal(q[i] * s);
  });
}

}  // namespace karat
