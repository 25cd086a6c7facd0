#include "fuzz/choices.h"

namespace karat {
namespace {

Term::Test mirror(Term::Test test) {
  using enum Term::Test;
  return test == less       ? greater
         : test == greater  ? less
         : test == at_most  ? at_least
         : test == at_least ? at_most
                            : test;
}

/// The terms that limit `param` by constants and earlier params. `sq<=skv` limits whichever of the two comes
/// later.
std::vector<Term> terms_on(const Param& param, const Op& op, const Filter& filter) {
  std::vector<Term> terms;
  for (const Term& term : filter.terms()) {
    if (term.key != param.name && term.operands[0] != param.name) continue;
    const Param* left = op.find_param(term.key);
    const Param* right = op.find_param(term.operands[0]);
    if (left == &param && (right == nullptr || right < left)) terms.push_back(term);
    if (right == &param && left != nullptr && left < right && term.operands.size() == 1) {
      terms.push_back({.key = param.name, .test = mirror(term.test), .operands = {term.key}});
    }
  }
  return terms;
}

bool all_hold(const std::vector<Term>& terms, const Value& value, const Case& c) {
  return std::all_of(terms.begin(), terms.end(), [&](const Term& term) { return term.holds(value, c); });
}

double number_of(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return static_cast<double>(*integer);
  const auto* real = std::get_if<double>(&value);
  return real != nullptr ? *real : 0;
}

bool has(const ValueList& values, const Value& value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

void drop_those_that_break(const Term& term, ValueList& values, const Case& c) {
  const bool is_list = term.test == Term::Test::one_of || term.test == Term::Test::none_of;
  const std::optional<double> bound = is_list ? std::nullopt : parse_real(term.operands[0]);
  // A whole number's bound is read once, as it may have hundreds of candidates.
  const std::vector<double> limits = {bound.value_or(0)};
  std::erase_if(values, [&](const Value& value) {
    return !(bound && std::holds_alternative<int64_t>(value) ? term.holds(number_of(value), limits)
                                                             : term.holds(value, c));
  });
}

/// Numbers on and around a term's limit, for when none that the op suggests satisfies it.
void add_values_near(ValueList& values, const Term& term, const Param& param, const Case& c) {
  for (const Value& operand : term.values(c)) {
    const double limit = number_of(operand);
    for (const double near :
         {limit, limit - 1, limit + 1, limit / 2, limit * 2, limit + static_cast<double>(term.modulus)}) {
      if (near < param.lowest || near > param.highest) continue;
      if (param.kind == Param::Kind::real) {
        values.emplace_back(round_to(DType::f32, near, Overflow::saturate));
      } else {
        values.emplace_back(static_cast<int64_t>(near));
      }
    }
  }
}

}  // namespace

std::vector<const Param*> dims_of(const Op& op) {
  std::vector<const Param*> dims;
  for (const Param& param : op.params) {
    if (param.kind == Param::Kind::dim) dims.push_back(&param);
  }
  return dims;
}

ValueList choices(const Param& param, const Case& c, const Filter& filter) {
  const std::vector<Term> terms = terms_on(param, *c.op, filter);
  ValueList values = param.candidates(c);
  const auto listing = std::find_if(terms.begin(), terms.end(),
                                    [](const Term& term) { return term.test == Term::Test::one_of; });
  const bool is_open = param.applies(c) && !param.allowed;
  if (listing != terms.end() && is_open) values = listing->values(c);
  if (listing != terms.end() && param.applies(c) && param.allowed) values = param.allowed(c);
  for (const Term& term : terms) drop_those_that_break(term, values, c);
  if (values.empty() && is_open && param.words.empty() && param.kind != Param::Kind::text &&
      param.kind != Param::Kind::flag) {
    for (const Term& term : terms) add_values_near(values, term, param, c);
    for (const Term& term : terms) drop_those_that_break(term, values, c);
  }
  return values;
}

SizeRule::SizeRule(const Param& dim, const Case& c, const Filter& filter, int64_t multiple)
    : case_(c),
      terms_(terms_on(dim, *c.op, filter)),
      multiple_(multiple),
      lowest_(static_cast<int64_t>(dim.lowest)),
      highest_(static_cast<int64_t>(dim.highest)),
      step_(multiple) {
  for (const Term& term : terms_) {
    using enum Term::Test;
    const ValueList values = term.values(c);
    const double limit = std::clamp(values.empty() ? 0 : number_of(values[0]), -1.0, 2.0 * kLargestDim);
    if (term.test == at_least || term.test == greater) {
      lowest_ = std::max(
          lowest_, static_cast<int64_t>(term.test == greater ? std::floor(limit) + 1 : std::ceil(limit)));
    } else if (term.test == at_most || term.test == less) {
      highest_ = std::min(highest_,
                          static_cast<int64_t>(term.test == less ? std::ceil(limit) - 1 : std::floor(limit)));
    } else if (term.test == remainder && term.modulus >= step_) {
      step_ = term.modulus;
      phase_ = static_cast<int64_t>(limit);
    } else if (term.test == one_of) {
      listed_.emplace();
      for (const Value& value : values) listed_->push_back(static_cast<int64_t>(number_of(value)));
    }
  }
  if (dim.allowed) {
    listed_.emplace();
    for (const Value& value : dim.allowed(c)) listed_->push_back(std::get<int64_t>(value));
  }
  if (!dim.applies(c)) listed_ = std::vector{std::get<int64_t>(dim.fallback(c))};
  if (!listed_) return;
  std::erase_if(*listed_, [&](int64_t size) { return !admits(size); });
  std::sort(listed_->begin(), listed_->end());
}

bool SizeRule::admits(int64_t size) const {
  return size >= lowest_ && size <= highest_ && size % multiple_ == 0 && all_hold(terms_, size, case_);
}

std::optional<int64_t> SizeRule::nearest(int64_t wanted) const {
  if (listed_) {
    if (listed_->empty()) return std::nullopt;
    return *std::min(std::lower_bound(listed_->begin(), listed_->end(), wanted), listed_->end() - 1);
  }
  constexpr int kTries = 512;
  const int64_t from = std::max(std::min(wanted, highest_), lowest_);
  const int64_t first = round_up(std::max<int64_t>(from - phase_, 0), step_) + phase_;
  for (const int64_t step : {step_, -step_}) {
    for (int64_t size = first, tries = 0; tries < kTries && size >= 0; size += step, ++tries) {
      if (admits(size)) return size;
    }
  }
  return std::nullopt;
}

void change_param(Case& c, const Param& changed, const Value& value, const Filter& filter) {
  const Case before = {.op = c.op, .params = c.params};
  c.params[changed.name] = value;
  for (const Param& param : c.op->params) {
    if (&param <= &changed) continue;
    Value& held = c.params.at(param.name);
    if (is_free_dim(param)) {
      held = SizeRule(param, c, filter).nearest(c[param.name]).value_or(c[param.name]);
      continue;
    }
    const bool is_open = param.applies(c) && !param.allowed && !param.tried;
    const ValueList values = choices(param, c, filter);
    if (values.empty() || has(values, held) || (is_open && all_hold(terms_on(param, *c.op, filter), held, c)))
      continue;
    if (values == choices(param, before, filter)) continue;  // it was beyond its list already
    const auto distance = [&](const Value& other) { return std::abs(number_of(other) - number_of(held)); };
    held = *std::min_element(values.begin(), values.end(),
                             [&](const Value& a, const Value& b) { return distance(a) < distance(b); });
  }
}

bool is_valid(const Case& c, const Filter& filter) {
  try {
    validate(c);
    return filter.admits(c);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace karat
