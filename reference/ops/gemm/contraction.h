// What the matrix products share. Each names the axes of its tensors with the letters of the dims g, m, n and
// k; the shapes of the tensors and of their scales, and where an element lies, follow from those.
#pragma once

#include "reference/model/product.h"

namespace karat {

using Params = std::vector<Param>;

/// Whether an op's operands are floats, or narrow codes with block scales.
enum class Form : uint8_t { plain, scaled };

inline Params operator+(Params first, const Params& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class Contraction {
 public:
  /// Such as "mgk", "gnk", "mgn". The last axis of `d` is n.
  Contraction(const Case& c, std::string a_axes, std::string b_axes, std::string d_axes);

  /// a and b, their scales if the op has them, c with `accumulate`, and d.
  [[nodiscard]] TensorSpecs tensors() const;
  /// For swizzled scales: the inputs as the functions below have to be given them.
  [[nodiscard]] std::optional<Tensors> with_plain_scales(const Tensors& inputs) const;
  /// Group 0, or the sum over the groups if `a` has a g axis and `d` has none. Its `rows` are left empty.
  [[nodiscard]] Product product(const Tensors& inputs) const;
  /// Moves such a product to group e.
  [[nodiscard]] Product for_group(Product product, int64_t e) const;
  /// The columns and the addend, but no product yet.
  [[nodiscard]] Products frame(const Tensors& inputs) const;
  /// One product per group of `d`.
  [[nodiscard]] Products products(const Tensors& inputs) const;

  [[nodiscard]] bool is_scaled() const { return is_scaled_; }

 private:
  struct Side {
    std::string name;
    char row_axis;
    std::string axes;
  };

  [[nodiscard]] int64_t dim(char axis) const { return case_[std::string(1, axis)]; }
  [[nodiscard]] int64_t block(const Side& side, char axis) const;
  [[nodiscard]] DimExprs shape(const std::string& axes) const;
  /// A swizzled matrix has k last, whichever way its operand is stored.
  [[nodiscard]] std::string scale_axes(const Side& side) const;
  [[nodiscard]] DimExprs scale_shape(const Side& side) const;
  [[nodiscard]] int64_t summed_groups() const;
  [[nodiscard]] Operand operand(const Side& side, const Tensors& inputs) const;

  const Case& case_;
  bool is_scaled_;
  bool is_swizzled_;
  std::array<Side, 2> sides_;
  std::string d_axes_;
  int64_t d_rows_per_group_ = 0;
};

}  // namespace karat
