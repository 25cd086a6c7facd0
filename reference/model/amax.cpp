#include "reference/model/amax.h"

namespace karat {
namespace {

double largest(const Doubles& x) {
  if (x.size() == 0) return 0;
  return std::isnan(x.sum()) ? x.isNaN().select(0, x).maxCoeff() : x.maxCoeff();
}

}  // namespace

void Amax::add(const Doubles& exact) {
  if (std::isnan(exact.abs().sum())) saw_nan_ = true;
  const double value = largest(exact.abs());
  merge(value, value, value);
}

void Amax::add(const Estimates& x) {
  if (!std::isfinite(x.bound.sum())) return leave_unspecified();
  const Doubles sizes = x.value.abs();
  const Doubles limit = x.limit();
  if (std::isnan(sizes.sum())) saw_nan_ = true;
  merge(largest(sizes - limit), largest(sizes), largest(sizes + limit));
}

void Amax::merge(double low, double value, double high, bool is_unspecified) {
  const std::scoped_lock lock(mutex_);
  low_ = std::max(low_, low);
  value_ = std::max(value_, value);
  high_ = std::max(high_, high);
  is_unspecified_ = is_unspecified_ || is_unspecified;
}

void Amax::store(Expectation& amax, std::optional<double> limit) const {
  const double high = std::max(high_, limit.value_or(0));
  const bool is_open = is_unspecified_ || std::isinf(limit.value_or(0));
  amax.make_bounded();
  amax.add_states(is_open ? State::unspecified : State::checked);
  const double value = amax.value[0] = is_open ? kNaN : limit ? (low_ + high) / 2 : value_;
  amax.bound[0] = std::isfinite(value) ? std::max(high - value, value - low_) : 0;
}

Estimates scaled_to_fp8(Estimates r, double scale, const Precision& f32, Amax& amax) {
  // A result that has overflowed stays infinite, however small the scale.
  const Estimates held = in(f32, rounded(std::move(r)));
  const Estimates scaled = held * f32.exact(Doubles::Constant(1, 1, scale));
  std::isfinite(scaled.bound.sum()) ? amax.add(held) : amax.leave_unspecified();
  return scaled;
}

}  // namespace karat
