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

/// Whose a file is. karat's own lines about an op that a user's op has displaced are left out.
enum class Author : uint8_t { user, karat };

/// Calls `read(line, number)` for each line that holds more than a comment. An Error that it throws is given
/// the file and line.
void for_each_line(const std::filesystem::path& file, Author author,
                   const std::function<void(const std::string&, int)>& read);

/// Reads sub-folders too, apart from `known`, which holds known failures. Throws an Error that names the file
/// and line of a bad case.
Corpus read_corpus(const std::filesystem::path& dir, Author author = Author::user);

}  // namespace karat
