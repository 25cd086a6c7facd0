// softmax_fwd, per line:   z = scale * x     m = max of the visible z
//                          y = exp(z - m) / sum of the visible exp(z - m), and exactly 0 where hidden
//
// A kernel forms z and z - m in f32, and their absolute errors become relative errors of y.
#include "reference/ops/common.h"
#include "reference/ops/softmax/softmax_lines.h"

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

void reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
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
std::optional<std::string> check_sums(const Case& c, const Tensors& inputs, const Tensors& outputs,
                                      const Model& model) {
  // Below this size of m, that loss is under a quarter of kSlack.
  constexpr double kLargeScore = 0x1p10;
  constexpr double kSlack = 0x1p-12;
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

/// Random bytes of some density, or a hidden prefix or suffix per row; some rows are hidden whole.
void make_mask(Tensor& mask, const Making& making) {
  const int64_t cols = mask.shape().back();
  const Random rows = making.random.fork("rows");
  const int64_t pattern = making.random.fork("pattern").below(0, 5);
  parallel_for(mask.size(), [&](int64_t i) {
    const int64_t edge = rows.below(2 * (i / cols), cols + 1);
    const bool in_pattern =
        pattern < 3 ? making.random.below(i, 10) < 1 + 4 * pattern : (i % cols < edge) == (pattern == 3);
    mask.set_code(i, in_pattern || rows.below(2 * (i / cols) + 1, 8) == 1 ? 1 : 0);
  });
}

TensorSpecs tensors(const Case& c) {
  TensorSpecs specs = {input("x", c.dtype("dtype"), softmax_shape(c))};
  specs[0].magnitudes.huge_exponent = 16;  // f32 resolves scores to within 1 up to about 2^21
  if (c.is("mask", "tensor")) {
    specs.push_back(input("mask_tensor", DType::u8, {c["mask_b"], c["mask_h"], c["rows"], c["cols"]}));
    specs.back().make = make_mask;
  }
  specs.push_back(output("y", c.dtype("dtype"), softmax_shape(c)));
  return specs;
}

std::vector<Param> params() {
  const auto one_or = [](const char* dim) { return [dim](const Case& c) { return ValueList{1, c[dim]}; }; };
  std::vector<Param> list = softmax_params();
  list.push_back(param::integer("mask_b", 1).one_of(one_or("b")).only_with("mask", {"tensor"}));
  list.push_back(param::integer("mask_h", 1).one_of(one_or("h")).only_with("mask", {"tensor"}));
  list.push_back(param::choice("mask_fill", {"exclude", "minus_10000"}).only_with("mask", {"tensor"}));
  list.push_back(param::choice("empty_row", {"zero", "uniform", "unspecified"}));
  return list;
}

}  // namespace

Op declare_softmax_fwd() {
  return {
      .name = "softmax_fwd",
      .summary = "Scaled, masked softmax along one axis",
      .params = params(),
      .tensors = tensors,
      .reference = reference,
      .check_outputs = check_sums,
      .golden_cases =
          {"rows=0 cols=5", "rows=3 cols=1 values=normal:1", "rows=4 cols=517 values=outliers:2",
           "rows=5 cols=130 dtype=bf16 scale=0.125 x.strides=680,680,136,1 y.offset=1 values=normal:3",
           "rows=1 cols=2049 dtype=f16 values=structured:4", "rows=6 cols=40 values=offset:5",
           "rows=8 cols=33 dtype=bf16 scale=-1.5 values=special:6",
           "b=2 h=3 rows=5 cols=7 axis=1 scale=3 values=normal:7",
           "b=4 h=2 rows=3 cols=5 axis=-4 mask=causal values=normal:8",
           "h=2 rows=17 cols=17 dtype=f16 mask=causal values=normal:9",
           "rows=12 cols=7 mask=causal_bottom_right empty_row=uniform values=normal:10",
           "rows=9 cols=4 axis=-2 mask=causal_bottom_right empty_row=unspecified values=huge:11",
           "b=2 h=2 rows=9 cols=21 dtype=bf16 mask=tensor mask_b=2 values=normal:12",
           "b=2 h=3 rows=8 cols=6 mask=tensor mask_h=3 mask_fill=minus_10000 values=huge:13",
           "rows=2 cols=3 mask=tensor mask_fill=minus_10000 "
           "x.data=-9999,5,-10002,-10000,-10001,7 mask_tensor.data=0,1,0,0,0,1"},
      .verify_cases = {"rows=3 cols=32768 dtype=bf16 values=normal:1",
                       "rows=2 cols=131075 mask=tensor values=outliers:2",
                       "rows=70001 cols=3 dtype=f16 values=normal:3"},
      .bench_cases = row_bench_cases({"dtype=bf16"}),
      .model_cases = {{"Llama 3 8B attention scores, 1024 tokens",
                       "h=32 rows=1024 cols=1024 dtype=bf16 scale=0.08838835 mask=causal"},
                      {"Llama 3 sampling, 64 sequences", "rows=64 cols=128256 values=outliers:0"},
                      {"DeepSeek-V3 decode scores, 8192 keys",
                       "b=4 h=128 rows=2 cols=8192 dtype=bf16 scale=0.07216878 mask=causal_bottom_right"},
                      {"GPT-2 padded attention scores",
                       "b=4 h=12 rows=512 cols=512 dtype=f16 scale=0.125 mask=tensor mask_b=4"},
                      {"GPT-2 sampling, 256 positions", "rows=256 cols=50257 values=outliers:0"}},
  };
}

}  // namespace karat
