#include "reference/model/regularity.h"

namespace karat {

RegularityMeter::RegularityMeter(int64_t rows, double unit)
    : dropped_bits_(52 - std::min(1 - exponent_of(std::max(unit, 0x1p-24)), 12)),
      rows_(rows),
      buckets_(Doubles::Zero(rows, kBuckets)) {}

void RegularityMeter::add(const Doubles& values, const Doubles& sizes) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const uint64_t half = uint64_t{1} << (dropped_bits_ - 1);
  terms_ += values.cols();
  for (int64_t i = 0; i < values.rows(); ++i) {
    Row row = rows_[i];
    double* buckets = &buckets_(i, 0);
    for (int64_t j = 0; j < values.cols(); ++j) {
      const double value = values(i, j);
      const double size = sizes(i, j);
      // Neighbouring values have to collide as often as any others, which one multiplication does not give.
      uint64_t hash = ((std::bit_cast<uint64_t>(value) + half) >> dropped_bits_) * kGoldenRatio;
      hash = (hash ^ hash >> 32) * kGoldenRatio;
      buckets[hash >> (64 - kBucketBits)] += size;
      const int sign = static_cast<int>(value > 0) - static_cast<int>(value < 0);
      row.signed_total += sign * size;
      row.nonzero += sign & 1;
      row.signs += sign;
      row.kept_signs += static_cast<int64_t>(sign) * row.last_sign;
      row.last_sign = sign;
    }
    row.total += sizes.row(i).sum();
    row.squares += sizes.row(i).square().sum();
    rows_[i] = row;
  }
}

std::vector<Regularity> RegularityMeter::result() const {
  std::vector<Regularity> result(rows_.size());
  const auto terms = static_cast<double>(terms_);
  for (int64_t i = 0; i < std::ssize(rows_); ++i) {
    const Row& row = rows_[i];
    if (row.nonzero == 0 || !(row.squares > 0 && row.squares < kInfinity)) continue;
    // The sum, over the distinct values, of their total size squared; less what meets in a bucket by chance.
    const double all_pairs = row.total * row.total;
    const double equal_pairs = (kBuckets * buckets_.row(i).square().sum() - all_pairs) / (kBuckets - 1);
    const auto nonzero = static_cast<double>(row.nonzero);
    const auto signs = static_cast<double>(row.signs);
    const double runs = std::abs(static_cast<double>(row.kept_signs)) - 4 * std::sqrt(nonzero);
    result[i] = {.repeats = std::max(equal_pairs / row.squares, 1.0),
                 .has_few_values = equal_pairs > 0.2 * all_pairs,
                 .coherence = std::max({row.signed_total * row.signed_total / row.squares,
                                        signs * signs / nonzero, runs}) /
                              terms};
  }
  return result;
}

}  // namespace karat
