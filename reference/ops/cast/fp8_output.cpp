#include "reference/ops/cast/fp8_output.h"

namespace karat {
namespace {

Overflow overflow_of(const Case& c) { return c.flag("saturate") ? Overflow::saturate : Overflow::standard; }

/// Adds `amax_in`, and returns whether the result is NaN.
bool complete_amax(const Case& c, const Tensors& inputs, Amax& amax) {
  if (inputs.contains("amax_in")) amax.add(load(inputs.at("amax_in"), Lines::run(0, 1)));
  return amax.saw_nan() && c.is("amax_nan", "propagate");
}

void expect_scale_inv(const Tensors& inputs, const Model& model, Expected& expected) {
  const double scale = inputs.at("scale")[0];
  Expectation& scale_inv = expected.at("scale_inv");
  if (!model.allows(Allowance::fast_math)) {
    scale_inv.make_exact().set(0, 1 / scale);
  } else {
    scale_inv.make_bounded();
    scale_inv.value[0] = 1 / scale;
    scale_inv.bound[0] = model.function() / scale;
  }
  excuse_flushed(scale_inv, model,
                 [&](int64_t) { return is_f32_subnormal(scale) || is_f32_subnormal(1 / scale); });
}

}  // namespace

void cast_exact(const Case& c, const Tensors& inputs, const Model& model, const Tensor& r,
                const std::string& name, Expected& expected) {
  const bool is_scaled = has_fp8_output(c);
  const double scale = is_scaled ? inputs.at("scale")[0] : 1;
  Expectation& result = expected.at(name);
  result.overflow = is_scaled ? overflow_of(c) : Overflow::standard;
  Tensor& bits = result.make_exact();
  Amax amax;
  for_each_patch(1, r.size(), [&](const Lines& lines) {
    const Doubles values = load(r, lines);
    store(rn_f32(values * scale), lines, bits, result.overflow);
    amax.add(values);
  });
  excuse_flushed(result, model, [&](int64_t i) { return is_f32_subnormal(r[i]) || is_f32_subnormal(scale); });
  if (!is_scaled) return;

  const double largest = complete_amax(c, inputs, amax) ? kNaN : amax.value();
  expected.at("amax").make_exact().set(0, largest);
  excuse_flushed(expected.at("amax"), model, [&](int64_t) { return is_f32_subnormal(largest); });
  expect_scale_inv(inputs, model, expected);
}

CastOutput::CastOutput(const Case& c, const Tensors& inputs, const Model& model, const std::string& name,
                       Expected& expected)
    : case_(c),
      inputs_(inputs),
      f32_(model),
      is_scaled_(has_fp8_output(c)),
      expected_(expected),
      output_(bounded(expected, name)) {
  if (is_scaled_) output_.overflow = overflow_of(c);
}

void CastOutput::store(Estimates r, const Lines& lines) {
  if (is_scaled_) r = scaled_to_fp8(std::move(r), inputs_.at("scale")[0], f32_, amax_);
  karat::store(r, lines, output_);
}

void CastOutput::finish() {
  if (!is_scaled_) return;
  const bool is_nan = complete_amax(case_, inputs_, amax_);
  Expectation& amax = expected_.at("amax");
  amax_.store(amax);
  if (is_nan) {
    amax.value[0] = kNaN;
    amax.bound[0] = 0;
  }
  expect_scale_inv(inputs_, f32_.model, expected_);
}

}  // namespace karat
