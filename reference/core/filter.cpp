#include "reference/core/filter.h"

#include <set>

#include "reference/core/contents.h"
#include "reference/core/copies.h"
#include "reference/core/guards.h"
#include "reference/core/placement.h"
#include "reference/core/probe.h"

namespace karat {
namespace {

const Names kStridesWords = {"dense", "padded", "any"};
constexpr const char* kDefault = "default";
const Names kOwnKeys = {"values", "strides", "align", "empty", "alias", "stream", "options"};

Term parse_term(const std::string& word) {
  using enum Term::Test;
  constexpr std::array<std::pair<std::string_view, Term::Test>, 8> kSigns = {{{"<=", at_most},
                                                                              {">=", at_least},
                                                                              {"!=", none_of},
                                                                              {"==", one_of},
                                                                              {"<", less},
                                                                              {">", greater},
                                                                              {"=", one_of},
                                                                              {"%", remainder}}};
  const size_t at = std::min(word.find_first_of("<>!=%"), word.size());
  const auto* const sign = std::find_if(kSigns.begin(), kSigns.end(), [&](const auto& each) {
    return std::string_view(word).substr(at).starts_with(each.first);
  });
  if (at == 0 || sign == kSigns.end())
    fail("where: expected a term such as k<=64 without spaces, got '{}'", word);
  Term term{.text = word, .key = word.substr(0, at), .test = sign->second};
  term.operands = split(word.substr(at + sign->first.size()), term.test == remainder ? "=" : ",");
  if (term.test == remainder) {
    term.modulus = term.operands.size() == 2 ? parse_integer(term.operands[0]).value_or(0) : 0;
    const int64_t rest = term.modulus > 0 ? parse_integer(term.operands[1]).value_or(-1) : -1;
    if (rest < 0 || rest >= term.modulus || term.modulus > kLargestDim) {
      fail("where: expected a term such as k%128=0, got '{}'", word);
    }
    term.operands.erase(term.operands.begin());
  }
  const bool takes_list = term.test == one_of || term.test == none_of;
  if (term.operands.empty() || (!takes_list && term.operands.size() > 1))
    fail("where: '{}' needs one value", word);
  return term;
}

/// `align=16` is about bytes even where an op has an attribute `align`. Any other test on it, a test of
/// `empty` against one of that attribute's words, and any term written as `attr.KEY`, is about the attribute.
bool take_as_attribute(Term& term) {
  constexpr std::string_view kPrefix = "attr.";
  if (term.key.starts_with(kPrefix)) {
    term.key.erase(0, kPrefix.size());
    return true;
  }
  if (term.key == "empty") return term.operands[0] == kDefault || term.operands[0].ends_with("_inf");
  return term.key == "align" &&
         (term.test != Term::Test::one_of || term.operands.size() > 1 || term.operands[0] == kDefault);
}

std::string_view field_of(const Term& term) {
  return std::string_view(term.key).substr(term.key.find('.') + 1);
}

/// Reads the value of `strides=`, `align=`, `empty=` or `alias=`.
Value setting_of(const Term& term, const Param& param) {
  if (term.test != Term::Test::one_of || term.operands.size() != 1) {
    fail("where: expected {}=VALUE, got '{}'", term.key, term.text);
  }
  try {
    return param.parse(term.operands[0]);
  } catch (const Error& error) {
    fail("where: {}", error.what());
  }
}

void apply_placement(PlacementRule& rule, const Term& term) {
  if (field_of(term) == "strides") {
    const auto word = std::get<std::string>(setting_of(term, param::choice("strides", kStridesWords)));
    rule.strides = static_cast<Strides>(std::find(kStridesWords.begin(), kStridesWords.end(), word) -
                                        kStridesWords.begin());
    return;
  }
  const auto bytes =
      std::get<int64_t>(setting_of(term, param::integer("align", 1).at_least(1).at_most(4096)));
  if (!std::has_single_bit(static_cast<uint64_t>(bytes)))
    fail("where: align must be a power of two, got {}", bytes);
  rule.base_align = rule.pitch_align = bytes;
}

PlacementRule strictest(const PlacementRule& a, const PlacementRule& b) {
  return {std::min(a.strides, b.strides), std::max(a.base_align, b.base_align),
          std::max(a.pitch_align, b.pitch_align)};
}

double number_of(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return static_cast<double>(*integer);
  const auto* real = std::get_if<double>(&value);
  return real != nullptr ? *real : kNaN;
}

bool is_numeric(const Param& param) {
  return param.kind == Param::Kind::dim || param.kind == Param::Kind::integer ||
         param.kind == Param::Kind::real;
}

bool means_default(const Param& param, const std::string& operand) {
  return operand == kDefault && param.fallback && !contains(param.words, operand);
}

/// Why `operand` means nothing to `op`, if so.
std::optional<std::string> operand_error(const Op& op, const Term& term, const std::string& operand) {
  const Param& param = op.param(term.key);
  const bool is_list = term.test == Term::Test::one_of || term.test == Term::Test::none_of;
  if (!is_list && !is_numeric(param)) return fmt::format("{} is not a number, got '{}'", term.key, term.text);
  if (op.find_param(operand) != nullptr || means_default(param, operand)) return std::nullopt;
  if (!is_list && parse_real(operand)) return std::nullopt;
  try {
    (void)param.parse(operand);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

std::string subject(const std::vector<const Op*>& ops) {
  return ops.size() == 1 ? ops[0]->name : "the selection of ops";
}

void check_bound(const Term& term, const Op& op) {
  for (const std::string& operand : term.operands) {
    const Param* param = op.find_param(operand);
    if (param != nullptr ? !param->is_whole_number() : !parse_real(operand))
      fail("where: {}: a bound on {} must be a number or a dim, got '{}'", op.name, term.key, operand);
  }
}

void check_term(const Term& term, const std::vector<const Op*>& ops) {
  std::set<std::string> keys(kOwnKeys.begin(), kOwnKeys.end());
  std::vector<const Op*> owners;
  for (const Op* op : ops) {
    for (const Param& param : op->params) keys.insert(param.name);
    if (op->find_param(term.key) != nullptr) owners.push_back(op);
  }
  if (owners.empty() && term.key == "stream") fail("where: expected stream=default, got '{}'", term.text);
  if (owners.empty() && term.key == "align")
    fail("where: {} has no attribute 'align', and bytes are written as align=16; got '{}'", subject(ops),
         term.text);
  if (owners.empty()) {
    for (const Op* op : ops) {
      const Names names = bounded_names(*op);
      if (contains(names, term.key)) return check_bound(term, *op);
      keys.insert(names.begin(), names.end());
    }
    fail("where: {} has no dim or attribute '{}'; {}", subject(ops), term.key,
         suggest(term.key, Names(keys.begin(), keys.end())));
  }
  for (const std::string& operand : term.operands) {
    if (std::all_of(owners.begin(), owners.end(),
                    [&](const Op* op) { return operand_error(*op, term, operand).has_value(); })) {
      fail("where: {}: {}", owners[0]->name, operand_error(*owners[0], term, operand).value_or(""));
    }
  }
}

/// Which tensors an op has depends on its attributes, and its golden cases go through those.
void check_tensor_name(const std::string& tensor, const std::vector<const Op*>& ops) {
  Names names;
  for (const Op* op : ops) {
    if (op->golden_cases.empty()) return;
    for (const std::string& line : op->golden_cases) {
      for (const TensorSpec& spec : op->tensors(parse_case(*op, line))) {
        if (spec.name == tensor) return;
        if (!contains(names, spec.name)) names.push_back(spec.name);
      }
    }
  }
  fail("where: {} has no tensor '{}'; {}", subject(ops), tensor, suggest(tensor, names));
}

/// `options=` lists attributes, their words and tensors, for reference/ops/later_options.h.
void check_options(const Term& term, const std::vector<const Op*>& ops) {
  if (term.test != Term::Test::one_of)
    fail("where: expected options=all or options=NAME,NAME, got '{}'", term.text);
  if (contains(term.operands, "all")) return;
  std::set<std::string> names = {"all"};
  for (const Op* op : ops) {
    for (const Param& param : op->params) {
      names.insert(param.name);
      names.insert(param.words.begin(), param.words.end());
    }
    for (const Case& c : cases_with_every_tensor(*op)) {
      for (const TensorSpec& spec : op->tensors(c)) names.insert({spec.name, spec.name + ".alias"});
    }
  }
  for (const std::string& name : term.operands) {
    if (!names.contains(name))
      fail("where: {} has no option '{}'; {}", subject(ops), name,
           suggest(name, Names(names.begin(), names.end())));
  }
}

Strides classify(const TensorSpec& spec, const Shape& strides) {
  if (strides.empty() || strides == dense_strides(spec)) return Strides::dense;
  for (size_t axis = 0; axis + 1 < strides.size(); ++axis) {
    if (strides[axis] < strides[axis + 1] * spec.shape[axis + 1]) return Strides::any;
  }
  return strides.back() == 1 ? Strides::padded : Strides::any;
}

}  // namespace

ValueList Term::values(const Case& c) const {
  const Param& param = c.op->param(key);
  ValueList list;
  for (const std::string& operand : operands) {
    if (c.op->find_param(operand) != nullptr && !contains(param.words, operand)) {
      if (c.params.contains(operand)) list.push_back(c.value(operand));
    } else if (means_default(param, operand)) {
      list.push_back(param.fallback(c));
    } else if (test != Test::one_of && test != Test::none_of) {
      const double number = parse_real(operand).value_or(kNaN);
      list.emplace_back(param.kind == Param::Kind::real ? round_to(DType::f32, number) : number);
    } else if (!operand_error(*c.op, *this,
                              operand)) {  // a value may be meant for another of the selected ops
      list.push_back(param.parse(operand));
    }
  }
  return list;
}

bool Term::holds(const Value& value, const Case& c) const {
  // While a case is being generated, the other param may not be chosen yet.
  if (c.op->find_param(operands[0]) != nullptr && !c.params.contains(operands[0])) return true;
  const ValueList list = values(c);
  if (test == Test::one_of || test == Test::none_of)
    return (std::find(list.begin(), list.end(), value) != list.end()) == (test == Test::one_of);
  return holds(number_of(value), {list.empty() ? kNaN : number_of(list[0])});
}

bool Term::holds(double number, const std::vector<double>& limits) const {
  const double limit = limits.front();
  switch (test) {
    case Test::one_of:
    case Test::none_of:
      return (std::find(limits.begin(), limits.end(), number) != limits.end()) == (test == Test::one_of);
    case Test::less:
      return number < limit;
    case Test::at_most:
      return number <= limit;
    case Test::greater:
      return number > limit;
    case Test::at_least:
      return number >= limit;
    case Test::remainder:
      return std::fmod(number, static_cast<double>(modulus)) == limit;
  }
  return false;
}

Filter Filter::parse(std::string_view text) { return parse(text, false); }
Filter Filter::parse_domain(std::string_view text) { return parse(text, true); }

Filter Filter::parse(std::string_view text, bool is_domain) {
  Filter filter;
  if (is_domain) {
    filter.placement_ = {.strides = Strides::dense, .base_align = 16};
    filter.empty_ = filter.alias_ = false;
  }
  std::set<std::string> mentioned;
  std::vector<Term> tensor_terms;
  for (const std::string& word : split_words(text)) {
    Term term = parse_term(word);
    if (word == "stream=default") {
      filter.has_default_stream_ = true;
      continue;
    }
    if (take_as_attribute(term)) {
      filter.terms_.push_back(std::move(term));
      continue;
    }
    mentioned.insert(term.key);
    if (term.key == "strides" || term.key == "align") {
      apply_placement(filter.placement_, term);
    } else if (field_of(term) == "strides" || field_of(term) == "align") {
      tensor_terms.push_back(term);
    } else if (field_of(term) == "present") {
      if (std::get<int64_t>(setting_of(term, param::flag(term.key, false))) == 0) {
        filter.keep_absent(term.key.substr(0, term.key.find('.')));
      } else {
        filter.terms_.push_back(std::move(term));
      }
    } else if (term.key == "empty" || term.key == "alias") {
      const bool admitted = std::get<int64_t>(setting_of(term, param::flag(term.key, false))) != 0;
      (term.key == "empty" ? filter.empty_ : filter.alias_) = admitted;
    } else if (term.key == "values") {
      if (term.test != Term::Test::one_of && term.test != Term::Test::none_of)
        fail("where: expected values=CLASS,CLASS or values!=CLASS,CLASS, got '{}'", term.text);
      for (std::string& name : term.operands) name = lowercase(name);
      filter.values_terms_.push_back(std::move(term));
    } else {
      filter.terms_.push_back(std::move(term));
    }
  }
  for (const Term& term : tensor_terms) {
    const std::string tensor = term.key.substr(0, term.key.find('.'));
    apply_placement(filter.tensor_placements_.try_emplace(tensor, filter.placement_).first->second, term);
  }
  const std::array<std::pair<const char*, const char*>, 4> defaults = {
      {{"strides", "strided tensors (strides=any)"},
       {"align", "unaligned tensors (align=1)"},
       {"empty", "empty tensors (empty=true)"},
       {"alias", "in-place calls (alias=true)"}}};
  for (const auto& [key, what] : defaults) {
    if (is_domain && !mentioned.contains(key)) filter.untried_.emplace_back(what);
  }
  return filter;
}

Filter Filter::operator&(const Filter& other) const {
  Filter both = *this;
  both.terms_.insert(both.terms_.end(), other.terms_.begin(), other.terms_.end());
  both.placement_ = strictest(placement_, other.placement_);
  for (const Filter* side : {this, &other}) {
    for (const auto& [tensor, rule] : side->tensor_placements_) {
      both.tensor_placements_[tensor] = strictest(placement(tensor), other.placement(tensor));
    }
  }
  both.values_terms_.insert(both.values_terms_.end(), other.values_terms_.begin(), other.values_terms_.end());
  both.absent_.insert(both.absent_.end(), other.absent_.begin(), other.absent_.end());
  both.empty_ = empty_ && other.empty_;
  both.alias_ = alias_ && other.alias_;
  both.has_default_stream_ = has_default_stream_ || other.has_default_stream_;
  return both;
}

void Filter::keep_default(const std::string& attribute) {
  terms_.push_back(parse_term(attribute + "=" + kDefault));
}

void Filter::prefer_params(const std::vector<const Op*>& ops) {
  for (Term& term : terms_)
    term.may_bound_contents =
        std::ranges::none_of(ops, [&](const Op* op) { return op->find_param(term.key); });
}

void Filter::check_keys(const std::vector<const Op*>& ops) const {
  for (const Term& term : terms_) {
    if (field_of(term) == "present") {
      check_tensor_name(term.key.substr(0, term.key.find('.')), ops);
      continue;
    }
    const auto has_key = [&](const Op* op) { return op->find_param(term.key) != nullptr; };
    (term.key == "options" && std::ranges::none_of(ops, has_key) ? check_options : check_term)(term, ops);
  }
  for (const auto& [tensor, rule] : tensor_placements_) check_tensor_name(tensor, ops);
  Names known = all_value_classes();
  for (const Op* op : ops) {
    std::copy_if(op->value_classes.begin(), op->value_classes.end(), std::back_inserter(known),
                 [](const std::string& name) { return !contains(all_value_classes(), name); });
  }
  for (const Term& term : values_terms_) {
    for (const std::string& name : term.operands) {
      if (!contains(known, name)) fail("where: unknown value class '{}'; {}", name, suggest(name, known));
    }
  }
}

PlacementRule Filter::placement(std::string_view tensor) const {
  const auto found = tensor_placements_.find(tensor);
  return found == tensor_placements_.end() ? placement_ : found->second;
}

Names Filter::value_classes(const Op& op) const {
  // A class that is asked for by name is drawn even if the op would not draw it.
  const auto named = std::find_if(values_terms_.begin(), values_terms_.end(),
                                  [](const Term& term) { return term.test == Term::Test::one_of; });
  Names classes = named == values_terms_.end() ? op.value_classes : named->operands;
  for (const std::string& own : op.value_classes) {
    if (!contains(classes, own)) classes.push_back(own);  // it stays if it is a variant of a named one
  }
  std::erase_if(classes, [&](const auto& name) {
    return values_objection(op, name) ||
           (!contains(all_value_classes(), name) && !contains(op.value_classes, name));
  });
  return classes;
}

std::optional<std::string> Filter::objection(const Case& c, const Tensors* inputs) const {
  // The terms are about the case that a kernel is given.
  const std::optional<Copies> copies = Copies::of(c);
  const std::optional<Case> large = copies ? std::optional(enlarged(c, *copies)) : std::nullopt;
  for (const Term& term : terms_) {
    const Case& given = large && term.key != kCopiesGuard ? *large : c;
    if (c.op->find_param(term.key) != nullptr && !term.holds(given.value(term.key), given)) return term.text;
    if (field_of(term) != "present") continue;
    for (const TensorSpec& spec : c.op->tensors(c)) {
      if (spec.optional && term.key == spec.name + ".present" && !c.options_of(spec.name).present)
        return term.text;
    }
  }
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.optional && !admits_input(spec.name)) return spec.name + ".present=false";
    if (!c.options_of(spec.name).alias.empty() && !admits_input(spec.name + ".alias"))
      return "no " + spec.name + ".alias";
    const std::string& values = c.values_of(spec.name).name;
    if (!spec.is_output() && values != kGivenValues) {
      if (auto broken = values_objection(*c.op, values)) return broken;
    }
    if (auto broken = placement_objection(c, spec)) return broken;
  }
  return contents_objection(terms_, c, inputs);
}

std::optional<std::string> Filter::values_objection(const Op& op, const std::string& value_class) const {
  for (const Term& term : values_terms_) {
    const bool excludes = term.test == Term::Test::none_of;
    const auto covers = [&](const std::string& name) {
      return name == value_class || contains(variants_of(name), value_class) ||
             (excludes && op.left_out_with.contains(name) &&
              contains(op.left_out_with.at(name), value_class));
    };
    if (std::any_of(term.operands.begin(), term.operands.end(), covers) == excludes) return term.text;
  }
  return std::nullopt;
}

std::optional<std::string> Filter::placement_objection(const Case& c, const TensorSpec& spec) const {
  const std::string& alias = c.options_of(spec.name).alias;
  if (!empty_ && count_elements(spec.shape) == 0) return "empty=false";
  if (!alias_ && !alias.empty()) return "alias=false";
  const PlacementRule rule = placement(spec.name);
  if (classify(spec, c.options_of(alias.empty() ? spec.name : alias).strides) > rule.strides) {
    return fmt::format("strides={} (for {})", kStridesWords[static_cast<size_t>(rule.strides)], spec.name);
  }
  const Placement place = placement_of(c, spec);
  bool aligned = place.offset * place.unit_bytes % rule.base_align == 0;
  for (size_t axis = 0; axis + 1 < place.strides.size() && !spec.dense_only; ++axis) {
    aligned = aligned && place.strides[axis] * place.unit_bytes % rule.pitch_align == 0;
  }
  if (!aligned) return fmt::format("align={} (for {})", rule.base_align, spec.name);
  return std::nullopt;
}

}  // namespace karat
