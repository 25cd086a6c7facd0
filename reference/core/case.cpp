#include "reference/core/case.h"

#include "reference/core/copies.h"
#include "reference/core/op.h"
#include "reference/core/param_rules.h"
#include "reference/core/placement.h"

namespace karat {
namespace {

/// An optional output exists with the optional input whose buffer it may share.
const std::string& deciding_input(const TensorSpec& spec) {
  return spec.is_output() ? spec.may_alias.at(0) : spec.name;
}

bool is_absent(const Case& c, const TensorSpec& spec) {
  return spec.optional && !c.options_of(deciding_input(spec)).present;
}

void validate_data(const Case& c, const TensorSpec& spec, const std::vector<double>& data) {
  const int64_t scalars = count_elements(spec.shape) * (is_complex(spec.dtype) ? 2 : 1);
  c.require(std::ssize(data) == scalars, "{}.data must have {} numbers for the shape {}, got {}", spec.name,
            scalars, format_shape(spec.shape), data.size());
  for (int64_t i = 0; i < scalars; ++i) {
    const double number = data[i];
    if (spec.dtype == DType::i64 && c.options_of(spec.name).large_integer(i)) continue;
    c.require(!is_integer(spec.dtype) || round_to(spec.dtype, number) == number,
              "{}.data must hold {} values, got {}", spec.name, name_of(spec.dtype), number);
  }
}

void validate_alias(const Case& c, const TensorSpec& spec, const TensorSpecs& specs) {
  const TensorOptions& options = c.options_of(spec.name);
  c.require(contains(spec.may_alias, options.alias), "{} may share a buffer with {} here, got {}.alias={}",
            spec.name, spec.may_alias.empty() ? "no input" : join(spec.may_alias, " or "), spec.name,
            options.alias);
  c.require(options.strides.empty() && options.offset == 0,
            "{} takes its strides and offset from its alias {}", spec.name, options.alias);
  const auto source =
      std::find_if(specs.begin(), specs.end(), [&](const auto& s) { return s.name == options.alias; });
  c.require(source != specs.end() && (!source->optional || c.options_of(source->name).present),
            "{}.alias={} needs that input to be present", spec.name, options.alias);
}

void validate_options(const Case& c, const std::string& name, const TensorOptions& options,
                      const TensorSpecs& specs) {
  const auto spec =
      std::find_if(specs.begin(), specs.end(), [&](const auto& each) { return each.name == name; });
  if (spec == specs.end()) {
    Names names;
    for (const TensorSpec& each : specs) names.push_back(each.name);
    c.require(false, "this case has no tensor '{}'; {}", name, suggest(name, names));
  }
  if (is_absent(c, *spec))
    c.require(options == TensorOptions{}, "{} is absent without {}.present=true", name,
              deciding_input(*spec));
  c.require(!spec->is_output() || (!options.values && !options.data),
            "{} is an output and takes no values or data", name);
  if (options.data) validate_data(c, *spec, *options.data);
  if (!options.alias.empty()) validate_alias(c, *spec, specs);
  validate_placement(c, *spec);
}

}  // namespace

std::optional<int64_t> TensorOptions::large_integer(int64_t i) const {
  const auto found = large_integers.find(i);
  if (found == large_integers.end() || !data || static_cast<double>(found->second) != data->at(i))
    return std::nullopt;
  return found->second;
}

const Value& Case::value(std::string_view key) const {
  const auto found = params.find(key);
  require(found != params.end(), "the dim {} is missing; add {}=N", key, key);
  return found->second;
}

DType Case::dtype(std::string_view key) const {
  if (const auto parsed = parse_dtype(text(key))) return *parsed;
  reject(fmt::format("{}={} is not a dtype", key, text(key)));
}

const TensorOptions& Case::options_of(std::string_view tensor) const {
  static const TensorOptions kDefaults;
  const auto found = options.find(tensor);
  return found == options.end() ? kDefaults : found->second;
}

const Values& Case::values_of(std::string_view tensor) const {
  const std::optional<Values>& own = options_of(tensor).values;
  return own ? *own : values;
}

TensorSpecs Case::tensors() const {
  TensorSpecs specs = op->tensors(*this);
  std::erase_if(specs, [&](const TensorSpec& spec) { return is_absent(*this, spec); });
  return specs;
}

double Case::bytes() const {
  double total = 0;
  for (const TensorSpec& spec : tensors()) {
    total += static_cast<double>(count_elements(spec.shape)) * format_of(spec.dtype).bits / 8;
  }
  return total;
}

double Case::flops() const { return op->flops ? op->flops(*this) : 0; }

void Case::reject(std::string_view message) const { fail("{}: {}", op->name, message); }

Case complete(Case c) {
  for (const Param& param : c.op->params) {
    if (!c.params.contains(param.name) && param.fallback) c.params[param.name] = param.fallback(c);
  }
  validate(c);
  std::erase_if(c.options, [](const auto& entry) { return entry.second == TensorOptions{}; });
  return c;
}

void validate_param(const Case& c, const Param& param) {
  const Value& value = c.value(param.name);
  if (!param.applies(c)) {
    if (value == param.fallback(c)) return;
    c.require(false, "{}={} applies only with {}={}", param.name, param.format(value), param.condition_key,
              join(param.condition_values, " or "));
  } else if (param.allowed) {
    const ValueList values = param.allowed(c);
    if (std::ranges::find(values, value) != values.end()) return;
    Names allowed;
    for (const Value& each : values) {
      if (!contains(allowed, param.format(each))) allowed.push_back(param.format(each));
    }
    c.require(false, "{} must be {} here, got {}", param.name, join(allowed, " or "), param.format(value));
  }
}

void validate(const Case& c) {
  for (const Param& param : c.op->params) validate_param(c, param);
  if (c.op->check_params) c.op->check_params(c);
  const TensorSpecs specs = c.op->tensors(c);
  for (const TensorSpec& spec : specs) {
    double elements = 1;
    for (const int64_t extent : spec.shape) elements *= static_cast<double>(std::max<int64_t>(extent, 1));
    c.require(elements <= 0x1p56, "{} would have the shape {}, beyond any memory limit", spec.name,
              format_shape(spec.shape));
  }
  for (const auto& [name, options] : c.options) validate_options(c, name, options, specs);
  if (const auto copies = Copies::of(c)) find_copied_axes(c, *copies);
}

}  // namespace karat
