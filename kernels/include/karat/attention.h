// Attention and its gradients. docs/ops/ gives their exact meaning.
#pragma once

#include <optional>

#include "karat/dispatch.h"

namespace karat::kernels {

enum class AttentionFormat : uint8_t { bshd, sbhd, thd, bhsd };
enum class AttentionPacking : uint8_t { separate, kv, qkv };
enum class AttentionMask : uint8_t {
  none,
  padding,
  causal,
  padding_causal,
  causal_bottom_right,
  padding_causal_bottom_right
};
enum class WindowAlign : uint8_t { top_left, bottom_right };
enum class AttentionBias : uint8_t { none, pre_scale, post_scale };
enum class LseBase : uint8_t { e, two };

/// A tensor that is read. With FP8 values, `scale_inv` is one f32.
struct AttentionInput {
  TensorView values, scale_inv;
};

/// A tensor that is written. With FP8 values, `scale` and `amax` are one f32 each.
struct AttentionOutput {
  TensorView values, scale, amax;
};

/// Queries, keys and values, or their gradients. The packing says which members are used.
template <class Tensor>
struct Qkv {
  Tensor q, k, v, kv, qkv;
};

/// What the forward and the backward have in common.
struct Attention {
  Qkv<AttentionInput> inputs;
  std::optional<float> scale;  ///< by default 1 / sqrt(d)
  AttentionFormat format = AttentionFormat::bshd;
  AttentionPacking packing = AttentionPacking::separate;
  AttentionMask mask = AttentionMask::none;
  int64_t window_left = -1, window_right = -1;
  WindowAlign window_align = WindowAlign::top_left;

  TensorView seqlens_q, seqlens_kv;        ///< with a padding mask, outside thd
  TensorView cu_seqlens_q, cu_seqlens_kv;  ///< thd only
  TensorView offsets_q, offsets_kv;        ///< thd only, and optional
  int64_t sq = 0, skv = 0;                 ///< thd only: no sequence is longer

  AttentionBias bias_type = AttentionBias::none;
  TensorView bias;
  TensorView segment_ids_q, segment_ids_kv;  ///< both or neither

  float dropout = 0;
  uint64_t seed = 0;
  uint32_t offset = 0;
  TensorView keep_mask;  ///< if present, it takes the place of Philox

  LseBase lse_base = LseBase::e;
  TensorView p_scale;  ///< with FP8 inputs

  float soft_cap = 0;  ///< 0 for none
  int64_t chunk = 0;   ///< 0 for none
  TensorView slopes;   ///< optional: f32 [h], [1, h] or [b, h]
  TensorView sinks;    ///< optional: f32 [h]
};

struct AttentionFwdArgs {
  Attention attention;
  AttentionOutput o;
  TensorView lse;
  TensorView p_amax;  ///< with FP8 inputs

  void check() const;
  static Kernels<AttentionFwdArgs> kernels();
  static AttentionFwdArgs from(const Call& call);
};

struct AttentionBwdArgs {
  Attention attention;
  AttentionInput o, dout;
  TensorView lse;
  Qkv<AttentionOutput> gradients;  ///< packed as the inputs are
  TensorView dbias;                ///< with a bias
  TensorView ds_scale, ds_amax;    ///< with FP8 inputs
  bool deterministic = false;
  TensorView dsinks;  ///< with sinks

  void check() const;
  static Kernels<AttentionBwdArgs> kernels();
  static AttentionBwdArgs from(const Call& call);
};

}  // namespace karat::kernels
