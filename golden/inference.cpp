#include "golden/inference.h"

#include <set>

#include "reference/core/probe.h"

namespace karat {
namespace {

using Reading = SuppliedTensor::Reading;

/// The dtype that a case gives each supplied tensor that it uses.
std::map<std::string, DType> dtypes_in(const Case& c, const SuppliedTensors& supplied) {
  std::map<std::string, DType> dtypes;
  for (const TensorSpec& spec : c.op->tensors(c)) {
    if (supplied.contains(spec.name)) dtypes[spec.name] = spec.dtype;
  }
  return dtypes;
}

/// Ranks the dtype variants of a case by how plainly the supplied tensors read as their dtypes.
class DTypeRanking {
 public:
  DTypeRanking(const std::vector<Case>& variants, const SuppliedTensors& supplied) : supplied_(supplied) {
    for (const Case& variant : variants) {
      for (const auto& [name, dtype] : dtypes_in(variant, supplied)) options_[name].insert(dtype);
    }
    for (const auto& [name, dtypes] : options_) {
      const SuppliedTensor& tensor = supplied.at(name);
      if (dtypes.size() == 1 && tensor.type().dtype != *dtypes.begin() &&
          count_elements(tensor.stored_shape()) > 1)
        habits_.emplace(tensor.type().name, *dtypes.begin());
    }
  }

  /// What the variant gives up, over reading every tensor in its own best way.
  [[nodiscard]] int cost(const Case& variant) const {
    int total = 0;
    for (const auto& [name, dtype] : dtypes_in(variant, supplied_)) {
      if (options_.at(name).size() == 1) continue;
      int least = INT32_MAX;
      for (const DType option : options_.at(name)) least = std::min(least, cost(supplied_.at(name), option));
      total += cost(supplied_.at(name), dtype) - least;
    }
    return total;
  }

 private:
  [[nodiscard]] int cost(const SuppliedTensor& tensor, DType dtype) const {
    constexpr std::array kCosts = {1, 2, 3, 4, 100, 1000};  // by Reading
    const Reading reading = tensor.reading_as(dtype);
    const bool is_habit = reading < Reading::inexact && habits_.contains({tensor.type().name, dtype});
    return is_habit ? 0 : kCosts[static_cast<size_t>(reading)];
  }

  const SuppliedTensors& supplied_;
  std::map<std::string, std::set<DType>> options_;
  /// Conversions that the case line forces on some tensor. Whoever widened the inputs widened the outputs
  /// too.
  std::set<std::pair<std::string, DType>> habits_;
};

/// Throws if two equally good variants read the same raw bits as different dtypes.
void check_unambiguous(const Case& best, const Case& rival, const SuppliedTensors& supplied) {
  const auto rival_dtypes = dtypes_in(rival, supplied);
  for (const auto& [name, dtype] : dtypes_in(best, supplied)) {
    const SuppliedTensor& tensor = supplied.at(name);
    if (!rival_dtypes.contains(name) || rival_dtypes.at(name) == dtype) continue;
    if (tensor.reading_as(dtype) != Reading::bits ||
        tensor.reading_as(rival_dtypes.at(name)) != Reading::bits)
      continue;
    for (const Param& param : best.op->params) {
      const Value& first = best.value(param.name);
      const Value& second = rival.value(param.name);
      best.require(first == second,
                   "{0} is stored as {1} in {2}, whose bits could be {3} or {4}; add {5}={6} or {5}={7}",
                   name, tensor.type().name, tensor.origin(), name_of(dtype), name_of(rival_dtypes.at(name)),
                   param.name, param.format(first), param.format(second));
    }
  }
}

/// `shape` with `rank` axes: extra leading axes are folded into one, and missing ones are 1.
Shape with_rank(Shape shape, size_t rank) {
  if (shape.size() <= rank) {
    shape.insert(shape.begin(), rank - shape.size(), 1);
  } else if (rank > 0) {
    const auto kept = shape.end() - static_cast<int64_t>(rank);
    *kept = count_elements({shape.begin(), kept + 1});
    shape.erase(shape.begin(), kept);
  }
  return shape;
}

/// Whether merging neighbouring axes of `fine` gives `coarse`, axes of extent 1 aside.
bool folds_into(const Shape& fine, const Shape& coarse) {
  const auto boundaries = [](const Shape& shape) {
    const Shape strides = dense_strides(shape);
    std::set<int64_t> all(strides.begin(), strides.end());
    all.insert({1, count_elements(shape)});
    return all;
  };
  const std::set<int64_t> many = boundaries(fine);
  const std::set<int64_t> few = boundaries(coarse);
  return count_elements(fine) == count_elements(coarse) &&
         std::includes(many.begin(), many.end(), few.begin(), few.end());
}

bool fits(const SuppliedTensor& tensor, const TensorSpec& spec) {
  const Shape given = tensor.shape_as(spec.dtype);
  Shape wanted = spec.shape;
  if (given != tensor.stored_shape()) {  // packed rows are padded to whole bytes
    if (wanted.empty() || round_up(wanted.back(), 2) != given.back()) return false;
    wanted.back() = given.back();
  }
  if (given.size() == wanted.size()) return given == wanted;
  return folds_into(given, wanted) || folds_into(wanted, given);
}

class DimInference {
 public:
  DimInference(Case partial, const SuppliedTensors& supplied) : c_(std::move(partial)), supplied_(supplied) {}

  Case run() {
    // An axis that a file lacks says 1 only if no other tensor says more.
    for (const bool from_missing_axes : {false, true}) {
      while (learn_one(from_missing_axes)) {
      }
    }
    const Case probe = with_placeholders(c_);
    const TensorSpecs specs = probe.op->tensors(probe);
    const bool has_all_dims =
        std::all_of(c_.op->params.begin(), c_.op->params.end(),
                    [&](const Param& param) { return param.fallback || c_.params.contains(param.name); });
    for (const TensorSpec& spec : specs) {
      if (has_all_dims && supplied_.contains(spec.name)) check_shape(probe, spec, specs);
    }
    return complete(c_);
  }

 private:
  /// Takes the first unknown param that some axis gives away.
  bool learn_one(bool from_missing_axes) {
    const Case probe = with_placeholders(c_);
    const auto sources = find_axis_sources(probe);
    for (const TensorSpec& spec : probe.op->tensors(probe)) {
      if (!supplied_.contains(spec.name)) continue;
      const SuppliedTensor& tensor = supplied_.at(spec.name);
      const Shape given = tensor.shape_as(spec.dtype);
      const Shape shape = with_rank(given, spec.shape.size());
      for (size_t axis = 0; axis < spec.shape.size(); ++axis) {
        const AxisSource& source = sources.at(spec.name)[axis];
        if (source.key.empty() || c_.params.contains(source.key) || shape[axis] % source.factor != 0)
          continue;
        if (axis + given.size() < shape.size() && !from_missing_axes) continue;
        learn(source.key, shape[axis] / source.factor - source.addend,
              fmt::format("{} {}", spec.name, format_shape(given)));
        return true;
      }
    }
    return false;
  }

  void learn(const std::string& key, int64_t extent, const std::string& teacher) {
    reasons_[key] = fmt::format("{}={} comes from {}", key, extent, teacher);
    try {
      c_.params[key] = c_.op->param(key).parse(std::to_string(extent));
    } catch (const Error& error) {
      c_.reject(fmt::format("{} ({})", error.what(), reasons_[key]));
    }
  }

  void check_shape(const Case& probe, const TensorSpec& spec, const TensorSpecs& specs) const {
    const SuppliedTensor& tensor = supplied_.at(spec.name);
    const Shape& given = tensor.stored_shape();
    const auto sources = find_axis_sources(probe);
    if (!fits(tensor, spec)) {
      std::string reasons;
      for (const AxisSource& source : sources.at(spec.name)) {
        if (reasons_.contains(source.key)) reasons += "; " + reasons_.at(source.key);
      }
      c_.reject(fmt::format("{} must have the shape {}, got {} in {}{}", spec.name, format_shape(spec.shape),
                            format_shape(given), tensor.origin(), reasons));
    }
    // Folding would hide that two tensors of one declared shape are laid out differently.
    for (const TensorSpec& other : specs) {
      if (!supplied_.contains(other.name) ||
          axis_keys(sources.at(other.name)) != axis_keys(sources.at(spec.name)))
        continue;
      const Shape& theirs = supplied_.at(other.name).stored_shape();
      c_.require(other.shape != spec.shape || theirs.size() != given.size() || folds_into(theirs, given) ||
                     count_elements(theirs) != count_elements(given),
                 "{} and {} must have one shape, got {} and {}", spec.name, other.name, format_shape(given),
                 format_shape(theirs));
    }
  }

  static Names axis_keys(const std::vector<AxisSource>& sources) {
    Names keys;
    for (const AxisSource& source : sources) keys.push_back(source.key);
    return keys;
  }

  Case c_;
  const SuppliedTensors& supplied_;
  std::map<std::string, std::string> reasons_;
};

/// An `axis` counted from the front means another one once leading axes are added or folded.
void check_axis(const Case& c, const SuppliedTensors& supplied) {
  const TensorSpec first = c.tensors().front();
  if (c.op->find_param("axis") == nullptr || c["axis"] < 0 || !supplied.contains(first.name)) return;
  const auto rank = std::ssize(supplied.at(first.name).stored_shape());
  c.require(
      rank == std::ssize(first.shape),
      "axis={} is ambiguous, as {} has {} axes in the file and {} in the op; count from the end, where -1 is "
      "the last",
      c["axis"], first.name, rank, first.shape.size());
}

}  // namespace

std::vector<Case> dtype_variants(const Case& partial) {
  std::vector<Case> variants = {partial};
  for (const Param& param : partial.op->params) {
    if (param.kind != Param::Kind::dtype || partial.params.contains(param.name)) continue;
    for (const Case& variant : std::exchange(variants, {})) {
      const Case probe = with_placeholders(variant);
      ValueList values =
          param.allowed ? param.allowed(probe) : ValueList(param.words.begin(), param.words.end());
      if (!param.applies(probe) || values.empty()) values = {probe.value(param.name)};
      // The default goes first, and so wins a tie.
      std::stable_partition(values.begin(), values.end(),
                            [&](const Value& v) { return v == probe.value(param.name); });
      for (const Value& value : values) variants.emplace_back(variant).params[param.name] = value;
    }
  }
  for (Case& variant : variants) variant = with_placeholders(std::move(variant));
  return variants;
}

std::map<std::string, Case> attribute_variants(const Case& partial) {
  const Case probe = with_placeholders(partial);
  std::map<std::string, Case> variants;
  for (const Param& param : partial.op->params) {
    if ((param.kind != Param::Kind::flag && param.kind != Param::Kind::choice) ||
        partial.params.contains(param.name))
      continue;
    for (const Value& value : param.candidates(probe)) {
      if (value == probe.value(param.name)) continue;
      Case& variant = variants[fmt::format("{}={}", param.name, param.format(value))] = partial;
      variant.params[param.name] = value;
    }
  }
  return variants;
}

Case infer_dtypes(Case partial, const SuppliedTensors& supplied) {
  const std::vector<Case> variants = dtype_variants(partial);
  const DTypeRanking ranking(variants, supplied);
  std::vector<int> costs;
  costs.reserve(variants.size());
  for (const Case& variant : variants) costs.push_back(ranking.cost(variant));
  const size_t best = std::min_element(costs.begin(), costs.end()) - costs.begin();
  for (size_t rival = best + 1; rival < variants.size(); ++rival) {
    if (costs[rival] == costs[best]) check_unambiguous(variants[best], variants[rival], supplied);
  }
  for (const Param& param : partial.op->params) {
    if (param.kind == Param::Kind::dtype) partial.params[param.name] = variants[best].value(param.name);
  }
  return partial;
}

Case infer_dims(const Case& partial, const SuppliedTensors& supplied) {
  try {
    Case c = DimInference(partial, supplied).run();
    check_axis(c, supplied);
    return c;
  } catch (const Error& error) {
    Names remedies;
    for (const auto& [word, variant] : attribute_variants(partial)) {
      try {
        check_axis(DimInference(variant, supplied).run(), supplied);
        remedies.push_back(word);
      } catch (const Error&) {
        continue;
      }
    }
    if (remedies.empty()) throw;
    fail("{}. The shapes would fit with {}", error.what(), join(remedies, " or "));
  }
}

}  // namespace karat
