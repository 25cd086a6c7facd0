#include "fuzz/generate.h"

#include "fuzz/dense_copies.h"
#include "fuzz/large_sizes.h"
#include "fuzz/sizes.h"
#include "reference/check/independence.h"
#include "reference/core/guards.h"
#include "reference/core/inputs.h"

namespace karat {
namespace {

constexpr int64_t kRepeats = 8;
/// A dim or tensor may exist only under some attributes, which each try draws afresh.
constexpr int kTriesPerDim = 64;
constexpr int kTriesPerAxis = 192;
/// A dim or axis that the filters rule out passes its turn to the next, so many times.
constexpr uint64_t kMostPasses = 3;
/// Four tiles of 128 x 128 for each of 128 SMs.
constexpr int64_t kElementsThatFillAGpu = int64_t{1} << 23;

/// Which value classes a case may have.
enum class Contents : uint8_t {
  any,
  /// For a guard that has few turns. No element is left open or is zero by chance, so a misplaced one shows.
  plain,
  /// Half the time plain, which is where lost terms and lost precision show best.
  often_plain,
};

/// A class is repeated as often as it should be drawn.
Names classes_to_draw(const Op& op, const Filter& filter, Draw& draw, Contents contents) {
  Names classes = filter.value_classes(op);
  if (contents == Contents::plain || (contents == Contents::often_plain && draw.one_in(2))) {
    for (const char* plain : {"normal", "positive", "outliers"}) {
      if (contains(classes, plain)) return {plain};
    }
  }
  // Normal values feed the noise test and integers the exact test, so they come up more often.
  const int64_t extra = ceil_div(std::ssize(classes), 10);
  for (const char* favourite : {"normal", "normal", "integers"}) {
    if (contains(classes, favourite)) classes.insert(classes.end(), extra, favourite);
  }
  return classes;
}

Values draw_values(Draw& draw, const Names& classes) {
  Values values = {draw.among(classes), static_cast<uint64_t>(draw.below(100000))};
  // The seed of `codes` is its first pattern. From just short of an infinity, even a small tensor goes on
  // through NaN to a zero and the subnormals.
  if (values.name == "codes" && draw.one_in(2))
    values.seed = draw.among({0x7F80, 0xFF80, 0x7C00, 0xFC00}) - draw.below(16);
  return values;
}

/// Optional inputs, aliases and value classes.
void draw_tensors(Case& c, const Filter& filter, Draw& draw, const Names& classes) {
  c.values = draw_values(draw, classes);
  Names inputs;
  for (const TensorSpec& spec : c.op->tensors(c)) {
    if (spec.optional && (spec.is_output() ? !contains(inputs, spec.may_alias[0])
                                           : draw.one_in(2) || !filter.admits_input(spec.name)))
      continue;
    TensorOptions& options = c.options[spec.name];
    options.present = spec.optional && !spec.is_output();
    if (!spec.is_output()) inputs.push_back(spec.name);
    if (!spec.is_output() && !spec.make && inputs.size() > 1 && draw.one_in(10))
      options.values = draw_values(draw, classes);
    if (spec.may_alias.empty() || !filter.admits_alias() || !draw.one_in(3)) continue;
    const std::string& alias = draw.among(spec.may_alias);
    if (contains(inputs, alias) && filter.admits_input(spec.name + ".alias")) options.alias = alias;
  }
}

/// A default may depend on an optional input, which is drawn after the params.
void follow_new_defaults(Case& c, const Case& before, const Filter& filter) {
  for (const Param& param : c.op->params) {
    if (!param.fallback || param.fallback(c) == param.fallback(before)) continue;
    const ValueList admitted = choices(param, c, filter);
    if (!admitted.empty() && std::ranges::count(admitted, c.value(param.name)) == 0)
      c.params[param.name] = admitted.front();
  }
}

/// Adds to a case that has its params all that it says about tensors. Nothing unless the result is valid.
std::optional<Case> finish(std::optional<Case> c, const Filter& filter, Draw& draw, Contents contents,
                           const FarAxis* far = nullptr) {
  if (!c) return std::nullopt;
  const Names classes = classes_to_draw(*c->op, filter, draw, contents);
  if (classes.empty()) return std::nullopt;
  const Case before = *c;
  draw_tensors(*c, filter, draw, classes);
  follow_new_defaults(*c, before, filter);
  draw_placements(*c, filter, draw);
  if (far != nullptr && !stretch(*c, *far, filter, draw)) return std::nullopt;
  std::erase_if(c->options, [](const auto& entry) { return entry.second == TensorOptions{}; });
  return is_valid(*c, filter) ? c : std::nullopt;
}

/// The first case that `attempt(number of the try)` gives.
template <class Attempt>
std::optional<Case> first_of(int most_tries, const Attempt& attempt) {
  for (int tries = 0; tries < most_tries; ++tries) {
    if (std::optional<Case> c = attempt(tries)) return c;
  }
  return std::nullopt;
}

/// The same with each filter in turn, from number `first` on.
template <class Attempt>
std::optional<Case> first_of(const std::vector<Filter>& filters, uint64_t first, int most_tries,
                             const Attempt& attempt) {
  return first_of(static_cast<int>(filters.size()) * most_tries, [&](int tries) {
    return attempt(filters[(first + tries / most_tries) % filters.size()], tries % most_tries);
  });
}

std::optional<Case> small_case(const Op& op, const Filter& filter, Draw& draw, int most_tries,
                               bool is_tiny = false, Contents contents = Contents::any) {
  return first_of(most_tries, [&](int) {
    return finish(draw_small_params(op, filter, draw, is_tiny), filter, draw, contents);
  });
}

/// Unless a filter has set the guard, or all rule it out.
void turn_on(Case& c, const std::vector<Filter>& filters, const char* guard, int64_t value) {
  Case guarded = c;
  guarded.params[guard] = value;
  const auto admits = [&](const Filter& filter) { return filter.admits(guarded); };
  if (c[guard] == 0 && std::any_of(filters.begin(), filters.end(), admits)) c = std::move(guarded);
}

}  // namespace

Generator::Generator(const Op& op, std::vector<Filter> filters, Hardware hardware)
    : op_(op), filters_(std::move(filters)), hardware_(hardware) {}

std::optional<Case> Generator::with_far_offsets(Draw& draw, uint64_t turn) {
  std::call_once(has_far_axes_, [this] { far_axes_ = find_far_axes(op_, filters_); });
  for (uint64_t passes = 0; passes <= kMostPasses && !far_axes_.empty(); ++passes) {
    const size_t target = (turn + passes) % far_axes_.size();
    const auto attempt = [&](const Filter& filter, int /*tries*/) {
      return finish(draw_small_params(op_, filter, draw, true), filter, draw, Contents::plain,
                    &far_axes_[target]);
    };
    if (auto c = first_of(filters_, turn / far_axes_.size() + target, kTriesPerAxis, attempt)) return c;
  }
  return small_case(op_, filters_[turn % filters_.size()], draw, kTriesPerDim, true);
}

std::optional<Case> Generator::with_large_dim(Draw& draw, const Schedule& schedule) const {
  const std::vector<const Param*> dims = dims_of(op_);
  for (uint64_t passes = 0; passes <= kMostPasses && !dims.empty(); ++passes) {
    const auto target = static_cast<int64_t>((schedule.turn + passes) % dims.size());
    const uint64_t round = schedule.turn / dims.size();
    const auto lead = [&](int tries) {
      const bool needs_company = tries >= kTriesPerDim / 2 && target > 0;
      return Lead{*dims[target], round, needs_company ? dims[target - 1 - tries % target] : nullptr};
    };
    const auto model_sized = [&](const Filter& filter, int tries) {
      return finish(draw_model_sized(op_, filter, draw, lead(tries)), filter, draw,
                    round == 0 ? Contents::plain : Contents::often_plain);
    };
    const auto many_items = [&](bool insists) {
      return first_of(filters_, round + target, kTriesPerDim, [&](const Filter& filter, int tries) {
        auto c =
            finish(draw_many_items(op_, filter, draw, lead(tries), insists), filter, draw, Contents::plain);
        return c && (!insists || (*c)[dims[target]->name] > 65536) ? c : std::nullopt;
      });
    };
    if (schedule.kind == Schedule::Kind::model_sized) {
      if (auto c = first_of(filters_, round + target, kTriesPerDim, model_sized)) return c;
    } else {
      if (auto c = many_items(true)) return c;
      if (auto c = many_items(false)) return c;
    }
  }
  return std::nullopt;
}

/// A narrow filter, or an op that does much for each element, may leave only smaller outputs affordable.
std::optional<Case> Generator::filling_a_gpu(Draw& draw, uint64_t turn) const {
  return first_of(filters_, turn, 32, [&](const Filter& filter, int tries) {
    return finish(draw_large_output(op_, filter, draw, kElementsThatFillAGpu >> tries / 8), filter, draw,
                  Contents::often_plain);
  });
}

std::optional<Case> Generator::with_copies(Draw& draw, uint64_t turn) const {
  const std::vector<const Param*> dims = dims_of(op_);
  const Filter dense = Filter::parse("strides=dense empty=false");
  // An op whose rows depend on each other, as in a convolution, can only get wider.
  for (size_t passes = 0; passes < 2 * dims.size(); ++passes) {
    const Param& dim = *dims[(turn + passes) % dims.size()];
    int trials_left = 16;  // each runs the reference
    const auto attempt = [&](const Filter& filter, int tries) -> std::optional<Case> {
      // A search in vain takes seconds, so only the filter whose turn it is gets a long one.
      const bool is_worth_it = &filter == &filters_[turn % filters_.size()] || tries < kTriesPerDim;
      if (trials_left == 0 || !is_worth_it ||
          std::ranges::count(filter.terms(), kCopiesGuard, &Term::key) > 0)
        return std::nullopt;
      std::optional<Case> c = small_case(op_, filter & dense, draw, 1, false, Contents::plain);
      if (c) c = copied_past_2_31(std::move(*c), dim, filter, passes >= dims.size());
      if (!c || !find_dependence(*c, make_inputs(*c), *Copies::of(*c))) return c;
      --trials_left;
      return std::nullopt;
    };
    if (auto c = first_of(filters_, turn, 1024, attempt)) return c;
  }
  return std::nullopt;
}

std::optional<Case> Generator::generate(uint64_t seed, uint64_t index) {
  using enum Schedule::Kind;
  const Schedule due = schedule(index);
  Draw draw(seed, op_.name, index);
  std::optional<Case> c;
  if (due.kind == far_offsets) c = with_far_offsets(draw, due.turn);
  if (due.kind == many_items || due.kind == model_sized) c = with_large_dim(draw, due);
  if (due.kind == fills_gpu) c = filling_a_gpu(draw, due.turn);
  if (due.kind == dense_past_2_31) c = with_copies(draw, due.turn);
  if (!c) {
    const Filter& filter = filters_[Random(index).below(0, std::ssize(filters_))];
    if (due.is_free()) return small_case(op_, filter, draw, 1000);
    // A guard would be wasted on an empty case.
    c = small_case(op_, filter & Filter::parse("empty=false"), draw, kTriesPerDim, false, Contents::plain);
    if (!c) c = small_case(op_, filter, draw, 1000);
  }
  if (c && due.replays) turn_on(*c, filters_, kReplayGuard, 1);
  if (c && due.repeats) turn_on(*c, filters_, kRepeatsGuard, kRepeats);
  return c;
}

std::optional<Case> with_other_values(const Case& c, const Filter& filter, Draw& draw, bool is_plain) {
  constexpr int kTries = 128;  // a filter on contents rejects most seeds
  Case other = c;
  for (auto& [name, options] : other.options) options.values.reset();
  std::erase_if(other.options, [](const auto& entry) { return entry.second == TensorOptions{}; });
  return first_of(kTries, [&](int tries) -> std::optional<Case> {
    const Names classes = classes_to_draw(*c.op, filter, draw,
                                          is_plain && tries < kTries / 2 ? Contents::plain : Contents::any);
    if (classes.empty()) return std::nullopt;
    other.values = draw_values(draw, classes);
    return is_valid(other, filter) ? std::optional(other) : std::nullopt;
  });
}

std::optional<Case> generate_ordinary_case(const Op& op, const Filter& filter, uint64_t seed, uint64_t index,
                                           int most_tries) {
  Draw draw(seed, op.name, index);
  return small_case(op, filter, draw, most_tries);
}

}  // namespace karat
