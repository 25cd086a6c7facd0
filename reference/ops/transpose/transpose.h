// What the declarations and references of transpose and cast_transpose share.
#pragma once

#include "reference/ops/common.h"

namespace karat {

inline bool has_activation(const Case& c) { return c.is("fusion", "dact_dbias") || c.is("fusion", "dgated"); }
inline bool has_dbias(const Case& c) { return c.is("fusion", "dbias") || c.is("fusion", "dact_dbias"); }
inline std::string source_name(const Case& c) { return c.is("fusion", "none") ? "x" : "dy"; }

ReferenceFunction transpose_reference, cast_transpose_reference;
std::optional<std::string> check_orientations(const Case& c, const Tensors& inputs, const Tensors& outputs,
                                              const Model& model);

}  // namespace karat
