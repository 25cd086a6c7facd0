// Solves each axis's expression for the dim that it leaves open.
#include <set>

#include "reference/infer/infer.h"
#include "reference/infer/variants.h"

namespace karat {
namespace {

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

bool fits(const Shape& given, const Shape& wanted) {
  if (given.size() == wanted.size()) return given == wanted;
  return folds_into(given, wanted) || folds_into(wanted, given);
}

Packing packing_of(const GivenTensor& tensor, const TensorSpec& spec) {
  return spec.dtype != DType::e2m1 || tensor.shape.empty() || spec.shape.empty() ? Packing::one
                                                                                 : tensor.packing();
}

/// How surely an axis gives its extent. A less sure one is read only when the surer ones have said all.
enum class Evidence : uint8_t {
  plain,
  packed,   ///< the last axis of e2m1 in bytes, whose last half may be padding
  missing,  ///< an axis that the tensor lacks, which says 1
};

class Solver {
 public:
  Solver(Case partial, const GivenTensors& given) : c_(std::move(partial)), given_(given) {}

  Case run() {
    TensorSpecs specs;
    do {  // what is learned may change the defaults, and what a plain shape seems to be
      specs = tensors_with_axes(with_placeholders(c_));
    } while (learn(specs, Evidence::plain) || learn(specs, Evidence::packed) ||
             learn(specs, Evidence::missing));
    const bool has_all_dims =
        std::all_of(c_.op->params.begin(), c_.op->params.end(),
                    [&](const Param& param) { return param.fallback || c_.params.contains(param.name); });
    for (const TensorSpec& spec : specs) {
      const GivenTensor* tensor = find_given(given_, spec.name);
      if (!has_all_dims || tensor == nullptr) continue;
      check_shape(*tensor, spec);
      check_like_others(*tensor, spec, specs);
    }
    return complete(std::move(c_));
  }

 private:
  /// The tensor's shape with the factors of its last axis multiplied out.
  [[nodiscard]] Shape unfactored(const GivenTensor& tensor, const TensorSpec& spec) const {
    Shape shape = tensor.shape;
    for (size_t count = count_factor_axes(spec, shape, known_in(c_)); count > 1; --count) {
      shape.end()[-2] *= shape.back();
      shape.pop_back();
    }
    return shape;
  }

  /// Returns whether it learned anything.
  bool learn(const TensorSpecs& specs, Evidence wanted) {
    const size_t before = c_.params.size();
    const DimExpr::Lookup known = known_in(c_);
    for (const TensorSpec& spec : specs) {
      const GivenTensor* tensor = find_given(given_, spec.name);
      if (tensor == nullptr) continue;
      const Packing packing = packing_of(*tensor, spec);
      Shape given = unfactored(*tensor, spec);
      if (packing == Packing::two) given.back() *= 2;
      const Shape shape = with_rank(given, spec.axes.size());
      for (size_t axis = 0; axis < spec.axes.size(); ++axis) {
        const Evidence evidence = axis + given.size() < shape.size()                    ? Evidence::missing
                                  : packing != Packing::one && axis + 1 == shape.size() ? Evidence::packed
                                                                                        : Evidence::plain;
        if (evidence != wanted) continue;
        const auto solution = spec.axes[axis].solve(shape[axis], known);
        if (!solution) continue;
        set(solution->first, solution->second, *tensor);
        // A probed axis has the other dims' earlier values built in.
        if (wanted != Evidence::plain || c_.op->is_own) return true;
      }
    }
    return c_.params.size() > before;
  }

  void set(const std::string& key, int64_t value, const GivenTensor& source) {
    sources_[key] = &source;
    try {
      c_.params[key] = c_.op->param(key).parse(std::to_string(value));
    } catch (const Error& error) {
      c_.reject(fmt::format("{} ({})", error.what(), reason_for(key, value)));
    }
  }

  [[nodiscard]] std::string reason_for(const std::string& key, int64_t value) const {
    const GivenTensor& source = *sources_.at(key);
    return fmt::format("{}={} comes from {} {}", key, value, source.name, format_shape(source.shape));
  }

  void check_shape(const GivenTensor& tensor, const TensorSpec& spec) const {
    const Packing packing = packing_of(tensor, spec);
    const Shape given = unfactored(tensor, spec);
    if (packing != Packing::two && fits(given, spec.shape)) return;
    if (packing != Packing::one) {
      Shape in_bytes = spec.shape;  // each row is padded to whole bytes
      in_bytes.back() = ceil_div(in_bytes.back(), 2);
      if (given.back() == in_bytes.back() && fits(given, in_bytes)) return;
    }
    std::string reasons;
    for (const DimExpr& axis : spec.axes) {
      for (const std::string& key : axis.keys()) {
        if (sources_.contains(key)) reasons += "; " + reason_for(key, c_[key]);
      }
    }
    c_.reject(fmt::format("{} must have the shape {}, got {} in {}{}", spec.name, format_shape(spec.shape),
                          format_shape(tensor.shape), tensor.origin, reasons));
  }

  /// Folding would hide that two tensors of one declared shape are laid out differently.
  void check_like_others(const GivenTensor& tensor, const TensorSpec& spec, const TensorSpecs& specs) const {
    const Shape& ours = tensor.shape;
    for (const TensorSpec& other : specs) {
      const GivenTensor* theirs = other.axes == spec.axes ? find_given(given_, other.name) : nullptr;
      if (theirs == nullptr || theirs->shape == ours || theirs->shape.size() != ours.size() ||
          count_elements(theirs->shape) != count_elements(ours) || folds_into(theirs->shape, ours))
        continue;
      c_.reject(fmt::format("{} and {} must have one shape, got {} and {}", spec.name, other.name,
                            format_shape(ours), format_shape(theirs->shape)));
    }
  }

  Case c_;
  const GivenTensors& given_;
  std::map<std::string, const GivenTensor*> sources_;  ///< where each learned dim comes from
};

/// An `axis` counted from the front means another one once leading axes are added or folded.
void check_axis(const Case& c, const GivenTensors& given) {
  if (c.op->find_param("axis") == nullptr || c["axis"] < 0) return;
  const TensorSpec first = c.tensors().front();
  const GivenTensor* tensor = find_given(given, first.name);
  if (tensor == nullptr || tensor->shape.size() == first.shape.size()) return;
  c.reject(
      fmt::format("axis={} is ambiguous, as {} has {} axes in {} and {} in the op; count from the end, where "
                  "-1 is the last",
                  c["axis"], first.name, tensor->shape.size(), tensor->origin, first.shape.size()));
}

Case solve(const Case& partial, const GivenTensors& given) {
  Case c = Solver(partial, given).run();
  check_axis(c, given);
  return c;
}

}  // namespace

DimExpr::Lookup known_in(const Case& c) {
  return [&c](const std::string& key) {
    const auto found = c.params.find(key);
    return found == c.params.end() ? std::nullopt : std::optional(std::get<int64_t>(found->second));
  };
}

size_t count_factor_axes(const TensorSpec& spec, const Shape& shape, const DimExpr::Lookup& known) {
  const auto* factors = spec.axes.empty() ? nullptr : spec.axes.back().factors();
  if (factors == nullptr || shape.size() < 2 || shape.back() == 0 || spec.dtype == DType::e2m1) return 1;
  const auto& [outer, inner] = *factors;
  if (inner.evaluate(known) != shape.back()) return 1;
  if (outer.keys().empty()) return outer.value() > 1 && shape.end()[-2] == outer.value() ? 2 : 1;
  // A dim takes every axis that the tensor has beyond the op's: a page of [page_size, 1, bytes].
  const int64_t extra = std::ssize(shape) - std::ssize(spec.axes);
  if (extra <= 0) return 1;
  const int64_t extent = count_elements({shape.end() - 1 - extra, shape.end() - 1});
  return outer.evaluate(known).value_or(extent) == extent ? extra + 1 : 1;
}

Case infer_dims(const Case& partial, const GivenTensors& given) {
  try {
    return solve(partial, given);
  } catch (const Error& error) {
    Names remedies;
    for (const auto& [word, variant] : attribute_variants(partial)) {
      try {
        solve(variant, given);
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
