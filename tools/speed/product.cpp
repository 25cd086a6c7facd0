// Prints the seconds that the references' fp64 product takes at 4096^3, for scripts/checker_speed.py.
#include "reference/ops/gemm/product.h"

#include <fmt/core.h>

#include <chrono>

int main() {
  using namespace karat;
  constexpr int64_t kSide = 4096;
  Array<double> a(kSide * kSide);
  Array<double> b(a.size());
  Array<double> out(a.size());
  parallel_for(std::ssize(a), [&](int64_t i) {
    a[i] = std::sin(static_cast<double>(i));
    b[i] = std::cos(static_cast<double>(i));
  });
  double least = kInfinity;
  for (int round = 0; round < 3; ++round) {
    const auto start = std::chrono::steady_clock::now();
    multiply_nt(a.data(), b.data(), out.data(), kSide, kSide, kSide);
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  fmt::print("{}\n", least);
}
