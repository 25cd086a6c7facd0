// softmax_bwd, per line:   dx = scale * y * (dy - sum of the visible dy * y), and exactly 0 where hidden
//
// y is taken as given. The difference cancels on a peaked line, so the bound follows the sizes of its terms.
#include "reference/ops/estimate.h"
#include "reference/ops/softmax/softmax.h"

namespace karat {

void softmax_bwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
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

}  // namespace karat
