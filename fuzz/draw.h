// Random choices for one case, drawn through RapidCheck's generators.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <vector>

namespace rc {
class Random;
}

namespace karat {

class Draw {
 public:
  /// The key reaches any case of any seed directly, which is what shards and resuming need.
  Draw(uint64_t seed, std::string_view op, uint64_t index);
  Draw(const Draw&) = delete;
  Draw& operator=(const Draw&) = delete;
  ~Draw();

  /// In [0, bound).
  int64_t below(int64_t bound);
  bool one_in(int64_t times) { return below(times) == 0; }
  int64_t among(std::initializer_list<int64_t> numbers) {
    return numbers.begin()[below(std::ssize(numbers))];
  }
  template <class T>
  const T& among(const std::vector<T>& items) {
    return items[below(std::ssize(items))];
  }

  /// From 1 to about `cap`, favouring 1, primes, and multiples of 8 to 256 and powers of two give or take a
  /// little.
  int64_t size(int64_t cap);

 private:
  std::unique_ptr<rc::Random> random_;
};

}  // namespace karat
