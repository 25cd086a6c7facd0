// Matrix products. docs/ops/ gives their exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

/// How A and B are stored: n is A as [m,k] or B as [k,n], and t is the transpose.
enum class GemmLayout : uint8_t { nt, nn, tn, tt };

/// d = c + A * B, with d and the optional c [m,n].
struct GemmArgs {
  TensorView a, b, c, d;
  GemmLayout layout = GemmLayout::nt;

  [[nodiscard]] bool a_has_k_last() const { return layout == GemmLayout::nt || layout == GemmLayout::nn; }
  [[nodiscard]] bool b_has_k_last() const { return layout == GemmLayout::nt || layout == GemmLayout::tt; }
  [[nodiscard]] int64_t m() const { return d.shape[0]; }
  [[nodiscard]] int64_t n() const { return d.shape[1]; }
  [[nodiscard]] int64_t k() const { return a.shape[a_has_k_last() ? 1 : 0]; }

  void check() const;
  static Kernels<GemmArgs> kernels();
  static GemmArgs from(const Call& call);
};

}  // namespace karat::kernels
