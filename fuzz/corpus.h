// The corpus: a folder of past failures that every verify replays.
#pragma once

#include <filesystem>

#include "reference/core/case.h"

namespace karat {

struct Corpus {
  /// From *.txt files: one case per line; `#` starts a comment.
  std::vector<Case> cases;
  /// The *.h5 files.
  std::vector<std::filesystem::path> saved_failures;
};

/// Throws an Error that names the file and line of a bad case.
Corpus read_corpus(const std::filesystem::path& dir);

}  // namespace karat
