// Decode attention over a paged cache, and indexer logits. docs/ops/decode.md gives their exact meaning.
#pragma once

#include "karat/attention.h"
#include "karat/cache.h"

namespace karat::kernels {

/// What paged_attention and mla_attention may have beyond one query to a sequence and a dense table.
struct PagedOptions {
  TensorView cu_seqlens_q;  ///< i32 [batch + 1]: where each sequence's rows of q start
  /// In place of `block_tables` and `lengths`: i32 [batch + 1], [any] and [batch].
  TensorView kv_indptr, kv_indices, last_page_len;
  TensorView indices;       ///< in place of any table and mask: i32 [rows of q, topk]
  int64_t index_block = 1;  ///< the tokens that one of `indices` names
  bool causal = true;
  int64_t window_left = -1;
  int64_t chunk = 0;
  TensorView slopes;  ///< f32 [heads], [1, heads] or [batch, heads]
  TensorView sinks;   ///< f32 [heads]
  TensorView lse;     ///< f32 [rows of q, heads], written
  LseBase lse_base = LseBase::e;
};

/// Each sequence's newest tokens attend to the first lengths[b] tokens of its pages. Without options, that is
/// one token.
struct PagedAttentionArgs {
  TensorView q;                 ///< [batch, heads, head_dim]
  TensorView k_pages, v_pages;  ///< [kv_heads, pages, page_size, head_dim]: q's dtype, i8, e4m3 or e5m2
  /// f32, each only with 8-bit pages: shaped as those without their last axis, or [kv_heads], or [1].
  TensorView k_scale, v_scale;
  TensorView block_tables;  ///< i32 [batch, max_pages]
  TensorView lengths;       ///< i32 [batch]
  TensorView out;           ///< like q, with the last axis of v_pages
  float scale = 1;
  float soft_cap = 0;     ///< 0 for none
  int64_t k_splits = 16;  ///< a hint: into how many ranges to cut a sequence
  KvLayout kv_layout = KvLayout::hpsd;
  TensorView kv_pages;  ///< in place of k_pages and v_pages: with an axis of 2 after `pages`
  PagedOptions options;

  void check() const;
  static Kernels<PagedAttentionArgs> kernels();
  static PagedAttentionArgs from(const Call& call);
};

/// Every head has the keys (ckv, kpe) and the values ckv.
struct MlaAttentionArgs {
  TensorView q_nope, q_pe;  ///< [batch, h, dc] and [batch, h, dr]
  TensorView ckv, kpe;      ///< [pages, page_size, dc] and [pages, page_size, dr], in the queries' dtype
  TensorView q, kv;         ///< in place of those four: dc + dr wide
  TensorView block_tables;  ///< i32 [batch, max_pages]
  TensorView lengths;       ///< i32 [batch]
  TensorView out;           ///< [batch, h, dc]
  float scale = 0;          ///< required
  float soft_cap = 0;       ///< 0 for none
  PagedOptions options;

  void check() const;
  static Kernels<MlaAttentionArgs> kernels();
  static MlaAttentionArgs from(const Call& call);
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
