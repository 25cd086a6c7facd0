#include "reference/ops/recurrent/memory.h"

#include <utility>

#include "reference/core/random.h"

namespace karat::recurrence {
namespace {

/// Every dtype holds the integers up to this.
constexpr double kExactIntegers = 256;
constexpr double kChunkTokens = 64;
/// The products on the way from a value to an output, each of which a tensor core may truncate.
constexpr double kProducts = 4;

template <class Array>
bool has_small_integers(const Array& x) {
  return (x == x.round() && x.abs() <= kExactIntegers).all();
}

double squared(double x) { return x * x; }

/// What an operand may lose by being truncated.
double of_tf32(const Model& model, double Tolerance::* field) {
  return model.allows(Allowance::tf32) ? 2 * model.tolerances[DType::tf32].*field : 0;
}

}  // namespace

void Vector::load(const Estimates& x, int64_t row, int64_t length) {
  value = x.value.row(row).transpose().replicate(x.cols() == length ? 1 : length, 1);
  bound = x.bound.row(row).transpose().replicate(x.cols() == length ? 1 : length, 1);
}

Directions::Directions(int64_t dk)
    : diagonal_(Column::Zero(dk)), samples_(decltype(samples_)::Zero(dk, kSamples)) {}

double Directions::decay(const Column& decays) {
  diagonal_ *= decays.square();
  samples_.colwise() *= decays;
  const double before = std::exchange(total_, diagonal_.sum());
  // One column's variance may lie in other channels than the head's.
  return std::max(before > 0 ? total_ / before : 0, decays.square().mean());
}

void Directions::add(const Column& key, double variance) {
  const double weight = variance * key.square().sum();
  if (!std::isfinite(weight)) return;
  diagonal_ += variance * key.square();
  total_ += weight;
  const int64_t signs = Random(0).below(tokens_++, 1 << kSamples);
  for (int i = 0; i < kSamples; ++i)
    samples_.col(i) += key * (std::sqrt(variance) * ((signs >> i & 1) != 0 ? 1 : -1));
}

double Directions::share_along(const Column& query) const {
  const double even = query.square().mean();
  if (!(total_ > 0)) return even;
  double sampled = 0;
  for (int i = 0; i < kSamples; ++i) sampled += squared((samples_.col(i) * query).sum()) / kSamples;
  return std::max({even, (query.square() * diagonal_).sum() / total_, sampled / total_});
}

double Directions::share_of(int64_t channel) const {
  return std::max(1 / static_cast<double>(diagonal_.size()), total_ > 0 ? diagonal_(channel) / total_ : 0);
}

Memory::Sums::Sums(int64_t dv)
    : terms(dv), sizes(dv), squares(dv), bounds(dv), state_squares(dv), state_sizes(dv) {}

Memory::Memory(const Rules& rules, Doubles initial)
    : rules_(rules),
      dot_(rules.precision.model.sum_of_products(DType::f32, DType::f32, initial.rows())),
      unit_(rules.precision.unit + of_tf32(rules.precision.model, &Tolerance::unit)),
      underflow_(rules.precision.underflow + of_tf32(rules.precision.model, &Tolerance::underflow)),
      sum_underflow_(underflow_ * static_cast<double>(initial.rows() + 4)),
      s_(std::move(initial)),
      errors_(s_.cols()),
      directions_(s_.rows()),
      sums_(s_.cols()),
      written_(s_.cols()),
      output_(s_.cols()) {
  const Eigen::Array<double, 1, Eigen::Dynamic> squares = s_.square().colwise().sum(),
                                                sizes = s_.abs().colwise().sum();
  for (int64_t j = 0; j < s_.cols(); ++j) {
    // The state may be narrowed before it decays.
    const double norm = std::sqrt(squares(j));
    errors_[j] = {.bound = norm < rules.precision.largest ? 0 : kInfinity, .norm = norm, .peak = sizes(j)};
  }
}

double Memory::relative_variance(const Vector& x) const {
  const double squares = x.value.square().sum();
  // Four roundings, and x's own error, whose bound counts as four deviations.
  return squared(unit_) + squared(2 * rules_.precision.model.unit() * log_decays_) +
         (squares > 0 ? x.bound.square().sum() / squares / 16 : 0);
}

const std::vector<Estimate>& Memory::step(const Token& token) {
  const double steepest = std::min(-std::log(token.decay.value.minCoeff()), 128.0);
  log_decays_ = log_decays_ * (1 - 1 / kChunkTokens) + (std::isnan(steepest) ? 0 : steepest);
  key_variance_ = relative_variance(token.k);
  const Vector& k = token.k;
  const bool may_be_exact =
      (token.decay.value == 1).all() && token.decay.bound.sum() + k.bound.sum() + token.beta_bound == 0 &&
      k.value.abs().sum() == 1 && has_small_integers(k.value) && (token.beta == 0 || token.beta == 1) &&
      has_small_integers(token.v) && has_small_integers(s_);
  const std::vector<Error> before = may_be_exact ? errors_ : std::vector<Error>();
  decay_and_recall(token);
  find_written(token);
  write_and_read(token);
  if (may_be_exact && has_small_integers(s_) && has_small_integers(written_)) {
    for (size_t j = 0; j < errors_.size(); ++j) errors_[j].bound = before[j].bound;
  }
  find_output(token);
  return output_;
}

/// Leaves the product with the key in sums_, and the squares of the decay's errors in its state_squares.
void Memory::decay_and_recall(const Token& token) {
  Sums& sums = sums_;
  for (Column* each : {&sums.terms, &sums.sizes, &sums.squares, &sums.bounds, &sums.state_squares})
    each->setZero();
  const int64_t dv = s_.cols();
  for (int64_t c = 0; c < s_.rows(); ++c) {
    const double decay = token.decay.value(c), k = token.k.value(c), k_bound = token.k.bound(c);
    const double decay_error = token.decay.bound(c) + rules_.precision.model.unit() * decay;
    double* row = &s_(c, 0);
#pragma omp simd
    for (int64_t j = 0; j < dv; ++j) {
      sums.state_squares(j) += squared(row[j] * decay_error);
      row[j] *= decay;
      sums.terms(j) += k * row[j];
      sums.sizes(j) += std::abs(k * row[j]);
      sums.squares(j) += squared(k * row[j]);
      sums.bounds(j) += k_bound * std::abs(row[j]);
    }
  }
}

/// Also brings the errors up to the last rounding of the step.
void Memory::find_written(const Token& token) {
  const Precision& precision = rules_.precision;
  const double f32_unit = precision.model.unit(), beta = std::abs(token.beta), beta_bound = token.beta_bound;
  const double k_norm = token.k.value.matrix().norm(), k_bound = token.k.bound.matrix().norm();
  const double gain = rules_.is_delta ? std::max(1.0, std::abs(1 - token.beta * squared(k_norm))) : 1;
  const double decay = (token.decay.value + token.decay.bound).maxCoeff();
  const double kept = directions_.decay(token.decay.value) * squared(gain);
  const double w_unit = unit_ + 8 * f32_unit * log_decays_;
  const double key_share = directions_.share_along(token.k.value);
  double all_variance = 0;
  for (int64_t j = 0; j < s_.cols(); ++j) {
    Error& error = errors_[j];
    error.recent *= kept * (1 - 1 / kChunkTokens);
    // A product of decays may be rounded to 0 by itself, before it meets what the state once held.
    const double lost = underflow_ * error.peak;
    Estimate rest = {token.v(j), sum_underflow_ + lost, 4 * underflow_ + lost, 0};
    double sizes = std::abs(rest.value), squares = squared(rest.value);
    if (rules_.is_delta) {
      const SumNoise noise(dot_, sums_.terms(j), sums_.squares(j), 1);
      const double truncation =
          dot_.drift * std::abs(sums_.terms(j));  // whose sign differs from token to token
      rest = {rest.value - sums_.terms(j),
              rest.bound + sums_.bounds(j) + (dot_.bound + 2 * precision.unit) * sums_.sizes(j),
              rest.drift + noise.drift - truncation, noise.variance + squared(truncation)};
      // A chunk's tokens all read the state before it, and then take away what the earlier ones have written.
      const double overwritten = error.recent * key_share;
      sizes += sums_.sizes(j) + std::sqrt(overwritten);
      squares += squared(sums_.terms(j)) + sums_.squares(j) + overwritten;
    }
    const double w = written_(j) = token.beta * rest.value;
    const double w_bound =
        rest.bound * (beta + beta_bound) + sizes * (3 * unit_ * beta + beta_bound) + sum_underflow_;
    const double of_decay = std::sqrt(sums_.state_squares(j));
    error.bound = gain * (error.bound * decay + of_decay + (unit_ - f32_unit) * error.norm * decay) +
                  k_norm * w_bound + (k_bound + w_unit * k_norm) * std::abs(w) + sum_underflow_ + lost;
    error.drift = gain * (error.drift * decay + of_decay) + k_norm * (beta * rest.drift + underflow_) +
                  std::sqrt(static_cast<double>(s_.rows())) * underflow_ * (2 + std::abs(w));
    error.newest =
        squared(beta) * (rest.variance + key_variance_ * squares) + squared(beta_bound * rest.value / 4);
    error.recent += squared(k_norm * w);
    error.variance = error.variance * kept + squared(k_norm) * error.newest;
    if (!(sizes * std::max(beta, 1.0) + error.bound < precision.largest)) error.bound = kInfinity;
    if (is_specified(j)) all_variance += error.newest;
  }
  directions_.add(token.k.value, all_variance);
}

/// Leaves the product with the query in sums_.
void Memory::write_and_read(const Token& token) {
  Sums& sums = sums_;
  for (Column* each :
       {&sums.terms, &sums.sizes, &sums.squares, &sums.bounds, &sums.state_squares, &sums.state_sizes})
    each->setZero();
  const int64_t dv = s_.cols();
  for (int64_t c = 0; c < s_.rows(); ++c) {
    const double k = token.k.value(c), q = token.q.value(c), q_bound = token.q.bound(c);
    double* row = &s_(c, 0);
#pragma omp simd
    for (int64_t j = 0; j < dv; ++j) {
      row[j] += k * written_(j);
      sums.terms(j) += q * row[j];
      sums.sizes(j) += std::abs(q * row[j]);
      sums.squares(j) += squared(q * row[j]);
      sums.bounds(j) += q_bound * std::abs(row[j]);
      sums.state_squares(j) += squared(row[j]);
      sums.state_sizes(j) += std::abs(row[j]);
    }
  }
  for (int64_t j = 0; j < dv; ++j) {
    Error& error = errors_[j];
    error.norm = std::sqrt(sums.state_squares(j));
    error.peak = std::max(error.peak, sums.state_sizes(j) + std::abs(written_(j)));
    error.bound += unit_ * error.norm;
    error.drift += 2 * rules_.precision.model.unit() * error.norm;
    if (!(error.norm + error.bound < rules_.precision.largest)) error.bound = kInfinity;
  }
}

void Memory::find_output(const Token& token) {
  const Precision& precision = rules_.precision;
  const Vector& q = token.q;
  const double scale = std::abs(rules_.scale), q_norm = (q.value.abs() + q.bound).matrix().norm();
  const double share = directions_.share_along(q.value),
               newest_share = squared((q.value * token.k.value).sum());
  const double query_variance = relative_variance(q), largest_query = q.value.abs().maxCoeff();
  const double dot_bound = dot_.bound + 4 * unit_ + 8 * precision.model.unit() * log_decays_;
  for (int64_t j = 0; j < s_.cols(); ++j) {
    const Error& error = errors_[j];
    const double sum = sums_.terms(j), skipped = rules_.skip == 0 ? 0 : rules_.skip * token.v(j);
    const SumNoise noise(dot_, sum, sums_.squares(j), 1);
    // The scale may go into q first, and underflow there.
    const double lost = underflow_ * (error.peak + 4) * (1 + scale);
    Estimate& o = output_[j];
    o.value = rules_.scale * sum + skipped;
    o.bound = scale * (q_norm * error.bound + sums_.bounds(j) + dot_bound * sums_.sizes(j)) +
              2 * precision.unit * std::abs(skipped) + sum_underflow_ * (1 + scale) + lost;
    o.drift = scale * (q_norm * error.drift + noise.drift + kProducts * dot_.drift * std::abs(sum)) + lost;
    o.variance = squared(scale) * (error.variance * share + error.newest * newest_share + noise.variance +
                                   query_variance * (sums_.squares(j) + squared(sum))) +
                 squared(precision.unit * skipped);
    const double reach =
        (sums_.sizes(j) + largest_query) * std::max(scale, 1.0) + std::abs(skipped) + o.bound;
    if (!(reach < precision.largest)) o.bound = kInfinity;
  }
}

Estimate Memory::element(int64_t channel, int64_t column) const {
  const Error& error = errors_[column];
  const double value = s_(channel, column);
  const double variance = error.variance * directions_.share_of(channel) + key_variance_ * squared(value);
  // All channels share the error of what a token wrote, so it averages out only over the columns.
  const double shared = std::sqrt(variance / static_cast<double>(s_.cols()));
  return {value, error.bound, error.drift + kProducts * dot_.drift * std::abs(value) + shared, variance};
}

}  // namespace karat::recurrence
