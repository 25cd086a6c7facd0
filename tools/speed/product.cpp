// Prints the seconds that the references' fp64 product takes at 4096^3, for scripts/checker_speed.py.
#include <fmt/core.h>

#include <chrono>

#include "reference/core/array.h"
#include "reference/core/dtype.h"
#include "reference/model/multiply_tile.h"

int main() {
  using namespace karat;
  constexpr int64_t kSide = 4096;
  Array<double> a(kSide * kSide);
  Array<double> b(a.size());
  Array<double> out(a.size(), 0.0);
  parallel_for(std::ssize(a), [&](int64_t i) {
    a[i] = std::sin(static_cast<double>(i));
    b[i] = std::cos(static_cast<double>(i));
  });
  double least = kInfinity;
  for (int round = 0; round < 3; ++round) {
    const auto start = std::chrono::steady_clock::now();
    add_product_nt(a.data(), b.data(), out.data(), kSide, kSide, kSide);
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  fmt::print("{}\n", least);
}
