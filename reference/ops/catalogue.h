// Every op that karat knows.
#pragma once

#include "reference/core/op.h"

namespace karat {

const std::vector<Op>& all_ops();
/// Throws an Error that suggests the nearest name.
const Op& find_op(std::string_view name);
/// The ops that match any of the globs, in catalogue order; all of them for no globs. Each glob has to match.
std::vector<const Op*> select_ops(const Names& globs);

/// Reads a whole case line, which starts with the op's name.
Case parse_partial_case(std::string_view line);
inline Case parse_case(std::string_view line) { return complete(parse_partial_case(line)); }

}  // namespace karat
