#include "fuzz/corpus.h"

#include <fstream>
#include <set>

#include "reference/ops/catalogue.h"

namespace karat {

void for_each_line(const std::filesystem::path& file,
                   const std::function<void(const std::string&, int)>& read) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream || is_directory(file)) fail("{}: cannot be read", file.string());
  std::string text(std::istreambuf_iterator<char>(stream), {});
  if (text.find('\0') != std::string::npos)
    fail("{}: a file of cases is UTF-8 text, got UTF-16 or binary data", file.string());
  if (text.find('\n') == std::string::npos) std::replace(text.begin(), text.end(), '\r', '\n');
  std::istringstream lines(text);
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    line = line.substr(0, line.find('#'));
    try {
      if (!split_words(line).empty()) read(line, number);
    } catch (const Error& error) {
      fail("{}:{}: {}", file.string(), number, error.what());
    }
  }
}

Corpus read_corpus(const std::filesystem::path& dir) {
  if (!is_directory(dir)) fail("{}: no such corpus folder", dir.string());
  const std::set<std::filesystem::path> files(std::filesystem::directory_iterator(dir), {});
  Corpus corpus;
  for (const std::filesystem::path& file : files) {
    if (file.filename().string().starts_with('.')) continue;
    if (lowercase(file.extension().string()) == ".h5") corpus.saved_failures.push_back(file);
    if (lowercase(file.extension().string()) == ".txt")
      for_each_line(file, [&](const std::string& line, int) { corpus.cases.push_back(parse_case(line)); });
  }
  return corpus;
}

}  // namespace karat
