// Matrix products. docs/ops/ gives their exact meaning.
#pragma once

#include <optional>

#include "karat/activation.h"
#include "karat/dispatch.h"

namespace karat::kernels {

/// How A and B are stored: n is A as [m,k] or B as [k,n], and t is the transpose.
enum class GemmLayout : uint8_t { nt, nn, tn, tt };
enum class Grouping : uint8_t { m_contiguous, m_psum, m_masked, k_contiguous, ragged };
enum class EinsumExpr : uint8_t { bmk_bnk_mn, bhr_hdr_bhd, bhd_hdr_bhr, bhd_bhr_hdr };

/// The elements of A and of B that share a scale; 0 stands for the whole extent.
struct ScaleBlocks {
  int64_t a_m = 1;
  int64_t a_k = 128;
  int64_t b_n = 128;
  int64_t b_k = 128;
};

/// Leaves `mid` untouched columns of d between the `left` and `right` columns of each head.
struct HeadGaps {
  int64_t left = 0;
  int64_t mid = 0;
  int64_t right = 0;
};

/// pre = alpha * A * B + beta * c + bias, and d = f(pre). A gated activation leaves d half of the columns.
struct Epilogue {
  float alpha = 1;
  float beta = 1;   ///< 0 leaves c unread
  TensorView bias;  ///< optional: [n], or [g,n] in a grouped product
  std::optional<Activation> activation;
  /// Optional with an activation. It gets `pre`, in the dtype of d.
  TensorView aux;
  /// `aux` is an input, shaped like d, and d = pre * f'(aux). A gated activation gives d twice the columns.
  bool is_gradient = false;
};

/// d = c + A * B, with d and the optional c [m,n].
struct GemmArgs {
  TensorView a, b, c, d;
  GemmLayout layout = GemmLayout::nt;
  bool tf32 = false;  ///< f32 operands hold tf32 values, so tensor cores may take them
  Epilogue epilogue;

  [[nodiscard]] bool a_has_k_last() const { return layout == GemmLayout::nt || layout == GemmLayout::nn; }
  [[nodiscard]] bool b_has_k_last() const { return layout == GemmLayout::nt || layout == GemmLayout::tt; }
  [[nodiscard]] int64_t m() const { return d.shape[0]; }
  [[nodiscard]] int64_t n() const { return b.shape[b_has_k_last() ? 0 : 1]; }
  [[nodiscard]] int64_t k() const { return a.shape[a_has_k_last() ? 1 : 0]; }

  void check() const;
  static Kernels<GemmArgs> kernels();
  static GemmArgs from(const Call& call);
};

/// Unlike the other ops, gemm works without a workspace: it takes the fastest kernel for which there is
/// enough.
void run(const GemmArgs& args, const Launch& launch = {});

/// The same for FP8, FP4 or i8 operands. A scale tensor has its operand's axes, with one element per block.
struct ScaledGemmArgs {
  TensorView a, a_scale, b, b_scale, c, d;
  GemmLayout layout = GemmLayout::nt;
  ScaleBlocks blocks;
  HeadGaps gaps;
  Epilogue epilogue;
  TensorView a_zero;      ///< optional with i8: i32 [m], which is taken from the codes of A
  bool swizzled = false;  ///< the scales are dense [blocks of m or n, blocks of k], in whole tiles of 128 x 4

  void check() const;
  static Kernels<ScaledGemmArgs> kernels();
  static ScaledGemmArgs from(const Call& call);
};

/// One product per group. The kernels read `groups` on the device.
struct GroupedGemmArgs {
  TensorView a, b, c, d;
  TensorView groups;  ///< group_ids, group_ends or group_sizes, as `grouping` says
  Grouping grouping = Grouping::m_contiguous;
  GemmLayout layout = GemmLayout::nt;
  int64_t align = 128;
  bool tf32 = false;
  Epilogue epilogue;

  void check() const;
  static Kernels<GroupedGemmArgs> kernels();
  static GroupedGemmArgs from(const Call& call);
};

struct ScaledGroupedGemmArgs {
  TensorView a, a_scale, b, b_scale, c, d;
  TensorView groups;
  Grouping grouping = Grouping::m_contiguous;
  GemmLayout layout = GemmLayout::nt;
  int64_t align = 128;
  ScaleBlocks blocks;
  Epilogue epilogue;

  void check() const;
  static Kernels<ScaledGroupedGemmArgs> kernels();
  static ScaledGroupedGemmArgs from(const Call& call);
};

/// One of four batched contractions, plus the optional c.
struct EinsumArgs {
  TensorView a, b, c, d;
  EinsumExpr expr = EinsumExpr::bhr_hdr_bhd;
  bool tf32 = false;

  void check() const;
  static Kernels<EinsumArgs> kernels();
  static EinsumArgs from(const Call& call);
};

struct ScaledEinsumArgs {
  TensorView a, a_scale, b, b_scale, c, d;
  EinsumExpr expr = EinsumExpr::bhr_hdr_bhd;
  ScaleBlocks blocks;

  void check() const;
  static Kernels<ScaledEinsumArgs> kernels();
  static ScaledEinsumArgs from(const Call& call);
};

/// For each split of k: d [splits,m,n] = a [m,k] * b [n,k]^T, and sqr_sum [splits,m] = the sum of a^2.
struct HcPrenormGemmArgs {
  TensorView a, b, d, sqr_sum;

  void check() const;
  static Kernels<HcPrenormGemmArgs> kernels();
  static HcPrenormGemmArgs from(const Call& call);
};

}  // namespace karat::kernels
