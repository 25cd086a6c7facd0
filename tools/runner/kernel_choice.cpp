#include "tools/runner/kernel_choice.h"

#include <fnmatch.h>

namespace karat {
namespace {

Names kernel_names(const Backend& backend) {
  Names names;
  for (const KernelInfo& kernel : backend.kernels()) {
    if (!contains(names, kernel.name)) names.push_back(kernel.name);
  }
  return names;
}

/// Splits at `separators`, but not within one of `names`.
Names split_around(const Names& names, std::string_view list, std::string_view separators) {
  Names words;
  while (!list.empty()) {
    size_t length = std::min(list.find_first_of(separators), list.size());
    for (const std::string& name : names) {
      if (!list.starts_with(name)) continue;
      if (name.size() == list.size() || separators.find(list[name.size()]) != std::string_view::npos)
        length = std::max(length, name.size());
    }
    if (length > 0) words.emplace_back(list.substr(0, length));
    list.remove_prefix(std::min(length + 1, list.size()));
  }
  return words;
}

std::string glob_of(const std::string& word, const Names& names) {
  if (!contains(names, word)) return word;
  std::string glob;
  for (const char letter : word) glob += {'\\', letter};
  return glob;
}

}  // namespace

Names kernel_globs(const Backend& backend, std::string_view list, std::string_view separators) {
  const Names names = kernel_names(backend);
  Names globs = split_around(names, list, separators);
  for (std::string& word : globs) word = glob_of(word, names);
  return globs;
}

KernelChoice::KernelChoice(const Backend& backend, const Names& arguments) {
  const Names names = kernel_names(backend);
  for (const std::string& word : split_around(names, join(arguments, ","), ",")) {
    std::vector<const KernelInfo*>& matches = by_word_[word] = {};
    for (const KernelInfo& kernel : backend.kernels()) {
      if (fnmatch(glob_of(word, names).c_str(), kernel.name.c_str(), 0) == 0) matches.push_back(&kernel);
    }
    if (matches.empty())
      fail("no kernel of backend {} matches '{}'; {}", backend.name(), word, suggest(word, names));
  }
}

bool KernelChoice::has(const KernelInfo& kernel) const {
  return by_word_.empty() || std::any_of(by_word_.begin(), by_word_.end(), [&](const auto& entry) {
           return std::find(entry.second.begin(), entry.second.end(), &kernel) != entry.second.end();
         });
}

}  // namespace karat
