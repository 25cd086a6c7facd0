// add: y[i] = rn(a[i] + b[i]), bit-exact; integers wrap.
#include "reference/model/arrays.h"
#include "reference/ops/cast/cast.h"

namespace karat {

void add_reference(const Case& /*c*/, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& a = inputs.at("a");
  const Tensor& b = inputs.at("b");
  Tensor& y = expected.at("y").make_exact();
  if (is_integer(y.dtype()))
    return parallel_for(y.size(), [&](int64_t i) { y.set_code(i, a.code(i) + b.code(i)); });
  // f64 has more than twice the bits of the narrower dtypes, so rounding its sum again gives the right bits.
  for_each_patch(1, y.size(), [&](const Lines& lines) { store(load(a, lines) + load(b, lines), lines, y); });
  if (y.dtype() == DType::f64) return;
  excuse_flushed(expected.at("y"), model, [&](int64_t i) {
    return is_f32_subnormal(a[i]) || is_f32_subnormal(b[i]) || is_f32_subnormal(y[i]);
  });
}

}  // namespace karat
