// Layout and sequence ops. docs/ops/layout.md gives their exact meaning.
#pragma once

#include <vector>

#include "karat/dispatch.h"

namespace karat::kernels {

/// x [batch,m,n], and y, the same elements in nested tiles and dense.
struct Tiling {
  TensorView x, y;
  std::vector<std::vector<int64_t>> tiles = {{8, 8}};  ///< outermost first
  int swizzle = 16;                                    ///< in bytes; 16 for none
};

/// Reads x and writes y.
struct TileArgs : Tiling {
  void check() const;
  static Kernels<TileArgs> kernels();
  static TileArgs from(const Call& call);
};

/// Reads y and writes x.
struct UntileArgs : Tiling {
  void check() const;
  static Kernels<UntileArgs> kernels();
  static UntileArgs from(const Call& call);
};

/// y[b,t,:] = x[b, (lengths[b] - 1 - t) mod len, :], both [batch,len,dim].
struct FlipSequencesArgs {
  TensorView x, lengths, y;

  void check() const;
  static Kernels<FlipSequencesArgs> kernels();
  static FlipSequencesArgs from(const Call& call);
};

/// y[b,t,:] = x[b,t-1,:], or zero where a sequence or a segment starts; both [batch,len,dim].
struct ShiftRightArgs {
  TensorView x, y;
  TensorView segment_ids;  ///< optional; i32 [batch,len]

  void check() const;
  static Kernels<ShiftRightArgs> kernels();
  static ShiftRightArgs from(const Call& call);
};

enum class SinusoidVariant : uint8_t { interleaved, split };

/// Fills y [len,dim].
struct SinusoidalPositionsArgs {
  TensorView y;
  SinusoidVariant variant = SinusoidVariant::interleaved;
  float min_scale = 1;
  float max_scale = 10000;

  void check() const;
  static Kernels<SinusoidalPositionsArgs> kernels();
  static SinusoidalPositionsArgs from(const Call& call);
};

}  // namespace karat::kernels
