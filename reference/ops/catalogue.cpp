#include "reference/ops/catalogue.h"

#include <fnmatch.h>

namespace karat {

#define KARAT_OP(name) Op declare_##name();
#include "reference/ops/list.inc"
#undef KARAT_OP

namespace {

Names op_names() {
  Names names;
  for (const Op& op : all_ops()) names.push_back(op.name);
  return names;
}

bool matches(const std::string& glob, const Op& op) {
  return fnmatch(glob.c_str(), op.name.c_str(), FNM_CASEFOLD) == 0;
}

}  // namespace

const std::vector<Op>& all_ops() {
  static const std::vector<Op> kOps = [] {
    std::vector<Op> ops = {
#define KARAT_OP(name) declare_##name(),
#include "reference/ops/list.inc"
#undef KARAT_OP
    };
    // A small cap makes a persistent kernel walk over many tiles even in a small case.
    for (Op& op : ops)
      op.params.push_back(param::integer("launch.sm_cap", 0).trying({0, 0, 0, 0, 0, 0, 1, 2, 3, 8}));
    return ops;
  }();
  return kOps;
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
    if (globs.empty() ||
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
