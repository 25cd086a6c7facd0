#include "reference/core/probe.h"

#include <set>

namespace karat {
namespace {

/// Adds what `key` contributes to the axes of the tensors that have plain shapes.
void probe_plain_shapes(const Case& c, const std::string& key, const std::vector<bool>& is_plain,
                        TensorSpecs& specs) {
  // Two primes that no block size divides: an axis that is the same multiple of both is that multiple of the
  // key. The third size is even, so that rounding up to even does not pass for adding 1.
  constexpr std::array<int64_t, 3> kSizes = {1009, 2003, 1010};
  std::array<TensorSpecs, kSizes.size()> probed;
  Case probe = c;
  for (size_t i = 0; i < kSizes.size(); ++i) {
    probe.params[key] = kSizes[i];
    probed[i] = c.op->tensors(probe);
  }
  for (size_t t = 0; t < specs.size(); ++t) {
    const auto is_alike = [&](const TensorSpecs& others) {
      return t < others.size() && others[t].name == specs[t].name &&
             others[t].shape.size() == specs[t].shape.size();
    };
    if (!is_plain[t] || !std::all_of(probed.begin(), probed.end(), is_alike)) continue;
    for (size_t axis = 0; axis < specs[t].shape.size(); ++axis) {
      const auto is_linear = [&](int64_t factor, int64_t addend) {
        return std::equal(kSizes.begin(), kSizes.end(), probed.begin(),
                          [&](int64_t size, const auto& others) {
                            return others[t].shape[axis] == factor * size + addend;
                          });
      };
      const int64_t factor = probed[0][t].shape[axis] / kSizes[0];
      if (factor > 0 && is_linear(factor, 0)) specs[t].axes[axis] = factor * c.dim(key);
      if (is_linear(1, 1)) specs[t].axes[axis] = c.dim(key) + 1;
    }
  }
}

AxisSource source_of(const DimExpr& axis) {
  AxisSource found;
  for (const std::string& key : axis.keys()) {
    const std::optional<AxisSource> source = axis.in_terms_of(key);
    if (source && source->factor > 0 && (source->addend == 0 || (source->addend == 1 && source->factor == 1)))
      found = *source;
  }
  return found;
}

/// `partial` with each value of a flag, choice or dtype, and with what that value needs in order to apply.
std::vector<Case> variants_in(const Case& partial, const Param& param) {
  const ValueList values = param.kind == Param::Kind::flag
                               ? ValueList{int64_t{0}, int64_t{1}}
                               : ValueList(param.words.begin(), param.words.end());
  if (values.empty()) return {};
  Case base = partial;
  if (!param.applies(with_placeholders(base)))
    base.params[param.condition_key] =
        base.op->param(param.condition_key).parse(param.condition_values.at(0));
  std::vector<Case> variants;
  for (const Value& value : values) variants.emplace_back(base).params[param.name] = value;
  return variants;
}

/// Keeps the cases that are the first to have a tensor, or the first to lack one.
class TensorCensus {
 public:
  void consider(const Case& partial) {
    Case c = with_placeholders(partial);
    Tensors names;
    try {
      if (c.op->is_own) validate(c);
      for (const TensorSpec& spec : c.op->tensors(c)) names.emplace(spec.name, spec.is_output());
    } catch (const Error&) {
      return;
    }
    if (cases.empty()) in_all_ = names;
    const size_t known = in_any_.size();
    in_any_.insert(names.begin(), names.end());
    const size_t lacking = std::erase_if(in_all_, [&](const auto& name) { return !names.contains(name); });
    if (in_any_.size() == known && lacking == 0) return;
    partials.push_back(partial);
    cases.push_back(std::move(c));
  }

  std::vector<Case> partials, cases;

 private:
  /// With whether it is an output: a name may be an input of one case and an output of another.
  using Tensors = std::set<std::pair<std::string, bool>>;
  Tensors in_any_, in_all_;
};

}  // namespace

Case with_placeholders(Case partial) {
  // A prime, so that a plain extent that is a product with an unknown dim divides hardly any real one.
  constexpr int64_t kUnknown = 4099;
  for (const Param& param : partial.op->params) {
    if (!partial.params.contains(param.name))
      partial.params[param.name] = param.fallback ? param.fallback(partial) : kUnknown;
  }
  return partial;
}

TensorSpecs tensors_with_axes(const Case& c) {
  TensorSpecs specs = c.op->tensors(c);
  if (std::all_of(specs.begin(), specs.end(), std::mem_fn(&TensorSpec::has_axes))) return specs;
  std::vector<bool> is_plain;
  for (TensorSpec& spec : specs) {
    is_plain.push_back(!spec.has_axes());
    if (is_plain.back()) spec.axes.assign(spec.shape.begin(), spec.shape.end());
  }
  for (const Param& param : c.op->params) {
    if (param.is_whole_number() && !param.is_hint()) probe_plain_shapes(c, param.name, is_plain, specs);
  }
  return specs;
}

std::map<std::string, std::vector<AxisSource>, std::less<>> find_axis_sources(const Case& c) {
  std::map<std::string, std::vector<AxisSource>, std::less<>> sources;
  for (const TensorSpec& spec : tensors_with_axes(c)) {
    std::vector<AxisSource>& axes = sources[spec.name];
    std::transform(spec.axes.begin(), spec.axes.end(), std::back_inserter(axes), source_of);
  }
  return sources;
}

std::vector<Case> cases_with_every_tensor(const Op& op) {
  TensorCensus census;
  if (op.is_own) {
    // Its function may rely on sizes that obey its rules, which placeholders need not.
    for (const std::string& line : op.golden_cases)
      census.consider({.op = &op, .params = parse_partial_case(op, line).params});
  } else {
    census.consider({.op = &op});
  }
  for (size_t next = 0; next < census.partials.size(); ++next) {
    for (const Param& param : op.params) {
      for (const Case& variant : variants_in(census.partials[next], param)) census.consider(variant);
    }
    // An optional input may bring other tensors, such as its gradient.
    Case with_optional = census.partials[next];
    for (const TensorSpec& spec : op.tensors(census.cases[next])) {
      if (spec.optional) with_optional.options[spec.name].present = true;
    }
    census.consider(with_optional);
  }
  return std::move(census.cases);
}

}  // namespace karat
