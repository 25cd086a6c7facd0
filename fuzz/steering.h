// One op's fuzz cases. Some are aimed at a pair of traits that no earlier case had, and others are the most
// novel of a few that the generator offers.
//
// That depends on the earlier cases alone, never on verdicts or timing. Every shard and every resumed run
// therefore works out the same plan, and case number i is the same case in all of them.
#pragma once

#include <deque>
#include <future>
#include <mutex>

#include "fuzz/coverage.h"
#include "fuzz/generate.h"
#include "fuzz/novelty.h"
#include "fuzz/traits.h"

namespace karat {

/// Its functions may be called from any thread.
class Steering {
 public:
  /// `filters` are those of the op's kernels, and each admits some case.
  Steering(const Op& op, std::vector<Filter> filters, uint64_t seed, Hardware hardware = {});

  struct Generated {
    Case c;
    /// The two traits that this number was aimed at, if no case was found that has both.
    std::vector<size_t> missed;
  };
  Generated generate(uint64_t number);
  [[nodiscard]] Schedule schedule(uint64_t number) const { return generator_.schedule(number); }

  /// The numbers of the case's traits, ascending.
  std::vector<size_t> traits_of(const Case& c);
  /// The op's traits, with no pair reached.
  const Coverage& blank_coverage();

 private:
  using Pair = std::vector<size_t>;

  /// What the plan has for one number.
  struct Step {
    std::optional<Pair> aim;
    uint64_t offer = 0;
  };

  /// A case that the generator offers for a number.
  struct Offer {
    std::vector<size_t> traits;
    Candidate candidate;
  };
  using Offers = std::vector<Offer>;

  void survey();
  [[nodiscard]] bool may_be_aimed(uint64_t number) const;
  Case generate_freely(uint64_t seed, uint64_t number, uint64_t offer = 0);
  [[nodiscard]] std::optional<Case> generate_with(const Pair& pair, uint64_t number) const;
  Offer offer_of(const Case& c);
  Offers draw_offers(uint64_t number);
  std::optional<Pair> next_aim();
  uint64_t choose_offer(const Offers& offers);
  void extend_plan();
  Step step_of(uint64_t number);

  const Op& op_;
  Generator generator_;
  uint64_t seed_;

  std::once_flag is_surveyed_;
  std::vector<Trait> traits_;
  Coverage blank_;
  /// An aimed case may be no larger than this.
  double most_bytes_ = 0x1p22;
  double most_flops_ = 0x1p26;

  /// The plan, which is made as far as it is needed. It has an end, so that a long run pays nothing for it.
  std::mutex mutex_;
  std::vector<Step> plan_;
  /// For the numbers that follow the plan. Drawing is the slow part, so threads do that side by side.
  std::deque<std::shared_future<Offers>> drawn_;
  Coverage seen_;
  std::vector<Pair> waiting_;
  Novelty novelty_;
};

}  // namespace karat
