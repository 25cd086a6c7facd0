#include "reference/core/copies.h"

#include "reference/core/guards.h"
#include "reference/core/placement.h"

namespace karat {
namespace {

constexpr const char* kNoCopies = "none";

bool is_copied_along(Shape shape, const Shape& larger, size_t axis, int64_t count) {
  if (larger[axis] != static_cast<__int128_t>(shape[axis]) * count) return false;
  shape[axis] = larger[axis];
  return shape == larger;
}

}  // namespace

std::optional<Copies> Copies::parse(std::string_view text) {
  if (text == kNoCopies) return std::nullopt;
  const Names words = split(text, ":");
  const int64_t count = words.size() == 2 ? parse_integer(words[1]).value_or(0) : 0;
  if (count < 2 || count > kLargestDim)
    fail("{} must be none, or a dim and a count from 2 to 2^36 as in rows:8200, got '{}'", kCopiesGuard,
         text);
  return Copies{words[0], count};
}

std::optional<Copies> Copies::of(const Case& c) {
  return c.params.contains(kCopiesGuard) ? parse(c.text(kCopiesGuard)) : std::nullopt;
}

Param copies_param(const Op& op) {
  Names dims;
  for (const Param& param : op.params) {
    if (param.kind == Param::Kind::dim) dims.push_back(param.name);
  }
  return param::text(kCopiesGuard, kNoCopies).spelled_by([dims](std::string_view text) -> std::string {
    const std::optional<Copies> copies = Copies::parse(text);
    if (!copies) return kNoCopies;
    if (!contains(dims, copies->dim))
      fail("{} names no dim, got '{}'; {}", kCopiesGuard, text, suggest(copies->dim, dims));
    return copies->text();
  });
}

Case enlarged(Case c, const Copies& copies) {
  const double size = static_cast<double>(c[copies.dim]) * static_cast<double>(copies.count);
  const double highest = c.op->param(copies.dim).highest;
  c.require(size <= highest, "{} must be at most {}, got {} from {}={}", copies.dim, highest, size,
            kCopiesGuard, copies.text());
  c.params[copies.dim] = c[copies.dim] * copies.count;
  c.params[kCopiesGuard] = kNoCopies;
  for (const Param& param : c.op->params) {
    if (param.name != copies.dim && !param.applies(c)) c.params[param.name] = param.fallback(c);
  }
  for (auto& [name, options] : c.options) options.data.reset();
  return c;
}

std::map<std::string, size_t> find_copied_axes(const Case& c, const Copies& copies) {
  const Case large = enlarged(c, copies);
  validate(large);
  const TensorSpecs specs = c.tensors();
  const TensorSpecs large_specs = large.tensors();
  c.require(specs.size() == large_specs.size(), "{}={} changes which tensors there are", kCopiesGuard,
            copies.text());
  std::map<std::string, size_t> axes;
  for (size_t t = 0; t < specs.size(); ++t) {
    const TensorSpec& spec = specs[t];
    const Shape& shape = large_specs[t].shape;
    if (spec.shape == shape) continue;
    const auto axis = static_cast<size_t>(
        std::mismatch(spec.shape.begin(), spec.shape.end(), shape.begin(), shape.end()).first -
        spec.shape.begin());
    const Placement placement = placement_of(c, spec);
    const Placement large_placement = placement_of(large, large_specs[t]);
    c.require(spec.shape.size() == shape.size() && is_copied_along(spec.shape, shape, axis, copies.count) &&
                  is_copied_along(placement.shape, large_placement.shape, axis, copies.count),
              "{}={} needs each tensor to grow by whole copies along one axis, but {} grows from {} to {}",
              kCopiesGuard, copies.text(), spec.name, format_shape(spec.shape), format_shape(shape));
    const std::string& alias = c.options_of(spec.name).alias;
    c.require(c.options_of(alias.empty() ? spec.name : alias).strides.empty(),
              "{}={} needs the tensors that grow to be dense, but {} has strides", kCopiesGuard,
              copies.text(), spec.name);
    axes[spec.name] = axis;
  }
  return axes;
}

}  // namespace karat
