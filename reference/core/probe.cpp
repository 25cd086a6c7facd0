#include "reference/core/probe.h"

#include <set>

namespace karat {

std::map<std::string, std::vector<AxisSource>, std::less<>> find_axis_sources(const Case& c) {
  // Two primes that no block size divides: an axis that is the same multiple of both is that multiple of the
  // key.
  constexpr int64_t kFirst = 1009;
  constexpr int64_t kSecond = 2003;
  std::map<std::string, std::vector<AxisSource>, std::less<>> sources;
  for (const TensorSpec& spec : c.op->tensors(c)) sources[spec.name].resize(spec.shape.size());

  for (const Param& param : c.op->params) {
    if ((param.kind != Param::Kind::dim && param.kind != Param::Kind::integer) || param.is_hint()) continue;
    Case probe = c;
    probe.params[param.name] = kFirst;
    const TensorSpecs first = c.op->tensors(probe);
    probe.params[param.name] = kSecond;
    const TensorSpecs second = c.op->tensors(probe);
    const auto is_one_more = [&](size_t t, size_t axis) {
      probe.params[param.name] = kFirst + 1;  // even, so that rounding up to even does not pass for adding 1
      return first[t].shape[axis] == kFirst + 1 && second[t].shape[axis] == kSecond + 1 &&
             c.op->tensors(probe).at(t).shape.at(axis) == kFirst + 2;
    };
    for (size_t t = 0; t < std::min(first.size(), second.size()); ++t) {
      std::vector<AxisSource>& axes = sources[first[t].name];
      if (axes.size() != first[t].shape.size() || axes.size() != second[t].shape.size()) continue;
      for (size_t axis = 0; axis < axes.size(); ++axis) {
        const int64_t factor = first[t].shape[axis] / kFirst;
        if (factor > 0 && first[t].shape[axis] == factor * kFirst &&
            second[t].shape[axis] == factor * kSecond) {
          axes[axis] = {.key = param.name, .factor = factor};
        } else if (is_one_more(t, axis)) {
          axes[axis] = {.key = param.name, .addend = 1};
        }
      }
    }
  }
  return sources;
}

std::vector<Case> cases_with_every_tensor(const Op& op) {
  std::vector<Case> cases;
  std::set<std::string> names;
  const auto adds_a_name = [&](const Case& c) {
    const size_t known = names.size();
    for (const TensorSpec& spec : op.tensors(c)) names.insert(spec.name);
    return names.size() > known;
  };
  for (const std::string& line : op.golden_cases) adds_a_name(cases.emplace_back(parse_case(op, line)));
  for (const std::string& line : op.golden_cases) {
    const Case partial = {.op = &op, .params = parse_partial_case(op, line).params};
    for (const Param& param : op.params) {
      const ValueList values = param.kind == Param::Kind::flag
                                   ? ValueList{int64_t{0}, int64_t{1}}
                                   : ValueList(param.words.begin(), param.words.end());
      for (const Value& value : values) {
        Case variant = partial;
        variant.params[param.name] = value;
        try {
          variant = complete(std::move(variant));
        } catch (const Error&) {
          continue;
        }
        if (adds_a_name(variant)) cases.push_back(std::move(variant));
      }
    }
  }
  return cases;
}

}  // namespace karat
