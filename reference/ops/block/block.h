// What the declarations, inputs and references of the block-scaled formats share.
#pragma once

#include "reference/ops/block/scale_order.h"
#include "reference/ops/cast/cast.h"
#include "reference/ops/own_choice.h"

namespace karat {

/// How an [m,n] matrix is cut into blocks, which are numbered as the scales are.
class ScaleBlocks {
 public:
  ScaleBlocks(const Case& c, const Shape& matrix)
      : m_(matrix[0]), n_(matrix[1]), height_(extent(c["block_m"], m_)), width_(extent(c["block_n"], n_)) {}

  [[nodiscard]] Shape shape() const { return {ceil_div(m_, height_), across()}; }
  [[nodiscard]] int64_t block_of(int64_t element) const {
    return element / n_ / height_ * across() + element % n_ / width_;
  }

  [[nodiscard]] int64_t largest_size() const { return std::min(height_, m_) * std::min(width_, n_); }

  /// Calls `visit` with the index of each element of a block.
  template <class Visit>
  void for_each_in(int64_t block, const Visit& visit) const {
    const int64_t top = block / across() * height_;
    const int64_t left = block % across() * width_;
    for (int64_t i = top; i < std::min(top + height_, m_); ++i) {
      for (int64_t j = left; j < std::min(left + width_, n_); ++j) visit(i * n_ + j);
    }
  }

 private:
  static int64_t extent(int64_t block, int64_t whole) {
    return block > 0 ? block : std::max<int64_t>(whole, 1);
  }
  [[nodiscard]] int64_t across() const { return ceil_div(n_, width_); }

  int64_t m_, n_, height_, width_;
};

inline bool is_nvfp4(const Case& c) { return c.is("scale_rule", "nvfp4"); }

/// From a block's largest magnitude to its scale.
class ScaleRule {
 public:
  ScaleRule(const Case& c, const Tensors& inputs);

  /// `error` multiplies what the rule's f32 steps give, before that is rounded.
  [[nodiscard]] double scale_for(double amax, double error = 1) const;
  /// 1 unless the rule is nvfp4.
  [[nodiscard]] double global_scale() const { return global_scale_; }

 private:
  bool is_mx_, rounds_up_, is_nvfp4_;
  double qmax_, floor_, global_scale_;
};

/// The attributes of block_quantize: `scale_rule`, `out_dtype`, and those that follow them.
Param scale_rule_param();
Param code_dtype_param();
std::vector<Param> block_params(const std::vector<DType>& scale_dtypes);

/// For a matrix of these axes: `global_scale` if the rule takes it, then `q` and `scale`.
TensorSpecs quantized_tensors(const Case& c, const DimExprs& axes, const LargestResult& largest_result);
TensorSpec global_scale_input(const LargestResult& largest_result);
void check_global_scale(const Case& c, const Tensors& inputs);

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
CheckFunction check_nvfp4;

}  // namespace karat
