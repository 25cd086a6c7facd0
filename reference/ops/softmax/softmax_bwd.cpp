// softmax_bwd, per line:   dx = scale * y * (dy - sum of the visible dy * y), and exactly 0 where hidden
//
// y is taken as given. The difference cancels on a peaked line, so the bound follows the sizes of its terms.
#include "reference/check/judge.h"
#include "reference/ops/catalogue.h"
#include "reference/ops/common.h"
#include "reference/ops/estimate.h"
#include "reference/ops/softmax/softmax_lines.h"

namespace karat {
namespace {

bool is_visible(const SoftmaxLines& lines, int64_t index) {
  return lines.visibility(index) == SoftmaxLines::Visibility::visible;
}

void reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& dy = inputs.at("dy");
  const Tensor& y = inputs.at("y");
  Expectation& dx = expected.at("dx");
  dx.make_bounded();
  dx.add_states();
  const SoftmaxLines lines(c, inputs);
  const double scale = c.real("scale");
  const double step = model.unit() + model.narrow_unit(dx.dtype);
  const double underflow = 2 * model.underflow() + model.narrow_underflow(dx.dtype);
  const double largest_step = Rounding(model, dx.dtype).largest;

  parallel_for(lines.count(), lines.length(), [&](int64_t line) {
    const int64_t end = lines.start(line) + lines.length() * lines.step();
    double sum = 0;
    double magnitude = 0;
    double sum_error = 0;
    for (int64_t i = lines.start(line); i < end; i += lines.step()) {
      if (!is_visible(lines, i)) continue;
      sum += dy[i] * y[i];
      magnitude += std::abs(dy[i] * y[i]);
      sum_error += underflow * (1 + std::abs(dy[i]) + std::abs(y[i]));
    }
    sum_error += (model.sum(lines.length()) + 2 * step) * magnitude;

    for (int64_t i = lines.start(line); i < end; i += lines.step()) {
      dx.value[i] = dx.bound[i] = 0;
      if (!is_visible(lines, i)) continue;
      const double terms = std::abs(dy[i]) + std::abs(sum) + sum_error;
      const double factors = std::max(std::abs(scale), 1.0) * std::max(std::abs(y[i]), 1.0);
      if (!((terms + magnitude) * factors < largest_step)) {
        dx.value[i] = kNaN;
        dx.state[i] = State::unspecified;
      } else if (y[i] != 0) {
        dx.value[i] = scale * y[i] * (dy[i] - sum);
        dx.bound[i] =
            std::abs(scale * y[i]) * (sum_error + 4 * step * terms) + underflow * factors * (2 + terms);
      }
    }
  });
}

/// The forward reference's result. In the `special` class, what a causal mask hides is NaN.
void make_y(Tensor& y, const Making& making) {
  // Huge logits give one-hot lines, whose gradient is 0.
  const Values values = {making.values.name == "huge" ? "normal" : making.values.name, making.values.seed};
  const Case forward = complete({.op = &find_op("softmax_fwd"), .params = making.c.params, .values = values});
  const Expected expected = compute_expected(forward, make_inputs(forward));
  const Array<double>& probabilities = expected.at("y").value;
  const SoftmaxLines lines(making.c, {});
  const bool spoils_hidden = values.name == "special";
  parallel_for(y.size(), [&](int64_t i) {
    y.set(i, spoils_hidden && !is_visible(lines, i) ? kNaN : probabilities[i]);
  });
}

TensorSpecs tensors(const Case& c) {
  TensorSpecs specs = {input("dy", c.dtype("dtype"), softmax_shape(c)),
                       input("y", c.dtype("dtype"), softmax_shape(c)),
                       output("dx", c.dtype("dtype"), softmax_shape(c))};
  specs[0].magnitudes = {.tiny_exponent = -100, .huge_exponent = 100};
  specs[1].make = make_y;
  return specs;
}

}  // namespace

Op declare_softmax_bwd() {
  return {
      .name = "softmax_bwd",
      .summary = "Gradient of softmax_fwd, from its saved output",
      .params = softmax_params(),
      .tensors = tensors,
      .reference = reference,
      .golden_cases = {"rows=0 cols=5", "rows=3 cols=2 values=normal:1", "rows=3 cols=517 values=outliers:2",
                       "rows=5 cols=130 dtype=bf16 scale=0.125 dy.strides=680,680,136,1 y.offset=3 "
                       "dx.offset=1 values=normal:3",
                       "rows=1 cols=1025 dtype=f16 values=structured:4", "rows=6 cols=40 values=offset:5",
                       "rows=12 cols=17 dtype=bf16 scale=-1.5 mask=causal values=special:6",
                       "b=2 h=3 rows=5 cols=7 axis=1 scale=3 values=normal:7",
                       "b=4 h=2 rows=3 cols=5 axis=-4 mask=causal values=normal:8",
                       "rows=12 cols=7 mask=causal_bottom_right values=tiny:9",
                       "rows=9 cols=4 axis=-2 mask=causal_bottom_right values=huge:10",
                       "b=2 h=2 rows=9 cols=21 dtype=f16 mask=tensor values=normal:11"},
      .verify_cases = {"rows=3 cols=32768 dtype=bf16 values=normal:1",
                       "rows=2 cols=131075 mask=causal_bottom_right values=outliers:2",
                       "rows=70001 cols=3 dtype=f16 values=normal:3",
                       "b=3 rows=1 cols=40 dtype=bf16 dy.strides=1073745920,40,40,1 "
                       "dx.strides=1073745920,40,40,1 values=normal:4"},
      .bench_cases = row_bench_cases({"dtype=bf16"}, "dy"),
      .model_cases = {{"Llama 3 8B attention scores, 1024 tokens",
                       "h=32 rows=1024 cols=1024 dtype=bf16 scale=0.08838835 mask=causal"},
                      {"GPT-2 padded attention scores",
                       "b=4 h=12 rows=512 cols=512 dtype=f16 scale=0.125 mask=tensor"},
                      {"GPT-2 token probabilities, 256 positions", "rows=256 cols=50257 values=outliers:0"},
                      {"Rows of a million elements", "rows=5 cols=1048583"},
                      {"Millions of short rows", "rows=3000001 cols=6 dtype=bf16"}},
  };
}

}  // namespace karat
