#include "tools/runner/traffic.h"

#include "reference/check/judge.h"

namespace karat {
namespace {

/// The least that a GPU's memory moves.
constexpr int64_t kSectorBytes = 32;

/// Where each sector starts in which the two differ.
Indices changed_sectors(const Tensor& before, const Tensor& after) {
  Indices starts;
  for (int64_t at = 0; at < before.size_bytes(); at += kSectorBytes) {
    if (std::memcmp(before.data() + at, after.data() + at,
                    std::min(kSectorBytes, before.size_bytes() - at)) != 0)
      starts.push_back(at);
  }
  return starts;
}

/// Whether the sectors come out the same from a cache of zeros.
bool are_only_written(const Case& c, Tensors inputs, const std::string& cache, const Tensor& after,
                      const Indices& sectors) {
  inputs.at(cache) = Tensor(after.dtype(), after.shape());
  const Tensor from_zeros = ideal_outputs(compute_expected(c, inputs)).at(cache + "_out");
  return std::ranges::none_of(changed_sectors(after, from_zeros),
                              [&](int64_t at) { return std::ranges::binary_search(sectors, at); });
}

}  // namespace

double bytes_moved(const Case& c, const Tensors& inputs, const Expected& expected) {
  Names caches;
  for (const auto& [name, output] : expected) {
    if (name == c.options_of(name).alias + "_out" && !output.is_sampled())
      caches.push_back(c.options_of(name).alias);
  }
  double bytes = c.bytes();
  if (caches.empty()) return bytes;
  const Tensors outputs = ideal_outputs(expected);
  for (const std::string& cache : caches) {
    const Tensor& after = outputs.at(cache + "_out");
    const Indices sectors = changed_sectors(inputs.at(cache), after);
    const int64_t changed = std::min(std::ssize(sectors) * kSectorBytes, after.size_bytes());
    // Another output is taken to depend on the cache, and so is a result that is rounded.
    const bool is_read = caches.size() < expected.size() ||
                         expected.at(cache + "_out").kind == Expectation::Kind::bounded ||
                         !are_only_written(c, inputs, cache, after, sectors);
    bytes += static_cast<double>((is_read ? 2 : 1) * changed - 2 * after.size_bytes());
  }
  return bytes;
}

}  // namespace karat
