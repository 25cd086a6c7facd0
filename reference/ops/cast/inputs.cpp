// The inputs of the casts that a value class alone does not make.
#include "reference/ops/cast/cast.h"

namespace karat {

double draw_fp8_scale(const Random& random, DType fp8, double largest) {
  if (!(largest > 0) || (random.below(0, 4) == 0 && largest > 0x1p-4 && largest < 0x1p20)) return 1;
  const int fitting = exponent_of(format_of(fp8).largest) - exponent_of(largest);
  const double power =
      power_of_two(std::clamp(fitting + 2 - static_cast<int>(random.below(1, 6)), -125, 125));
  return random.below(2, 2) == 0 ? power : rn_f32(power * (1 + random.uniform(3)));
}

TensorSpec fp8_scale_input(const LargestResult& largest_result) {
  TensorSpec scale = input("scale", DType::f32, kOneElement);
  scale.make = [largest_result](Tensor& tensor, const InputContext& context) {
    tensor.set(0,
               draw_fp8_scale(context.random, context.c.dtype("out_dtype"), largest_result(context.earlier)));
  };
  return scale;
}

TensorSpec fp8_amax_input(const LargestResult& largest_result) {
  TensorSpec amax_in = input("amax_in", DType::f32, kOneElement);
  amax_in.optional = true;
  amax_in.make = [largest_result](Tensor& tensor,
                                  const InputContext& context) {  // as often above this call's amax as below
    tensor.set(0, 2 * context.random.uniform(0) * std::min(largest_result(context.earlier), 0x1p126));
  };
  return amax_in;
}

/// Mostly moderate; the tiny and huge classes push the product past the ends of the output dtype.
void make_scale_inv(Tensor& tensor, const InputContext& context) {
  const Format& in = format_of(context.c.dtype("dtype"));
  const Format& out = format_of(context.c.dtype("out_dtype"));
  int exponent = static_cast<int>(context.random.below(0, 13)) - 6;
  if (context.values.name == "tiny") exponent = out.min_exponent - in.min_exponent - 3;
  if (context.values.name == "huge") exponent = exponent_of(out.largest) - exponent_of(in.largest);
  tensor.set(0,
             power_of_two(exponent) * (context.random.below(1, 4) == 0 ? 1 : 1 + context.random.uniform(2)));
}

}  // namespace karat
