// The inputs of softmax that a value class alone does not make.
#include "reference/model/expect.h"
#include "reference/ops/catalogue.h"
#include "reference/ops/op_classes.h"
#include "reference/ops/softmax/softmax.h"

namespace karat {

void make_softmax_x(Tensor& x, const InputContext& context) {
  fill_from_class(x, context, {.huge_exponent = 16});  // f32 resolves scores to within 1 up to about 2^21
  if (context.values.name != kFarScores) return;
  const double scale = std::clamp(std::abs(context.c.real("scale")), 0x1p-7, 0x1p8);
  const double offset = (context.random.fork(kFarScores).below(0, 3) == 0 ? 0x1p16 : -0x1p16) / scale;
  parallel_for(x.size(), [&](int64_t i) { x.set(i, offset + x[i], Overflow::saturate); });
}

/// Random bytes of some density, or a hidden prefix or suffix per row; some rows are hidden whole.
void make_softmax_mask(Tensor& mask, const InputContext& context) {
  const int64_t cols = mask.shape().back();
  const Random rows = context.random.fork("rows");
  const int64_t pattern = context.random.fork("pattern").below(0, 5);
  parallel_for(mask.size(), [&](int64_t i) {
    const int64_t edge = rows.below(2 * (i / cols), cols + 1);
    const bool in_pattern =
        pattern < 3 ? context.random.below(i, 10) < 1 + 4 * pattern : (i % cols < edge) == (pattern == 3);
    mask.set_code(i, in_pattern || rows.below(2 * (i / cols) + 1, 8) == 1 ? 1 : 0);
  });
}

/// The forward reference's result. In the `special` class, what a causal mask hides is NaN.
void make_softmax_y(Tensor& y, const InputContext& context) {
  // Huge logits give one-hot lines, whose gradient is 0.
  const Values values = {context.values.name == "huge" ? "normal" : context.values.name, context.values.seed};
  const Case forward =
      complete({.op = &find_op("softmax_fwd"), .params = context.c.params, .values = values});
  const Expected expected = compute_expected(forward, make_inputs(forward));
  const Array<double>& probabilities = expected.at("y").value;
  const SoftmaxLines lines(context.c, {});
  const bool poisons_hidden = values.is_special();
  parallel_for(y.size(), [&](int64_t i) {
    y.set(i, poisons_hidden && !is_visible(lines, i) ? kNaN : probabilities[i]);
  });
}

}  // namespace karat
