#include "fuzz/steering.h"

#include <gtest/gtest.h>

#include <set>

#include "fuzz/choices.h"
#include "fuzz/generate.h"
#include "reference/ops/catalogue.h"
#include "reference/ops/later_options.h"

namespace karat {
namespace {

constexpr uint64_t kCases = 400;

TEST(Steering, EveryOpsCasesAreValidAndTheSameInAnyOrder) {
  for (const Op& op : all_ops()) {
    Steering forwards(op, {Filter()}, 5);
    Steering backwards(op, {Filter()}, 5);
    std::vector<Case> cases;
    for (uint64_t number = 0; number < kCases; ++number) {
      cases.push_back(forwards.generate(number).c);
      ASSERT_TRUE(is_valid(cases.back(), Filter())) << cases.back().line();
    }
    for (uint64_t number = kCases - 1; number > 10; number -= 7)
      ASSERT_EQ(backwards.generate(number).c.line(), cases[number].line());
  }
}

TEST(Steering, ReachesPairsThatTheGeneratorAloneMisses) {
  const Op& op = find_op("gemm");
  Filter plain;
  keep_to_named_options(plain, op);
  Steering steering(op, {plain}, 0);
  Coverage steered = steering.blank_coverage();
  Coverage unaided = steered;
  for (uint64_t number = 0; number < 1500; ++number) {
    const Steering::Generated generated = steering.generate(number);
    steered.mark(steering.traits_of(generated.c), Coverage::kReached);
    steered.mark(generated.missed, Coverage::kNoCase);
    unaided.mark(steering.traits_of(generate_case(op, plain, 0, number).value()), Coverage::kReached);
  }
  EXPECT_EQ(steered.list(Coverage::kNotYet, 10), Names{});
  EXPECT_TRUE(contains(steered.list(Coverage::kNoCase, 10), "accumulate=false (in place)"));
  EXPECT_GT(steered.count(Coverage::kReached), unaided.count(Coverage::kReached) + 10);
}

TEST(Steering, ReachesMoreTriplesThanTheGeneratorAlone) {
  const Op& op = find_op("cast_transpose");
  Steering steering(op, {Filter()}, 0);
  using Triples = std::set<std::array<size_t, 3>>;
  const auto add = [&](Triples& triples, const Case& c) {
    const std::vector<size_t> traits = steering.traits_of(c);
    for (size_t k = 0; k < traits.size(); ++k) {
      for (size_t j = 0; j < k; ++j) {
        for (size_t i = 0; i < j; ++i) triples.insert({traits[i], traits[j], traits[k]});
      }
    }
  };
  Triples steered;
  Triples unaided;
  for (uint64_t number = 0; number < 600; ++number) {
    add(steered, steering.generate(number).c);
    add(unaided, generate_case(op, Filter(), 0, number).value());
  }
  EXPECT_GT(steered.size(), unaided.size() * 21 / 20);
}

TEST(Steering, ATraitThatIsAFilterAdmitsTheCasesThatHaveIt) {
  for (const Op& op : all_ops()) {
    Steering steering(op, {Filter()}, 0);
    for (uint64_t number = 0; number < 40; ++number) {
      const Case c = steering.generate(number).c;
      for (const size_t trait : steering.traits_of(c)) {
        const std::string& name = steering.blank_coverage().traits[trait];
        if (name.starts_with('(') || name.starts_with("values="))
          continue;  // a tensor may have its own values
        ASSERT_TRUE(Filter::parse(name).admits(c)) << name << " on " << c.line();
      }
    }
  }
}

}  // namespace
}  // namespace karat
