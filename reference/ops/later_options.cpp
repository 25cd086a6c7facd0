#include "reference/ops/later_options.h"

#include <mutex>

#include "reference/core/probe.h"

namespace karat {
namespace {

constexpr std::string_view kFirstOptions =
#include "reference/ops/first_options.inc"
    ;

Names find_later_options(const Op& op) {
  const Names first = first_options(op);
  Names later;
  if (first.empty()) return later;
  const auto add = [&](const std::string& option) {
    if (!contains(first, option) && !contains(later, option)) later.push_back(option);
  };
  for (const Param& param : op.params) {
    if (param.is_hint()) continue;
    add(param.name);
    if (!contains(first, param.name)) continue;
    for (const std::string& word : param.words) add(param.name + "=" + word);
  }
  for (const Case& c : cases_with_every_tensor(op)) {
    for (const TensorSpec& spec : op.tensors(c)) {
      if (spec.optional && !spec.is_output()) add(spec.name);
    }
  }
  if (op.name.ends_with("norm_fwd")) add("y.alias");  // the only output that has come to share a buffer
  return later;
}

/// Each term's key, and `key=word` for the words that it asks for.
Names names_in(const Filter& domain) {
  Names names;
  for (const Term& term : domain.terms()) {
    names.push_back(term.key.substr(0, term.key.find(".present")));
    if (term.test != Term::Test::one_of) continue;
    for (const std::string& operand : term.operands) names.push_back(term.key + "=" + operand);
  }
  return names;
}

/// Whether the param counts only with another later option, and so comes with that one.
bool belongs_to_another(const Op& op, const Param& param, const Names& later) {
  if (param.applies(with_placeholders({.op = &op}))) return false;
  const auto is_later = [&](const std::string& word) {
    return contains(later, param.condition_key) || contains(later, param.condition_key + "=" + word);
  };
  return std::ranges::all_of(param.condition_values, is_later);
}

}  // namespace

Names first_options(const Op& op) {
  Names options;
  bool is_in_row = false;
  for (const std::string& word : split_words(kFirstOptions)) {
    if (word.ends_with(':')) {
      is_in_row = word == op.name + ":";
    } else if (is_in_row) {
      const Names parts = split(word, "=,");
      options.push_back(parts[0]);
      for (size_t i = 1; i < parts.size(); ++i) options.push_back(parts[0] + "=" + parts[i]);
    }
  }
  return options;
}

const Names& later_options(const Op& op) {
  static const Names kNone;
  static std::mutex mutex;
  static std::map<std::string, Names> found;
  if (op.is_own) return kNone;
  const std::scoped_lock lock(mutex);
  if (!found.contains(op.name)) found[op.name] = find_later_options(op);
  return found[op.name];
}

Names keep_to_named_options(Filter& domain, const Op& op, const Names& arguments) {
  Names named = names_in(domain);
  if (contains(named, "options=all")) return {};
  named.insert(named.end(), arguments.begin(), arguments.end());
  const Names& later = later_options(op);
  const auto is_named = [&](const std::string& option) {
    return contains(named, option) || contains(named, "options=" + split(option, "=").back());
  };
  const bool names_any = std::ranges::any_of(later, is_named);

  Names left_out;
  Names terms;
  for (const std::string& option : later) {
    if (is_named(option)) continue;
    const Names parts = split(option, "=");
    const Param* param = op.find_param(parts[0]);
    if (param == nullptr) {
      domain.keep_absent(option);
      left_out.push_back(option.ends_with(".alias") ? option : option + ".present");
    } else if (parts.size() == 2) {
      terms.push_back(parts[0] + "!=" + parts[1]);
      left_out.push_back(option);
    } else if (!belongs_to_another(op, *param, later) && (param->kind != Param::Kind::dim || !names_any)) {
      terms.push_back(option + "=default");
      left_out.push_back(option);
    }
  }
  domain = domain & Filter::parse(join(terms, " "));
  return left_out;
}

}  // namespace karat
