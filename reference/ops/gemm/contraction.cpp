#include "reference/ops/gemm/contraction.h"

#include "reference/check/noise.h"
#include "reference/ops/common.h"

namespace karat {
namespace {

/// Neighbouring scales differ by up to 16 times, so that the wrong one shows. In the tiny and huge classes
/// they bring the codes, which lie at the ends of their own dtype, to `scaled`.
void make_scales(Tensor& scales, const Making& making, DType code_dtype, const Magnitudes& scaled) {
  const Format& codes = format_of(code_dtype);
  const std::string& name = making.values.name;
  const bool is_whole = name == "integers";
  const bool is_special = name == "special";
  const int middle = name == "tiny"   ? scaled.tiny_exponent.value_or(0) - codes.min_exponent
                     : name == "huge" ? scaled.huge_exponent.value_or(0) - exponent_of(codes.largest)
                                      : 0;
  const Random exponents = making.random.fork("exponents");
  const Random kinds = making.random.fork("kinds");
  // e8m0 has neither zero nor a sign, but its ends are the codes that a shift into an f32 gets wrong.
  const std::array specials = scales.dtype() == DType::e8m0 ? std::array{kNaN, 0x1p-127, 0x1p-127, 0x1p-126}
                                                            : std::array{kNaN, 0.0, -1.5, -0.25};
  parallel_for(scales.size(), [&](int64_t i) {
    const auto exponent =
        static_cast<int>(is_whole ? exponents.below(i, 3) : middle + exponents.below(i, 4) - 2);
    const double fraction = is_whole || scales.dtype() == DType::e8m0 ? 0 : making.random.uniform(i);
    const int64_t kind = kinds.below(i, 40);
    scales.set(i, is_special && kind < std::ssize(specials) ? specials[kind]
                                                            : power_of_two(exponent) * (1 + fraction));
  });
}

/// A block of 0 is the whole extent.
int64_t count_blocks(int64_t extent, int64_t block) { return block > 0 ? ceil_div(extent, block) : 1; }

Matrices matrices_in(const Tensor& tensor, const std::string& axes, char row_axis) {
  const Shape strides = dense_strides(tensor.shape());
  // An op may give a tensor another rank than its axes have, and then sets the steps itself.
  const auto step = [&](char axis) {
    return axes.find(axis) < strides.size() ? strides[axes.find(axis)] : 0;
  };
  return {.tensor = &tensor, .group_step = step('g'), .row_step = step(row_axis), .term_step = step('k')};
}

/// The recipes in use come up most often: 1 x 128 by 128 x 128 or 1 x 128, 1 x 32, and one scale per tensor.
Params block_params(const std::function<Value(const Case&)>& default_block_n) {
  const auto a_block_k = [](const Case& c) {
    return c["a_block_m"] == 0 ? ValueList{0, 0, 0, 128}
                               : ValueList{128, 128, 128, 128, 128, 32, 32, 0, 256, 5};
  };
  const auto b_block_n = [](const Case& c) {
    return c["a_block_k"] == 0 ? ValueList{0, 0, 1, 128} : ValueList{128, 128, 128, 128, 1, 1, 1, 0, 64, 7};
  };
  const auto b_block_k = [](const Case& c) {
    ValueList sizes(12, c["a_block_k"]);
    sizes.insert(sizes.end(), {128, 32, 0, 48});
    return sizes;
  };
  Param block_n = param::integer("b_block_n", 128).trying(b_block_n);
  if (default_block_n) block_n.fallback = default_block_n;
  return {param::integer("a_block_m", 1).trying({1, 1, 1, 1, 1, 0, 128, 3}),
          param::integer("a_block_k", 128).trying(a_block_k), block_n,
          param::integer("b_block_k", 128).trying(b_block_k)};
}

}  // namespace

Params operand_params(Form form, DType default_dtype,
                      const std::function<Value(const Case&)>& default_block_n) {
  using enum DType;
  if (form == Form::plain)
    return {param::dtype("dtype", {f32, tf32, f16, bf16}).by_default(Value(name_of(default_dtype)))};
  const auto codes = [](const char* name) -> Param {
    return param::dtype(name, {e4m3, e5m2, e2m1}).trying({"e4m3", "e4m3", "e5m2", "e2m1"});
  };
  return Params{codes("a_dtype"), codes("b_dtype"), param::dtype("scale_dtype", {f32, e8m0})} +
         block_params(default_block_n);
}

Value default_out_dtype(const Case& c) {
  if (c.op->find_param("dtype") == nullptr) return "bf16";
  return c.is("dtype", "tf32") ? "f32" : c.text("dtype");
}

Contraction::Contraction(const Case& c, std::string a_axes, std::string b_axes, std::string d_axes)
    : case_(c),
      is_scaled_(c.params.contains("scale_dtype")),
      sides_{{{"a", 'm', std::move(a_axes)}, {"b", 'n', std::move(b_axes)}}},
      d_axes_(std::move(d_axes)) {
  if (d_axes_.size() == 3) d_rows_per_group_ = d_axes_[0] == 'g' ? dim('m') : 1;
}

int64_t Contraction::block(const Side& side, char axis) const {
  return axis == 'g' ? 1 : case_[side.name + "_block_" + axis];
}

Shape Contraction::shape(const std::string& axes) const {
  Shape extents;
  for (const char axis : axes) extents.push_back(dim(axis));
  return extents;
}

int64_t Contraction::summed_groups() const {
  return d_axes_.size() == 2 && sides_[0].axes.size() == 3 ? dim('g') : 1;
}

TensorSpecs Contraction::tensors() const {
  const DType out_dtype = case_.dtype("out_dtype");
  const Magnitudes magnitudes =
      product_magnitudes(out_dtype, std::min<int64_t>(summed_groups(), 1 << 24) * dim('k'));
  TensorSpecs specs;
  for (const Side& side : sides_) {
    specs.push_back(
        input(side.name, case_.dtype(is_scaled_ ? side.name + "_dtype" : "dtype"), shape(side.axes)));
    if (!is_scaled_) specs.back().magnitudes = magnitudes;
  }
  for (size_t s = 0; s < sides_.size() && is_scaled_; ++s) {
    Shape blocks;
    for (const char axis : sides_[s].axes) blocks.push_back(count_blocks(dim(axis), block(sides_[s], axis)));
    specs.push_back(input(sides_[s].name + "_scale", case_.dtype("scale_dtype"), blocks));
    specs.back().make = [code_dtype = specs[s].dtype, magnitudes](Tensor& scales, const Making& making) {
      make_scales(scales, making, code_dtype, magnitudes);
    };
  }
  const bool accumulates = case_.flag("accumulate");
  if (accumulates) {
    specs.push_back(input("c", out_dtype, shape(d_axes_)));
    specs.back().magnitudes.huge_exponent = 122;
  }
  specs.push_back(output("d", out_dtype, shape(d_axes_), accumulates ? Names{"c"} : Names{}));
  return specs;
}

Operand Contraction::operand(const Side& side, const Tensors& inputs) const {
  const Matrices codes = matrices_in(inputs.at(side.name), side.axes, side.row_axis);
  if (!is_scaled_) return {.codes = codes};
  const auto extent = [&](char axis) { return block(side, axis) > 0 ? block(side, axis) : kLargestDim; };
  return {.codes = codes,
          .scales = matrices_in(inputs.at(side.name + "_scale"), side.axes, side.row_axis),
          .block_rows = extent(side.row_axis),
          .block_terms = extent('k')};
}

Product Contraction::product(const Tensors& inputs) const {
  return {.a = operand(sides_[0], inputs),
          .b = operand(sides_[1], inputs),
          .terms = dim('k'),
          .groups = summed_groups(),
          .d_row_step = d_axes_ == "mgn" ? dim('g') : 1};
}

Product Contraction::for_group(Product product, int64_t e) const {
  product.first_group = e;
  product.d_first_row = e * d_rows_per_group_;
  return product;
}

Products Contraction::frame(const Tensors& inputs) const {
  if (count_elements(shape(d_axes_)) == 0) return {};
  return {.columns = index_range(0, dim('n')),
          .addend = case_.flag("accumulate") ? &inputs.at("c") : nullptr,
          .wants_noise_model = noise_policy(case_) != NoisePolicy::off};
}

Products Contraction::products(const Tensors& inputs) const {
  Products all = frame(inputs);
  if (all.columns.empty()) return all;
  Product first = product(inputs);
  first.rows = index_range(0, dim('m'));
  const int64_t groups = d_axes_.size() == 3 ? dim('g') : 1;
  for (int64_t e = 0; e < groups; ++e) all.parts.push_back(for_group(first, e));
  return all;
}

double contraction_flops(const Case& c) {
  double flops = 2;
  for (const char* dim : {"g", "m", "n", "k"})
    flops *= c.params.contains(dim) ? static_cast<double>(c[dim]) : 1;
  return flops;
}

}  // namespace karat
