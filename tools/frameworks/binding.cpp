#include "tools/frameworks/binding.h"

#include <set>

#include "golden/inference.h"
#include "reference/core/placement.h"
#include "reference/core/probe.h"

namespace karat {
namespace {

/// The dims that an axis depends on. `factor` is nonzero if the axis is that multiple of its only dim.
struct AxisRule {
  Names dims;
  int64_t factor = 0;
};

using AxisRules = std::map<std::string, std::vector<AxisRule>>;

/// The params of `c` that another call of the same attributes could change, and `c` without those sizes that
/// follow them by default.
std::pair<Names, Case> free_dims(const Case& partial, const Case& c) {
  std::set<std::string> read_off;
  const auto sources = find_axis_sources(c);
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output()) continue;
    for (const AxisSource& source : sources.at(spec.name)) read_off.insert(source.key);
  }
  Names dims;
  Case base = c;
  for (const Param& param : c.op->params) {
    if (param.kind != Param::Kind::dim && param.kind != Param::Kind::integer) continue;
    const bool is_default = param.fallback && !partial.params.contains(param.name);
    if (read_off.contains(param.name) || (param.kind == Param::Kind::dim && !is_default)) {
      dims.push_back(param.name);
    } else if (is_default) {
      base.params.erase(param.name);
    }
  }
  return {dims, base};
}

/// Stricter than find_axis_sources, since a compiler relies on these rules at every size: min(m, n) is no
/// multiple of m.
AxisRules find_axis_rules(const Case& partial, const Case& c) {
  const TensorSpecs specs = c.tensors();
  const auto [dims, base] = free_dims(partial, c);
  AxisRules rules;
  for (const TensorSpec& spec : specs) rules[spec.name].resize(spec.shape.size());
  for (const std::string& dim : dims) {
    std::map<int64_t, TensorSpecs> probes;
    for (const int64_t size : std::array<int64_t, 5>{1, 1009, 2003, (1 << 30) + 3, c[dim]}) {
      Case probe = base;
      probe.params[dim] = size;
      probes[size] = with_placeholders(probe).tensors();
    }
    for (size_t t = 0; t < specs.size(); ++t) {
      for (size_t axis = 0; axis < specs[t].shape.size(); ++axis) {
        const int64_t factor = probes.at(1).at(t).shape.at(axis);
        bool depends = false;
        bool is_multiple = specs[t].dtype != DType::e2m1 || axis + 1 < specs[t].shape.size();
        for (const auto& [size, probed] : probes) {
          depends |= probed.at(t).shape.at(axis) != specs[t].shape[axis];
          is_multiple &= probed.at(t).shape.at(axis) == factor * size;
        }
        if (!depends) continue;
        AxisRule& rule = rules.at(specs[t].name)[axis];
        rule.factor = is_multiple && rule.dims.empty() ? factor : 0;
        rule.dims.push_back(dim);
      }
    }
  }
  return rules;
}

/// A tensor's shape as the framework has it: for each of the op's axes, the extents that stand for it.
using Spelling = std::vector<Shape>;

Shape flattened(const Spelling& spelling) {
  Shape shape;
  for (const Shape& extents : spelling) shape.insert(shape.end(), extents.begin(), extents.end());
  return shape;
}

/// One stride per axis of the op, or none if some of the framework's axes do not merge into one.
std::optional<Shape> merged_strides(const Spelling& spelling, const Shape& strides) {
  Shape merged(spelling.size());
  size_t position = strides.size();
  int64_t reach = 1;
  for (size_t axis = spelling.size(); axis-- > 0;) {
    merged[axis] = reach;  // frameworks leave any number as the stride of an extent of 1
    bool is_innermost = true;
    for (size_t part = spelling[axis].size(); part-- > 0;) {
      const int64_t stride = strides.at(--position);
      if (spelling[axis][part] == 1) continue;
      if (is_innermost) merged[axis] = stride;
      if (!is_innermost && stride != reach) return std::nullopt;
      is_innermost = false;
      reach = stride * spelling[axis][part];
    }
  }
  return merged;
}

class Binder {
 public:
  Binder(const Case& partial, const Arguments& arguments)
      : binding_{.c = infer_case(partial, arguments)},
        specs_(binding_.c.tensors()),
        rules_(find_axis_rules(partial, binding_.c)) {
    for (const Argument& argument : arguments) arguments_.emplace(argument.name, argument);
  }

  Binding bind() {
    TensorSpecs inputs = specs_;
    std::erase_if(inputs, [](const TensorSpec& spec) { return spec.is_output(); });
    std::stable_partition(inputs.begin(), inputs.end(), std::not_fn(holds_indices));
    if (!inputs.empty()) learn_leading_axes(inputs.front());
    for (const TensorSpec& spec : inputs) take_input(spec);
    for (const TensorSpec& spec : specs_) {
      if (spec.is_output()) binding_.outputs.push_back({spec.name, spec.dtype, output_extents(spec)});
    }
    for (const auto& [dim, axis] : dependants_) {
      if (pinned_dims_.contains(dim)) binding_.pinned.push_back(axis);
    }
    return std::move(binding_);
  }

 private:
  void learn_leading_axes(const TensorSpec& spec) {
    const Shape& given = arguments_.at(spec.name).shape;
    const std::vector<AxisRule>& rules = rules_.at(spec.name);
    const int64_t extra = std::ssize(given) - std::ssize(rules);
    if (extra > 0 && !rules.empty() && rules[0].factor == 1) {
      const Shape leading(given.begin(), given.begin() + extra + 1);
      if (count_elements(leading) == spec.shape[0]) respelled_[rules[0].dims[0]] = leading;
    }
    for (int64_t axis = 0; axis < -extra; ++axis) {
      if (rules[axis].factor == 1 && spec.shape[axis] == 1) respelled_[rules[axis].dims[0]] = {};
    }
  }

  [[nodiscard]] Spelling spelling_of(const TensorSpec& spec) const {
    Spelling spelling;
    for (const int64_t extent : placement_of(binding_.c, spec).shape) {
      const AxisRule& rule = rules_.at(spec.name)[spelling.size()];
      const bool is_respelled = rule.factor == 1 && respelled_.contains(rule.dims[0]);
      spelling.push_back(is_respelled ? respelled_.at(rule.dims[0]) : Shape{extent});
    }
    return spelling;
  }

  void take_input(const TensorSpec& spec) {
    const Argument& argument = arguments_.at(spec.name);
    const Spelling spelling = spelling_of(spec);
    if (argument.shape.empty() && spec.shape == Shape{1}) return;  // a scale may be a scalar
    binding_.c.require(argument.shape == flattened(spelling), "{} must have the shape {}, got {}", spec.name,
                       format_shape(flattened(spelling)), format_shape(argument.shape));
    if (!argument.strides.empty() && count_elements(spec.shape) > 0 &&
        !take_strides(spec, merged_strides(spelling, argument.strides))) {
      binding_.copied.push_back(spec.name);
    }

    int64_t position = 0;
    for (size_t axis = 0; axis < spelling.size(); ++axis) {
      const AxisRule& rule = rules_.at(spec.name)[axis];
      if (rule.factor != 0)
        sources_.try_emplace(rule.dims[0],
                             Extent{.source = InputAxis{spec.name, position}, .divisor = rule.factor});
      for (size_t part = 0; part < spelling[axis].size(); ++part, ++position) {
        for (const std::string& dim : rule.dims) dependants_.emplace(dim, InputAxis{spec.name, position});
      }
    }
  }

  /// Puts the strides in the case, if a case may have them.
  bool take_strides(const TensorSpec& spec, std::optional<Shape> strides) {
    if (!strides) return false;
    if (*strides == placement_of(binding_.c, spec).strides) return true;
    for (size_t axis = 0; spec.dtype == DType::e2m1 && axis + 1 < strides->size(); ++axis)
      (*strides)[axis] *= 2;
    Case strided = binding_.c;
    strided.options[spec.name].strides = *strides;
    try {
      validate_placement(strided, spec);
    } catch (const Error&) {
      return false;
    }
    binding_.c = std::move(strided);
    return true;
  }

  std::vector<Extent> output_extents(const TensorSpec& spec) {
    std::vector<Extent> extents;
    const Spelling spelling = spelling_of(spec);
    for (size_t axis = 0; axis < spelling.size(); ++axis) {
      const AxisRule& rule = rules_.at(spec.name)[axis];
      const bool follows = rule.factor != 0 && sources_.contains(rule.dims[0]) &&
                           (rule.factor == 1 || !respelled_.contains(rule.dims[0]));
      if (!follows) pinned_dims_.insert(rule.dims.begin(), rule.dims.end());
      Extent extent = follows ? sources_.at(rule.dims[0]) : Extent{};
      for (const int64_t value : spelling[axis]) {
        extents.push_back({value, extent.source, extent.divisor, rule.factor});
        if (extent.source) ++extent.source->axis;
      }
    }
    return extents;
  }

  Binding binding_;
  TensorSpecs specs_;
  AxisRules rules_;
  std::map<std::string, Argument> arguments_;
  /// By dim: the extents that the first input has in its place; the first input axis that is a multiple of
  /// it; and every input axis that depends on it.
  std::map<std::string, Shape> respelled_;
  std::map<std::string, Extent> sources_;
  std::multimap<std::string, InputAxis> dependants_;
  std::set<std::string> pinned_dims_;
};

}  // namespace

Binding bind_arguments(const Case& partial, const Arguments& arguments) {
  return Binder(partial, arguments).bind();
}

}  // namespace karat
