#include "reference/ops/catalogue.h"

#include <fnmatch.h>

#include <cctype>
#include <ranges>

#include "reference/core/copies.h"
#include "reference/core/guards.h"
#include "reference/ops/displaced.h"

namespace karat {

#define KARAT_OP(name) Op declare_##name();
#include "reference/ops/list.inc"
#undef KARAT_OP

namespace {

/// Those of the first release come first in list.inc.
constexpr int kReservedNames = 35;
constexpr const char* kDisplacedPrefix = "karat.";

bool is_displaced(const Op& op) { return op.name.starts_with(kDisplacedPrefix); }

Names op_names() {
  Names names;
  for (const Op& op : all_ops()) {
    if (!is_displaced(op)) names.push_back(op.name);
  }
  return names;
}

bool matches(const std::string& glob, const Op& op) {
  return !is_displaced(op) && fnmatch(glob.c_str(), op.name.c_str(), FNM_CASEFOLD) == 0;
}

/// An own op's `make` functions may know `special` by name, so it gets that class's variant only by listing
/// it.
void add_variants(Op& op) {
  for (const std::string& name : Names(op.value_classes)) {
    if (op.is_own && name == "special") continue;
    for (const std::string& variant : variants_of(name)) {
      if (!contains(op.value_classes, variant)) op.value_classes.push_back(variant);
    }
  }
}

const Op& append(std::deque<Op>& ops, Op op) {
  // A small cap makes a persistent kernel walk over many tiles even in a small case.
  op.params.push_back(param::integer("launch.sm_cap", 0).trying({0, 0, 0, 0, 0, 0, 1, 2, 3, 8}));
  // Fuzzing turns these on by its schedule, not at random.
  op.params.push_back(param::flag(kReplayGuard, false).trying(ValueList{0}));
  op.params.push_back(param::integer(kRepeatsGuard, 0).at_most(10000).trying(ValueList{0}));
  op.params.push_back(copies_param(op));
  op.params.push_back(param::integer(kConfigGuard, 0).trying(ValueList{0}));
  add_variants(op);
  return ops.emplace_back(std::move(op));
}

std::deque<Op>& catalogue() {
  static std::deque<Op> ops = [] {
    std::deque<Op> built_in;
#define KARAT_OP(name) append(built_in, declare_##name());
#include "reference/ops/list.inc"
#undef KARAT_OP
    return built_in;
  }();
  return ops;
}

/// An op's name is also a file name and a word of a case line.
constexpr size_t kLongestName = 64;

bool is_identifier(std::string_view name) {
  const auto is_word_character = [](unsigned char each) { return std::isalnum(each) != 0 || each == '_'; };
  return !name.empty() && std::isalpha(static_cast<unsigned char>(name.front())) != 0 &&
         std::all_of(name.begin(), name.end(), is_word_character);
}

void check_param_names(const Op& op) {
  Names taken = {"values", "strides", "align", "empty", "alias"};  // the words of case lines and filters
  for (const std::string& name : op.param_names()) {
    if (!is_identifier(name)) {
      fail("{}: a dim or attribute is named with letters, digits and _, starting with a letter, got '{}'",
           op.name, name);
    }
    if (contains(taken, name)) fail("{}: the name '{}' of a dim or attribute is taken", op.name, name);
    taken.push_back(name);
  }
}

void displace(const std::string& name) {
  for (Op& op : catalogue() | std::views::drop(kReservedNames)) {
    if (op.is_own) break;
    if (op.name == name) op.name = kDisplacedPrefix + name;
    if (op.forward == name) op.forward = kDisplacedPrefix + name;
  }
}

}  // namespace

const std::deque<Op>& all_ops() { return catalogue(); }

const Op* find_displaced_op(std::string_view name) {
  const auto op = std::ranges::find(all_ops(), kDisplacedPrefix + std::string(name), &Op::name);
  return op == all_ops().end() ? nullptr : &*op;
}

bool is_later_op(const Op& op) {
  return std::ranges::none_of(all_ops() | std::views::take(kReservedNames),
                              [&](const Op& each) { return &each == &op; });
}

const Op& register_op(Op op) {
  if (!is_identifier(op.name) || op.name != lowercase(op.name) || op.name.size() > kLongestName) {
    fail("an op is named with up to {} lower-case letters, digits and _, starting with a letter, got '{}'",
         kLongestName, op.name);
  }
  displace(op.name);
  if (contains(op_names(), op.name)) fail("there is already an op named '{}'; choose another name", op.name);
  if (!op.tensors || !op.reference) fail("{}: an op needs both `tensors` and `reference`", op.name);
  if (!op.forward.empty() && !contains(op_names(), op.forward))
    fail("{}: its forward op has to be declared before it, got '{}'", op.name, op.forward);
  check_param_names(op);
  op.is_own = true;
  return append(catalogue(), std::move(op));
}

const Op& find_op(std::string_view name) {
  for (const Op& op : all_ops()) {
    if (op.name == lowercase(name)) return op;
  }
  fail("unknown op '{}'; {}", name, suggest(name, op_names()));
}

std::vector<const Op*> select_ops(const Names& globs) {
  for (const std::string& glob : globs) {
    if (std::none_of(all_ops().begin(), all_ops().end(), [&](const Op& op) { return matches(glob, op); })) {
      fail("no op matches '{}'; {}", glob, suggest(glob, op_names()));
    }
  }
  std::vector<const Op*> selected;
  for (const Op& op : all_ops()) {
    if ((globs.empty() && !is_displaced(op)) ||
        std::any_of(globs.begin(), globs.end(), [&](const auto& glob) { return matches(glob, op); })) {
      selected.push_back(&op);
    }
  }
  return selected;
}

Case parse_partial_case(std::string_view line) {
  Names words = split_words(line);
  if (words.empty()) fail("a case starts with the name of an op, such as 'gemm m=8 n=8 k=8', got nothing");
  const Op& op = find_op(words.front());
  words.erase(words.begin());
  return parse_partial_case(op, join(words, " "));
}

}  // namespace karat
