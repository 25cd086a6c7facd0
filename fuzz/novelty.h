// How new a case is beside the earlier ones, by its triples of traits. Faults that a run misses mostly need
// three things at once, such as one activation, one treatment of NaN and one class of values.
#pragma once

#include <cstddef>
#include <vector>

namespace karat {

/// A case as the numbers of its traits, ascending.
struct Candidate {
  std::vector<size_t> traits;
  /// From 0 to 1. A case of a few elements takes few of a kernel's paths, and so counts for less.
  float weight = 1;
};

class Novelty {
 public:
  explicit Novelty(size_t traits = 0) : seen_(traits * traits * traits / 6) {}

  /// Higher the more triples it has that few cases have had.
  [[nodiscard]] double of(const Candidate& candidate) const;
  void add(const Candidate& candidate);

 private:
  /// For each triple, the weights of the cases that had it.
  std::vector<float> seen_;
};

}  // namespace karat
