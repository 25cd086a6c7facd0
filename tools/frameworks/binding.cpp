#include "tools/frameworks/binding.h"

#include <numeric>
#include <set>

#include "reference/core/placement.h"
#include "reference/infer/infer.h"

namespace karat {
namespace {

/// The dims that an axis depends on. `factor` is nonzero if the axis is that multiple of its only dim.
struct AxisRule {
  Names dims;
  int64_t factor = 0;
};

using AxisRules = std::map<std::string, std::vector<AxisRule>>;

/// Says how each axis would change in another call with the same attributes. A compiler relies on these rules
/// at every size.
class AxisRuleFinder {
 public:
  AxisRuleFinder(const Case& partial, const Case& c, const TensorSpecs& specs) : partial_(partial), c_(c) {
    for (const TensorSpec& spec : specs) {
      if (spec.is_output()) continue;
      for (const DimExpr& axis : spec.axes) {
        for (std::string& key : axis.keys()) in_inputs_.insert(std::move(key));
      }
    }
  }

  [[nodiscard]] std::vector<AxisRule> rules_of(const TensorSpec& spec) const {
    std::vector<AxisRule> rules;
    for (const DimExpr& declared : spec.axes) {
      const DimExpr axis = in_free_dims(declared);
      AxisRule& rule = rules.emplace_back();
      for (const std::string& dim : axis.keys()) {
        const std::optional<AxisSource> linear = axis.in_terms_of(dim);
        if (linear && linear->factor == 0 && axis.factors() == nullptr) continue;
        rule.factor = rule.dims.empty() && linear && linear->addend == 0 ? linear->factor : 0;
        rule.dims.push_back(dim);
      }
    }
    if (spec.dtype == DType::e2m1 && !rules.empty()) rules.back().factor = 0;
    return rules;
  }

 private:
  /// A size that no input shows and the call leaves out follows other dims, or is a constant.
  [[nodiscard]] DimExpr in_free_dims(const DimExpr& axis) const {
    return axis.substitute([&](const std::string& key) -> std::optional<DimExpr> {
      if (in_inputs_.contains(key)) return std::nullopt;
      const Param& param = c_.op->param(key);
      return param.follows && !partial_.params.contains(key) ? in_free_dims(param.follows(c_)) : c_[key];
    });
  }

  const Case& partial_;
  const Case& c_;
  std::set<std::string> in_inputs_;
};

/// A tensor's shape as the framework has it: for each of the op's axes, the extents that stand for it.
using Spelling = std::vector<Shape>;

Shape flattened(const Spelling& spelling) {
  Shape shape;
  for (const Shape& extents : spelling) shape.insert(shape.end(), extents.begin(), extents.end());
  return shape;
}

Shape groups_of(const Spelling& spelling) {
  Shape groups;
  for (const Shape& extents : spelling) groups.push_back(std::ssize(extents));
  return groups;
}

class Binder {
 public:
  Binder(const Case& partial, const Arguments& arguments)
      : binding_{.c = infer_case(partial, arguments)}, specs_(binding_.c.tensors()) {
    const AxisRuleFinder finder(partial, binding_.c, specs_);
    for (const TensorSpec& spec : specs_) rules_[spec.name] = finder.rules_of(spec);
    for (const Argument& argument : arguments) arguments_.emplace(argument.name, argument);
  }

  Binding bind() {
    std::vector<std::reference_wrapper<const TensorSpec>> inputs;
    std::copy_if(specs_.begin(), specs_.end(), std::back_inserter(inputs),
                 std::not_fn(&TensorSpec::is_output));
    std::stable_partition(inputs.begin(), inputs.end(), std::not_fn(holds_indices));
    for (const TensorSpec& spec : inputs) learn_factors(spec);
    if (!inputs.empty()) learn_leading_axes(inputs.front());
    for (const TensorSpec& spec : inputs) learn_broadcast_axis(spec);
    for (const TensorSpec& spec : inputs) take_input(spec);
    for (const TensorSpec& spec : specs_) {
      if (!spec.is_output()) binding_.inputs.push_back(spec.name);
      if (spec.is_output()) binding_.outputs.push_back({spec.name, spec.dtype, output_extents(spec)});
      const bool is_scalar = !spec.is_output() && arguments_.at(spec.name).shape.empty();
      if (factored_.empty())
        binding_.groups.push_back(is_scalar ? Shape(spec.shape.size()) : groups_of(spelling_of(spec)));
    }
    for (const auto& [dim, axis] : dependants_) {
      if (pinned_dims_.contains(dim)) binding_.pinned.push_back(axis);
    }
    return std::move(binding_);
  }

 private:
  void learn_factors(const TensorSpec& spec) {
    const Shape& given = arguments_.at(spec.name).shape;
    const auto count = static_cast<int64_t>(count_factor_axes(spec, given, known_in(binding_.c)));
    if (count > 1) factored_.push_back({spec.name, spec.axes.back(), {given.end() - count, given.end()}});
  }

  /// The factors that stand for an axis: an input's own, or in an output those of an input with the same
  /// axis.
  [[nodiscard]] const Shape* factors_of(const TensorSpec& spec, size_t axis) const {
    for (const auto& [input, product, factors] : factored_) {
      if (spec.is_output() ? spec.axes[axis] == product : input == spec.name && axis + 1 == spec.axes.size())
        return &factors;
    }
    return nullptr;
  }

  void learn_leading_axes(const TensorSpec& spec) {
    Shape given = arguments_.at(spec.name).shape;
    if (const Shape* factors = factors_of(spec, spec.axes.size() - 1))
      given.resize(given.size() + 1 - factors->size());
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

  /// A first axis that is an attribute and no dim broadcasts when it is 1, and may then be left out.
  void learn_broadcast_axis(const TensorSpec& spec) {
    const std::vector<AxisRule>& rules = rules_.at(spec.name);
    if (rules.size() < 2 || arguments_.at(spec.name).shape.size() + 1 != rules.size()) return;
    if (spec.shape[0] == 1 && rules[0].factor == 1 &&
        binding_.c.op->param(rules[0].dims[0]).kind == Param::Kind::integer)
      respelled_[rules[0].dims[0]] = {};
  }

  [[nodiscard]] Spelling spelling_of(const TensorSpec& spec) const {
    Spelling spelling;
    for (const int64_t extent : placement_of(binding_.c, spec).shape) {
      const AxisRule& rule = rules_.at(spec.name)[spelling.size()];
      const bool is_respelled = rule.factor == 1 && respelled_.contains(rule.dims[0]);
      const Shape* factors = factors_of(spec, spelling.size());
      spelling.push_back(factors != nullptr ? *factors
                         : is_respelled     ? respelled_.at(rule.dims[0])
                                            : Shape{extent});
    }
    return spelling;
  }

  void take_input(const TensorSpec& spec) {
    const Argument& argument = arguments_.at(spec.name);
    const Spelling spelling = spelling_of(spec);
    if (argument.shape.empty() && spec.shape == Shape{1}) return;  // a scale may be a scalar
    if (const Shape wanted = flattened(spelling); argument.shape != wanted) {
      binding_.c.reject(fmt::format("{} must have the shape {}, got {}", spec.name, format_shape(wanted),
                                    format_shape(argument.shape)));
    }
    if (!argument.strides.empty() && count_elements(spec.shape) > 0 &&
        !take_strides(spec, groups_of(spelling), argument)) {
      binding_.copied.push_back(spec.name);
    }

    int64_t position = 0;
    for (size_t axis = 0; axis < spelling.size(); ++axis) {
      const AxisRule& rule = rules_.at(spec.name)[axis];
      if (rule.factor != 0 && factors_of(spec, axis) == nullptr)
        sources_.try_emplace(rule.dims[0],
                             Extent{.source = InputAxis{spec.name, position}, .divisor = rule.factor});
      for (size_t part = 0; part < spelling[axis].size(); ++part, ++position) {
        for (const std::string& dim : rule.dims) dependants_.emplace(dim, InputAxis{spec.name, position});
      }
    }
  }

  /// Puts the strides in the case, if a case may have them.
  bool take_strides(const TensorSpec& spec, const Shape& groups, const Argument& argument) {
    Shape strides;
    if (!merge_strides(groups, argument.shape.data(), argument.strides.data(), strides)) return false;
    if (strides == placement_of(binding_.c, spec).strides) return true;
    for (size_t axis = 0; spec.dtype == DType::e2m1 && axis + 1 < strides.size(); ++axis) strides[axis] *= 2;
    Case strided = binding_.c;
    strided.options[spec.name].strides = strides;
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
                           factors_of(spec, axis) == nullptr &&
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

  struct Factored {
    std::string input;
    DimExpr product;
    Shape factors;
  };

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
  std::vector<Factored> factored_;
};

}  // namespace

bool merge_strides(const Shape& groups, const int64_t* shape, const int64_t* strides, Shape& merged) {
  merged.resize(groups.size());
  int64_t position = std::reduce(groups.begin(), groups.end());
  int64_t reach = 1;
  for (size_t axis = groups.size(); axis-- > 0;) {
    merged[axis] = reach;  // frameworks leave any number as the stride of an extent of 1
    bool is_innermost = true;
    for (int64_t part = 0; part < groups[axis]; ++part) {
      if (shape[--position] == 1) continue;
      if (is_innermost) merged[axis] = strides[position];
      if (!is_innermost && strides[position] != reach) return false;
      is_innermost = false;
      reach = strides[position] * shape[position];
    }
  }
  return true;
}

Binding bind_arguments(const Case& partial, const Arguments& arguments) {
  return Binder(partial, arguments).bind();
}

}  // namespace karat
