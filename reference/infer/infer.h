// Fills in the params that a case line leaves out from a user's tensors, be they in files or the arguments of
// a framework's call. It reads the Op declarations and knows no op.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// How a given tensor's elements become those of a dtype, best first.
enum class Reading : uint8_t {
  same,           ///< it is of that dtype
  bits,           ///< raw bits of the right width
  unlikely_bits,  ///< raw bits, though the dtype is not usually held so
  values,         ///< another type, in which every value is one of the dtype
  inexact,        ///< another type, with values that the dtype lacks
  impossible,
};

/// How many e2m1 codes an element holds. Bytes below 16 may hold either number, and then the shape decides.
enum class Packing : uint8_t { one, two, either };

/// What inference needs to know of a tensor.
struct GivenTensor {
  std::string name;  ///< the op's
  Shape shape;
  std::string type;  ///< of its elements, for messages
  int element_bytes = 0;
  std::string origin;  ///< for messages: "dump.npz:query"
  std::function<Reading(DType)> reading_as;
  std::function<Packing()> packing;
};

using GivenTensors = std::vector<GivenTensor>;

const GivenTensor* find_given(const GivenTensors& given, std::string_view name);

/// An input that only one attribute's value brings, as `c` needs accumulate=true, sets that value.
Case infer_attributes(Case partial, const GivenTensors& given);
/// Throws an Error if a tensor cannot be read as any dtype that it may have, or its bits as several.
Case infer_dtypes(Case partial, const GivenTensors& given);
/// Returns a complete case in which every given tensor fits its shape, give or take folded axes. Throws
/// Error.
Case infer_dims(const Case& partial, const GivenTensors& given);

/// How many of the last axes of `shape` stand for the tensor's last one. An axis that is a product may be
/// given as its factors: 2 * cols as [2, cols].
size_t count_factor_axes(const TensorSpec& spec, const Shape& shape, const DimExpr::Lookup& known);
/// The dims and integer attributes that `c` has. It has to outlive the result.
DimExpr::Lookup known_in(const Case& c);

}  // namespace karat
