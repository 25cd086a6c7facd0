// block_quantize, per block:   s = rule(max |x|)      q = rn_out(clamp(rn_f32(x * rn_f32(1 / s))))
//                              into i8:               q = rn_out(rn_f32(x / s))
// block_dequantize:            x = rn_out(rn_f32(q * s))
// Every step is one correctly rounded f32 operation, which makes both ops bit-exact. NVFP4 is not: projects
// apply its global scale in different orders.
#include "reference/ops/block/quantized_result.h"
#include "reference/ops/cast/fp8_output.h"

namespace karat {
namespace {

/// One per block; NaN where the block is not finite.
Array<double> block_scales(const ScaleRule& rule, const ScaleBlocks& blocks, const Tensor& x) {
  Array<double> scales(count_elements(blocks.shape()));
  parallel_for(std::ssize(scales), blocks.largest_size(), [&](int64_t block) {
    double amax = 0;
    blocks.for_each_in(
        block, [&](int64_t i) { amax = std::isnan(x[i]) ? kInfinity : std::max(amax, std::abs(x[i])); });
    scales[block] = std::isinf(amax) ? kNaN : rule.scale_for(amax);
  });
  return scales;
}

/// The nearest value of the format. A tie goes away from zero, or else toward it, and then -0 becomes +0.
double round_ties(const Format& format, double y, bool away) {
  const double step = is_integer(format.dtype) ? 1 : ulp(format, y);
  const double steps = std::abs(y) / step;
  const double magnitude = (away ? std::round(steps) : std::ceil(steps - 0.5)) * step;
  return magnitude > 0 || away ? std::copysign(magnitude, y) : 0;
}

/// `x` as a result without an error.
Expectation exact_result(const Tensors& inputs, const Model& model) {
  const Precision precision(model);
  Expectation result = {.dtype = DType::f32, .shape = inputs.at("x").shape()};
  result.make_bounded();
  result.add_states();
  for_each_patch(1, result.size(),
                 [&](const Lines& lines) { store(precision.input(inputs, "x", lines), lines, result); });
  return result;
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
  expected.overflow = expected.dtype == DType::f16 ? Overflow::standard : Overflow::saturate;
  expected.add_states();
  if (relative > 0) {
    expected.make_bounded();
  } else {
    expected.make_exact();
  }
  for_each_patch(1, expected.size(), [&](const Lines& lines) {
    const Doubles patch = values(lines);
    if (relative == 0) store(patch, lines, expected.bits, expected.overflow);
    lines.for_each([&](int64_t i, int64_t at) {
      if (std::isnan(patch(i))) expected.state[at] = State::unspecified;
      if (relative == 0) return;
      expected.value[at] = patch(i);
      expected.bound[at] = std::abs(patch(i)) * relative;
    });
  });
}

}  // namespace

ScaleRule::ScaleRule(const Case& c, const Tensors& inputs)
    : is_mx_(c.is("scale_rule", "mx")),
      rounds_up_(c.is("scale_rule", "pow2_up")),
      is_nvfp4_(is_nvfp4(c)),
      qmax_(format_of(c.dtype("out_dtype")).largest),
      floor_(c.real("amax_floor")),
      global_scale_(is_nvfp4_ ? inputs.at("global_scale")[0] : 1) {}

double ScaleRule::scale_for(double amax, double error) const {
  if (is_mx_) return power_of_two(std::clamp(exponent_of(amax) - exponent_of(qmax_), -127, 127));
  if (is_nvfp4_) return round_to(DType::e4m3, amax * global_scale_ / qmax_ * error, Overflow::saturate);
  const double scale = rn_f32(std::max(amax, floor_) / qmax_ * error);
  const double power = power_of_two(exponent_of(scale));
  return rounds_up_ && power < scale ? 2 * power : scale;
}

void block_quantize_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  if (is_nvfp4(c)) return expect_quantized(c, inputs, model, exact_result(inputs, model), expected);
  const Tensor& x = inputs.at("x");
  const ScaleBlocks blocks(c, x.shape());
  const Array<double> scales = block_scales(ScaleRule(c, inputs), blocks, x);
  const Format& format = format_of(c.dtype("out_dtype"));
  // The amax rule divides twice, by numbers that are not powers of two, so approximate division shows there.
  const bool is_approximate = model.allows(Allowance::fast_math) && c.is("scale_rule", "amax");
  const double division = is_approximate ? model.function() + model.unit() : 0;
  const bool ties_to_even = c.is("tie", "even") || is_approximate;
  const bool ties_away = c.is("tie", "away");

  std::vector<double> stored(expected.at("scale").size(), kNaN);
  const ScaleOrder place(c, blocks.shape()[1]);
  parallel_for(std::ssize(scales), [&](int64_t block) { stored[place(block)] = scales[block]; });
  expect(expected.at("scale"), division, [&](const Lines& run) -> Doubles {
    return Eigen::Map<const Doubles>(&stored[run.starts.front()], 1, run.length);
  });
  expect(expected.at("q"), 3 * division, [&](const Lines& lines) -> Doubles {
    const Doubles s = scales_of(scales, blocks, lines);
    const Doubles y =
        is_integer(format.dtype) ? rn_f32(load(x, lines) / s) : rn_f32(load(x, lines) * rn_f32(s.inverse()));
    return y.unaryExpr([&](double each) {
      return ties_to_even || std::isnan(each) ? each : round_ties(format, each, ties_away);
    });
  });
  excuse_flushed(expected.at("scale"), model, [&](int64_t i) { return is_f32_subnormal(stored[i]); });
  excuse_flushed(expected.at("q"), model, [&](int64_t i) {
    return is_f32_subnormal(x[i]) || is_f32_subnormal(scales[blocks.block_of(i)]);
  });
}

Objection check_nvfp4(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model) {
  return is_nvfp4(c) ? check_quantized(c, inputs, outputs, model, exact_result(inputs, model)) : std::nullopt;
}

void block_dequantize_reference(const Case& c, const Tensors& inputs, const Model& model,
                                Expected& expected) {
  const Tensor& q = inputs.at("q");
  const ScaleBlocks blocks(c, q.shape());
  const Tensor scale = plain_scales(c, inputs.at("scale"), blocks.shape());
  if (inputs.contains("global_scale")) {
    const Precision precision(model, c.dtype("out_dtype"));
    const Estimates global_scale = precision.input(inputs, "global_scale", Lines::run(0, 1));
    Expectation& x = bounded(expected, "x");
    return for_each_patch(1, x.size(), [&](const Lines& lines) {
      const Estimates codes = precision.input(inputs, "q", lines),
                      s = precision.exact(scales_of(scale, blocks, lines));
      store(either(codes * s / global_scale, codes * (s / global_scale)), lines, x);
    });
  }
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
