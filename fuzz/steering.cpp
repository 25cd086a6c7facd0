#include "fuzz/steering.h"

#include "fuzz/sizes.h"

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
/// Up to this number, a case that is not aimed is the most novel of so many offers.
constexpr uint64_t kChosenCases = 1024;
constexpr uint64_t kOffers = 6;
/// A case with fewer elements in its largest tensor counts for less.
constexpr double kElementsOfFullWeight = 1024;
/// A first offer of no more weight than this is kept, or empty and tiny cases would all but vanish.
constexpr float kSlightWeight = 0.125;
/// A narrow filter can defeat the generator now and then.
constexpr uint64_t kRetries = 16;

uint64_t neighbouring_seed(uint64_t seed, uint64_t step) { return seed + (step << 48); }

}  // namespace

Steering::Steering(const Op& op, std::vector<Filter> filters, uint64_t seed, Hardware hardware)
    : op_(op), generator_(op, std::move(filters), hardware), seed_(seed) {}

/// By a hash and not by a remainder, so that every shard gets its share.
bool Steering::may_be_aimed(uint64_t number) const {
  return number >= kFreeCases && Random(number).below(1, kOneAimedIn) == 0 &&
         generator_.schedule(number).is_free();
}

Case Steering::generate_freely(uint64_t seed, uint64_t number, uint64_t offer) {
  for (uint64_t retry = 0; retry < kRetries; ++retry) {
    if (auto c = generator_.generate(neighbouring_seed(seed, offer * kRetries + retry), number)) return *c;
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
    novelty_ = Novelty(traits_.size());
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

Steering::Offer Steering::offer_of(const Case& c) {
  const std::vector<size_t> traits = traits_of(c);
  Candidate candidate = {.traits = traits};
  std::erase_if(candidate.traits, [&](size_t trait) {
    const Param* param = op_.find_param(traits_[trait].key);
    return param != nullptr && !param->applies(c);
  });
  int64_t most = 0;
  for (const TensorSpec& spec : c.tensors()) most = std::max(most, count_elements(spec.shape));
  const auto is_zero = [&](const Param* dim) {
    return is_free_dim(*dim) && !dim->fallback && c[dim->name] == 0;
  };
  const double share = std::min(1.0, static_cast<double>(most) / kElementsOfFullWeight);
  candidate.weight = std::ranges::any_of(dims_of(op_), is_zero) ? 0 : static_cast<float>(std::sqrt(share));
  return {traits, candidate};
}

/// None for the kinds of case that are slow to draw.
Steering::Offers Steering::draw_offers(uint64_t number) {
  if (generator_.schedule(number).kind != Schedule::Kind::ordinary) return {};
  Offers offers = {offer_of(generate_freely(seed_, number))};
  const bool has_choice =
      number >= kFreeCases && number < kChosenCases && offers[0].candidate.weight > kSlightWeight;
  while (has_choice && offers.size() < kOffers)
    offers.push_back(offer_of(generate_freely(seed_, number, offers.size())));
  return offers;
}

std::optional<Steering::Pair> Steering::next_aim() {
  while (!waiting_.empty()) {
    Pair pair = std::move(waiting_.back());
    waiting_.pop_back();
    if (seen_.pairs[Coverage::index(pair[0], pair[1])] == Coverage::kNotYet) return pair;
  }
  return std::nullopt;
}

uint64_t Steering::choose_offer(const Offers& offers) {
  if (offers.empty()) return 0;
  std::vector<double> novelties;
  for (const Offer& offer : offers) novelties.push_back(offers.size() > 1 ? novelty_.of(offer.candidate) : 0);
  const uint64_t best = std::ranges::max_element(novelties) - novelties.begin();
  novelty_.add(offers[best].candidate);
  seen_.mark(offers[best].traits, Coverage::kReached);
  return best;
}

/// Aimed cases are not generated here, which would make threads wait for each other.
void Steering::extend_plan() {
  const uint64_t number = plan_.size();
  Step step = {.aim = may_be_aimed(number) ? next_aim() : std::nullopt};
  if (!step.aim) step.offer = choose_offer(may_be_aimed(number) ? draw_offers(number) : drawn_.front().get());
  plan_.push_back(std::move(step));
  drawn_.pop_front();
}

Steering::Step Steering::step_of(uint64_t number) {
  if (number < kFreeCases || generator_.schedule(number).kind != Schedule::Kind::ordinary) return {};
  survey();
  std::unique_lock lock(mutex_);
  while (plan_.size() <= number && (plan_.size() < kChosenCases || !waiting_.empty())) {
    const uint64_t undrawn = plan_.size() + drawn_.size();
    const bool is_ready =
        !drawn_.empty() && drawn_.front().wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    if (is_ready || undrawn > number) {
      extend_plan();
      continue;
    }
    std::packaged_task<Offers()> draw(
        [&] { return may_be_aimed(undrawn) ? Offers{} : draw_offers(undrawn); });
    drawn_.emplace_back(draw.get_future());
    lock.unlock();
    draw();
    lock.lock();
  }
  return number < plan_.size() ? plan_[number] : Step{};
}

Steering::Generated Steering::generate(uint64_t number) {
  const Step step = step_of(number);
  if (auto c = step.aim ? generate_with(*step.aim, number) : std::nullopt) return {std::move(*c)};
  return {generate_freely(seed_, number, step.offer), step.aim.value_or(Pair{})};
}

}  // namespace karat
