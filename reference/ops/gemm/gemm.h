// What the declarations, inputs and references of the matrix products share.
#pragma once

#include "reference/ops/common.h"
#include "reference/ops/gemm/contraction.h"
#include "reference/ops/gemm/groups.h"

namespace karat {

/// `dtype`, or the dtypes of codes and scales and the sizes of the blocks.
Params operand_params(Form form, DType default_dtype,
                      const std::function<Value(const Case&)>& default_block_n = {});
/// The operands' dtype; f32 for tf32, and bf16 for codes.
Value default_out_dtype(const Case& c);
/// 2 * g * m * n * k, with g = 1 in an op that has none.
double contraction_flops(const Case& c);

/// The axes of each op's tensors.
Contraction gemm_axes(const Case& c);
Contraction einsum_axes(const Case& c);
Contraction grouped_gemm_axes(const Case& c);

/// In k_contiguous with nt, each group is a matrix of its own, and the operands are flat.
inline bool has_flat_operands(const Case& c) { return groups_along_k(c) && c.is("layout", "nt"); }

/// The gapped output: each head of `left + right` columns gets `mid` untouched ones between its parts.
struct GappedHeads {
  int64_t left, mid, right;

  explicit GappedHeads(const Case& c) : left(c["head_left"]), mid(c["head_mid"]), right(c["head_right"]) {}
  [[nodiscard]] int64_t width() const { return left + right; }
  [[nodiscard]] int64_t column(int64_t j) const {
    return width() > 0 ? j + mid * ((j + right) / width()) : j;
  }
};

/// Neighbouring scales differ by up to 16 times, so that the wrong one shows. In the tiny and huge classes
/// they bring the codes, which lie at the ends of their own dtype, to `scaled`.
void make_operand_scales(Tensor& scales, const InputContext& context, DType code_dtype,
                         const Magnitudes& scaled);
MakeFunction make_group_ids, make_group_ends, make_group_sizes;
/// Rows of `a`, or blocks of `block` rows in its scales, that belong to no group.
void poison_spare_rows(TensorSpec& spec, int64_t block);
void poison_spare_blocks(TensorSpec& spec, const BlockCount& count, bool has_k_last);

ReferenceFunction gemm_reference, scaled_gemm_reference, grouped_gemm_reference, einsum_reference,
    hc_prenorm_gemm_reference;

}  // namespace karat
