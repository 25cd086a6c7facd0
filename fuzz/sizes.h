// The dims and attributes of ordinary cases, which are small so that many run each second.
#pragma once

#include "fuzz/choices.h"
#include "fuzz/draw.h"

namespace karat {

/// Whether an attribute can hold the dim to its default, as packed attention does `skv` to `sq`. Such a
/// default is no small number, and is a usual size even where the dim is free.
inline bool follows_another(const Param& dim) { return !dim.condition_key.empty(); }
/// Whether the dim counts things that there may well be one of, as a batch does.
inline bool is_count(const Param& dim) { return dim.fallback && !follows_another(dim); }

/// The elements of all tensors, optional ones included. `c` need not be valid.
double count_all_elements(const Case& c);
inline double work_of(const Case& c) { return c.op->work ? c.op->work(c) : c.flops(); }

/// A size up to about `cap` for a free dim, or as near to that as the filter allows.
std::optional<Value> draw_size(const Param& dim, const Case& c, const Filter& filter, Draw& draw,
                               int64_t cap);

/// A dense tensor's pitch is aligned only if its last axis is, so this rounds up a dim to make it so. Where
/// the axis counts blocks of the dim, that may take a multiple of up to `largest_block` times the alignment.
void align_dense_rows(Case& c, const Filter& filter, int64_t largest_block);

/// A case with its params alone, which may still break the op's rules. Nothing if the filter leaves no value
/// for one of them. In a tiny case no dim is long, and many are 1.
std::optional<Case> draw_small_params(const Op& op, const Filter& filter, Draw& draw, bool is_tiny);

}  // namespace karat
