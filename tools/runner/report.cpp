#include "tools/runner/report.h"

#include <fmt/core.h>

#include <algorithm>

namespace karat {
namespace {

std::string indent(const std::string& lines) {
  return "      " + join(split(lines, "\n"), "\n      ") + "\n";
}

std::string format_row(const std::string& name, const Tally& tally) {
  return fmt::format("{:<28}{:>9}{:>9}{:>13}{:>12.2f}{:>12.2f}\n", name, tally.passed, tally.failed,
                     tally.unsupported, tally.bound_use, tally.noise_use);
}

/// The words of `original` that are not in `shrunk`.
std::string changed_words(const std::string& original, const std::string& shrunk) {
  Names words = split_words(original);
  std::erase_if(words,
                [kept = split_words(shrunk)](const std::string& word) { return contains(kept, word); });
  return join(words, " ");
}

}  // namespace

void Tally::add(const Verdict& verdict) {
  ++(verdict.passed() ? passed : verdict.failed() ? failed : unsupported);
  if (!verdict.passed()) return;
  weak += verdict.weak ? 1 : 0;
  sampled += verdict.sampled ? 1 : 0;
  bound_use = std::max(bound_use, verdict.bound_use);
  noise_use = std::max(noise_use, verdict.noise_use);
}

Tally& Tally::operator+=(const Tally& other) {
  passed += other.passed;
  failed += other.failed;
  unsupported += other.unsupported;
  weak += other.weak;
  sampled += other.sampled;
  bound_use = std::max(bound_use, other.bound_use);
  noise_use = std::max(noise_use, other.noise_use);
  return *this;
}

Tally Report::summary() const {
  Tally total;
  for (const auto& [name, tally] : ops) total += tally;
  return total;
}

void Report::add_note(const std::string& note) {
  if (!note.empty() && !contains(notes, note)) notes.push_back(note);
}

void Report::merge(const Report& other) {
  const auto unite = [](std::string& mine, const std::string& theirs) {
    Names parts = split(mine, "\n");
    for (const std::string& part : split(theirs, "\n")) {
      if (!contains(parts, part)) parts.push_back(part);
    }
    mine = join(parts, "\n");
  };
  unite(backend, other.backend);
  unite(device, other.device);
  unite(versions, other.versions);
  for (const auto list : {&Report::allowances, &Report::tolerance_overrides, &Report::notes}) {
    std::copy_if((other.*list).begin(), (other.*list).end(), std::back_inserter(this->*list),
                 [&](const std::string& item) { return !contains(this->*list, item); });
  }
  for (const auto& [name, tally] : other.ops) {
    ops[name] += tally;
    for (const auto& [kernel, counts] : tally.kernels) ops[name].kernels[kernel] += counts;
  }
  failures.insert(failures.end(), other.failures.begin(), other.failures.end());
  cases_done += other.cases_done;
  seconds += other.seconds;
}

std::string format_failure(const Failure& failure) {
  std::string text = fmt::format("FAIL  {} / {}   {}", failure.op, failure.kernel, failure.kind);
  if (const std::string changed = changed_words(failure.shrunk_from, failure.case_line); !changed.empty()) {
    text += fmt::format("   (shrunk from {} in {} runs)", changed, failure.shrink_runs);
  }
  text += "\n" + indent(failure.message);
  if (!failure.saved_as.empty()) text += indent("saved as " + failure.saved_as);
  return text + indent(failure.replay.empty() ? failure.case_line : failure.replay);
}

std::string format_summary(const Report& report) {
  std::string text = fmt::format("{:<28}{:>9}{:>9}{:>13}{:>12}{:>12}\n", "op / kernel", "passed", "failed",
                                 "unsupported", "bound used", "noise used");
  for (const auto& [name, tally] : report.ops) {
    text += format_row(name, tally);
    for (const auto& [kernel, counts] : tally.kernels) {
      if (tally.kernels.size() > 1) text += format_row("  " + kernel, counts);
    }
  }
  const Tally total = report.summary();
  for (const std::string& note : report.notes) text += fmt::format("note: {}\n", note);
  if (!report.allowances.empty()) text += fmt::format("note: allowed {}\n", join(report.allowances));
  if (!report.tolerance_overrides.empty())
    text += fmt::format("note: tolerances overridden: {}\n", join(report.tolerance_overrides, " "));
  if (total.sampled > 0) text += fmt::format("note: {} passed on a sampled reference\n", total.sampled);
  if (total.weak > 0)
    text += fmt::format("note: {} of the passes prove little, as an all-zero output would pass too\n",
                        total.weak);
  return text + fmt::format("{} passed, {} failed, {} unsupported in {:.1f} s: {} on {}\n", total.passed,
                            total.failed, total.unsupported, report.seconds,
                            join(split(report.backend, "\n")), join(split(report.device, "\n")));
}

}  // namespace karat
