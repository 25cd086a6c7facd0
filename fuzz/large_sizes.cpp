#include "fuzz/large_sizes.h"

#include "fuzz/sizes.h"

namespace karat {
namespace {

// Budgets are in the units of cost(): elements, of which a reference takes some 40 million a second.
constexpr double kManyItemsBudget = 1 << 20;
constexpr double kModelBudget = 1 << 22;
constexpr double kLargeOutputBudget = 1 << 26;
/// What a case may cost in a dim's first round, if the filter leaves no cheaper way to reach its size.
constexpr double kFirstRoundBudget = 1 << 26;

/// An estimated bound takes several runs of the reference.
double cost(const Case& c) {
  return (count_all_elements(c) + work_of(c) / 128) * (c.op->has_estimated_bound ? 4 : 1);
}

int64_t largest_output(const Case& c) {
  int64_t largest = 0;
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output()) largest = std::max(largest, count_elements(spec.shape));
  }
  return largest;
}

/// The sizes of an op's dims in its model cases.
class ModelSizes {
 public:
  explicit ModelSizes(const Op& op) {
    for (const NamedCase& named : op.model_cases) cases_.push_back(parse_case(op, named.line));
  }

  /// Those above 1. Without any, a count is taken to be 32 and another dim 4096.
  [[nodiscard]] std::vector<int64_t> of(const Param& dim) const {
    std::vector<int64_t> sizes;
    for (const Case& c : cases_) {
      if (c[dim.name] > 1) sizes.push_back(c[dim.name]);
    }
    if (sizes.empty()) sizes.push_back(is_count(dim) ? 32 : 4096);
    return sizes;
  }

 private:
  std::vector<Case> cases_;
};

/// Which dims may be halved to make a case cheaper: those with a size in (`above`, `up_to`].
struct Cut {
  int64_t above = 1;
  int64_t up_to = kLargestDim;
  /// Whether a dim that is at its default, as `tkv` is at `b * skv`, may leave it.
  bool detaches = false;
};

/// A case whose dims are being brought to size.
class LargeParams {
 public:
  using Condition = std::function<bool(const Case&)>;

  LargeParams(const Op& op, const Filter& filter, Draw& draw, const Lead* lead)
      : case_{.op = &op}, filter_(filter), draw_(draw), lead_(lead), is_plain_(draw.one_in(2)) {}

  [[nodiscard]] const Case& c() const { return case_; }

  /// The lead gets `lead_size`, and the other free dims what `size_of` says. A dim with a list of sizes
  /// prefers those of `models`, if given.
  bool draw_all(int64_t lead_size, const std::function<std::optional<Value>(const Param&)>& size_of,
                const ModelSizes* models) {
    for (const Param& param : case_.op->params) {
      std::optional<Value> value;
      if (is_lead(param) || (lead_ != nullptr && &param == lead_->companion)) {
        if (param.applies(case_)) value = nearest(param, case_, lead_size);
      } else if (!is_free_dim(param)) {
        value = draw_choice(param, models);
      } else if (follows_another(param) && draw_.one_in(2)) {
        value = nearest(param, case_, std::get<int64_t>(param.fallback(case_)));
      } else {
        value = size_of(param);
      }
      if (!value) return false;
      case_.params[param.name] = *value;
    }
    return is_valid(case_, {});
  }

  /// Halves dims, the largest first, until the case costs no more than `budget` or no halving helps. The case
  /// keeps the condition, and the lead at least `lead_floor`.
  void cut(const Cut& cut, double budget, int64_t lead_floor, const Condition& keeps = nullptr) {
    for (bool has_helped = true; has_helped && cost(case_) > budget;) {
      std::vector<const Param*> dims = dims_of(*case_.op);
      std::stable_sort(dims.begin(), dims.end(),
                       [&](const Param* a, const Param* b) { return case_[a->name] > case_[b->name]; });
      has_helped = std::any_of(dims.begin(), dims.end(), [&](const Param* dim) {
        const int64_t size = case_[dim->name];
        if (size <= cut.above || size > cut.up_to || (!cut.detaches && is_attached(*dim))) return false;
        std::optional<Case> smaller = halved(*dim, lead_floor);
        if (!smaller || cost(*smaller) > 0.95 * cost(case_) || (keeps && !keeps(*smaller))) return false;
        case_ = std::move(*smaller);
        return true;
      });
    }
  }

  void align_rows() { align_dense_rows(case_, filter_, 256); }

  /// Doubles free dims, the cheaper of two at random each time, until the largest output has `elements`.
  bool grow_output(int64_t elements) {
    std::vector<const Param*> dims = dims_of(*case_.op);
    std::erase_if(dims, [](const Param* dim) { return !is_free_dim(*dim) || follows_another(*dim); });
    const auto can_grow = [&](const Param* dim) { return grown(*dim, elements).has_value(); };
    for (int step = 0; step < 256 && !dims.empty() && largest_output(case_) < elements; ++step) {
      std::optional<Case> first = grown(*draw_.among(dims), elements);
      std::optional<Case> second = grown(*draw_.among(dims), elements);
      if (second && (!first || cost(*second) < 0.9 * cost(*first))) first = std::move(second);
      if (!first && std::ranges::none_of(dims, can_grow)) return false;
      if (first) case_ = std::move(*first);
    }
    return largest_output(case_) >= elements;
  }

 private:
  [[nodiscard]] bool is_lead(const Param& dim) const { return lead_ != nullptr && &dim == &lead_->dim; }
  [[nodiscard]] bool is_attached(const Param& dim) const {
    return !is_lead(dim) && dim.fallback && case_.value(dim.name) == dim.fallback(case_);
  }
  [[nodiscard]] std::optional<int64_t> nearest(const Param& dim, const Case& c, int64_t wanted) const {
    return SizeRule(dim, c, filter_).nearest(wanted);
  }

  /// No dim is 0, and there is no cap on the SMs, which would only make the case slow.
  std::optional<Value> draw_choice(const Param& param, const ModelSizes* models) {
    ValueList values = choices(param, case_, filter_);
    const auto prefer = [&](const auto& is_preferred) {
      if (std::any_of(values.begin(), values.end(), is_preferred))
        std::erase_if(values, [&](const Value& value) { return !is_preferred(value); });
    };
    const bool is_option = param.kind != Param::Kind::dim && param.kind != Param::Kind::dtype;
    if ((is_option && is_plain_) || param.name == "launch.sm_cap")
      prefer([usual = param.fallback(case_)](const Value& value) { return value == usual; });
    if (param.kind == Param::Kind::dim) prefer([](const Value& size) { return size != Value(0); });
    if (param.kind == Param::Kind::dim && models != nullptr && !draw_.one_in(8)) {
      prefer([sizes = models->of(param)](const Value& size) {
        return std::count(sizes.begin(), sizes.end(), std::get<int64_t>(size)) > 0;
      });
    }
    if (values.empty()) return std::nullopt;
    return is_drawn(param) ? draw_.among(values) : values.front();
  }

  /// The case with another size, if it is valid. Later dims that were at their defaults stay so.
  [[nodiscard]] std::optional<Case> resized(const Param& dim, std::optional<int64_t> size) const {
    if (!size) return std::nullopt;
    Case c = case_;
    change_param(c, dim, *size, filter_);
    for (const Param* later : dims_of(*c.op)) {
      if (later <= &dim || !is_attached(*later)) continue;
      if (const auto usual = nearest(*later, c, std::get<int64_t>(later->fallback(c))))
        change_param(c, *later, *usual, filter_);
    }
    return is_valid(c, {}) ? std::optional(std::move(c)) : std::nullopt;
  }

  /// The lead may follow another dim down, so its floor holds for every dim that it equals.
  [[nodiscard]] std::optional<Case> halved(const Param& dim, int64_t lead_floor) const {
    const int64_t size = case_[dim.name];
    const int64_t lead_size = lead_ != nullptr ? case_[lead_->dim.name] : 0;
    const int64_t floor = std::min(lead_floor, lead_size);
    int64_t half = size / 2;
    if (!is_free_dim(dim) && !is_lead(dim)) {
      int64_t listed = 0;
      for (const Value& value : choices(dim, case_, filter_)) {
        if (std::get<int64_t>(value) <= half) listed = std::max(listed, std::get<int64_t>(value));
      }
      half = listed > half / 2 ? listed : half;
    }
    for (const int64_t wanted : {half, std::max(half, floor)}) {
      std::optional<Case> c = resized(dim, nearest(dim, case_, wanted));
      if (c && (*c)[dim.name] < size && (lead_ == nullptr || (*c)[lead_->dim.name] >= floor)) return c;
    }
    return std::nullopt;
  }

  /// The case with a dim up to twice as large, if that enlarges its largest output in proportion.
  [[nodiscard]] std::optional<Case> grown(const Param& dim, int64_t elements) const {
    const int64_t size = case_[dim.name];
    const int64_t output = std::max<int64_t>(largest_output(case_), 1);
    const int64_t enough = round_up(ceil_div(size * elements, output), size < 256 ? 1 : 16);
    std::optional<Case> c = resized(dim, nearest(dim, case_, std::min(2 * size, enough)));
    return c && largest_output(*c) >= std::min(3 * output / 2 + 1, elements) ? c : std::nullopt;
  }

  Case case_;
  const Filter& filter_;
  Draw& draw_;
  const Lead* lead_;
  /// Attributes other than dtypes keep their defaults, since a mask or a window may hide most of a large
  /// case.
  bool is_plain_;
};

/// From round to round: beyond the usual size; four times that; a model's own size; anything near.
int64_t draw_lead_size(const Lead& lead, const std::vector<int64_t>& in_models, Draw& draw) {
  const auto largest = static_cast<uint64_t>(*std::max_element(in_models.begin(), in_models.end()));
  const int64_t usual = is_free_dim(lead.dim) && !is_count(lead.dim)
                            ? 4096
                            : std::clamp<int64_t>(static_cast<int64_t>(std::bit_ceil(largest)), 128, 4096);
  switch (lead.round % 4) {
    case 0:
      return usual + draw.size(usual / 2);
    case 1:
      return 4 * usual + (draw.one_in(2) ? 0 : draw.size(usual / 4));
    case 2:
      return draw.among(in_models);
    default:
      return usual / 2 + draw.size(3 * usual);
  }
}

}  // namespace

std::optional<Case> draw_many_items(const Op& op, const Filter& filter, Draw& draw, const Lead& lead,
                                    bool insists) {
  const int64_t limit = int64_t{65536} << lead.round % 3;
  LargeParams params(op, filter, draw, &lead);
  // Not 1, where many wrong indices and pitches are right by chance.
  const auto tiny = [&](const Param& dim) -> std::optional<Value> {
    return SizeRule(dim, params.c(), filter).nearest(is_count(dim) ? 1 : 2 + draw.below(3));
  };
  if (!params.draw_all(limit + 2 + draw.below(64), tiny, nullptr)) return std::nullopt;
  if (insists && params.c()[lead.dim.name] <= limit) return std::nullopt;
  params.cut({.detaches = true}, kManyItemsBudget, kLargestDim);
  if (!insists) params.cut({.detaches = true}, kModelBudget, 1);
  params.align_rows();
  const bool is_affordable = cost(params.c()) <= (lead.round == 0 ? kFirstRoundBudget : kModelBudget);
  return is_affordable ? std::optional(params.c()) : std::nullopt;
}

std::optional<Case> draw_model_sized(const Op& op, const Filter& filter, Draw& draw, const Lead& lead) {
  const ModelSizes models(op);
  LargeParams params(op, filter, draw, &lead);
  // Mostly a model's size, and now and then one that ends in part of a tile.
  const auto real = [&](const Param& dim) -> std::optional<Value> {
    if (is_count(dim) && draw.one_in(2)) return draw_size(dim, params.c(), filter, draw, 3);
    const int64_t size = draw.among(models.of(dim));
    return SizeRule(dim, params.c(), filter).nearest(draw.one_in(3) ? size / 2 + draw.size(size) : size);
  };
  if (!params.draw_all(draw_lead_size(lead, models.of(lead.dim), draw), real, &models)) return std::nullopt;

  // Sizes up to 48 count things, such as heads. Larger ones are lengths and widths.
  constexpr int64_t kDeep = 2304;
  const double budget = lead.round % 4 == 1 ? 2 * kModelBudget : kModelBudget;
  if (draw.one_in(2)) params.cut({.above = 2, .up_to = 48}, budget, kLargestDim);
  params.cut({.above = 160}, budget, 16384);
  for (const int64_t count : {8, 48}) params.cut({.up_to = count}, budget, 16384);
  params.cut({.above = 128}, budget, lead.round % 4 == 1 ? 16384 : 4096);
  // Depth and width are now all that is left, and are worth more than the budget.
  params.cut({.above = 64}, 2 * budget, kDeep);
  params.cut({.up_to = 63}, 2 * budget, kDeep);
  params.cut({.detaches = true}, lead.round == 0 ? kFirstRoundBudget : 2 * budget, kDeep);
  params.cut({.detaches = true}, lead.round == 0 ? kFirstRoundBudget : 2 * budget, 1);
  const double before = cost(params.c());
  params.align_rows();
  return cost(params.c()) <= std::max(4 * budget, 2 * before) ? std::optional(params.c()) : std::nullopt;
}

std::optional<Case> draw_large_output(const Op& op, const Filter& filter, Draw& draw, int64_t elements) {
  const ModelSizes models(op);
  LargeParams params(op, filter, draw, nullptr);
  const auto a_few_tiles = [&](const Param& dim) {
    const int64_t in_model = draw.among(models.of(dim));
    const int64_t size = is_count(dim) ? 1 : std::min(in_model, 128 + draw.size(384));
    return std::optional<Value>(SizeRule(dim, params.c(), filter).nearest(size));
  };
  if (!params.draw_all(0, a_few_tiles, &models) || !params.grow_output(elements)) return std::nullopt;
  const auto stays_large = [&](const Case& c) { return largest_output(c) >= elements; };
  for (const int64_t floor : {128, 1})
    params.cut({.above = floor, .detaches = true}, kLargeOutputBudget / 2, 0, stays_large);
  params.align_rows();
  return cost(params.c()) <= kLargeOutputBudget ? std::optional(params.c()) : std::nullopt;
}

}  // namespace karat
