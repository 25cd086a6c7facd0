#include "fuzz/novelty.h"

namespace karat {
namespace {

template <class Visit>
void for_each_triple(const std::vector<size_t>& traits, const Visit& visit) {
  for (size_t k = 2; k < traits.size(); ++k) {
    const size_t c = traits[k];
    for (size_t j = 1; j < k; ++j) {
      const size_t b = traits[j];
      const size_t first = c * (c - 1) * (c - 2) / 6 + b * (b - 1) / 2;
      for (size_t i = 0; i < j; ++i) visit(first + traits[i]);
    }
  }
}

}  // namespace

double Novelty::of(const Candidate& candidate) const {
  double sum = 0;
  for_each_triple(candidate.traits, [&](size_t triple) {
    const double times = 1 + seen_[triple];
    sum += 1 / (times * times);
  });
  return sum * candidate.weight;
}

void Novelty::add(const Candidate& candidate) {
  for_each_triple(candidate.traits, [&](size_t triple) { seen_[triple] += candidate.weight; });
}

}  // namespace karat
