#include "fuzz/draw.h"

#include <rapidcheck.h>

#include "reference/core/random.h"

namespace karat {
namespace {

int64_t next_prime(int64_t n) {
  n = std::max<int64_t>(n, 2);
  for (int64_t divisor = 2; divisor * divisor <= n; ++divisor) {
    if (n % divisor != 0) continue;
    ++n;
    divisor = 1;
  }
  return n;
}

rc::Gen<int64_t> sizes_up_to(int64_t cap) {
  const auto any = rc::gen::inRange<int64_t>(1, cap + 1);
  const auto give_or_take = [](const rc::Gen<int64_t>& round) {
    return rc::gen::apply([](int64_t size, int64_t nudge) { return std::max<int64_t>(size + nudge, 1); },
                          round, rc::gen::element<int64_t>(0, 0, 0, 0, 1, 1, -1, -1, 2, -2, 4, -4));
  };
  const auto multiple = rc::gen::apply(
      [](int64_t size, int64_t shift) {
        const auto block = std::min<int64_t>(
            int64_t{8} << shift, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size))));
        return size / block * block;
      },
      any, rc::gen::inRange<int64_t>(0, 6));
  const auto power = rc::gen::map(
      any, [](int64_t size) { return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size))); });
  return rc::gen::weightedOneOf<int64_t>({{1, rc::gen::just<int64_t>(1)},
                                          {3, rc::gen::map(any, next_prime)},
                                          {8, give_or_take(multiple)},
                                          {3, give_or_take(power)},
                                          {5, any}});
}

}  // namespace

Draw::Draw(uint64_t seed, std::string_view op, uint64_t index)
    : random_(std::make_unique<rc::Random>(rc::Random::Key{seed, Random(0).fork(op).bits(0), index, 0})) {}

Draw::~Draw() = default;

int64_t Draw::below(int64_t bound) {
  return static_cast<int64_t>(random_->split().next() % static_cast<uint64_t>(bound));
}

int64_t Draw::size(int64_t cap) {
  return cap <= 1 ? 1 : sizes_up_to(cap)(random_->split(), rc::kNominalSize).value();
}

}  // namespace karat
