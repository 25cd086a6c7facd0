// Chooses the dtypes as which the given tensors read most plainly.
#include <set>

#include "reference/infer/infer.h"
#include "reference/infer/variants.h"
#include "reference/ops/later_options.h"

namespace karat {
namespace {

struct Variant {
  Case c;
  std::map<std::string, DType> dtypes;  ///< of each given tensor that it has
  std::set<DType> later;                ///< the dtypes in it that the op has gained since its release
};

std::vector<Variant> variants_of(const Case& partial, const GivenTensors& given) {
  std::vector<Variant> variants;
  for (Case& c : dtype_variants(partial)) {
    Variant& variant = variants.emplace_back(Variant{.c = std::move(c)});
    for (const TensorSpec& spec : partial.op->tensors(variant.c)) {
      if (find_given(given, spec.name) != nullptr) variant.dtypes[spec.name] = spec.dtype;
    }
    for (const Param& param : partial.op->params) {
      if (param.kind == Param::Kind::dtype &&
          contains(later_options(*partial.op), param.name + "=" + variant.c.text(param.name)))
        variant.later.insert(variant.c.dtype(param.name));
    }
  }
  return variants;
}

class Ranking {
 public:
  Ranking(const std::vector<Variant>& variants, const GivenTensors& given) : given_(given) {
    for (const Variant& variant : variants) {
      for (const auto& [name, dtype] : variant.dtypes) options_[name].insert(dtype);
    }
    for (const auto& [name, dtypes] : options_) {
      const GivenTensor& tensor = *find_given(given, name);
      const DType only = *dtypes.begin();
      if (dtypes.size() == 1 && tensor.element_bytes >= element_bytes(only) &&
          count_elements(tensor.shape) > 1 && tensor.reading_as(only) != Reading::same)
        forced_.emplace(tensor.type, only);
      const auto is_narrower = [&](DType dtype) { return element_bytes(dtype) < tensor.element_bytes; };
      if (std::ranges::all_of(dtypes, is_narrower)) widened_types_.insert(tensor.type);
    }
  }

  /// What the variant gives up, over reading every tensor in its own best way.
  [[nodiscard]] int cost(const Variant& variant) const {
    int total = 0;
    for (const auto& [name, dtype] : variant.dtypes) {
      if (options_.at(name).size() == 1) continue;
      const GivenTensor& tensor = *find_given(given_, name);
      int least = INT32_MAX;
      for (const DType option : options_.at(name)) least = std::min(least, cost(tensor, option));
      total += cost(tensor, dtype) - least;
      // Raw bits go on meaning what they did, unless the case line names the later dtype.
      if (variant.later.contains(dtype) && tensor.reading_as(dtype) == Reading::bits) total += kLaterBits;
    }
    return total;
  }

 private:
  static constexpr int kLaterBits = 20;

  [[nodiscard]] int cost(const GivenTensor& tensor, DType dtype) const {
    constexpr std::array kCosts = {1, 2, 3, 4, 100, 1000};  // by Reading
    const Reading reading = tensor.reading_as(dtype);
    const bool is_forced = reading < Reading::inexact && forced_.contains({tensor.type, dtype});
    const bool may_be_widened = reading == Reading::values && widened_types_.contains(tensor.type) &&
                                element_bytes(dtype) < tensor.element_bytes;
    return is_forced ? 0 : kCosts[static_cast<size_t>(may_be_widened ? Reading::same : reading)];
  }

  const GivenTensors& given_;
  std::map<std::string, std::set<DType>> options_;
  /// Conversions that the case line forces on some tensor. Whoever widened the inputs to save them widened
  /// the outputs too. A tensor that is narrower than the op's, such as a scale in f16, says nothing of the
  /// others.
  std::set<std::pair<std::string, DType>> forced_;
  /// Types that some tensor was widened to, whichever dtype it is. Others may have been, so defaults decide.
  std::set<std::string> widened_types_;
};

Reading reading_in(const Variant& variant, const GivenTensor& tensor) {
  const auto found = variant.dtypes.find(tensor.name);
  return found == variant.dtypes.end() ? Reading::same : tensor.reading_as(found->second);
}

/// Blames the first tensor that fits none of the variants which suit those before it best.
void check_readable(std::vector<Variant> variants, const GivenTensors& given) {
  for (const GivenTensor& tensor : given) {
    Reading best = Reading::impossible;
    for (const Variant& variant : variants) best = std::min(best, reading_in(variant, tensor));
    if (best == Reading::impossible) {
      Names wanted;
      for (const Variant& variant : variants) {
        const std::string dtype = name_of(variant.dtypes.at(tensor.name));
        if (!contains(wanted, dtype)) wanted.push_back(dtype);
      }
      variants.front().c.reject(fmt::format("{} must be {}, got {} in {}", tensor.name, join(wanted, " or "),
                                            tensor.type, tensor.origin));
    }
    std::erase_if(variants, [&](const Variant& variant) { return reading_in(variant, tensor) != best; });
  }
}

/// Throws if two equally good variants read the same raw bits as different dtypes.
void check_unambiguous(const Variant& best, const Variant& rival, const GivenTensors& given) {
  for (const auto& [name, dtype] : best.dtypes) {
    const GivenTensor& tensor = *find_given(given, name);
    const auto other = rival.dtypes.find(name);
    if (other == rival.dtypes.end() || other->second == dtype || tensor.reading_as(dtype) != Reading::bits ||
        tensor.reading_as(other->second) != Reading::bits)
      continue;
    for (const Param& param : best.c.op->params) {
      const Value& first = best.c.value(param.name);
      const Value& second = rival.c.value(param.name);
      best.c.require(first == second,
                     "{0} is stored as {1} in {2}, whose bits could be {3} or {4}; add {5}={6} or {5}={7}",
                     name, tensor.type, tensor.origin, name_of(dtype), name_of(other->second), param.name,
                     param.format(first), param.format(second));
    }
  }
}

}  // namespace

const GivenTensor* find_given(const GivenTensors& given, std::string_view name) {
  const auto found =
      std::find_if(given.begin(), given.end(), [&](const GivenTensor& each) { return each.name == name; });
  return found == given.end() ? nullptr : &*found;
}

Case infer_dtypes(Case partial, const GivenTensors& given) {
  const std::vector<Variant> variants = variants_of(partial, given);
  const Ranking ranking(variants, given);
  std::vector<int> costs;
  costs.reserve(variants.size());
  for (const Variant& variant : variants) costs.push_back(ranking.cost(variant));
  const size_t best = std::min_element(costs.begin(), costs.end()) - costs.begin();
  if (std::any_of(given.begin(), given.end(), [&](const auto& each) {
        return reading_in(variants[best], each) == Reading::impossible;
      })) {
    check_readable(variants, given);
    check_readable({variants[best]}, given);
  }
  for (size_t rival = best + 1; rival < variants.size(); ++rival) {
    if (costs[rival] == costs[best]) check_unambiguous(variants[best], variants[rival], given);
  }
  for (const Param& param : partial.op->params) {
    if (param.kind == Param::Kind::dtype) partial.params[param.name] = variants[best].c.value(param.name);
  }
  return partial;
}

}  // namespace karat
