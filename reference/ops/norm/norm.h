// What the four norm ops share. RMSNorm is LayerNorm without the mean and without beta.
#pragma once

#include "reference/ops/common.h"

namespace karat {

inline constexpr float kDefaultEpsilon = 1e-6F;

inline bool is_layernorm(const Case& c) { return c.op->name.starts_with("layernorm"); }

TensorSpec norm_x(const Case& c);
TensorSpec norm_weight(const Case& c, std::string name);
/// The optional `residual`, `gate`, `mod_scale` and `mod_shift`.
TensorSpecs norm_fusion_inputs(const Case& c);
/// About the largest |y|, for choosing a scale.
double largest_norm_result(const Case& c, const Tensors& inputs);
MakeFunction make_norm_dy, make_mu, make_rsigma;

ReferenceFunction norm_fwd_reference, norm_bwd_reference;

}  // namespace karat
