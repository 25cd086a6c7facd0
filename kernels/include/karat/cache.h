// Writing to a paged KV cache, and merging attention results. docs/ops/ gives their exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

/// The axes of a cache before the last: [hk, pages, page_size], [pages, page_size, hk] or [pages, hk,
/// page_size].
enum class KvLayout : uint8_t { hpsd, nhd, hnd };

/// A cache, and where its new contents go. To update it in place, give the same view twice.
struct Updated {
  TensorView before, after;
};

/// Writes k [t, hk, d] and v [t, hk, dv] into the caches.
struct KvAppendArgs {
  TensorView k, v;
  Updated k_cache, v_cache;
  Updated kv_cache;      ///< in place of those two: with an axis of 2 after `pages`
  Updated joined_cache;  ///< or one whose rows hold a key and then its value
  KvLayout layout = KvLayout::hpsd;
  TensorView slots;                  ///< i64 or i32 [t]; a negative one is skipped
  TensorView batch_index, position;  ///< i32 [t], in place of `slots`; they need one of the two tables
  TensorView block_tables;           ///< i32 [batch, max_pages]
  TensorView kv_indptr, kv_indices;  ///< i32 [batch + 1] and [any]
  TensorView k_scale, v_scale;       ///< for an FP8 cache: f32 [1], [hk], or one for each row of a cache

  void check() const;
  static Kernels<KvAppendArgs> kernels();
  static KvAppendArgs from(const Call& call);
};

/// From o_parts [n, t, h, d] and f32 lse_parts [n, t, h] to o [t, h, d] and f32 lse [t, h].
struct MergeAttentionArgs {
  TensorView o_parts, lse_parts, o, lse;
  bool lse_is_base_2 = false;
  bool plus_inf_is_empty = false;

  void check() const;
  static Kernels<MergeAttentionArgs> kernels();
  static MergeAttentionArgs from(const Call& call);
};

}  // namespace karat::kernels
