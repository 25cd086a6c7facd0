// What the declarations of getrf and geqrf take from the other files of this folder.
#pragma once

#include "reference/ops/common.h"

namespace karat::linalg {

/// What is wrong, if anything.
using Finding = std::optional<std::string>;

/// The value classes that shape whole matrices.
inline const Names kMatrixClasses = {"singular",     "rank_deficient", "ill_conditioned", "permutation",
                                     "badly_scaled", "triangular",     "dominant"};
void make_matrices(Tensor& tensor, const InputContext& context);

void getrf(const Case& c, const Tensors& inputs, const Model& model, Expected& expected);
void geqrf(const Case& c, const Tensors& inputs, const Model& model, Expected& expected);

/// These take any of the op's outputs, and run the checks that those suffice for.
Finding check_getrf(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model);
Finding check_geqrf(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model);

}  // namespace karat::linalg
