// What gemm, scaled_gemm and the grouped products do with their sums:
//
//   pre = alpha * sum + beta * c + bias        d = f(pre), or with epilogue=dact, d = pre * f'(aux)
#pragma once

#include "reference/ops/activation/activation_kinds.h"
#include "reference/ops/gemm/contraction.h"

namespace karat {

/// They follow `out_dtype` and `accumulate`.
Params epilogue_params();
/// Throws unless a gated kind has an even n.
void check_epilogue(const Case& c);
/// Adds `bias` and `aux` to tensors that end with `d`, whose width a gate changes.
void add_epilogue_tensors(const Case& c, TensorSpecs& specs);

/// f(x), for sums that have errors of their own.
Estimates activated(const Case& c, const Activation& f, const Estimates& x);

/// Fills `d` and `aux`.
void expect_epilogue(const Case& c, const Tensors& inputs, Products products, const Model& model,
                     Expected& expected);

}  // namespace karat
