#include "reference/ops/block/quantized_result.h"

#include "reference/model/estimates.h"

namespace karat {
namespace {

/// The scales that a block may have. They are NaN if the block is unspecified.
struct ScaleRange {
  double low = kNaN, nominal = kNaN, high = kNaN;
};

class Quantization {
 public:
  Quantization(const Case& c, const Tensors& inputs, const Model& model, const Expectation& result)
      : model_(model),
        result_(result),
        blocks_(c, result.shape),
        rule_(c, inputs),
        // Projects order the f32 steps differently, and some multiply by reciprocals.
        slack_(4 * model.unit() + (model.allows(Allowance::fast_math) ? 2 * model.function() : 0)) {}

  [[nodiscard]] const ScaleBlocks& blocks() const { return blocks_; }

  [[nodiscard]] std::vector<ScaleRange> admissible_scales() const {
    std::vector<ScaleRange> ranges(count_elements(blocks_.shape()));
    parallel_for(std::ssize(ranges), blocks_.largest_size(),
                 [&](int64_t block) { ranges[block] = admissible_scales(block); });
    return ranges;
  }

  void expect_codes(const std::vector<ScaleRange>& scales, Expectation& q) const {
    q.overflow = Overflow::saturate;
    q.make_bounded();
    q.add_states();
    parallel_for(std::ssize(scales), blocks_.largest_size(), [&](int64_t block) {
      blocks_.for_each_in(block, [&](int64_t i) { expect_code(scales[block], i, q); });
    });
  }

 private:
  [[nodiscard]] ScaleRange admissible_scales(int64_t block) const {
    double least = 0, amax = 0, most = 0;
    bool is_open = false;
    blocks_.for_each_in(block, [&](int64_t i) {
      const double size = std::abs(result_.value[i]), bound = result_.bound[i];
      is_open = is_open || result_.state_at(i) != State::checked ||
                !(size + bound <= format_of(DType::f32).largest);
      least = std::max(least, size - bound);
      amax = std::max(amax, size);
      most = std::max(most, size + bound);
    });
    if (is_open) return {};
    const ScaleRange range = {rule_.scale_for(least, 1 - slack_), rule_.scale_for(amax),
                              rule_.scale_for(most, 1 + slack_)};
    return model_.flushes() && is_f32_subnormal(range.low) ? ScaleRange{} : range;
  }

  void expect_code(const ScaleRange& scale, int64_t i, Expectation& q) const {
    if (!(scale.low > 0)) {  // under a scale of 0 the codes are free
      q.state[i] = scale.high > 0 ? State::written : State::unspecified;
      q.value[i] = scale.nominal > 0 ? result_.value[i] * rule_.global_scale() / scale.nominal : 0;
      q.bound[i] = 0;
      return;
    }
    const double value = result_.value[i] * rule_.global_scale();
    const double bound = (result_.bound[i] + model_.underflow()) * rule_.global_scale();
    const double spread = std::max(1 / scale.low - 1 / scale.nominal, 1 / scale.nominal - 1 / scale.high);
    q.value[i] = value / scale.nominal;
    q.bound[i] = (bound + (std::abs(value) + bound) * slack_) / scale.low + std::abs(value) * spread;
  }

  const Model& model_;
  const Expectation& result_;
  ScaleBlocks blocks_;
  ScaleRule rule_;
  double slack_;  ///< relative
};

/// Runs the reference with the unrounded `y` in the place of `q` and `scale`, and returns that.
Expectation unrounded_result(const decltype(Op::reference)& reference, const Case& c, const Tensors& inputs,
                             const Model& model, Expected& expected) {
  expected["y"] = {.dtype = DType::f32, .shape = expected.at("q").shape};
  reference(c, inputs, model, expected);
  return std::move(expected.extract("y").mapped());
}

std::vector<Param> with_quantize_params(const std::vector<Param>& own) {
  const auto if_quantized = [](Param param) { return std::move(param).only_with("quantize", {"true"}); };
  std::vector<Param> params;
  for (Param param : own) {
    if (param.name == "out_dtype") {
      params.push_back(param::flag("quantize", false).trying({0, 0, 1}));
      params.push_back(if_quantized(scale_rule_param()));
      const Param codes = code_dtype_param();
      param.allowed = [codes, plain = ValueList(param.words.begin(), param.words.end())](const Case& c) {
        return is_quantized(c) ? codes.allowed(c) : plain;
      };
      param.fallback = [codes, plain = param.fallback](const Case& c) {
        return is_quantized(c) ? codes.fallback(c) : plain(c);
      };
      param.words.insert(param.words.end(), {"e2m1", "i8"});
    } else if (param.condition_key == "out_dtype") {  // of the form with one given scale
      param.allowed = [plain = param](const Case& c) {
        return is_quantized(c) ? ValueList{plain.fallback(c)} : plain.candidates(c);
      };
    }
    params.push_back(std::move(param));
  }
  // A scale that is rounded to f16 after the codes were made would hide the one that they follow.
  for (Param& param : block_params({DType::f32, DType::e8m0, DType::e4m3}))
    params.push_back(if_quantized(std::move(param)));
  return params;
}

}  // namespace

void expect_quantized(const Case& c, const Tensors& inputs, const Model& model, const Expectation& result,
                      Expected& expected) {
  const Quantization quantization(c, inputs, model, result);
  const std::vector<ScaleRange> ranges = quantization.admissible_scales();
  quantization.expect_codes(ranges, expected.at("q"));

  Expectation& scale = expected.at("scale");
  scale.overflow = Overflow::saturate;
  scale.make_bounded();
  scale.add_states(State::unspecified);
  std::ranges::fill(scale.value, 0);
  std::ranges::fill(scale.bound, 0);
  const ScaleOrder place(c, quantization.blocks().shape()[1]);
  parallel_for(std::ssize(ranges), [&](int64_t block) {
    const auto [low, nominal, high] = ranges[block];
    if (std::isnan(nominal)) return;
    const double bound = std::max(high - nominal, nominal - low);
    scale.value[place(block)] = nominal;
    scale.bound[place(block)] = bound;
    // A range that spans binades is no interval around its nominal scale, and is left to check_quantized.
    scale.state[place(block)] = bound <= nominal / 2 ? State::checked : State::written;
  });
}

Objection check_quantized(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model,
                          const Expectation& result) {
  if (!outputs.contains("scale")) return std::nullopt;
  const Quantization quantization(c, inputs, model, result);
  const Tensor own = plain_scales(c, outputs.at("scale"), quantization.blocks().shape());
  const Tolerance& tolerance = model.tolerances[own.dtype()];
  const bool is_overridden = tolerance.is_plain() || tolerance.extra_ulps > 0;
  const bool takes_powers = c.is("scale_rule", "pow2_up") || c.is("scale_rule", "mx");
  std::vector<ScaleRange> ranges = quantization.admissible_scales();
  for (int64_t block = 0; block < own.size(); ++block) {
    ScaleRange& range = ranges[block];
    if (std::isnan(range.nominal)) continue;
    const double scale = own[block];
    const bool follows_rule = scale >= range.low && scale <= range.high &&
                              (!takes_powers || scale == power_of_two(exponent_of(scale)));
    if (!follows_rule && !is_overridden) {
      return fmt::format("the scale of block {} must be {}from {:.9g} to {:.9g}, got {:.9g}",
                         format_shape(unravel(block, own.shape())), takes_powers ? "a power of two " : "",
                         range.low, range.high, scale);
    }
    range = {scale, scale, scale};
  }
  if (!outputs.contains("q")) return std::nullopt;
  Expectation q = {.dtype = c.dtype("out_dtype"), .shape = result.shape};
  quantization.expect_codes(ranges, q);
  return check_given_choice("q", q, outputs.at("q"), model);
}

Op with_quantized_form(Op op, const std::function<double(const Case&, const Tensors&)>& largest_result) {
  op.params = with_quantize_params(op.params);
  op.tensors = [plain = op.tensors, largest_result](const Case& c) {
    TensorSpecs specs = plain(c);
    if (!is_quantized(c)) return specs;
    const auto y = std::ranges::find(specs, "y", &TensorSpec::name);
    const TensorSpecs quantized = quantized_tensors(
        c, y->axes, [c, largest_result](const Tensors& inputs) { return largest_result(c, inputs); });
    specs.insert(specs.erase(y), quantized.begin(), quantized.end());
    return specs;
  };
  op.check_inputs = [plain = op.check_inputs](const Case& c, const Tensors& inputs) {
    plain(c, inputs);
    check_global_scale(c, inputs);
  };
  op.check_outputs = [plain = op.reference](const Case& c, const Tensors& inputs, const Tensors& outputs,
                                            const Model& model) -> Objection {
    if (!is_quantized(c)) return std::nullopt;
    Expected others;
    for (const TensorSpec& spec : c.tensors()) {
      if (spec.is_output()) others[spec.name] = {.dtype = spec.dtype, .shape = spec.shape};
    }
    return check_quantized(c, inputs, outputs, model, unrounded_result(plain, c, inputs, model, others));
  };
  op.reference = [plain = op.reference](const Case& c, const Tensors& inputs, const Model& model,
                                        Expected& expected) {
    if (!is_quantized(c)) return plain(c, inputs, model, expected);
    expect_quantized(c, inputs, model, unrounded_result(plain, c, inputs, model, expected), expected);
  };
  return op;
}

}  // namespace karat
