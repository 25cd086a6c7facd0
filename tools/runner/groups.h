// Telling a new failure from one more of a kind already reported.
#pragma once

#include "reference/core/case.h"
#include "tools/report/report.h"

namespace karat {

/// Whether `c` has all that makes `simple` more than the simplest case: dims as large, the attributes that
/// its line names, its strides, offsets and aliases, and any value class but normal and integers. A case has
/// all that is in a case that it shrinks to.
bool has_all_of(const Case& c, const Case& simple);

/// The case's first dtype attribute, or else the dtype of its first tensor.
std::string main_dtype(const Case& c);

/// The listed failure that `failure`, found on `c`, is a duplicate of, if any. A kernel has only a few groups
/// of each kind, so that a long run of a broken one does not grow; after those, a dtype makes one group.
Failure* find_group(std::vector<Failure>& listed, const Failure& failure, const Case& c, bool can_shrink);

/// Adds the failures of another run, joining groups that are alike.
void merge_failures(std::vector<Failure>& listed, const std::vector<Failure>& more);

}  // namespace karat
