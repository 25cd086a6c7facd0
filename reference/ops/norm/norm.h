// What the four norm ops share. RMSNorm is LayerNorm without the mean and without beta.
#pragma once

#include "reference/ops/common.h"
#include "reference/ops/estimate.h"

namespace karat {

inline constexpr float kDefaultEpsilon = 1e-6F;

inline bool is_layernorm(const Case& c) { return c.op->name.starts_with("layernorm"); }

/// The params of both directions.
std::vector<Param> norm_params(const std::vector<DType>& out_dtypes);
/// From the case's class. A special value spoils its row, so every other row gets none and has to survive.
void fill_norm_rows(Tensor& matrix, const Making& making, const Magnitudes& magnitudes);
TensorSpec norm_x(const Case& c);
TensorSpec norm_weight(const Case& c, std::string name);

/// Cases that suit both directions.
Names norm_golden_cases();
Names norm_verify_cases();
std::vector<NamedCase> layernorm_model_cases();
std::vector<NamedCase> rmsnorm_model_cases();

/// The errors of a kernel's steps. Under narrow_intermediates each may be rounded to the dtype of x.
struct NormRounding {
  NormRounding(const Case& c, const Model& model)
      : step(model.unit() + model.narrow_unit(c.dtype("dtype"))),
        underflow(2 * model.underflow() + model.narrow_underflow(c.dtype("dtype"))),
        mean(model.sum(c["cols"]) + model.function()),
        largest(Rounding(model, c.dtype("dtype")).largest) {}

  /// With `steps` roundings. An operand may have been flushed to zero.
  [[nodiscard]] Estimate product(const Estimate& a, const Estimate& b, int steps = 1) const {
    return {a.value * b.value, (a.bound + underflow) * b.largest() +
                                   std::abs(a.value) * (b.bound + underflow) +
                                   steps * step * a.largest() * b.largest() + underflow};
  }

  double step;       ///< relative
  double underflow;  ///< absolute
  double mean;       ///< of a row's sum and its division, times the mean magnitude
  double largest;    ///< a step beyond this may have overflowed
};

/// g of each column.
std::vector<Estimate> norm_gains(const Case& c, const Tensor& gamma, const NormRounding& rounding);

struct RowMoments {
  double mean = 0;
  double mean_magnitude = 0;
  double mean_square = 0;
  double variance = 0;

  RowMoments(const Tensor& x, int64_t row);

  /// What epsilon is added to.
  [[nodiscard]] double spread(bool centered) const { return centered ? variance : mean_square; }
};

/// Element i is unspecified if it is not `is_specified`.
inline void expect(Expectation& expected, int64_t i, const Estimate& result, bool is_specified) {
  expected.value[i] = is_specified ? result.value : kNaN;
  expected.bound[i] = is_specified ? result.bound : 0;
  expected.state[i] = is_specified ? State::checked : State::unspecified;
}

/// The output, with its arrays sized for `expect`.
inline Expectation& bounded_output(Expected& expected, const std::string& name) {
  Expectation& output = expected.at(name);
  output.make_bounded();
  output.add_states();
  return output;
}

}  // namespace karat
