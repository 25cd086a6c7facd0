// Copies in workspace of the tensors that the tensor-core kernels cannot use where they lie: FP8, rows that
// are not aligned, and results in another dtype.
#pragma once

#include "attention/kernels.h"
#include "attention/problem.cuh"

namespace karat::kernels::attention {

inline constexpr int kLargestHeadSize = 256;

/// Hands out pieces of a workspace. Without memory it only adds up their sizes.
class Workspace {
 public:
  explicit Workspace(void* memory) : memory_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t piece = memory_ + bytes_;
    bytes_ += ceil_div(count * sizeof(T), 256) * 256;
    return reinterpret_cast<T*>(piece);
  }

  /// A tensor of four axes in the shape of `like`, with aligned rows, and `parts` times its heads.
  TensorView take_like(const TensorView& like, DType dtype, int parts = 1);

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  uintptr_t memory_;
  size_t bytes_ = 0;
};

/// The dtype that the tensor cores get. f16 holds every FP8 value.
inline DType operand_dtype(DType dtype) { return is_fp8(dtype) ? DType::f16 : dtype; }

/// Whether TMA and cp.async can address a canonical view.
bool is_addressable(const TensorView& view);
/// Whether it is 16-bit too.
bool is_loadable(const TensorView& view);
/// Whether a kernel with operands of `dtype` can store straight into a canonical view.
bool is_storable(const TensorView& view, DType dtype);

struct StagedInput {
  TensorView given, used;
  bool is_copy;

  /// An absent tensor stays so, and one that `is_kept` is used as it is.
  StagedInput(const AttentionInput& canonical_input, Workspace& workspace, bool is_kept = false);
  void fill(const Launch& launch) const;
};

/// A copy is f32. A result that comes in several parts is always one, with a head for each part.
struct StagedOutput {
  AttentionOutput given;
  TensorView used;
  bool is_copy;

  StagedOutput(const AttentionOutput& canonical_output, DType operands, Workspace& workspace, int parts = 1);
  /// Before the kernel: zeroes the padding.
  void begin(const Problem& problem, const Side& side, const Launch& launch) const;
  /// After the kernel: adds up, scales and rounds a copy into place.
  void deliver(const Launch& launch) const;
};

/// Queues the conversion of a tensor of four axes. It is f32, or `to` is f16 or bf16. If its third
/// axis is a multiple of `to`'s, neighbours along it are added up in order.
void convert(const TensorView& from, const AttentionOutput& to, const Launch& launch);

/// The bias if the family's kernels load it in tiles, which Hopper's do unless it is f32.
inline AttentionInput tiled_bias(const Family& family, const Attention& attention) {
  const bool is_tiled =
      family.needs_hopper && attention.bias_type != AttentionBias::none && attention.bias.dtype != DType::f32;
  return {is_tiled ? attention.bias : TensorView{}};
}

/// Whether the problem reads or draws something for each pair, which only a general instance does.
inline bool has_pair_inputs(const Problem& problem) {
  return problem.bias.present() || problem.segment_ids_q.present() || problem.dropout.active;
}

/// Sinks are none of these: every kernel takes them.
inline bool has_modifiers(const Problem& problem) {
  return problem.modifiers.change_scores() || problem.chunk.value > 0;
}

/// Whether no plain instance takes the problem.
inline bool has_extras(const Problem& problem) { return has_pair_inputs(problem) || has_modifiers(problem); }

inline constexpr const char* kHasExtras = "there is a bias, segments, dropout, a soft cap, slopes or a chunk";

/// Why no kernel of the family takes the problem, or null.
const char* beyond(const Family& family, const Problem& problem);
/// Why the kernels without extras and copies do not take these inputs, or null.
const char* beyond_plain(const Family& family, const Attention& attention);

}  // namespace karat::kernels::attention
