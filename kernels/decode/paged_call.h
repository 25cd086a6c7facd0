// A call of paged_attention or mla_attention with every layout and packing seen as one, and its kernels.
#pragma once

#include "attention/modifiers.h"
#include "karat/decode.h"

namespace karat::kernels::decode {

struct PagedCall {
  TensorView q, out;            ///< [rows, heads, channels]
  TensorView k, v;              ///< [kv_heads, pages, page_size, channels]
  TensorView k_scale, v_scale;  ///< [kv_heads, pages, page_size], with 8-bit pages
  TensorView q_pe, kpe;         ///< MLA's further channels of q and k; its v is k
  TensorView block_tables, lengths;
  PagedOptions options;
  float scale, soft_cap;
  int64_t k_splits;

  /// From valid arguments.
  static PagedCall of(const PagedAttentionArgs& args);
  static PagedCall of(const MlaAttentionArgs& args);

  [[nodiscard]] bool is_latent() const { return kpe.present(); }
  [[nodiscard]] bool is_sparse() const { return options.indices.present(); }
  [[nodiscard]] bool is_varlen() const { return options.cu_seqlens_q.present(); }
  [[nodiscard]] int64_t rows() const { return q.shape[0]; }
  [[nodiscard]] int64_t heads() const { return q.shape[1]; }
  [[nodiscard]] int64_t kv_heads() const { return k.shape[0]; }
  [[nodiscard]] int64_t sequences() const { return is_varlen() ? options.cu_seqlens_q.shape[0] - 1 : rows(); }
  /// The most tokens that a sequence can have.
  [[nodiscard]] int64_t capacity() const;
  /// The most that one query can see.
  [[nodiscard]] int64_t most_keys() const;
  [[nodiscard]] attention::ModifierArgs modifiers() const {
    return {soft_cap, options.chunk, options.slopes, options.sinks};
  }
};

size_t portable_attention_workspace(const PagedCall& call, const Launch& launch);
void run_portable_attention(const PagedCall& call, const Launch& launch);

const char* mma_attention_declines(const PagedCall& call);
size_t mma_attention_workspace(const PagedCall& call, const Launch& launch);
void run_mma_attention(const PagedCall& call, const Launch& launch);

/// The same kernel with all the shared memory of a Hopper.
const char* hopper_attention_declines(const PagedCall& call);
size_t hopper_attention_workspace(const PagedCall& call, const Launch& launch);
void run_hopper_attention(const PagedCall& call, const Launch& launch);

/// The forward of attention_fwd, in tiles of queries.
const char* hopper_tiles_decline(const PagedCall& call);
size_t hopper_tiles_workspace(const PagedCall& call, const Launch& launch);
void run_hopper_tiles(const PagedCall& call, const Launch& launch);

}  // namespace karat::kernels::decode
