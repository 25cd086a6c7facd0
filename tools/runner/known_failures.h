// Failures that a file lists as known, so that they do not fail a run. docs/nightly.md has the format.
#pragma once

#include <filesystem>
#include <set>

#include "fuzz/corpus.h"
#include "tools/harness/check.h"

namespace karat {

struct KnownFailure {
  /// The entry as written, and its FILE:LINE.
  std::string text;
  std::string place;

  Case example;
  /// Where one is empty, it is what the example fails. `kernels` is the whole clause until the backend is
  /// known, and then its kernel_globs.
  Names kernels;
  Names kinds;
  /// Without it, the entry covers the cases that have all that the example has.
  std::optional<Filter> where;
  std::optional<Filter> unless;
  std::string device = "*";
  /// It covers the cases in which a tensor spans 2 GiB, whichever tensor that is.
  bool is_far = false;
  bool may_pass = false;

  /// What the example failed when it was tried.
  std::set<std::pair<const KernelInfo*, FailureKind>> observed;

  [[nodiscard]] bool is_for_device(const std::string& name) const;
  [[nodiscard]] bool may_name(const KernelInfo& kernel) const;
  [[nodiscard]] bool may_name(FailureKind kind) const {
    return kinds.empty() || contains(kinds, name_of(kind));
  }
  /// Whether a failed result on `c` is this one.
  [[nodiscard]] bool covers(const Case& c, const KernelResult& result) const;
};

/// Throws an Error that names the file and line of a bad entry.
std::vector<KnownFailure> read_known_failures(const std::filesystem::path& file,
                                              Author author = Author::user);

}  // namespace karat
