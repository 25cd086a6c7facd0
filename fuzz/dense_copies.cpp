#include "fuzz/dense_copies.h"

#include "fuzz/sizes.h"
#include "reference/core/copies.h"
#include "reference/core/guards.h"
#include "reference/core/placement.h"

namespace karat {
namespace {

constexpr double kMostFlops = 0x1p39;
/// A tensor that grows along an inner axis is copied once for each index of the outer ones.
constexpr int64_t kMostStretches = 1024;

/// Flops say little about the time of a kernel whose tiles are mostly padding.
bool has_whole_tiles(const Case& c, const Param& copied) {
  const std::vector<const Param*> dims = dims_of(*c.op);
  return std::all_of(dims.begin(), dims.end(), [&](const Param* dim) {
    return dim == &copied || dim->fallback || c[dim->name] >= (is_free_dim(*dim) ? 24 : 2);
  });
}

}  // namespace

std::optional<Case> copied_past_2_31(Case c, const Param& dim, const Filter& filter, bool widens) {
  if (c["launch.sm_cap"] > 0 || (c.op->flops && !has_whole_tiles(c, dim))) return std::nullopt;
  try {
    const std::map<std::string, size_t> axes = find_copied_axes(c, {dim.name, 2});
    int64_t largest = 0;
    for (const TensorSpec& spec : c.tensors()) {
      if (!axes.contains(spec.name)) continue;
      const size_t axis = axes.at(spec.name);
      if (count_elements({spec.shape.begin(), spec.shape.begin() + axis}) > kMostStretches)
        return std::nullopt;
      // What grows in a real model is the number of rows, and not their width.
      const bool has_more_rows = axis + 1 < spec.shape.size() && spec.shape.back() >= 32;
      const bool has_wider_rows =
          axis + 1 == spec.shape.size() && count_elements(spec.shape) >= 32 * spec.shape.back();
      if (widens ? has_wider_rows : has_more_rows || spec.shape.size() == 1)
        largest = std::max(largest, count_elements(spec.shape));
    }
    if (largest == 0) return std::nullopt;
    // The last copy, which is the one that is judged, starts past element 2^31.
    const Copies copies = {dim.name, (int64_t{1} << 31) / largest + 2};
    const Case large = enlarged(c, copies);
    if (work_of(large) > kMostFlops || large.bytes() > kLargestSpanBytes) return std::nullopt;
    c.params[kCopiesGuard] = copies.text();
    return is_valid(c, filter) ? std::optional(std::move(c)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace karat
