// The dims and attributes of the scheduled large cases. Each function makes one try, and gives a case with
// its params alone, or nothing.
#pragma once

#include "fuzz/draw.h"
#include "reference/core/filter.h"

namespace karat {

/// The dim whose turn it is to be large. It may be any dim, also one that ordinary cases take from a list.
struct Lead {
  const Param& dim;
  /// How many turns it has had before.
  uint64_t round = 0;
  /// An earlier dim that gets the same size, since one dim may have to divide another.
  const Param* companion = nullptr;
};

/// The lead is past 65536, or in later rounds past twice or four times that, and the others are tiny. Unless
/// `insists`, it is instead as large as the filter and the budget let it be.
std::optional<Case> draw_many_items(const Op& op, const Filter& filter, Draw& draw, const Lead& lead,
                                    bool insists);

/// Deep and wide at once. Every dim starts at its size in one of the op's model cases. The others then give
/// way to the lead, but keep a few tiles for as long as the budget allows.
std::optional<Case> draw_model_sized(const Op& op, const Filter& filter, Draw& draw, const Lead& lead);

/// The largest output has at least `elements`, and the rest is as cheap as it can be.
std::optional<Case> draw_large_output(const Op& op, const Filter& filter, Draw& draw, int64_t elements);

}  // namespace karat
