// Decode attention over a paged cache, and indexer logits. docs/ops/decode.md gives their exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

/// One query token per sequence attends to the first lengths[b] tokens of its pages.
struct PagedAttentionArgs {
  TensorView q;                 ///< [batch, heads, head_dim]
  TensorView k_pages, v_pages;  ///< [kv_heads, pages, page_size, head_dim]: q's dtype, i8, e4m3 or e5m2
  TensorView k_scale, v_scale;  ///< f32 [kv_heads, pages, page_size], each only with 8-bit pages
  TensorView block_tables;      ///< i32 [batch, max_pages]
  TensorView lengths;           ///< i32 [batch]
  TensorView out;               ///< like q
  float scale = 1;
  float soft_cap = 0;     ///< 0 for none
  int64_t k_splits = 16;  ///< a hint: into how many ranges to cut a sequence

  void check() const;
  static Kernels<PagedAttentionArgs> kernels();
  static PagedAttentionArgs from(const Call& call);
};

/// logits[i,j] = kv_scale[j] * sum over h of weights[i,h] * max(0, q[i,h,:] . kv[j,:]), within each window.
struct MqaLogitsArgs {
  TensorView q;               ///< e4m3 [m, heads, head_dim]
  TensorView kv;              ///< e4m3 [n, head_dim]
  TensorView kv_scale;        ///< f32 [n]
  TensorView weights;         ///< f32 [m, heads]
  TensorView k_start, k_end;  ///< i32 [m]
  TensorView logits;          ///< f32 [m, n], or [m, max_seqlen_k]
  bool clean_logits = true;   ///< writes -infinity outside the windows
  int64_t max_seqlen_k = 0;   ///< above 0, each window moves to the left edge

  void check() const;
  static Kernels<MqaLogitsArgs> kernels();
  static MqaLogitsArgs from(const Call& call);
};

/// The same score for the next_n newest tokens of each sequence, over a paged cache.
struct PagedMqaLogitsArgs {
  TensorView q;             ///< e4m3 [batch, next_n, heads, head_dim]
  TensorView kv_cache;      ///< u8 [pages, page_size * (head_dim + 4)]: a page's values, then its f32 scales
  TensorView weights;       ///< f32 [batch * next_n, heads]
  TensorView lengths;       ///< i32 [batch], or [batch, next_n] for a length per token
  TensorView block_tables;  ///< i32 [batch, max_pages]
  TensorView logits;        ///< f32 [batch * next_n, max_len]
  bool clean_logits = false;

  void check() const;
  static Kernels<PagedMqaLogitsArgs> kernels();
  static PagedMqaLogitsArgs from(const Call& call);
};

}  // namespace karat::kernels
