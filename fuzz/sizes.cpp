#include "fuzz/sizes.h"

#include <numeric>

#include "fuzz/placements.h"

namespace karat {
namespace {

/// Cases stay near these sizes; one in 32 may be 16 times as large.
constexpr double kElementBudget = 1 << 18;
constexpr double kFlopBudget = 1 << 25;
/// A case that stays over its budget by chance is cut to this many times as much.
constexpr double kMostBudgets = 64;
constexpr int64_t kLongSize = 1100;
/// Optional tensors are drawn after the sizes, and are often absent. In full they would keep rows short.
constexpr double kOptionalShare = 0.125;

double count_elements_with(const Case& c, double optional_share) {
  double elements = 0;
  for (const TensorSpec& spec : c.op->tensors(c)) {
    elements +=
        std::accumulate(spec.shape.begin(), spec.shape.end(), spec.optional ? optional_share : 1.0,
                        [](double product, int64_t extent) { return product * static_cast<double>(extent); });
  }
  return elements;
}

class SmallParams {
 public:
  SmallParams(const Op& op, const Filter& filter, Draw& draw, bool is_tiny)
      : case_{.op = &op}, filter_(filter), draw_(draw), is_tiny_(is_tiny) {
    for (const Param& param : op.params) {
      if (is_free_dim(param)) dims_.push_back(&param);
    }
    if (dims_.empty() || is_tiny) return;
    if (draw.one_in(4)) long_dim_ = draw.among(dims_);
    if (filter.admits_empty() && draw.one_in(32)) empty_dim_ = draw.among(dims_);
  }

  std::optional<Case> draw_all() {
    for (const Param& param : case_.op->params) {
      const std::optional<Value> value =
          is_free_dim(param) ? draw_dim(param, draw_cap(param)) : draw_choice(param);
      if (!value) return std::nullopt;
      case_.params[param.name] = *value;
    }
    fit_budget();
    align_dense_rows(case_, filter_, 1);
    return std::move(case_);
  }

 private:
  /// One dim at a time may be long. A kernel for long rows has its regimes far above its lowest size too.
  int64_t draw_cap(const Param& dim) {
    if (!is_tiny_ && SizeRule(dim, case_, filter_).lowest() >= kLongSize) long_dim_ = &dim;
    if (&dim == long_dim_) return draw_.among({kLongSize, 4200, 4200, 20000, 70000, 70000});
    if (is_count(dim)) return draw_.among({1, 1, 3, 5, 20});
    if (is_tiny_) return draw_.among({8, 40});
    return long_dim_ != nullptr ? draw_.among({3, 8, 40, 140}) : draw_.among({8, 40, 300, 300, 600});
  }

  std::optional<Value> draw_dim(const Param& dim, int64_t cap) {
    if (&dim == empty_dim_) return SizeRule(dim, case_, filter_).nearest(0);
    if (follows_another(dim) && &dim != long_dim_ && draw_.one_in(2))
      return SizeRule(dim, case_, filter_).nearest(std::get<int64_t>(dim.fallback(case_)));
    return draw_size(dim, case_, filter_, draw_, cap);
  }

  std::optional<Value> draw_choice(const Param& param) {
    const ValueList values = choices(param, case_, filter_);
    if (values.empty()) return std::nullopt;
    if (!is_drawn(param)) return values.front();
    const bool wants_least = param.kind == Param::Kind::dim && is_tiny_ && draw_.one_in(2);
    const Value& least = *std::min_element(values.begin(), values.end());
    const Value& drawn = wants_least ? least : draw_.among(values);
    // A cap on the SMs gives a small case many tiles per block. It would only make a long one slow.
    const bool is_long =
        param.name == "launch.sm_cap" && long_dim_ != nullptr && case_[long_dim_->name] > 4200;
    return is_long ? least : drawn;
  }

  [[nodiscard]] double share_of_budget() const {
    return std::max(count_elements_with(case_, kOptionalShare) / kElementBudget, case_.flops() / kFlopBudget);
  }

  /// Redraws dims smaller, the long one last. A filter that demands a large case gets one.
  void fit_budget() {
    const double allowed = draw_.one_in(32) ? 16 : 1;
    for (int round = 0; round < 480 && !dims_.empty(); ++round) {
      if (share_of_budget() <= (round < 48 ? allowed : kMostBudgets)) return;
      const Param& dim = *draw_.among(dims_);
      if ((&dim == long_dim_ && round < 24) || case_[dim.name] <= 1) continue;
      const std::optional<Value> size = draw_dim(dim, case_[dim.name] / 2);
      if (size && std::get<int64_t>(*size) < case_[dim.name]) change_param(case_, dim, *size, filter_);
    }
  }

  Case case_;
  const Filter& filter_;
  Draw& draw_;
  bool is_tiny_;
  std::vector<const Param*> dims_;
  const Param* long_dim_ = nullptr;
  const Param* empty_dim_ = nullptr;
};

/// The case with the least rounding of one dim that makes the last axis of tensor number `t` a multiple.
std::optional<Case> with_aligned_rows(const Case& c, const Filter& filter, size_t t, int64_t elements,
                                      int64_t largest_block) {
  for (int64_t multiple = 2; multiple <= elements * largest_block; multiple *= 2) {
    for (const Param* dim : dims_of(*c.op)) {
      const std::optional<int64_t> size = SizeRule(*dim, c, filter, multiple).nearest(c[dim->name]);
      if (!size || *size == c[dim->name]) continue;
      Case rounded = c;
      change_param(rounded, *dim, *size, filter);
      const TensorSpecs specs = c.op->tensors(rounded);
      if (t < specs.size() && !specs[t].shape.empty() && specs[t].shape.back() % elements == 0)
        return rounded;
    }
  }
  return std::nullopt;
}

}  // namespace

void align_dense_rows(Case& c, const Filter& filter, int64_t largest_block) {
  TensorSpecs specs = c.op->tensors(c);
  for (size_t t = 0; t < specs.size(); ++t) {
    const TensorSpec& spec = specs[t];
    if (spec.optional) continue;  // or its absence too would rule out sizes
    const PlacementRule rule = filter.placement(spec.name);
    const int64_t elements = aligned_elements(spec, rule.pitch_align);
    if (rule.strides != Strides::dense || rule.pitch_align == 1 || spec.shape.size() < 2 || spec.dense_only ||
        spec.shape.back() % elements == 0)
      continue;
    std::optional<Case> aligned = with_aligned_rows(c, filter, t, elements, largest_block);
    if (!aligned) return;
    c = std::move(*aligned);
    specs = c.op->tensors(c);
  }
}

double count_all_elements(const Case& c) { return count_elements_with(c, 1); }

std::optional<Value> draw_size(const Param& dim, const Case& c, const Filter& filter, Draw& draw,
                               int64_t cap) {
  const SizeRule rule(dim, c, filter);
  if (const auto& listed = rule.listed())
    return listed->empty() ? std::nullopt : std::optional<Value>(draw.among(*listed));
  if (rule.lowest() > rule.highest()) return std::nullopt;
  int64_t size = draw.size(std::max(cap, 3 * rule.step()));
  if (size < rule.lowest()) size += rule.lowest() - 1;
  if (size > rule.highest())
    size = rule.highest() - (draw.one_in(3) ? 0 : size % (rule.highest() - rule.lowest() + 1));
  return rule.nearest(std::max<int64_t>(size, 1));
}

std::optional<Case> draw_small_params(const Op& op, const Filter& filter, Draw& draw, bool is_tiny) {
  return SmallParams(op, filter, draw, is_tiny).draw_all();
}

}  // namespace karat
