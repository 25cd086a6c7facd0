// Turns a framework's call, which has tensors and a few attributes, into a case and the outputs to allocate.
// It reads the Op declarations and knows no op.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// An input as the framework holds it. e2m1 comes as bytes that each hold two elements.
struct Argument {
  std::string name;
  std::string dtype;  ///< karat's own name for it, if there is one
  Shape shape;
  Shape strides;  ///< empty for dense
};

using Arguments = std::vector<Argument>;

struct InputAxis {
  std::string input;
  int64_t axis = 0;
};

/// One extent of an output. With a `source`, it is that extent / divisor * factor at other sizes too.
struct Extent {
  int64_t value = 0;
  std::optional<InputAxis> source;
  int64_t divisor = 1;
  int64_t factor = 1;
};

struct BoundOutput {
  std::string name;
  DType dtype;
  std::vector<Extent> shape;  ///< in the framework's terms, like an Argument's
};

struct Binding {
  Case c;
  Names inputs;  ///< in the case's order
  /// Inputs with strides that no case may have, such as 0. The case is for a dense copy of each.
  Names copied;
  std::vector<BoundOutput> outputs;
  /// The input extents that have to stay as they are for the outputs' extents to hold.
  std::vector<InputAxis> pinned;
  /// For each tensor of the case, how many of the framework's axes stand for each of the op's. Empty if an
  /// axis is given as its factors.
  std::vector<Shape> groups;
};

/// Ops declare lengths and indices before the data that is made to suit them. Callers name the data first.
inline bool holds_indices(const TensorSpec& spec) { return spec.dtype == DType::i32; }

/// The first input of data may have several axes in place of its first, or lack leading ones; the other
/// tensors then follow it. Throws an Error that names the argument at fault.
Binding bind_arguments(const Case& partial, const Arguments& arguments);

/// Writes one stride per axis of the op. False if the framework's axes in one of the `groups` do not merge.
bool merge_strides(const Shape& groups, const int64_t* shape, const int64_t* strides, Shape& merged);

/// `partial` with the dtypes, attributes and optional inputs that the arguments give away at any size.
Case infer_form(Case partial, const Arguments& arguments);

/// `partial` with the dims, dtypes and attributes that the arguments give away. Throws Error.
Case infer_case(Case partial, const Arguments& arguments);

}  // namespace karat
