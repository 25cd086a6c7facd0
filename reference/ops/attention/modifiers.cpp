#include "reference/ops/attention/modifiers.h"

namespace karat {
namespace {

/// From 2^-9 to 1 as in models, in no order; now and then 0 or negative.
void make_slopes(Tensor& slopes, const InputContext& context) {
  const Random& random = context.random;
  for (int64_t i = 0; i < slopes.size(); ++i) {
    const int64_t kind = random.below(3 * i, 16);
    const double size =
        (1 + random.uniform(3 * i + 1)) * power_of_two(-1 - static_cast<int>(random.below(3 * i + 2, 9)));
    slopes.set(i, kind == 0 ? 0 : kind == 1 ? -size / 16 : size);
  }
}

}  // namespace

ValueList mostly(const Value& usual, int times, const ValueList& others) {
  ValueList values(times, usual);
  values.insert(values.end(), others.begin(), others.end());
  return values;
}

Param soft_cap_param() {
  return param::real("soft_cap", 0).at_least(0).trying(mostly(0.0, 8, {0.5, 1.5, 1.5, 8.0, 30.0, 50.0}));
}

Param chunk_param() { return param::integer("chunk", 0).trying(mostly(0, 24, {1, 3, 16, 50, 64, 128, 200})); }

Param slopes_b_param(const std::string& sequences) {
  return param::integer("slopes_b", 1)
      .one_of([sequences](const Case& c) { return ValueList{1, c[sequences]}; })
      .trying([sequences](const Case& c) { return mostly(1, 3, {c[sequences]}); });
}

TensorSpec slopes_input(const Case& c, const DimExpr& heads) {
  TensorSpec spec = input("slopes", DType::f32, {c.dim("slopes_b"), heads});
  spec.optional = true;
  spec.make = make_slopes;
  return spec;
}

TensorSpec sinks_input(const DimExpr& heads, UsualLse* usual_lse) {
  TensorSpec spec = input("sinks", DType::f32, DimExprs{heads});
  spec.optional = true;
  // A sink shows only near its rows' lse. A few are off, 0, or far enough to overflow a careless exponential.
  spec.make = [usual_lse](Tensor& sinks, const InputContext& context) {
    const std::function<double(int64_t)> lse_of = usual_lse(context);
    parallel_for(sinks.size(), 1024, [&](int64_t head) {
      const double lse = lse_of(head);
      // Whole eighths do not depend on the last bits of a logarithm.
      const double near =
          std::round(8 * (std::abs(lse) < 0x1p20 ? lse : 0)) / 8 + context.random.normal(2 * head);
      const std::array<double, 4> rare = {-kInfinity, 0, near + 100, near - 100};
      const int64_t kind = context.random.below(2 * head + 1, 20);
      sinks.set(head, kind < std::ssize(rare) ? rare[kind] : near);
    });
  };
  return spec;
}

void check_slopes_and_sinks(const Case& c, const Tensors& inputs) {
  const auto require = [&](const char* name, const char* rule, double also_valid) {
    for (int64_t i = 0; inputs.contains(name) && i < inputs.at(name).size(); ++i) {
      const Tensor& tensor = inputs.at(name);
      if (std::isfinite(tensor[i]) || tensor[i] == also_valid) continue;
      c.reject(fmt::format("{0} must be {1}, got {0}{2} = {3}", name, rule,
                           format_shape(unravel(i, tensor.shape())), tensor[i]));
    }
  };
  require("slopes", "finite", 0);
  require("sinks", "finite or -inf", -kInfinity);
}

double slope_of(const Tensors& inputs, int64_t sequence, int64_t head) {
  const Tensor& slopes = inputs.at("slopes");
  return slopes[sequence % slopes.shape()[0] * slopes.shape()[1] + head];
}

}  // namespace karat
