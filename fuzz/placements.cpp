#include "fuzz/placements.h"

#include <numeric>
#include <set>

#include "fuzz/sizes.h"
#include "reference/core/placement.h"

namespace karat {
namespace {

/// Lays the axes out from the last of `order` outwards, leaving `gap()` elements after each.
template <class Gap>
Shape nest(const TensorSpec& spec, const PlacementRule& rule, const std::vector<size_t>& order,
           int64_t first_stride, const Gap& gap) {
  Shape strides(order.size());
  int64_t next = first_stride;
  for (size_t position = order.size(); position-- > 0;) {
    const size_t axis = order[position];
    strides[axis] =
        axis + 1 == order.size() ? next : round_up(next, aligned_elements(spec, rule.pitch_align));
    next = strides[axis] * std::max<int64_t>(spec.shape[axis], 1) + gap(position + 1 == order.size());
  }
  return strides == dense_strides(spec) ? Shape{} : strides;
}

std::vector<size_t> natural_order(const TensorSpec& spec) {
  std::vector<size_t> order(spec.shape.size());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Shape draw_strides(const TensorSpec& spec, const PlacementRule& rule, Draw& draw) {
  if (rule.strides == Strides::dense || draw.below(5) < 2) return tight_strides(spec, rule);
  std::vector<size_t> order = natural_order(spec);
  int64_t first_stride = 1;
  if (rule.strides == Strides::any && spec.dtype != DType::e2m1 && draw.one_in(3)) {
    if (order.size() == 1 || draw.one_in(2)) first_stride = draw.among({2, 3});
    for (size_t i = 1; i < order.size(); ++i)
      std::swap(order[i], order[draw.below(static_cast<int64_t>(i) + 1)]);
  }
  PlacementRule pitches = rule;
  if (order.back() + 1 == order.size() && draw.one_in(3))
    pitches.pitch_align = std::max<int64_t>(rule.pitch_align, 16);
  return nest(spec, pitches, order, first_stride, [&](bool is_innermost) {
    return is_innermost || draw.one_in(3) ? draw.among({0, 1, 2, 3, 8, 16}) : 0;
  });
}

/// Whether the axis can become the outermost and far apart. Each index costs a copy, so it has to be short.
bool can_stretch(const TensorSpec& spec, const PlacementRule& rule, size_t axis) {
  if (rule.strides == Strides::dense || spec.dense_only || axis >= spec.shape.size()) return false;
  if (count_elements(spec.shape) == 0 || spec.shape[axis] < 2 || spec.shape[axis] > 2000) return false;
  const bool is_last = axis + 1 == spec.shape.size();
  if (rule.strides == Strides::any) return !is_last || spec.dtype != DType::e2m1;
  return !is_last && count_elements({spec.shape.begin(), spec.shape.begin() + axis}) == 1;
}

/// Strides under which the last index of `axis` starts past element `reach`.
Shape stretched(const TensorSpec& spec, const PlacementRule& rule, size_t axis, int64_t reach) {
  TensorSpec slice = spec;
  slice.shape[axis] = 1;
  Shape strides = tight_strides(slice, rule);
  if (strides.empty()) strides = dense_strides(slice);
  strides[axis] = round_up(ceil_div(reach + 1, spec.shape[axis] - 1), 4096);
  for (size_t outer = 0; outer < axis; ++outer) {
    if (spec.shape[outer] == 1) strides[outer] = strides[axis] * spec.shape[axis];
  }
  return strides;
}

}  // namespace

int64_t aligned_elements(const TensorSpec& spec, int64_t bytes) {
  return std::max<int64_t>(bytes * 8 / format_of(spec.dtype).bits, 1);
}

Shape tight_strides(const TensorSpec& spec, const PlacementRule& rule, int64_t padding) {
  if (spec.dense_only || rule.strides == Strides::dense) return {};
  return nest(spec, rule, natural_order(spec), 1,
              [&](bool is_innermost) { return is_innermost ? padding : 0; });
}

void draw_placements(Case& c, const Filter& filter, Draw& draw) {
  const TensorSpecs specs = c.tensors();
  // A kernel takes its fast path when all tensors are plain, and may forget to ask one of them.
  enum class Odd : uint8_t { none, one, all };
  const Odd odd = draw.among(std::vector{Odd::none, Odd::one, Odd::all});
  const TensorSpec* odd_one = odd == Odd::one && !specs.empty() ? &draw.among(specs) : nullptr;
  for (const TensorSpec& spec : specs) {
    TensorOptions& options = c.options[spec.name];
    if (!options.alias.empty() || spec.shape.empty()) continue;
    const PlacementRule rule = filter.placement(spec.name);
    const bool is_plain = odd != Odd::all && &spec != odd_one;
    options.strides = is_plain || spec.dense_only || count_elements(spec.shape) == 1
                          ? tight_strides(spec, rule)
                          : draw_strides(spec, rule, draw);
    if (is_plain) continue;
    if (rule.base_align < 16 && draw.below(5) < (odd == Odd::one && options.strides.empty() ? 4 : 2))
      options.offset = draw.among({1, 1, 2, 3, 4, 5, 7, 8}) * aligned_elements(spec, rule.base_align);
  }
}

std::vector<FarAxis> find_far_axes(const Op& op, const std::vector<Filter>& filters) {
  // Which tensors there are depends on the attributes, so this looks at enough cases to see the rare ones.
  constexpr size_t kSamples = 160;
  Draw draw(0, op.name, 0);
  Names tensors;
  std::map<std::string, std::set<size_t>> axes;
  for (size_t sample = 0; sample < kSamples; ++sample) {
    const Filter& filter = filters[sample % filters.size()];
    std::optional<Case> c = draw_small_params(op, filter, draw, true);
    // An optional input may bring an output with it.
    for (const TensorSpec& spec : c ? op.tensors(*c) : TensorSpecs{}) {
      if (spec.optional && filter.admits_input(spec.name)) c->options[spec.name].present = true;
    }
    for (const TensorSpec& spec : c ? op.tensors(*c) : TensorSpecs{}) {
      for (size_t axis = 0; axis < spec.shape.size() && filter.admits_input(spec.name); ++axis) {
        if (!can_stretch(spec, filter.placement(spec.name), axis)) continue;
        if (!contains(tensors, spec.name)) tensors.push_back(spec.name);
        axes[spec.name].insert(axis);
      }
    }
  }
  std::vector<FarAxis> found;
  while (!axes.empty()) {
    for (const std::string& tensor : tensors) {
      const auto left = axes.find(tensor);
      if (left == axes.end()) continue;
      found.push_back({tensor, left->second.extract(left->second.begin()).value()});
      if (left->second.empty()) axes.erase(left);
    }
  }
  return found;
}

bool stretch(Case& c, const FarAxis& far, const Filter& filter, Draw& draw) {
  const TensorSpecs specs = c.tensors();
  const auto spec = std::find_if(specs.begin(), specs.end(),
                                 [&](const TensorSpec& each) { return each.name == far.tensor; });
  const PlacementRule rule = filter.placement(far.tensor);
  if (spec == specs.end() || !c.options_of(far.tensor).alias.empty() || !can_stretch(*spec, rule, far.axis))
    return false;
  // Far enough to wrap a signed 32-bit index; an unsigned one too, where that spans no more than 8 GiB.
  const int64_t reach = int64_t{1} << (element_bytes(spec->dtype) <= 2 && draw.one_in(2) ? 32 : 31);
  c.options[far.tensor].strides = stretched(*spec, rule, far.axis, reach);
  return placement_of(c, *spec).far_axis() == far.axis;
}

}  // namespace karat
