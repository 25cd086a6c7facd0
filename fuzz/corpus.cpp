#include "fuzz/corpus.h"

#include <set>
#include <sstream>

#include "fuzz/text_file.h"
#include "reference/ops/catalogue.h"
#include "reference/ops/displaced.h"

namespace karat {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLargestFileBytes = size_t{64} << 20;

/// Links are followed, but no folder is read twice.
void read_folder(const fs::path& dir, Author author, std::set<fs::path>& seen, Corpus& corpus) {
  if (!seen.insert(canonical(dir)).second) return;
  for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(dir), {})) {
    const std::string extension = lowercase(file.extension().string());
    if (file.filename().string().starts_with('.')) continue;
    if (is_directory(file)) {
      read_folder(file, author, seen, corpus);
    } else if (extension == ".h5" || extension == ".hdf5") {
      corpus.saved_failures.push_back(file);
    } else if (extension == ".txt") {
      for_each_line(file, author,
                    [&](const std::string& line, int) { corpus.cases.push_back(parse_case(line)); });
    }
  }
}

}  // namespace

void for_each_line(const std::filesystem::path& file, Author author,
                   const std::function<void(const std::string&, int)>& read) {
  std::string text = read_text_file(file, kLargestFileBytes);
  if (text.find('\0') != std::string::npos)
    fail("{}: a file of cases is UTF-8 text, got UTF-16 or binary data", file.string());
  if (text.find('\n') == std::string::npos) std::replace(text.begin(), text.end(), '\r', '\n');
  std::istringstream lines(text);
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    line = line.substr(0, line.find('#'));
    const Names words = split_words(line);
    if (words.empty() || (author == Author::karat && find_displaced_op(words[0]) != nullptr)) continue;
    try {
      read(line, number);
    } catch (const Error& error) {
      fail("{}:{}: {}", file.string(), number, error.what());
    }
  }
}

Corpus read_corpus(const std::filesystem::path& dir, Author author) {
  if (!is_directory(dir)) fail("{}: no such corpus folder", dir.string());
  std::set<fs::path> seen = {weakly_canonical(dir / "known")};
  Corpus corpus;
  read_folder(dir, author, seen, corpus);
  return corpus;
}

}  // namespace karat
