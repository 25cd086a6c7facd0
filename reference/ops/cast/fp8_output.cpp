#include "reference/ops/cast/fp8_output.h"

#include <mutex>

#include "reference/ops/common.h"
#include "reference/ops/estimate.h"

namespace karat {
namespace {

Overflow overflow_of(const Case& c) { return c.flag("saturate") ? Overflow::saturate : Overflow::standard; }

/// The interval in which `amax` lies.
struct Amax {
  double low = 0;
  double value = 0;
  double high = 0;
  bool saw_nan = false;

  void add(double r, double bound) {
    if (std::isnan(r)) {
      saw_nan = true;
      return;
    }
    if (std::isinf(r)) bound = 0;
    low = std::max(low, std::abs(r) - bound);
    value = std::max(value, std::abs(r));
    high = std::max(high, std::abs(r) + bound);
  }
};

/// `add_element(amax, i)` adds result i.
template <class AddElement>
Amax find_amax(const Case& c, const Tensors& inputs, int64_t count, const AddElement& add_element) {
  Amax total;
  if (inputs.contains("amax_in")) total.add(inputs.at("amax_in")[0], 0);
  std::mutex mutex;
  parallel_ranges(count, 1, [&](int64_t begin, int64_t end) {
    Amax part;
    for (int64_t i = begin; i < end; ++i) add_element(part, i);
    const std::scoped_lock lock(mutex);
    total = {std::max(total.low, part.low), std::max(total.value, part.value),
             std::max(total.high, part.high), total.saw_nan || part.saw_nan};
  });
  if (total.saw_nan && c.is("amax_nan", "propagate")) total.value = kNaN;
  return total;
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
  parallel_for(r.size(), [&](int64_t i) { bits.set(i, rn_f32(r[i] * scale), result.overflow); });
  excuse_flushed(result, model, [&](int64_t i) { return is_f32_subnormal(r[i]) || is_f32_subnormal(scale); });
  if (!is_scaled) return;

  const Amax amax = find_amax(c, inputs, r.size(), [&](Amax& part, int64_t i) { part.add(r[i], 0); });
  expected.at("amax").make_exact().set(0, amax.value);
  excuse_flushed(expected.at("amax"), model, [&](int64_t) { return is_f32_subnormal(amax.value); });
  expect_scale_inv(inputs, model, expected);
}

void cast_bounded(const Case& c, const Tensors& inputs, const Model& model, const std::string& name,
                  Expected& expected) {
  if (!has_fp8_output(c)) return;
  Expectation& result = expected.at(name);
  // A kernel holds r in f32, and an unfused one in the input dtype, before it takes the maximum and scales.
  const Rounding held(model, c.dtype("dtype"));
  const auto bound_of = [&](int64_t i) {
    return result.bound[i] + held.unit * std::abs(result.value[i]) + held.underflow;
  };

  const Amax amax = find_amax(c, inputs, result.size(),
                              [&](Amax& part, int64_t i) { part.add(result.value[i], bound_of(i)); });
  Expectation& expected_amax = expected.at("amax");
  expected_amax.make_bounded();
  expected_amax.value[0] = amax.value;
  expected_amax.bound[0] =
      std::isfinite(amax.value) ? std::max(amax.high - amax.value, amax.value - amax.low) : 0;

  const double scale = inputs.at("scale")[0];
  const bool scale_may_flush = model.flushes() && is_f32_subnormal(scale);
  result.overflow = overflow_of(c);
  if (result.state.empty()) result.add_states();
  parallel_for(result.size(), [&](int64_t i) {
    // An r that has overflowed stays infinite, however small the scale.
    const bool may_overflow =
        std::isfinite(result.value[i]) && std::abs(result.value[i]) + result.bound[i] > held.largest;
    if (may_overflow || scale_may_flush) result.state[i] = State::unspecified;
    const double value = result.value[i] * scale;
    result.bound[i] = std::isfinite(value) ? bound_of(i) * scale + model.unit() * std::abs(value) : 0;
    result.value[i] = value;
  });
  if (std::find(result.state.begin(), result.state.end(), State::unspecified) != result.state.end()) {
    expected_amax.add_states(State::unspecified);
  }
  expect_scale_inv(inputs, model, expected);
}

}  // namespace karat
