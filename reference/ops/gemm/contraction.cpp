#include "reference/ops/gemm/contraction.h"

#include "reference/model/sampling.h"
#include "reference/ops/block/scale_order.h"
#include "reference/ops/gemm/gemm.h"

namespace karat {
namespace {

/// A block of 0 is the whole extent.
DimExpr count_blocks(const DimExpr& extent, int64_t block) { return block > 0 ? ceil_div(extent, block) : 1; }

Matrices matrices_in(const Tensor& tensor, const std::string& axes, char row_axis) {
  const Shape strides = dense_strides(tensor.shape());
  // An op may give a tensor another rank than its axes have, and then sets the steps itself.
  const auto step = [&](char axis) {
    return axes.find(axis) < strides.size() ? strides[axes.find(axis)] : 0;
  };
  return {.tensor = &tensor, .group_step = step('g'), .row_step = step(row_axis), .term_step = step('k')};
}

}  // namespace

Contraction::Contraction(const Case& c, std::string a_axes, std::string b_axes, std::string d_axes)
    : case_(c),
      is_scaled_(c.params.contains("scale_dtype")),
      is_swizzled_(c.params.contains("scale_layout") && has_swizzled_scales(c)),
      sides_{{{"a", 'm', std::move(a_axes)}, {"b", 'n', std::move(b_axes)}}},
      d_axes_(std::move(d_axes)) {
  if (d_axes_.size() == 3) d_rows_per_group_ = d_axes_[0] == 'g' ? dim('m') : 1;
}

int64_t Contraction::block(const Side& side, char axis) const {
  return axis == 'g' ? 1 : case_[side.name + "_block_" + axis];
}

DimExprs Contraction::shape(const std::string& axes) const {
  DimExprs extents;
  for (const char axis : axes) extents.push_back(case_.dim({&axis, 1}));
  return extents;
}

std::string Contraction::scale_axes(const Side& side) const {
  return is_swizzled_ ? std::string{side.row_axis, 'k'} : side.axes;
}

DimExprs Contraction::scale_shape(const Side& side) const {
  DimExprs blocks;
  for (const char axis : scale_axes(side))
    blocks.push_back(count_blocks(case_.dim({&axis, 1}), block(side, axis)));
  return blocks;
}

std::optional<Tensors> Contraction::with_plain_scales(const Tensors& inputs) const {
  if (!is_swizzled_) return std::nullopt;
  Tensors plain = inputs;
  for (const Side& side : sides_) {
    Tensor& scales = plain.at(side.name + "_scale");
    scales = plain_scales(case_, scales, shape_of(scale_shape(side)));
  }
  return plain;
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
    specs.push_back(input(sides_[s].name + "_scale", case_.dtype("scale_dtype"), scale_shape(sides_[s])));
    specs.back().make = [code_dtype = specs[s].dtype, magnitudes](Tensor& scales,
                                                                  const InputContext& context) {
      make_operand_scales(scales, context, code_dtype, magnitudes);
    };
    if (is_swizzled_) specs.back() = in_scale_layout(case_, specs.back());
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
          .scales = matrices_in(inputs.at(side.name + "_scale"), scale_axes(side), side.row_axis),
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
  if (count_elements(shape_of(shape(d_axes_))) == 0) return {};
  return {.columns = index_range(0, dim('n')),
          .addend = case_.flag("accumulate") ? &inputs.at("c") : nullptr,
          .sampling = sampling_stream(case_, inputs)};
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

}  // namespace karat
