#include "tools/runner/known_failures.h"

#include <fnmatch.h>

#include "fuzz/corpus.h"
#include "reference/core/placement.h"
#include "reference/ops/catalogue.h"
#include "tools/runner/groups.h"

namespace karat {
namespace {

void check_kinds(const Names& kinds) {
  Names names;
  for (size_t kind = 0; kind <= static_cast<size_t>(FailureKind::uninitialized); ++kind)
    names.push_back(name_of(static_cast<FailureKind>(kind)));
  for (const std::string& kind : kinds) {
    if (!contains(names, kind)) fail("unknown kind of failure '{}'; {}", kind, suggest(kind, names));
  }
}

void read_clause(KnownFailure& entry, const std::string& name, const std::string& text) {
  const Names clauses = {"kernel", "kind", "where", "unless", "device", "far", "may-pass"};
  if (!contains(clauses, name)) fail("unknown clause '{}'; {}", name, suggest(name, clauses));
  if (text.empty() != (name == "far" || name == "may-pass"))
    fail("the clause {} takes {} value, got '{}'", name, text.empty() ? "a" : "no", text);
  if (name == "kernel") entry.kernels = {text};
  if (name == "kind") entry.kinds = split(text, ", ");
  if (name == "where") entry.where = entry.where.value_or(Filter()) & Filter::parse(text);
  if (name == "unless") entry.unless = Filter::parse(text);
  if (name == "device") entry.device = text;
  if (name == "far") entry.is_far = true;
  if (name == "may-pass") entry.may_pass = true;
}

/// Whether some tensor has offsets that do not fit in a signed 32-bit count of bytes.
bool reaches_far(const Case& c) {
  const TensorSpecs specs = c.tensors();
  return std::any_of(specs.begin(), specs.end(), [&](const TensorSpec& spec) {
    const Placement placement = placement_of(c, spec);
    return placement.span() * placement.unit_bytes > INT32_MAX;
  });
}

KnownFailure read_entry(const std::string& line) {
  const size_t case_end = std::min(line.find(';'), line.size());
  KnownFailure entry = {.text = join(split_words(line), " "),
                        .example = parse_case(line.substr(0, case_end))};
  for (const std::string& clause : split(line.substr(case_end), ";")) {
    const Names words = split_words(clause);
    if (!words.empty()) read_clause(entry, words[0], join(Names(words.begin() + 1, words.end()), " "));
  }
  check_kinds(entry.kinds);
  if (entry.may_pass && (entry.kernels.empty() || entry.kinds.empty()))
    fail("may-pass needs the clauses kernel and kind, since a case that passes does not show them");
  if (entry.is_far && !reaches_far(entry.example)) fail("far needs a case with a tensor that spans 2 GiB");
  if (entry.unless) {
    entry.unless->check_keys({entry.example.op});
    if (entry.unless->admits(entry.example)) fail("the case must not fit its own unless clause");
  }
  if (entry.where) {
    entry.where->check_keys({entry.example.op});
    if (const auto objection = entry.where->objection(entry.example))
      fail("the case has to fit its own where clause, which needs {}", *objection);
  }
  return entry;
}

}  // namespace

bool KnownFailure::is_for_device(const std::string& name) const {
  return fnmatch(device.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
}

bool KnownFailure::may_name(const KernelInfo& kernel) const {
  return kernels.empty() || std::any_of(kernels.begin(), kernels.end(), [&](const std::string& glob) {
           return fnmatch(glob.c_str(), kernel.name.c_str(), 0) == 0;
         });
}

bool KnownFailure::covers(const Case& c, const KernelResult& result) const {
  if (c.op != example.op || !may_name(*result.kernel) || !may_name(result.verdict.kind)) return false;
  const auto fills_what_is_unnamed = [&](const auto& seen) {
    return (!kernels.empty() || seen.first == result.kernel) &&
           (!kinds.empty() || seen.second == result.verdict.kind);
  };
  if ((kernels.empty() || kinds.empty()) &&
      std::none_of(observed.begin(), observed.end(), fills_what_is_unnamed))
    return false;
  if (unless && unless->admits(c)) return false;
  if (is_far) return reaches_far(c) && (!where || where->admits(c));
  return where ? where->admits(c) : has_all_of(c, example);
}

std::vector<KnownFailure> read_known_failures(const std::filesystem::path& file, Author author) {
  std::vector<KnownFailure> entries;
  for_each_line(file, author, [&](const std::string& line, int number) {
    entries.push_back(read_entry(line));
    entries.back().place = fmt::format("{}:{}", file.string(), number);
  });
  return entries;
}

}  // namespace karat
