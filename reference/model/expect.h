// Running a reference, and whether it should model the noise too.
#pragma once

#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// Runs the op's reference.
Expected compute_expected(const Case& c, const Tensors& inputs, const Model& model = {});

enum class NoisePolicy : uint8_t {
  off,      ///< the inputs are not random enough for the model
  warn,     ///< they are a user's, so the model may or may not fit
  enforce,  ///< every input is of the normal or the outliers class
};

NoisePolicy noise_policy(const Case& c);

}  // namespace karat
