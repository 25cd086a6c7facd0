// Which kernels a list of names and globs selects.
#pragma once

#include "tools/harness/backend.h"

namespace karat {

/// Splits `list` into patterns for fnmatch. The exact name of one of the backend's kernels, such as
/// `add<float, 128>` or `tile[64]`, is kept whole and matches only itself.
Names kernel_globs(const Backend& backend, std::string_view list, std::string_view separators);

class KernelChoice {
 public:
  /// Without arguments it has every kernel. Throws an Error for a name or glob that matches none.
  KernelChoice(const Backend& backend, const Names& arguments);

  [[nodiscard]] bool has(const KernelInfo& kernel) const;
  /// What each name or glob matches.
  [[nodiscard]] const auto& by_word() const { return by_word_; }

 private:
  std::map<std::string, std::vector<const KernelInfo*>> by_word_;
};

}  // namespace karat
