// What the declarations, inputs and references of the block-scaled formats share.
#pragma once

#include "reference/ops/common.h"

namespace karat {

/// How an [m,n] matrix is cut into blocks, which are numbered as the scales are.
class ScaleBlocks {
 public:
  explicit ScaleBlocks(const Case& c)
      : m_(c["m"]), n_(c["n"]), height_(extent(c["block_m"], m_)), width_(extent(c["block_n"], n_)) {}

  [[nodiscard]] Shape shape() const { return {ceil_div(m_, height_), across()}; }
  [[nodiscard]] int64_t block_of(int64_t element) const {
    return element / n_ / height_ * across() + element % n_ / width_;
  }

  /// The largest magnitude in a block, or infinity if it holds a NaN.
  [[nodiscard]] double amax(const Tensor& x, int64_t block) const {
    const int64_t top = block / across() * height_;
    const int64_t left = block % across() * width_;
    double largest = 0;
    for (int64_t i = top; i < std::min(top + height_, m_); ++i) {
      for (int64_t j = left; j < std::min(left + width_, n_); ++j) {
        const double value = x[i * n_ + j];
        largest = std::isnan(value) ? kInfinity : std::max(largest, std::abs(value));
      }
    }
    return largest;
  }

 private:
  static int64_t extent(int64_t block, int64_t whole) {
    return block > 0 ? block : std::max<int64_t>(whole, 1);
  }
  [[nodiscard]] int64_t across() const { return ceil_div(n_, width_); }

  int64_t m_, n_, height_, width_;
};

inline constexpr const char* kGroupedFormat = "packed_ue8m0_k_grouped";
inline constexpr int64_t kScalesPerWord = 4;

inline bool is_k_grouped(const Case& c) { return c.is("format", kGroupedFormat); }
inline bool has_packed_scales(const Case& c) { return !c.is("format", "mn_major"); }

/// In the k-grouped format, each group takes whole rows of `scale` and of `out`.
struct GroupRows {
  const char* key;
  int64_t blocks_per_row;

  [[nodiscard]] int64_t k_per_row(const Case& c) const { return blocks_per_row * c["block_k"]; }
  [[nodiscard]] int64_t fewest(const Case& c) const { return ceil_div(c["k"], k_per_row(c)); }
  /// Every group that is not empty can open a row with a single element.
  [[nodiscard]] DimExpr most_rows(const Case& c) const {
    const DimExpr groups = min(c.dim("g"), c.dim("k"));
    return groups + (c.dim("k") - groups) / k_per_row(c);
  }
  [[nodiscard]] int64_t most(const Case& c) const { return most_rows(c).value(); }

  [[nodiscard]] Param declare() const {
    const GroupRows rows = *this;
    return param::integer(key, 0)
        .following([rows](const Case& c) { return is_k_grouped(c) ? rows.most_rows(c) : 0; })
        .trying([rows](const Case& c) { return ValueList{rows.most(c), rows.most(c), rows.fewest(c)}; })
        .only_with("format", {kGroupedFormat});
  }
};

inline constexpr GroupRows kScaleRows = {.key = "scale_rows", .blocks_per_row = 1};
inline constexpr GroupRows kOutRows = {.key = "out_rows", .blocks_per_row = kScalesPerWord};

MakeFunction make_block_scales, make_powers_of_two, make_k_group_sizes;

ReferenceFunction block_quantize_reference, block_dequantize_reference, scale_layout_reference;

}  // namespace karat
