#include "fuzz/coverage.h"

#include <algorithm>

namespace karat {

void Coverage::mark(const std::vector<size_t>& numbers, Mark mark) {
  for (size_t b = 0; b < numbers.size(); ++b) {
    for (size_t a = 0; a < b; ++a) {
      char& known = pairs[index(numbers[a], numbers[b])];
      if (known != kSameKey) known = std::max<char>(known, mark);
    }
  }
}

void Coverage::merge(const Coverage& other) {
  if (traits == other.traits) {
    for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = std::max(pairs[i], other.pairs[i]);
  } else if (!other.traits.empty()) {
    *this = other;
  }
}

int64_t Coverage::count(Mark mark) const { return std::count(pairs.begin(), pairs.end(), mark); }

Names Coverage::list(Mark mark, size_t most) const {
  std::vector<char> best(traits.size(), kSameKey);
  std::vector<bool> has_mark(traits.size());
  for (size_t b = 0; b < traits.size(); ++b) {
    for (size_t a = 0; a < b; ++a) {
      for (const size_t trait : {a, b}) {
        best[trait] = std::max(best[trait], pairs[index(a, b)]);
        if (pairs[index(a, b)] == mark) has_mark[trait] = true;
      }
    }
  }
  Names listed;
  for (size_t a = 0; a < traits.size() && listed.size() < most; ++a) {
    if (has_mark[a] && best[a] != kReached) listed.push_back(traits[a]);
  }
  for (size_t b = 0; b < traits.size(); ++b) {
    for (size_t a = 0; a < b && listed.size() < most; ++a) {
      if (pairs[index(a, b)] == mark && best[a] == kReached && best[b] == kReached)
        listed.push_back(traits[a] + " " + traits[b]);
    }
  }
  return listed;
}

}  // namespace karat
