// Every op that karat knows.
#pragma once

#include <deque>

#include "reference/core/op.h"

namespace karat {

const std::deque<Op>& all_ops();
/// Adds a user's own op, which then has case lines, fuzzing, shrinking and goldens like any other. Every op
/// keeps its address. Call it before checks start, from one thread. Throws Error for a malformed or taken
/// name.
const Op& register_op(Op op);

/// Throws an Error that suggests the nearest name.
const Op& find_op(std::string_view name);
/// The ops that match any of the globs, in catalogue order; all of them for no globs. Each glob has to match.
std::vector<const Op*> select_ops(const Names& globs);

/// Reads a whole case line, which starts with the op's name.
Case parse_partial_case(std::string_view line);
inline Case parse_case(std::string_view line) { return complete(parse_partial_case(line)); }

}  // namespace karat
