// An op as a function in PyTorch and JAX. A call that was written against a release keeps its meaning.
#pragma once

#include "reference/core/op.h"

namespace karat {

struct Signature {
  /// Every tensor that some case has. Inputs are in the order in which they may be passed by position.
  Names inputs;
  Names outputs;
  /// The tensors that every case has.
  Names always;
  /// Each input X whose output X_out may take its place, if there is a call that updates them so. That needs
  /// every other output to be in every case, since PyTorch compiles no such call that returns a list.
  Names updated;
  /// False if the op was released with one output, which a call returns bare,
  bool returns_list = true;
  /// unless it names one of these attributes, which bring the outputs that were added later.
  Names list_with;
};

Signature signature_of(const Op& op);

}  // namespace karat
