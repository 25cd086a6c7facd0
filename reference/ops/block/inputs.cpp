// The inputs of the block-scaled formats that a value class alone does not make.
#include "reference/ops/block/block.h"
#include "reference/ops/op_classes.h"

namespace karat {

/// Neighbouring blocks differ widely. The tiny and huge classes push products past the ends of the output.
void make_block_scales(Tensor& scale, const InputContext& context) {
  const std::string& name = context.values.name;
  if (context.values.is_special() || name == "codes") return fill_from_class(scale, context);
  const Format& in = format_of(context.c.dtype("dtype"));
  const Format& out = format_of(context.c.dtype("out_dtype"));
  int centre = 0;
  if (name == "tiny") centre = out.min_exponent - in.min_exponent;
  if (name == "huge") centre = exponent_of(out.largest) - exponent_of(in.largest) - 4;
  if (scale.dtype() == DType::f16 || scale.dtype() == DType::e4m3) centre = std::clamp(centre, -6, 2);
  parallel_for(scale.size(), [&](int64_t i) {
    const double power = power_of_two(centre + static_cast<int>(context.random.below(2 * i, 13)) - 6);
    scale.set(i, power * (1 + context.random.uniform(2 * i + 1)), Overflow::saturate);
  });
}

/// Mostly the usual one, which takes the largest result to 6 * 448. A power of two makes ties, and other
/// factors make scales that saturate or vanish.
TensorSpec global_scale_input(const LargestResult& largest_result) {
  TensorSpec spec = input("global_scale", DType::f32, kOneElement);
  spec.make = [largest_result](Tensor& tensor, const InputContext& context) {
    const double largest = largest_result(context.earlier);
    const double usual = largest > 0 ? 6 * 448 / largest : 1;
    const std::array drawn = {usual,
                              usual,
                              usual,
                              power_of_two(exponent_of(usual)),
                              3 * power_of_two(exponent_of(usual) - 2),
                              usual * 4,
                              usual * 0x1p-15};
    tensor.set(0, std::clamp(drawn[context.random.below(0, drawn.size())], 0x1p-100, 0x1p100));
  };
  return spec;
}

/// Cuts k at random places; at whole rows if the tensors lack room for just any cut.
void make_k_group_sizes(Tensor& sizes, const InputContext& context) {
  const Case& c = context.c;
  const bool has_room = c["scale_rows"] >= kScaleRows.most(c) && c["out_rows"] >= kOutRows.most(c);
  const int64_t step = has_room ? 1 : kOutRows.k_per_row(c);
  std::vector<int64_t> ends(sizes.size(), c["k"]);
  for (int64_t e = 1; e < sizes.size(); ++e) {
    const int64_t place = context.values.name == kBalanced
                              ? c["k"] / step * e / sizes.size()
                              : context.random.below(2 * e + 1, c["k"] / step + 1);
    ends[e] = is_empty_group(context, e, 5) ? ends[e - 1] : place * step;
  }
  std::sort(ends.begin(), ends.end());
  for (int64_t e = 0; e < sizes.size(); ++e) sizes.set_code(e, ends[e] - (e > 0 ? ends[e - 1] : 0));
}

void make_powers_of_two(Tensor& scale, const InputContext& context) {
  parallel_for(scale.size(), [&](int64_t i) {
    scale.set(i, power_of_two(static_cast<int>(context.random.below(i, 254)) - 126));
  });
}

}  // namespace karat
