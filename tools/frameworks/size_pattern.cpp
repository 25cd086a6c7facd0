#include "tools/frameworks/size_pattern.h"

#include <numeric>

#include "reference/core/param_rules.h"
#include "reference/core/placement.h"
#include "reference/infer/infer.h"

namespace karat {
namespace {

/// The others are left to bind_arguments, which knows the limits. They are empty, or take long anyway.
bool is_usual(int64_t extent) { return extent >= 1 && extent <= int64_t{1} << 28; }

int64_t product_of(std::span<const int64_t> extents) {
  return std::reduce(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

void write_dense_strides(std::span<const int64_t> shape, int64_t* strides) {
  for (int64_t axis = std::ssize(shape), stride = 1; axis-- > 0; stride *= shape[axis])
    strides[axis] = stride;
}

/// Case::value throws for a param that the case lacks, which so shows what a rule reads.
bool throws(const std::function<void()>& rule) {
  try {
    rule();
    return false;
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

std::unique_ptr<SizePattern> SizePattern::of(const Case& form, const Arguments& arguments,
                                             const Binding& binding, const int64_t* layouts) {
  const auto is_packed = [](const TensorSpec& spec) { return spec.dtype == DType::e2m1; };
  if (binding.groups.empty() || std::ranges::any_of(binding.c.tensors(), is_packed)) return nullptr;
  auto pattern = std::make_unique<SizePattern>();
  pattern->learn(form, arguments, binding);
  Shape copy(pattern->size_);
  int64_t given = 0;
  for (const Argument& argument : arguments) given += 2 * std::ssize(argument.shape);
  std::copy_n(layouts, given, copy.begin());
  try {
    const bool holds =
        pattern->has_general_axes() && pattern->apply(copy.data()) && pattern->c_.params == binding.c.params;
    return holds ? std::move(pattern) : nullptr;
  } catch (const Error&) {
    return nullptr;
  }
}

void SizePattern::learn(const Case& form, const Arguments& arguments, const Binding& binding) {
  c_ = {.op = form.op, .params = binding.c.params, .options = form.options};
  const std::vector<Param>& params = c_.op->params;
  std::map<std::string, int64_t> starts;
  for (const Argument& argument : arguments) {
    starts[argument.name] = size_;
    size_ += 2 * std::ssize(argument.shape);
  }
  Names known;
  for (const auto& each : form.params) known.push_back(each.first);

  for (const TensorSpec& spec : binding.c.tensors()) {
    Layout layout = {.spec = spec, .groups = binding.groups[tensors_.size()], .strides = spec.shape};
    for (const DimExpr& axis : spec.axes) {
      const Names keys = axis.keys();
      layout.dims.push_back(keys.size() == 1 && axis == c_.dim(keys[0]) ? &c_.value(keys[0]) : nullptr);
    }
    for (const Layout& each : tensors_) {
      if (each.spec.name == c_.options_of(spec.name).alias) layout.alias = &each;
    }
    const Shape& groups = layout.groups;
    const int64_t rank = layout.alias != nullptr ? 0 : std::reduce(groups.begin(), groups.end());
    Run run = layout.shape = {spec.is_output() ? size_ : starts.at(spec.name), rank};
    size_ += spec.is_output() ? 2 * rank : 0;
    for (size_t axis = 0; !spec.is_output() && axis < groups.size(); run.start += groups[axis++]) {
      run.count = groups[axis];
      if (run.count > 1) leading_ = run;
      const Names keys = spec.axes[axis].keys();
      const auto source = keys.size() == 1 ? spec.axes[axis].in_terms_of(keys[0]) : std::nullopt;
      if (!source || source->factor <= 0 || contains(known, keys[0])) continue;
      known.push_back(keys[0]);
      sources_.push_back({static_cast<size_t>(&c_.op->param(keys[0]) - params.data()), *source, run});
    }
    tensors_.push_back(std::move(layout));
  }
  for (const Param& param : params) values_.push_back(&c_.params.at(param.name));
  learn_dependants(known);
}

void SizePattern::learn_dependants(const Names& known) {
  const std::vector<Param>& params = c_.op->params;
  Case constants = c_;
  for (const Source& source : sources_) {
    constants.params.erase(params[source.param].name);
    first_values_.push_back({source.param, *values_[source.param]});
  }
  // A dim that has neither a source nor a default stays as it is, for the shapes to confirm.
  for (size_t p = 0; p < params.size(); ++p) {
    const Param& param = params[p];
    const auto take_default = [&] { *values_[p] = param.fallback(constants); };
    const bool is_defaulted = param.fallback && !contains(known, param.name);
    if (is_defaulted && throws(take_default)) {
      constants.params.erase(param.name);
      defaulted_.push_back(p);
      first_values_.push_back({p, *values_[p]});
    }
    // A param that does not apply only has to keep its default.
    const auto check = [&] {
      if (param.applies(constants) ? param.allowed != nullptr : !is_defaulted)
        validate_param(constants, param);
    };
    if (throws(check)) checked_.push_back(&param);
  }
}

void SizePattern::follow_dims() {
  for (const size_t param : defaulted_) *values_[param] = c_.op->params[param].fallback(c_);
  const DimExpr::Lookup known = known_in(c_);
  for (Layout& each : tensors_) {
    std::ranges::transform(
        each.spec.axes, each.dims, each.spec.shape.begin(), [&](const DimExpr& axis, const Value* dim) {
          return dim != nullptr ? std::get<int64_t>(*dim) : axis.evaluate(known).value_or(0);
        });
  }
}

bool SizePattern::has_general_axes() {
  for (const Source& source : sources_) {
    const Value first = *values_[source.param];
    for (const int64_t size : {1, 1009}) {
      *values_[source.param] = size;
      follow_dims();
      const auto is_alike = [](const TensorSpec& a, const Layout& b) { return a.shape == b.spec.shape; };
      if (!std::ranges::equal(c_.tensors(), tensors_, is_alike)) return false;
    }
    *values_[source.param] = first;
  }
  return true;
}

bool SizePattern::apply(int64_t* layouts) {
  for (const auto& [index, axis, run] : sources_) {
    const int64_t value = (product_of(run.in(layouts)) - axis.addend) / axis.factor;
    const Param& param = c_.op->params[index];
    const auto number = static_cast<double>(value);
    if (!is_usual(value) || number < param.lowest || number > param.highest) return false;
    *values_[index] = value;
  }
  follow_dims();
  for (const Param* param : checked_) validate_param(c_, *param);
  if (c_.op->check_params) c_.op->check_params(c_);
  placements_.clear();
  for (Layout& each : tensors_) {
    if (!std::ranges::all_of(each.spec.shape, is_usual)) return false;
    write_dense_strides(each.spec.shape, each.strides.data());
    if (each.spec.is_output()) write_output(each, layouts);
    if (!each.spec.is_output() && !take_input(each, layouts)) return false;
    const Shape& strides = each.alias != nullptr ? each.alias->strides : each.strides;
    placements_.insert(placements_.end(), each.spec.shape.begin(), each.spec.shape.end());
    placements_.insert(placements_.end(), strides.begin(), strides.end());
  }
  return true;
}

std::vector<ParamChange> SizePattern::changes() const {
  const auto differs = [&](const ParamChange& first) { return *values_[first.param] != first.value; };
  std::vector<ParamChange> changes;
  changes.reserve(std::ranges::count_if(first_values_, differs));
  for (const ParamChange& first : first_values_) {
    if (differs(first)) changes.push_back({first.param, *values_[first.param]});
  }
  return changes;
}

bool SizePattern::take_input(Layout& layout, const int64_t* layouts) {
  const TensorSpec& spec = layout.spec;
  Run run = {layout.shape.start, 0};
  for (size_t axis = 0; axis < layout.groups.size(); run.start += layout.groups[axis++]) {
    run.count = layout.groups[axis];
    if (product_of(run.in(layouts)) != spec.shape[axis]) return false;
    if (run.count > 1 && !std::ranges::equal(run.in(layouts), leading_.in(layouts))) return false;
  }
  const int64_t* shape = layouts + layout.shape.start;
  if (!merge_strides(layout.groups, shape, shape + layout.shape.count, merged_)) return false;
  if (merged_ == layout.strides) return true;
  c_.options[spec.name].strides = layout.strides = merged_;
  validate_placement(c_, spec);
  return true;
}

void SizePattern::write_output(const Layout& layout, int64_t* layouts) const {
  if (layout.alias != nullptr) return;
  int64_t* const shape = layouts + layout.shape.start;
  int64_t* next = shape;
  for (size_t axis = 0; axis < layout.groups.size(); ++axis) {
    if (layout.groups[axis] == 1) *next++ = layout.spec.shape[axis];
    if (layout.groups[axis] > 1) next = std::ranges::copy(leading_.in(layouts), next).out;
  }
  write_dense_strides({shape, next}, next);
}

}  // namespace karat
