// Every format and packing of attention's tensors, seen as one layout.
#pragma once

#include "attention/modifiers.h"
#include "karat/attention.h"

namespace karat::kernels::attention {

/// The axes of a canonical view. In thd, kSequence has extent 1 and stride 0, and kSlot spans all tokens.
enum Axis : uint8_t { kSequence, kSlot, kHead, kChannel };

inline bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

inline bool has_padding_mask(const Attention& attention) {
  return attention.mask == AttentionMask::padding || attention.mask == AttentionMask::padding_causal ||
         attention.mask == AttentionMask::padding_causal_bottom_right;
}

inline ModifierArgs modifiers_of(const Attention& attention) {
  return {attention.soft_cap, attention.chunk, attention.slopes, attention.sinks};
}

/// For each canonical axis, the axis of an unpacked tensor that it is; -1 for none.
inline std::array<int, 4> axes_of(AttentionFormat format) {
  if (format == AttentionFormat::sbhd) return {1, 0, 2, 3};
  if (format == AttentionFormat::bhsd) return {0, 2, 1, 3};
  if (format == AttentionFormat::thd) return {-1, 0, 1, 2};
  return {0, 1, 2, 3};
}

/// `tensor` with its values as [sequence, slot, head, channel]. If it is packed, `part` picks from it.
template <class Tensor>
Tensor canonical(Tensor tensor, AttentionFormat format, int part = -1) {
  const TensorView given = tensor.values;
  const std::array<int, 4> axes = axes_of(format);
  TensorView& view = tensor.values;
  view.rank = 4;
  for (int axis = 0; axis < 4; ++axis) {
    const int source = axes[axis] + (part >= 0 && axes[axis] >= axes[kHead] ? 1 : 0);
    view.shape[axis] = source < 0 ? 1 : given.shape[source];
    view.strides[axis] = source < 0 ? 0 : given.strides[source];
  }
  if (part > 0 && view.size() > 0)
    view.data = static_cast<char*>(view.data) + part * given.strides[axes[kHead]] * size_of(view.dtype);
  return tensor;
}

template <class Tensor>
struct Unpacked {
  Tensor q, k, v;
};

/// Canonical views. Parts of one packed tensor share its scales and its amax.
template <class Tensor>
Unpacked<Tensor> unpack(const Qkv<Tensor>& all, const Attention& attention) {
  const auto part = [&](const Tensor& tensor, int index) {
    return canonical(tensor, attention.format, index);
  };
  if (attention.packing == AttentionPacking::qkv)
    return {part(all.qkv, 0), part(all.qkv, 1), part(all.qkv, 2)};
  if (attention.packing == AttentionPacking::kv) return {part(all.q, -1), part(all.kv, 0), part(all.kv, 1)};
  return {part(all.q, -1), part(all.k, -1), part(all.v, -1)};
}

/// `lse` as a canonical view with one channel.
inline TensorView canonical_lse(TensorView lse, AttentionFormat format) {
  lse.shape[lse.rank] = lse.strides[lse.rank] = 1;
  return canonical(AttentionInput{.values = lse},
                   format == AttentionFormat::thd ? format : AttentionFormat::bhsd)
      .values;
}

/// Whether each head of a canonical view is a run of whole, aligned 16-byte words.
inline bool has_aligned_rows(const TensorView& view) {
  const auto whole = [&](int64_t elements) { return elements * size_of(view.dtype) % 16 == 0; };
  const auto aligned = [&](Axis axis) { return view.shape[axis] <= 1 || whole(view.strides[axis]); };
  return reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && view.strides[kChannel] == 1 &&
         whole(view.shape[kChannel]) && aligned(kSequence) && aligned(kSlot) && aligned(kHead);
}

struct Dims {
  int64_t b, h, hk, sq, skv, d, dvo;
  int64_t q_slots, kv_slots;  ///< tq and tkv in thd, otherwise sq and skv
  DType dtype;

  static Dims of(const Attention& attention) {
    const auto [q, k, v] = unpack(attention.inputs, attention);
    const bool thd = attention.format == AttentionFormat::thd;
    return {.b = thd ? attention.cu_seqlens_q.shape[0] - 1 : q.values.shape[kSequence],
            .h = q.values.shape[kHead],
            .hk = k.values.shape[kHead],
            .sq = thd ? attention.sq : q.values.shape[kSlot],
            .skv = thd ? attention.skv : k.values.shape[kSlot],
            .d = q.values.shape[kChannel],
            .dvo = v.values.shape[kChannel],
            .q_slots = q.values.shape[kSlot],
            .kv_slots = k.values.shape[kSlot],
            .dtype = q.values.dtype};
  }
};

}  // namespace karat::kernels::attention
