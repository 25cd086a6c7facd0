// Quantising a result that a kernel has only to within a bound.
//
// Each scale has to be one that the rule gives for some amax inside the bound. The codes are then judged
// against the kernel's own scale.
#pragma once

#include "reference/ops/block/block.h"
#include "reference/ops/own_choice.h"

namespace karat {

/// Fills in `q` and `scale`, with limits that admit every such scale. `result` is a bounded matrix.
void expect_quantized(const Case& c, const Tensors& inputs, const Model& model, const Expectation& result,
                      Expected& expected);

/// The rest of the verdict, on outputs that lie within those limits.
Objection check_quantized(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model,
                          const Expectation& result);

/// Gives an op the flag `quantize` and the attributes of block_quantize. With that flag its matrix `y`
/// becomes `q` and `scale`. `largest_result` is about the largest |y|, from which a `global_scale` is made.
Op with_quantized_form(Op op, const std::function<double(const Case&, const Tensors&)>& largest_result);

}  // namespace karat
