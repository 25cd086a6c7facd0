// The per-dtype tolerance table, and the error model that references build their bounds from.
#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <string>

#include "reference/core/dtype.h"
#include "reference/core/tensor.h"
#include "reference/core/text.h"

namespace karat {

/// One row of the table.
struct Tolerance {
  double unit = 0;        ///< the largest relative error of one rounding
  double underflow = 0;   ///< the largest absolute error of one rounding near zero
  double largest = 0;     ///< an intermediate beyond this may have overflowed
  double extra_ulps = 0;  ///< added to the bound of every output of this dtype

  /// A sum of k products of this dtype is off by at most (sum_base + k * sum_per_term) * sum |terms| ...
  double sum_base = 0;
  double sum_per_term = 0;
  /// ... is typically pulled toward zero by up to (drift_base + k * drift_per_term) of itself ...
  double drift_base = 0;
  double drift_per_term = 0;
  /// ... and is exact for integers while sum |terms| <= 2^exact_bits.
  double exact_bits = 0;

  /// When either is set, outputs of this dtype pass by |error| <= atol + rtol * |value| instead.
  std::optional<double> atol;
  std::optional<double> rtol;

  std::string reason;

  [[nodiscard]] bool is_plain() const { return atol || rtol; }
  [[nodiscard]] double plain_bound(double value) const {
    return atol.value_or(0) + rtol.value_or(0) * std::abs(value);
  }
};

class Tolerances {
 public:
  Tolerances();

  /// A complex dtype has the row of its parts.
  [[nodiscard]] const Tolerance& operator[](DType dtype) const {
    return rows_[static_cast<size_t>(scalar_dtype(dtype))];
  }

  /// Applies "bf16:atol=1e-2,rtol=1e-2" or "f32:extra_ulps=2". Throws Error.
  void override_row(std::string_view text);
  /// The overrides as given, for reports.
  [[nodiscard]] const Names& overrides() const { return overrides_; }

 private:
  std::array<Tolerance, kFormats.size()> rows_;
  Names overrides_;
};

/// The ways in which a correct kernel may be less accurate than the plain model.
enum class Allowance : uint8_t {
  tf32,
  fp8_fast_accum,
  fast_math,
  narrow_intermediates,
  narrow_partial_sums,
  flush_subnormals,
  modulus_pivots,
  expanded_differences,
};

struct AllowanceInfo {
  Allowance allowance;
  std::string_view name;
  std::string_view meaning;
};

inline constexpr std::array<AllowanceInfo, 8> kAllowances = {{
    {Allowance::tf32, "tf32", "f32 operands of a product are cut to tf32"},
    {Allowance::fp8_fast_accum, "fp8_fast_accum",
     "FP8 products stay in the tensor core's narrow accumulator"},
    {Allowance::flush_subnormals, "flush_subnormals", "f32 subnormals are read and written as zero"},
    {Allowance::fast_math, "fast_math",
     "exp, division and the like are approximate, and f32 subnormals flush"},
    {Allowance::narrow_intermediates, "narrow_intermediates",
     "each named step may be rounded to the input dtype"},
    {Allowance::narrow_partial_sums, "narrow_partial_sums",
     "split-k partial sums are kept in the output dtype"},
    {Allowance::modulus_pivots, "modulus_pivots", "complex pivots may be ranked by modulus"},
    {Allowance::expanded_differences, "expanded_differences",
     "a sum over x - mu may be taken as two sums, which cancel"},
}};

class Allowances {
 public:
  Allowances() = default;
  /// Names separated by commas or spaces. Throws Error.
  static Allowances parse(std::string_view names);

  [[nodiscard]] bool has(Allowance allowance) const { return bits_[static_cast<size_t>(allowance)]; }
  [[nodiscard]] bool empty() const { return bits_.none(); }
  [[nodiscard]] Allowances with(Allowance allowance) const;
  [[nodiscard]] Allowances operator|(const Allowances& other) const;
  [[nodiscard]] Names names() const;
  bool operator==(const Allowances&) const = default;

 private:
  std::bitset<kAllowances.size()> bits_;
};

/// How far a sum of products may be off, relative to the figure named.
struct SumError {
  double bound;        ///< times sum |terms|
  double drift;        ///< times |sum|
  double sigma;        ///< times sqrt(sum terms^2)
  double underflow;    ///< absolute
  double exact_limit;  ///< integer sums are exact while sum |terms| is at most this
};

/// What a reference may assume about a kernel's arithmetic. Kernels compute in f32.
struct Model {
  Tolerances tolerances;
  Allowances allowances;
  /// A product of more multiply-adds than this is computed on a sample of its rows and columns.
  double sampling_threshold = kInfinity;
  /// For a kernel that computes some inputs again: how far its own may be from each element of the given
  /// ones.
  const Tensors* input_errors = nullptr;

  [[nodiscard]] bool allows(Allowance allowance) const { return allowances.has(allowance); }
  /// Whether this is the model that goldens are stored under, sampling aside.
  [[nodiscard]] bool is_default() const { return allowances.empty() && tolerances.overrides().empty(); }
  [[nodiscard]] bool flushes() const {
    return allows(Allowance::flush_subnormals) || allows(Allowance::fast_math);
  }

  /// Of one f32 rounding.
  [[nodiscard]] double unit() const { return tolerances[DType::f32].unit; }
  [[nodiscard]] double underflow() const { return flushes() ? 0x1p-126 : tolerances[DType::f32].underflow; }
  /// Whether an f32 intermediate of about this size could overflow. True for NaN.
  [[nodiscard]] bool may_overflow(double magnitude) const {
    return !(magnitude < 0.99 * tolerances[DType::f32].largest);
  }
  /// An f32 sum of `terms` numbers, in any order, is off by at most this times sum |terms|.
  [[nodiscard]] double sum(int64_t terms) const;
  /// The relative error of exp, a reciprocal, a square root and the like, given an exact argument.
  [[nodiscard]] double function() const;
  /// The relative and absolute error of rounding a step to `dtype`: zero without narrow_intermediates.
  [[nodiscard]] double narrow_unit(DType dtype) const;
  [[nodiscard]] double narrow_underflow(DType dtype) const;

  [[nodiscard]] SumError sum_of_products(DType operands, DType result, int64_t terms) const;
  /// The same for a sum that no allowance reaches.
  [[nodiscard]] SumError plain_sum(DType operands, int64_t terms) const;
};

}  // namespace karat
