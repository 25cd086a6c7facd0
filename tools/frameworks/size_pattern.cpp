#include "tools/frameworks/size_pattern.h"

#include <numeric>

#include "reference/core/placement.h"

namespace karat {
namespace {

/// Larger ones are left to bind_arguments, which names the limit.
bool is_usual(int64_t extent) { return extent >= 1 && extent <= kLargestDim; }

int64_t product_of(std::span<const int64_t> extents) {
  return std::reduce(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

}  // namespace

std::optional<SizePattern> SizePattern::of(const Case& form, const Arguments& arguments,
                                           const Binding& binding, const int64_t* layouts) {
  if (binding.groups.empty()) return std::nullopt;
  SizePattern pattern;
  pattern.form_ = form;
  std::map<std::string, int64_t> starts;
  for (const Argument& argument : arguments) {
    starts[argument.name] = pattern.size_;
    pattern.size_ += 2 * std::ssize(argument.shape);
  }
  Shape copy(layouts, layouts + pattern.size_);

  for (const TensorSpec& spec : binding.c.tensors()) {
    if (spec.dtype == DType::e2m1) return std::nullopt;
    const Shape& groups = binding.groups[pattern.tensors_.size()];
    const bool is_updated = !binding.c.options_of(spec.name).alias.empty();
    const int64_t rank = is_updated ? 0 : std::reduce(groups.begin(), groups.end());
    Run run = {spec.is_output() ? pattern.size_ : starts.at(spec.name), rank};
    pattern.tensors_.push_back({groups, run});
    pattern.size_ += spec.is_output() ? 2 * rank : 0;
    for (size_t axis = 0; !spec.is_output() && axis < groups.size(); run.start += groups[axis++]) {
      run.count = groups[axis];
      if (run.count > 1) pattern.leading_ = run;
      const Names keys = spec.axes[axis].keys();
      const auto source = keys.size() == 1 ? spec.axes[axis].in_terms_of(keys[0]) : std::nullopt;
      if (source && source->factor > 0 && !pattern.form_.params.contains(keys[0])) {
        pattern.form_.params[keys[0]] = int64_t{0};
        pattern.sources_.push_back({{keys[0], source->factor, source->addend}, run});
      }
    }
  }

  copy.resize(pattern.size_);
  try {
    const std::optional<SizedCase> again = pattern.apply(copy.data());
    return again && again->c == binding.c ? std::optional(std::move(pattern)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<SizedCase> SizePattern::apply(int64_t* layouts) const {
  Case c = form_;
  for (const auto& [axis, run] : sources_) {
    const int64_t value = (product_of(run.in(layouts)) - axis.addend) / axis.factor;
    const Param& param = c.op->param(axis.key);
    const auto number = static_cast<double>(value);
    if (!is_usual(value) || number < param.lowest || number > param.highest) return std::nullopt;
    c.params[axis.key] = value;
  }
  c = complete(std::move(c));
  TensorSpecs specs = c.tensors();
  if (specs.size() != tensors_.size()) return std::nullopt;
  for (size_t t = 0; t < specs.size(); ++t) {
    if (specs[t].is_output()) write_output(specs[t], tensors_[t], layouts);
    if (!specs[t].is_output() && !take_input(c, specs[t], tensors_[t], layouts)) return std::nullopt;
  }
  return SizedCase{std::move(c), std::move(specs)};
}

bool SizePattern::take_input(Case& c, const TensorSpec& spec, const Layout& layout,
                             const int64_t* layouts) const {
  Run run = {layout.shape.start, 0};
  for (size_t axis = 0; axis < layout.groups.size(); run.start += layout.groups[axis++]) {
    run.count = layout.groups[axis];
    if (!is_usual(spec.shape[axis]) || product_of(run.in(layouts)) != spec.shape[axis]) return false;
    if (run.count > 1 && !std::ranges::equal(run.in(layouts), leading_.in(layouts))) return false;
  }
  Shape strides;
  const int64_t* shape = layouts + layout.shape.start;
  if (!merge_strides(layout.groups, shape, shape + layout.shape.count, strides)) return false;
  if (strides != dense_strides(spec)) {
    c.options[spec.name].strides = std::move(strides);
    validate_placement(c, spec);
  }
  return true;
}

void SizePattern::write_output(const TensorSpec& spec, const Layout& layout, int64_t* layouts) const {
  if (layout.shape.count == 0) return;
  int64_t* const shape = layouts + layout.shape.start;
  int64_t* next = shape;
  for (size_t axis = 0; axis < layout.groups.size(); ++axis) {
    if (layout.groups[axis] == 1) *next++ = spec.shape[axis];
    if (layout.groups[axis] > 1) next = std::ranges::copy(leading_.in(layouts), next).out;
  }
  for (int64_t axis = layout.shape.count, stride = 1; axis-- > 0; stride *= std::max<int64_t>(shape[axis], 1))
    next[axis] = stride;
}

}  // namespace karat
