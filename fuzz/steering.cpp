#include "fuzz/steering.h"

namespace karat {
namespace {

/// The first cases see the common pairs unaided. After them, one in four is aimed.
constexpr uint64_t kFreeCases = 128;
constexpr int64_t kOneAimedIn = 4;
constexpr uint64_t kSamples = 48;
/// Many pairs break the op's rules, so the generator gives up on one early.
constexpr int kTriesPerAim = 48;
/// A filter cannot ask for a placement, so a case is drawn again until it has one.
constexpr uint64_t kDrawsPerAim = 32;

uint64_t neighbouring_seed(uint64_t seed, uint64_t step) { return seed + (step << 48); }

}  // namespace

Steering::Steering(const Op& op, std::vector<Filter> filters, uint64_t seed, Hardware hardware)
    : op_(op), generator_(op, std::move(filters), hardware), seed_(seed) {}

/// By a hash and not by a remainder, so that every shard gets its share.
bool Steering::may_be_aimed(uint64_t number) const {
  return number >= kFreeCases && Random(number).below(1, kOneAimedIn) == 0 &&
         generator_.schedule(number).is_free();
}

Case Steering::generate_freely(uint64_t seed, uint64_t number) {
  // A narrow filter can defeat the generator now and then.
  for (uint64_t retry = 0; retry < 16; ++retry) {
    if (auto c = generator_.generate(neighbouring_seed(seed, retry), number)) return *c;
  }
  fail("{}: too few cases fit --where for the generator to find them; name the values that you want",
       op_.name);
}

std::optional<Case> Steering::generate_with(const Pair& pair, uint64_t number) const {
  std::string terms;
  for (const size_t trait : pair) terms += traits_[trait].is_filter() ? traits_[trait].name + " " : "";
  const Filter aim = Filter::parse(terms);
  const std::vector<Filter>& filters = generator_.filters();
  for (size_t turn = 0; turn < filters.size(); ++turn) {
    const Filter filter = filters[(Random(number).bits(0) % filters.size() + turn) % filters.size()] & aim;
    for (uint64_t draw = 0, too_large = 0; draw < kDrawsPerAim && too_large < 3; ++draw) {
      auto c = generate_ordinary_case(op_, filter, neighbouring_seed(seed_, draw), number, kTriesPerAim);
      if (!c) break;
      if (c->bytes() > most_bytes_ || c->flops() > most_flops_) {
        ++too_large;
      } else if (traits_[pair[0]].holds(*c) && traits_[pair[1]].holds(*c)) {
        return c;
      }
    }
  }
  return std::nullopt;
}

void Steering::survey() {
  std::call_once(is_surveyed_, [this] {
    std::vector<Case> samples;
    for (uint64_t number = 0; number < kSamples; ++number) {
      const Case& c = samples.emplace_back(generate_freely(0, number));  // so that all seeds share traits
      most_bytes_ = std::max(most_bytes_, c.bytes());
      most_flops_ = std::max(most_flops_, c.flops());
    }
    traits_ = find_traits(op_, generator_.filters(), samples);
    const Random order = Random(seed_).fork(op_.name);
    for (size_t b = 0; b < traits_.size(); ++b) {
      blank_.traits.push_back(traits_[b].name);
      for (size_t a = 0; a < b; ++a) {
        const bool is_same_key = traits_[a].key == traits_[b].key;
        blank_.pairs.push_back(is_same_key ? Coverage::kSameKey : Coverage::kNotYet);
        if (is_same_key) continue;
        waiting_.push_back({a, b});
        std::swap(waiting_.back(), waiting_[order.below(waiting_.size(), std::ssize(waiting_))]);
      }
    }
    seen_ = blank_;
  });
}

std::vector<size_t> Steering::traits_of(const Case& c) {
  survey();
  std::vector<size_t> numbers;
  for (size_t i = 0; i < traits_.size(); ++i) {
    if (traits_[i].holds(c)) numbers.push_back(i);
  }
  return numbers;
}

const Coverage& Steering::blank_coverage() {
  survey();
  return blank_;
}

/// Aimed cases are not generated here, which would make threads wait for each other.
std::optional<Steering::Pair> Steering::aim_of(uint64_t number) {
  if (!may_be_aimed(number)) return std::nullopt;
  survey();
  const std::scoped_lock lock(mutex_);
  for (; planned_ <= number && !waiting_.empty(); ++planned_) {
    if (!may_be_aimed(planned_)) {
      if (generator_.schedule(planned_).kind == Schedule::Kind::ordinary)  // the others are slow to draw
        seen_.mark(traits_of(generate_freely(seed_, planned_)), Coverage::kReached);
      continue;
    }
    for (; !waiting_.empty() && !aims_.contains(planned_); waiting_.pop_back()) {
      const Pair& pair = waiting_.back();
      if (seen_.pairs[Coverage::index(pair[0], pair[1])] == Coverage::kNotYet) aims_[planned_] = pair;
    }
  }
  const auto found = aims_.find(number);
  return found == aims_.end() ? std::nullopt : std::optional(found->second);
}

Steering::Generated Steering::generate(uint64_t number) {
  const std::optional<Pair> aim = aim_of(number);
  if (auto c = aim ? generate_with(*aim, number) : std::nullopt) return {std::move(*c)};
  return {generate_freely(seed_, number), aim.value_or(Pair{})};
}

}  // namespace karat
