#include "fuzz/traits.h"

#include <set>

#include "fuzz/choices.h"

namespace karat {
namespace {

/// A number that takes more values than this follows from the dims, and is no choice of its own.
constexpr size_t kMostNumbers = 12;

struct SizeKind {
  const char* terms;  ///< {0} is the dim
  bool (*holds)(int64_t);
};

const std::vector<SizeKind> kSizeKinds = {
    {"{0}=0", [](int64_t size) { return size == 0; }},
    {"{0}=1", [](int64_t size) { return size == 1; }},
    {"{0}%2=1 {0}>1", [](int64_t size) { return size % 2 == 1 && size > 1; }},
    {"{0}%64=0 {0}>0", [](int64_t size) { return size % 64 == 0 && size > 0; }},
    {"{0}%64=1 {0}>1", [](int64_t size) { return size % 64 == 1 && size > 1; }},
    {"{0}>=1024", [](int64_t size) { return size >= 1024; }}};
/// A dim that has a default, such as a batch, is seldom tiled.
constexpr size_t kSizeKindsOfBatch = 3;

struct Context {
  const std::vector<Filter>& filters;
  const std::vector<Case>& samples;
};

bool may_have(const Param& dim, const Filter& size, const Context& context) {
  for (const Filter& filter : context.filters) {
    const Filter both = filter & size;
    for (const Case& c : context.samples) {
      const std::optional<int64_t> least = SizeRule(dim, c, both).nearest(0);
      if (least && (*least > 0 || filter.admits_empty())) return true;
    }
  }
  return false;
}

void add_sizes(std::vector<Trait>& traits, const Param& dim, const Context& context) {
  for (size_t i = 0; i < (dim.fallback ? kSizeKindsOfBatch : kSizeKinds.size()); ++i) {
    const std::string terms = fmt::format(fmt::runtime(kSizeKinds[i].terms), dim.name);
    if (!may_have(dim, Filter::parse(terms), context)) continue;
    traits.push_back(
        {dim.name, terms, [&dim, i](const Case& c) { return kSizeKinds[i].holds(c[dim.name]); }});
  }
}

/// Not so for a value with a space or a comma, nor for an attribute named like a filter's own word, as
/// `align`.
bool is_one_term(const std::string& text) {
  try {
    const Filter filter = Filter::parse(text);
    return filter.terms().size() == 1 && filter.terms()[0].operands.size() == 1;
  } catch (const Error&) {
    return false;
  }
}

void add_choices(std::vector<Trait>& traits, const Param& param, const Context& context) {
  std::set<Value> values;
  for (const Filter& filter : context.filters) {
    for (const Case& c : context.samples) {
      for (Value& value : choices(param, c, filter)) values.insert(std::move(value));
    }
  }
  if (values.size() < 2 || (param.words.empty() && values.size() > kMostNumbers)) return;
  for (const Value& value : values) {
    const std::string term = param.name + "=" + param.format(value);
    traits.push_back({param.name, is_one_term(term) ? term : "(" + term + ")",
                      [&param, value](const Case& c) { return c.value(param.name) == value; }});
  }
}

void add_value_classes(std::vector<Trait>& traits, const Op& op, const Context& context) {
  std::set<std::string> classes;
  for (const Filter& filter : context.filters) {
    for (const std::string& name : filter.value_classes(op)) classes.insert(name);
  }
  for (const std::string& name : classes)
    traits.push_back({"values", "values=" + name, [name](const Case& c) { return c.values.name == name; }});
}

void add_placements(std::vector<Trait>& traits, const Context& context) {
  const auto add = [&](const std::string& name,
                       const std::function<bool(const std::string&, const TensorOptions&)>& test) {
    const auto holds = [test](const Case& c) {
      return std::any_of(c.options.begin(), c.options.end(),
                         [&](const auto& entry) { return test(entry.first, entry.second); });
    };
    if (std::any_of(context.samples.begin(), context.samples.end(), holds))
      traits.push_back({name, "(" + name + ")", holds});
  };
  add("strided", [](const std::string&, const TensorOptions& options) { return !options.strides.empty(); });
  add("offset", [](const std::string&, const TensorOptions& options) { return options.offset != 0; });
  add("in place", [](const std::string&, const TensorOptions& options) { return !options.alias.empty(); });
  const auto has_aligned_rows = [rule = Filter::parse("strides=padded align=16")](const Case& c) {
    return rule.admits(c);
  };
  if (!std::ranges::all_of(context.samples, has_aligned_rows))
    traits.push_back({"aligned", "(aligned rows)", has_aligned_rows});
  std::set<std::string> optional_inputs;
  for (const Case& c : context.samples) {
    for (const auto& [name, options] : c.options) {
      if (options.present) optional_inputs.insert(name);
    }
  }
  for (const std::string& input : optional_inputs) {
    add("with " + input, [input](const std::string& name, const TensorOptions& options) {
      return name == input && options.present;
    });
  }
}

}  // namespace

std::vector<Trait> find_traits(const Op& op, const std::vector<Filter>& filters,
                               const std::vector<Case>& samples) {
  const Context context = {filters, samples};
  std::vector<Trait> traits;
  for (const Param& param : op.params) (is_free_dim(param) ? add_sizes : add_choices)(traits, param, context);
  add_value_classes(traits, op, context);
  add_placements(traits, context);
  return traits;
}

}  // namespace karat
