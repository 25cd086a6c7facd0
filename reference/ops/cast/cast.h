// add, quantize and dequantize, and how any op declares the FP8 output form of fp8_output.h.
#pragma once

#include "reference/ops/common.h"

namespace karat {

/// Whether the op finds scales of its own, as block/quantized_result.h says.
inline bool is_quantized(const Case& c) { return c.params.contains("quantize") && c.flag("quantize"); }
inline bool has_fp8_output(const Case& c) { return is_fp8(c.dtype("out_dtype")) && !is_quantized(c); }

/// `params`, which declare `out_dtype`, followed by `saturate` and `amax_nan`.
std::vector<Param> with_fp8_params(std::vector<Param> params);

/// About the largest |r|, from the op's own inputs. Generated scales put it near the top of the FP8 range.
using LargestResult = std::function<double(const Tensors&)>;

/// `specs` with `scale` and `amax_in` after its inputs, and `amax` and `scale_inv` after its outputs.
TensorSpecs with_fp8_tensors(const Case& c, TensorSpecs specs, const LargestResult& largest_result);

/// A scale for results up to `largest`: a power of two, so that ties occur, or any number; some overflow.
double draw_fp8_scale(const Random& random, DType fp8, double largest);

void check_fp8_inputs(const Case& c, const Tensors& inputs);

/// The inputs `scale` and `amax_in`.
TensorSpec fp8_scale_input(const LargestResult& largest_result);
TensorSpec fp8_amax_input(const LargestResult& largest_result);
MakeFunction make_scale_inv;

ReferenceFunction add_reference, quantize_reference, dequantize_reference;

}  // namespace karat
