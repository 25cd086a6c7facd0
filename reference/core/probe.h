// Learns how an op's tensors depend on its params by trying values, so that no op has to say it twice.
#pragma once

#include <map>

#include "reference/core/op.h"

namespace karat {

/// An axis whose extent is `factor` times the dim or integer attribute `key`, plus `addend`. `key` is empty
/// for any other axis.
struct AxisSource {
  std::string key;
  int64_t factor = 1;
  int64_t addend = 0;  ///< 1 for running totals, which have an entry before the first
};

/// Per tensor, optional ones included, the source of each axis. `c` needs all its params but need not be
/// valid.
std::map<std::string, std::vector<AxisSource>, std::less<>> find_axis_sources(const Case& c);

/// Valid cases that between them have every tensor of the op: its golden cases, and those that have more
/// tensors because they differ from one in a flag, choice or dtype.
std::vector<Case> cases_with_every_tensor(const Op& op);

}  // namespace karat
