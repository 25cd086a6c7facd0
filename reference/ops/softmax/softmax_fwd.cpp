// softmax_fwd, per line:   z = scale * x     m = max of the visible z
//                          y = exp(z - m) / sum of the visible exp(z - m), and exactly 0 where hidden
//
// A kernel forms z and z - m in f32, and their absolute errors become relative errors of y.
#include "reference/ops/softmax/softmax.h"

namespace karat {
namespace {

constexpr double kMaskFill = -10000;

/// Computes lines of `y` one at a time.
class LineReference {
 public:
  LineReference(const Case& c, const Tensors& inputs, const Model& model, Expectation& y)
      : lines_(c, inputs),
        x_(inputs.at("x")),
        y_(y),
        model_(model),
        scale_(c.real("scale")),
        fills_hidden_(c.is("mask_fill", "minus_10000")),
        empty_row_(c.text("empty_row")),
        narrow_(model.narrow_unit(y.dtype)),
        // The products with scale and log2(e), the rounding of log2(e) itself, and the subtraction.
        score_unit_(4 * model.unit() + 2 * narrow_),
        z_(lines_.length()) {}

  void compute(int64_t line) {
    start_ = lines_.start(line);
    const Scores scores = read_scores();
    if (scores.is_invalid) return leave_unspecified();
    if (scores.visible == 0) return fill_empty();
    const double m =
        fills_hidden_ && scores.visible < lines_.length() ? std::max(scores.max, kMaskFill) : scores.max;
    if (std::isinf(scores.max) || score_error(m, m) > 1) return leave_unspecified();
    if (fills_hidden_) {
      // Next to the fill value, the rounding of z decides whether the line is zeroed.
      const double distance = std::abs(scores.max - kMaskFill);
      if (distance > 0 && distance <= score_error(m, 0)) return leave_unspecified();
      if (m == kMaskFill) return fill(0, 0);
    }
    normalize(m, scores.records);
  }

 private:
  struct Scores {
    double max = -kInfinity;  ///< of the visible z
    int64_t visible = 0;
    int64_t records = 0;  ///< how often a running maximum rises
    bool is_invalid = false;
  };

  [[nodiscard]] int64_t index(int64_t t) const { return start_ + t * lines_.step(); }
  [[nodiscard]] double score_error(double z, double m) const {
    return score_unit_ * (std::abs(z) + std::abs(m));
  }

  Scores read_scores() {
    using enum SoftmaxLines::Visibility;
    Scores scores;
    for (int64_t t = 0; t < lines_.length(); ++t) {
      const SoftmaxLines::Visibility visibility = lines_.visibility(index(t));
      if (visibility != visible) {
        z_[t] = fills_hidden_ ? kMaskFill : -kInfinity;
        scores.is_invalid = scores.is_invalid || visibility == invalid_mask_byte;
        continue;
      }
      z_[t] = scale_ * x_[index(t)];
      scores.is_invalid = scores.is_invalid || std::isnan(z_[t]);
      scores.records += z_[t] > scores.max ? 1 : 0;
      scores.max = std::max(scores.max, z_[t]);
      ++scores.visible;
    }
    return scores;
  }

  /// At least exp(x) - 1 for 0 <= x <= 3. Beyond that the score lies so far below m that its exponential is
  /// 0.
  static double growth(double x) { return x * (1 + x * (0.5 + x / 2)); }

  void normalize(double m, int64_t records) {
    double sum = 0;
    double sum_error = 0;
    for (int64_t t = 0; t < lines_.length(); ++t) {
      const double e = std::exp(z_[t] - m);
      y_.value[index(t)] = e;
      sum += e;
      if (e > 0) sum_error += e * score_error(z_[t], m);
    }
    // Shared by the line: the sum's terms and additions, one exp and one product for each rescale of an
    // online kernel, then the element's own exp, the reciprocal and the product.
    const double rescales = static_cast<double>(records) * (model_.function() + model_.unit());
    const double shared =
        model_.sum(lines_.length()) + rescales + 3 * model_.function() + model_.unit() + 3 * narrow_;
    const double underflow = 8 * model_.underflow() + model_.narrow_underflow(y_.dtype);
    const double lost_from_sum = static_cast<double>(lines_.length()) * underflow / sum;
    for (int64_t t = 0; t < lines_.length(); ++t) {
      const double y = y_.value[index(t)] / sum;
      const double relative =
          y > 0 ? growth(score_error(z_[t], m) + sum_error / sum + shared + lost_from_sum) : 0;
      y_.value[index(t)] = y;
      y_.bound[index(t)] = std::isinf(z_[t]) ? 0 : y * relative + underflow;
    }
  }

  void fill(double value, double bound, State state = State::checked) {
    for (int64_t t = 0; t < lines_.length(); ++t) {
      y_.value[index(t)] = value;
      y_.bound[index(t)] = bound;
      y_.state[index(t)] = state;
    }
  }
  void leave_unspecified() { fill(kNaN, 0, State::unspecified); }

  void fill_empty() {
    if (fills_hidden_ || empty_row_ == "zero") return fill(0, 0);
    if (empty_row_ == "unspecified") return leave_unspecified();
    const double uniform = 1 / static_cast<double>(lines_.length());
    fill(uniform, uniform * (model_.function() + narrow_));
  }

  SoftmaxLines lines_;
  const Tensor& x_;
  Expectation& y_;
  const Model& model_;
  double scale_;
  bool fills_hidden_;
  std::string empty_row_;
  double narrow_;
  double score_unit_;
  Array<double> z_;
  int64_t start_ = 0;
};

}  // namespace

void softmax_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& y = expected.at("y");
  y.make_bounded();
  y.add_states();
  const SoftmaxLines lines(c, inputs);
  parallel_ranges(lines.count(), lines.length(), [&](int64_t begin, int64_t end) {
    LineReference line_reference(c, inputs, model, y);
    for (int64_t line = begin; line < end; ++line) line_reference.compute(line);
  });
}

/// On large scores the bound is wide, since it lets each score be rounded. Rounded scores still give a line
/// that sums to 1, whereas exp(z - (m + log sum)) loses the sum's low bits in m and does not.
std::optional<std::string> check_softmax_sums(const Case& c, const Tensors& inputs, const Tensors& outputs,
                                              const Model& model) {
  // Below this size of m, that loss is under a quarter of kSlack.
  constexpr double kLargeScore = 0x1p10;
  constexpr double kSlack = 0x1p-12;
  if (!outputs.contains("y")) return std::nullopt;
  const Tensor& x = inputs.at("x");
  const Tensor& y = outputs.at("y");
  const double scale = c.real("scale");
  // Any other scale may be rounded into z in one pass over the line and fused in the next.
  const bool has_exact_scores = scale != 0 && std::abs(scale) == power_of_two(exponent_of(scale));
  if (!has_exact_scores || !model.is_default() || c.is("mask_fill", "minus_10000") ||
      x.largest_finite() * std::abs(scale) < kLargeScore)
    return std::nullopt;
  const SoftmaxLines lines(c, inputs);
  const Tolerance& stored = model.tolerances[y.dtype()];
  const double limit = kSlack + 2 * stored.unit + 2 * model.sum(lines.length()) +
                       static_cast<double>(lines.length()) * (stored.underflow + model.function());
  for (int64_t line = 0; line < lines.count(); ++line) {
    double max = -kInfinity;
    double sum = 0;
    for (int64_t t = 0, i = lines.start(line); t < lines.length(); ++t, i += lines.step()) {
      const SoftmaxLines::Visibility visibility = lines.visibility(i);
      if (visibility == SoftmaxLines::Visibility::hidden) continue;
      const bool is_valid = visibility == SoftmaxLines::Visibility::visible && !std::isnan(x[i]);
      max = is_valid ? std::max(max, scale * x[i]) : kInfinity;
      sum += y[i];
    }
    if (std::abs(max) < 0x1p21 && std::abs(sum - 1) > limit) {
      return fmt::format(
          "the line that starts at y{} sums to {:.6g}, expected 1 +- {:.3g}; its largest score is {:.6g}",
          format_shape(unravel(lines.start(line), y.shape())), sum, limit, max);
    }
  }
  return std::nullopt;
}

}  // namespace karat
