// flip_sequences:   y[b,t,:] = x[b, (lengths[b] - 1 - t) mod len, :]
// shift_right:      y[b,t,:] = x[b,t-1,:], or zero bits where a sequence or a segment starts
#include "reference/ops/layout/layout.h"

namespace karat {
namespace {

/// Step t of sequence b comes from step `source(b, t)`; a negative one leaves zero bits.
template <class Source>
void move_steps(const Case& c, const Tensor& x, Expectation& expected, const Source& source) {
  Tensor& y = expected.make_copied();
  const int64_t len = c["len"];
  const int64_t dim = c["dim"];
  parallel_for(dim > 0 ? c["batch"] * len : 0, dim, [&](int64_t step) {
    const int64_t b = step / len;
    const int64_t from = source(b, step % len);
    if (from >= 0) copy_elements(y, step * dim, x, (b * len + from) * dim, dim);
  });
}

}  // namespace

void flip_sequences_reference(const Case& c, const Tensors& inputs, const Model& /*model*/,
                              Expected& expected) {
  const Tensor& lengths = inputs.at("lengths");
  const int64_t len = c["len"];
  move_steps(c, inputs.at("x"), expected.at("y"),
             [&](int64_t b, int64_t t) { return (static_cast<int64_t>(lengths[b]) - 1 - t + len) % len; });
}

void shift_right_reference(const Case& c, const Tensors& inputs, const Model& /*model*/, Expected& expected) {
  const Tensor* ids = c.flag("segmented") ? &inputs.at("segment_ids") : nullptr;
  const int64_t len = c["len"];
  move_steps(c, inputs.at("x"), expected.at("y"), [&](int64_t b, int64_t t) {
    const bool starts_segment =
        ids != nullptr && t > 0 && ids->code(b * len + t) != ids->code(b * len + t - 1);
    return starts_segment ? -1 : t - 1;
  });
}

}  // namespace karat
