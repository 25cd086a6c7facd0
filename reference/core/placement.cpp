#include "reference/core/placement.h"

#include <numeric>

namespace karat {
namespace {

bool is_packed(const TensorSpec& spec) { return spec.dtype == DType::e2m1; }

/// The axes longer than 1, by ascending stride.
std::vector<size_t> axes_inside_out(const Placement& placement) {
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < placement.shape.size(); ++axis) {
    if (placement.shape[axis] > 1) axes.push_back(axis);
  }
  std::sort(axes.begin(), axes.end(),
            [&](size_t a, size_t b) { return placement.strides[a] < placement.strides[b]; });
  return axes;
}

bool overlaps_itself(const Placement& placement) {
  int64_t reach = 1;
  for (const size_t axis : axes_inside_out(placement)) {
    if (placement.strides[axis] < reach) return true;
    reach += (placement.shape[axis] - 1) * placement.strides[axis];
  }
  return false;
}

void validate_strides(const Case& c, const TensorSpec& spec, const Shape& strides) {
  // Every new size of a PyTorch call comes here, so nothing is formatted unless it is wrong.
  const auto given = [&] { return fmt::format("{}.strides={}", spec.name, join(strides)); };
  if (spec.dense_only) c.reject(fmt::format("{} is always dense, got {}", spec.name, given()));
  if (strides.size() != spec.shape.size()) {
    c.reject(fmt::format("{} has the shape {} and needs {} strides, got {}", spec.name,
                         format_shape(spec.shape), spec.shape.size(), given()));
  }
  double reach = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    // The span does not limit the stride of an axis of extent 1.
    if (strides[axis] < 1 || strides[axis] > kLargestDim)
      c.reject(fmt::format("strides must be from 1 to {}, got {}", kLargestDim, given()));
    if (is_packed(spec) && (axis + 1 == strides.size() ? strides[axis] != 1 : strides[axis] % 2 != 0))
      c.reject("e2m1 keeps whole bytes, so its last stride is 1 and the others are even, got " + given());
    reach +=
        static_cast<double>(strides[axis]) * static_cast<double>(std::max<int64_t>(spec.shape[axis] - 1, 0));
  }
  reach *= format_of(spec.dtype).bits / 8.0;
  if (reach > kLargestSpanBytes) {
    c.reject(fmt::format("{} reaches over {}; the limit is {}", given(), format_bytes(reach),
                         format_bytes(kLargestSpanBytes)));
  }
  if (count_elements(spec.shape) > 0 && overlaps_itself(placement_of(c, spec))) {
    c.reject(fmt::format("{} makes elements of the shape {} overlap or interleave", given(),
                         format_shape(spec.shape)));
  }
}

}  // namespace

int64_t Placement::span() const {
  if (count_elements(shape) == 0) return 0;
  int64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

std::optional<size_t> Placement::far_axis() const {
  const std::vector<size_t> axes = axes_inside_out(*this);
  if (axes.empty() || span() == 0) return std::nullopt;
  const size_t outer = axes.back();
  const int64_t gap = strides[outer] * shape[outer] - span();
  return gap * unit_bytes > 1 << 20 ? std::optional(outer) : std::nullopt;
}

int64_t Placement::kept_span() const {
  const auto axis = far_axis();
  return axis ? (span() - (shape[*axis] - 1) * strides[*axis]) * shape[*axis] : span();
}

Shape dense_strides(const TensorSpec& spec) {
  Shape shape = spec.shape;
  if (is_packed(spec)) shape.back() = round_up(std::max<int64_t>(shape.back(), 1), 2);
  return dense_strides(shape);
}

Placement placement_of(const Case& c, const TensorSpec& spec) {
  const std::string& alias = c.options_of(spec.name).alias;
  const TensorOptions& options = c.options_of(alias.empty() ? spec.name : alias);
  Placement placement{.unit_bytes = element_bytes(spec.dtype),
                      .shape = spec.shape,
                      .strides = options.strides.empty() ? dense_strides(spec) : options.strides,
                      .offset = options.offset};
  if (is_packed(spec)) {
    placement.shape.back() = ceil_div(placement.shape.back(), 2);
    for (size_t axis = 0; axis + 1 < placement.strides.size(); ++axis) placement.strides[axis] /= 2;
    placement.offset /= 2;
  }
  return placement;
}

void validate_placement(const Case& c, const TensorSpec& spec) {
  const TensorOptions& options = c.options_of(spec.name);
  c.require(!is_packed(spec) || options.offset % 2 == 0,
            "e2m1 keeps whole bytes, so its offset is even, got {}.offset={}", spec.name, options.offset);
  if (!options.strides.empty()) validate_strides(c, spec, options.strides);
}

double memory_needed(const Case& c) {
  // An input is held as bits and in fp64. An output has a value, a bound, a noise model and a kernel's
  // results. Each buffer is staged twice on its way to the kernel and twice on its way back.
  const auto bytes_per_input_scalar = [](DType dtype) { return element_bytes(dtype) > 2 ? 16.0 : 12.0; };
  constexpr double kBytesPerOutputScalar = 40;
  constexpr double kStagedCopies = 4;
  double total = 0;
  for (const TensorSpec& spec : c.tensors()) {
    const Placement placement = placement_of(c, spec);
    const double scalars = static_cast<double>(count_elements(spec.shape)) * (is_complex(spec.dtype) ? 2 : 1);
    total += scalars * (spec.is_output() ? kBytesPerOutputScalar : bytes_per_input_scalar(spec.dtype));
    total +=
        kStagedCopies * static_cast<double>(placement.offset + placement.kept_span()) * placement.unit_bytes;
  }
  return total;
}

void check_memory(const Case& c, int64_t limit_bytes) {
  const double needed = memory_needed(c);
  c.require(needed <= static_cast<double>(limit_bytes),
            "checking '{}' needs about {} of memory; the limit is {} (--memory-limit raises it)", c.line(),
            format_bytes(needed), format_bytes(static_cast<double>(limit_bytes)));
}

}  // namespace karat
