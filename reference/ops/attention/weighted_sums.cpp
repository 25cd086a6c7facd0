#include "reference/ops/attention/weighted_sums.h"

#include "reference/ops/gemm/product.h"

namespace karat {
namespace {

/// The row of the table that says how products of two dtypes are summed. Only two FP8 operands meet in the
/// narrow accumulator.
DType summed_as(DType a, DType b) {
  if (is_fp8(a) && is_fp8(b)) return a;
  return a == DType::f32 || b == DType::f32 ? DType::f32 : DType::bf16;
}

/// What an operand below f32's normal range may lose: all its bits on flushing hardware, the low 13 on the
/// way to tf32.
double operand_underflow(const Model& model) {
  if (model.flushes()) return model.underflow();
  return model.allows(Allowance::tf32) ? 2 * model.tolerances[DType::tf32].underflow : 0;
}

class DotError {
 public:
  DotError(const Panel& a, const Panel& b, const Model& model)
      : sum_(model.sum_of_products(summed_as(a.dtype, b.dtype), DType::f32, a.width)),
        narrow_(model.narrow_unit(step_dtype(b.dtype))),
        operand_underflow_(operand_underflow(model) + model.narrow_underflow(step_dtype(b.dtype))),
        largest_(Rounding(model, step_dtype(b.dtype)).largest) {}

  /// Unfused code rounds a scaled operand or each product, and then the sum.
  [[nodiscard]] double bound(double value, double size, double totals) const {
    if (!(size < largest_)) return kInfinity;
    return sum_.bound * size + narrow_ * (size + std::abs(value)) + sum_.underflow +
           operand_underflow_ * (totals + 1);
  }

 private:
  SumError sum_;
  double narrow_, operand_underflow_, largest_;
};

double square(double x) { return x * x; }

}  // namespace

Vectors Vectors::in(const Tensor& tensor, int64_t start, int64_t step, int64_t width, double factor) {
  return {.dtype = tensor.dtype(), .width = width, .read = [=, &tensor](int64_t index, double* values) {
            for (int64_t p = 0; p < width; ++p) values[p] = tensor[start + index * step + p];
            return factor;
          }};
}

void Panel::load(const Vectors& vectors, const Indices& wanted, bool with_sizes) {
  dtype = vectors.dtype;
  width = vectors.width;
  indices = wanted;
  values.resize(count() * width);
  sizes.resize(with_sizes ? values.size() : 0);
  totals.resize(count());
  for (int64_t row = 0; row < count(); ++row) {
    double* vector = values.data() + row * width;
    const double factor = vectors.read(indices[row], vector);
    for (int64_t p = 0; p < width && factor != 1; ++p) vector[p] *= factor;
    if (!with_sizes) continue;
    // Tensor cores align a sum by its operands' exponent fields, where a subnormal looks like a normal
    // number.
    const double floor = is_integer(dtype) ? 0 : format_of(dtype).smallest_normal() * std::abs(factor);
    double total = 0;
    for (int64_t p = 0; p < width; ++p) {
      const double size = vector[p] == 0 ? 0 : std::max(std::abs(vector[p]), floor);
      sizes[row * width + p] = size;
      total += size;
    }
    totals[row] = total;
  }
}

void transpose(const Array<double>& matrix, int64_t rows, int64_t cols, Array<double>& transposed) {
  transposed.resize(rows * cols);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) transposed[col * rows + row] = matrix[row * cols + col];
  }
}

void Dots::compute(const Panel& a, const Panel& b, const Model* model) {
  value.resize(a.count() * b.count());
  multiply_nt(a.values.data(), b.values.data(), value.data(), a.count(), b.count(), a.width);
  if (model == nullptr) return;
  bound.resize(value.size());
  multiply_nt(a.sizes.data(), b.sizes.data(), bound.data(), a.count(), b.count(), a.width);
  const DotError error(a, b, *model);
  for (int64_t i = 0; i < a.count(); ++i) {
    for (int64_t j = 0, pair = i * b.count(); j < b.count(); ++j, ++pair)
      bound[pair] = error.bound(value[pair], bound[pair], a.totals[i] + b.totals[j]);
  }
}

void Dots::compute_paired(const Panel& a, const Panel& b, const Model& model) {
  value.resize(a.count());
  bound.resize(a.count());
  const DotError error(a, b, model);
  for (int64_t i = 0; i < a.count(); ++i) {
    double sum = 0;
    double size = 0;
    for (int64_t p = i * a.width; p < (i + 1) * a.width; ++p) {
      sum += a.values[p] * b.values[p];
      size += a.sizes[p] * b.sizes[p];
    }
    value[i] = sum;
    bound[i] = error.bound(sum, size, a.totals[i] + b.totals[i]);
  }
}

Noisy Noisy::times(double factor) const {
  if (is_unspecified()) return *this;
  const double size = std::abs(factor);
  return {{value * factor, bound * size}, drift * size, sigma * size};
}

void Noisy::store(Expectation& expected, int64_t i) const {
  Estimate::store(expected, i);
  if (expected.sigma.empty()) return;
  expected.drift[i] = drift;
  expected.sigma[i] = sigma;
}

WeightedSums::WeightedSums(const Indices& terms, const Vectors& x, const SumRules& rules, const Model& model)
    : model_(model),
      width_(x.width),
      wants_noise_model_(rules.wants_noise_model),
      saturates_(is_fp8(rules.weights.dtype)),
      unit_(model.tolerances[rules.weights.dtype].unit),
      underflow_(std::max(model.tolerances[rules.weights.dtype].underflow, operand_underflow(model)) /
                 rules.weights.least_scale),
      largest_(model.tolerances[rules.weights.dtype].largest / rules.weights.most_scale),
      least_scale_(rules.weights.least_scale) {
  const DType operands = summed_as(rules.weights.dtype, x.dtype);
  rows_.reserve(terms.size());
  for (const int64_t count : terms) {
    Row row = {.sum = model.sum_of_products(operands, step_dtype(rules.result), count)};
    // An online softmax multiplies its sums by an exponential whenever a tile raises the maximum.
    row.sum.bound += static_cast<double>(count) / 8 * (model.function() + model.unit());
    rows_.push_back(row);
  }
  for (Array<double>& sums : sums_) sums.assign(terms.size() * width_, 0);
}

void WeightedSums::start(int64_t cols) {
  cols_ = cols;
  for (Array<double>& weights : weights_) weights.assign(rows_.size() * cols, 0);
}

void WeightedSums::set(int64_t row, int64_t col, Estimate weight, bool is_alike) {
  Row& totals = rows_[row];
  const double size = std::abs(weight.value);
  const double most = size + weight.bound;
  totals.has_weights = true;
  if (!std::isfinite(most) || (saturates_ ? size : most) > largest_) {
    totals.may_overflow = true;
    return;
  }
  const double smallest_normal = underflow_ / unit_;
  const double lost = std::min(underflow_ + totals.sum.bound * smallest_normal, 2 * most);
  const int64_t at = row * cols_ + col;
  weights_[0][at] = weight.value;
  weights_[1][at] = weight.bound + (unit_ + totals.sum.bound * (1 + unit_)) * most + lost;
  totals.total += most;
  if (!wants_noise_model_) return;
  // Rounding to nearest errs by 0.42 units RMS. Weights that round to 0 all err the same way, so they count
  // for more than their size.
  const double subnormal = size >= smallest_normal ? 0 : size < 2 * underflow_ ? 8 * size : underflow_;
  weights_[2][at] = (square(unit_ / 2) + square(totals.sum.sigma)) * square(size) + square(weight.bound / 4) +
                    square(subnormal);
  totals.squares += square(size);
  if (is_alike) totals.alike_squares += square(size);
}

void WeightedSums::add(const Panel& x) {
  for (const double size : x.sizes) largest_x_ = std::max(largest_x_, size);
  product_.resize(sums_[0].size());
  const auto accumulate = [&](size_t kind) {
    multiply_nt(weights_[kind].data(), transposed_.data(), product_.data(), std::ssize(rows_), width_, cols_);
    for (size_t i = 0; i < product_.size(); ++i) sums_[kind][i] += product_[i];
  };
  transpose(x.values, cols_, width_, transposed_);
  accumulate(0);
  transpose(x.sizes, cols_, width_, transposed_);
  accumulate(1);
  if (!wants_noise_model_) return;
  for (double& size : transposed_) size *= size;
  accumulate(2);
}

Noisy WeightedSums::result(int64_t row, int64_t col, double headroom) const {
  const Row& totals = rows_[row];
  if (!totals.has_weights) return {};
  const int64_t at = row * width_ + col;
  const double value = sums_[0][at];
  if (totals.may_overflow || std::isnan(value) || model_.may_overflow(largest_x_ * totals.total * headroom))
    return {Estimate::unspecified()};
  const double absolute = totals.sum.underflow / std::clamp(least_scale_, 0x1p-126, 1.0) +
                          operand_underflow(model_) * totals.total;
  const double alike = totals.squares > 0 ? unit_ * totals.alike_squares / totals.squares : 0;
  return {{value, sums_[1][at] + absolute},
          (totals.sum.drift + alike) * std::abs(value) + absolute,
          std::sqrt(sums_[2][at])};
}

}  // namespace karat
