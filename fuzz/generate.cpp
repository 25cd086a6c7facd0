#include "fuzz/generate.h"

#include <numeric>

#include "fuzz/choices.h"
#include "fuzz/placements.h"
#include "fuzz/schedule.h"
#include "reference/core/guards.h"
#include "reference/core/probe.h"

namespace karat {
namespace {

/// Cases stay near these sizes, so that many run each second; one in 32 may be 16 times as large.
constexpr double kElementBudget = 1 << 18;
constexpr double kFlopBudget = 1 << 25;
/// A case that stays over its budget by chance is cut to this many times as much.
constexpr double kMostBudgets = 64;
constexpr int64_t kRepeats = 8;

/// One try at a case. It can fail where the filter and the op's rules together leave no value for a later
/// param.
class Builder {
 public:
  Builder(const Op& op, const Filter& filter, Draw& draw, const Schedule& schedule)
      : case_{.op = &op}, filter_(filter), draw_(draw), schedule_(schedule) {
    for (const Param& param : op.params) {
      if (is_free_dim(param)) dims_.push_back(&param);
    }
    if (dims_.empty()) return;
    if (schedule.many_items) {
      long_dim_ = dims_[*schedule.many_items % dims_.size()];
    } else if (!schedule.far_offsets) {
      if (draw.one_in(4)) long_dim_ = draw.among(dims_);
      if (filter.admits_empty() && draw.one_in(32)) empty_dim_ = draw.among(dims_);
    }
  }

  std::optional<Case> build() {
    for (const Param& param : case_.op->params) {
      const std::optional<Value> value = is_free_dim(param) ? draw_dim(param) : draw_choice(param);
      if (!value) return std::nullopt;
      case_.params[param.name] = *value;
    }
    fit_budget();
    align_dense_rows();
    if (!draw_tensors()) return std::nullopt;
    draw_placements(case_, filter_, draw_);
    if (schedule_.far_offsets) stretch_one_tensor(case_, filter_, draw_, *schedule_.far_offsets);
    std::erase_if(case_.options, [](const auto& entry) { return entry.second == TensorOptions{}; });
    if (schedule_.replays) turn_on(kReplayGuard, 1);
    if (schedule_.repeats) turn_on(kRepeatsGuard, kRepeats);
    return is_valid(case_, filter_) ? std::optional(case_) : std::nullopt;
  }

 private:
  /// Whether an attribute can hold the dim to its default, as packed attention does `skv` to `sq`. Such a
  /// default is no small number, and is a usual size even where the dim is free.
  static bool follows_another(const Param& dim) { return !dim.condition_key.empty(); }

  std::optional<Value> draw_dim(const Param& dim) {
    if (!schedule_.many_items) return draw_size(dim, draw_cap(dim));
    if (&dim != long_dim_) return draw_size(dim, dim.fallback && !follows_another(dim) ? 1 : 3);
    return SizeRule(dim, case_, filter_).nearest(65537 + draw_.below(64));
  }

  /// One dim at a time may be long. A dim that has a default, such as a batch, is mostly small.
  int64_t draw_cap(const Param& dim) {
    if (&dim == long_dim_) return draw_.among({1100, 4200, 4200, 20000, 70000, 70000});
    if (dim.fallback && !follows_another(dim)) return draw_.among({1, 1, 3, 5, 20});
    if (schedule_.far_offsets) return draw_.among({8, 40});
    return long_dim_ != nullptr ? draw_.among({3, 8, 40, 140}) : draw_.among({8, 40, 300, 300, 600});
  }

  std::optional<Value> draw_size(const Param& dim, int64_t cap) {
    const SizeRule rule(dim, case_, filter_);
    if (const auto& listed = rule.listed())
      return listed->empty() ? std::nullopt : std::optional<Value>(draw_.among(*listed));
    if (rule.lowest() > rule.highest()) return std::nullopt;
    if (&dim == empty_dim_) return rule.nearest(0);
    if (follows_another(dim) && &dim != long_dim_ && draw_.one_in(2))
      return rule.nearest(std::get<int64_t>(dim.fallback(case_)));
    int64_t size = draw_.size(std::max(cap, 3 * rule.step()));
    if (size < rule.lowest()) size += rule.lowest() - 1;
    if (size > rule.highest())
      size = rule.highest() - (draw_.one_in(3) ? 0 : size % (rule.highest() - rule.lowest() + 1));
    return rule.nearest(std::max<int64_t>(size, 1));
  }

  std::optional<Value> draw_choice(const Param& param) {
    const ValueList values = choices(param, case_, filter_);
    if (values.empty()) return std::nullopt;
    // Only the outermost axis that is longer than 1 can be far, so small dims let inner axes have a turn.
    const bool wants_least = param.kind == Param::Kind::dim &&
                             (schedule_.many_items || (schedule_.far_offsets && draw_.one_in(2)));
    const Value& least = *std::min_element(values.begin(), values.end());
    const Value& drawn = wants_least ? least : draw_.among(values);
    // A cap on the SMs gives a small case many tiles per block. It would only make a long one slow.
    const bool is_long =
        param.name == "launch.sm_cap" && long_dim_ != nullptr && case_[long_dim_->name] > 4200;
    return is_long ? least : drawn;
  }

  /// Unless the filter has set the guard, or rules it out.
  void turn_on(const char* guard, int64_t value) {
    Case guarded = case_;
    guarded.params[guard] = value;
    if (case_[guard] == 0 && is_valid(guarded, filter_)) case_ = std::move(guarded);
  }

  void resize(const Param& dim, const Value& size) {
    case_.params[dim.name] = size;
    repair_after(dim, case_, filter_);
  }

  [[nodiscard]] double share_of_budget() const {
    double elements = 0;
    for (const TensorSpec& spec : case_.op->tensors(case_)) {
      elements += std::accumulate(
          spec.shape.begin(), spec.shape.end(), 1.0,
          [](double product, int64_t extent) { return product * static_cast<double>(extent); });
    }
    return std::max(elements / kElementBudget, case_.flops() / kFlopBudget);
  }

  /// Redraws dims smaller, the long one last. A filter that demands a large case gets one.
  void fit_budget() {
    const double allowed = schedule_.many_items || draw_.one_in(32) ? 16 : 1;
    for (int round = 0; round < 480 && !dims_.empty(); ++round) {
      if (share_of_budget() <= (round < 48 ? allowed : kMostBudgets)) return;
      const Param& dim = *draw_.among(dims_);
      if ((&dim == long_dim_ && round < 24) || case_[dim.name] <= 1) continue;
      const std::optional<Value> size = draw_size(dim, case_[dim.name] / 2);
      if (size && std::get<int64_t>(*size) < case_[dim.name]) resize(dim, *size);
    }
  }

  /// A dense tensor's pitch is aligned only if its last axis is, so that dim has to be a multiple.
  void align_dense_rows() {
    std::map<std::string, int64_t> multiples;
    for (const TensorSpec& spec : case_.op->tensors(case_)) {
      const PlacementRule rule = filter_.placement(spec.name);
      if (rule.strides != Strides::dense || rule.pitch_align == 1 || spec.shape.size() < 2 || spec.dense_only)
        continue;
      const AxisSource source = find_axis_sources(case_).at(spec.name).back();
      const int64_t elements = aligned_elements(spec, rule.pitch_align);
      multiples[source.key] = std::max(multiples[source.key], elements / std::gcd(elements, source.factor));
    }
    for (const Param* dim : dims_) {
      if (!multiples.contains(dim->name)) continue;
      if (const auto size = SizeRule(*dim, case_, filter_, multiples[dim->name]).nearest(case_[dim->name]))
        resize(*dim, *size);
    }
  }

  /// Optional inputs, aliases and value classes.
  bool draw_tensors() {
    Names classes = filter_.value_classes(*case_.op);
    if (classes.empty()) return false;
    // Normal values feed the noise test and integers the exact test, so they come up more often.
    for (const char* favourite : {"normal", "normal", "integers"}) {
      if (contains(classes, favourite)) classes.emplace_back(favourite);
    }
    const auto draw_values = [&] {
      return Values{draw_.among(classes), static_cast<uint64_t>(draw_.below(100000))};
    };
    case_.values = draw_values();
    Names inputs;
    for (const TensorSpec& spec : case_.op->tensors(case_)) {
      if (spec.optional && (draw_.one_in(2) || !filter_.admits_input(spec.name))) continue;
      TensorOptions& options = case_.options[spec.name];
      options.present = spec.optional;
      if (!spec.is_output()) inputs.push_back(spec.name);
      if (!spec.is_output() && !spec.make && inputs.size() > 1 && draw_.one_in(10))
        options.values = draw_values();
      if (spec.may_alias.empty() || !filter_.admits_alias() || !draw_.one_in(3)) continue;
      const std::string& alias = draw_.among(spec.may_alias);
      if (contains(inputs, alias)) options.alias = alias;
    }
    return true;
  }

  Case case_;
  const Filter& filter_;
  Draw& draw_;
  Schedule schedule_;
  std::vector<const Param*> dims_;
  const Param* long_dim_ = nullptr;
  const Param* empty_dim_ = nullptr;
};

}  // namespace

std::optional<Case> generate_case(const Op& op, const Filter& filter, uint64_t seed, uint64_t index,
                                  int most_tries) {
  Draw draw(seed, op.name, index);
  for (int tries = 0; tries < most_tries; ++tries) {
    // The op's rules or the filter may rule out what is scheduled.
    const Schedule schedule = tries < 24 ? schedule_of(index) : Schedule{};
    if (auto c = Builder(op, filter, draw, schedule).build()) return c;
  }
  return std::nullopt;
}

}  // namespace karat
